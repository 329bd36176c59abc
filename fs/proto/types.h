/* The values that the whole file system speaks of. Structs marked "stored" are part of the store format. */
#ifndef STAGEFS_PROTO_TYPES_H
#define STAGEFS_PROTO_TYPES_H

#include "fs/base/util.h"
#include "fs/cluster/job.h"

#define NAME_BYTES 255
#define CHUNK_BYTES (1ULL << 20)
#define FILE_MAX_BYTES ((uint64_t)INT64_MAX)
#define FILE_MAX_CHUNKS (FILE_MAX_BYTES / CHUNK_BYTES + 1)

/* An inode's number carries its home, which keeps its attributes, chunk map and locks. job.h says who serves that. */
#define ROOT_INO 1
#define INO_SERIAL_BITS 44

static inline uint32_t ino_home(uint64_t ino)
{
	return (uint32_t)(ino >> INO_SERIAL_BITS);
}

static inline uint32_t ino_node(uint64_t ino)
{
	return home_node(ino_home(ino));
}

static inline bool home_is_here(uint64_t ino)
{
	return ino_node(ino) == job.self;
}

/* A volume is one disk of one node: where a chunk can lie. */
#define NO_VOLUME UINT32_MAX

static inline uint32_t volume_of(uint32_t node, uint32_t disk)
{
	return disk << 16 | node;
}

static inline uint32_t volume_node(uint32_t volume)
{
	return volume & 0xffff;
}

static inline uint32_t volume_disk(uint32_t volume)
{
	return volume >> 16;
}

/* In a chunk map: the chunk lies in that revision of the file in the backing directory. See fs/meta/backing.h. */
static inline uint32_t backing_volume(uint32_t revision)
{
	return 1U << 31 | revision;
}

static inline bool volume_is_backing(uint32_t volume)
{
	return volume >> 31 && volume != NO_VOLUME;
}

static inline uint32_t volume_revision(uint32_t volume)
{
	return volume & ~(1U << 31);
}

/* How many chunks it takes to hold `bytes`. */
static inline uint64_t chunks_for(uint64_t bytes)
{
	return bytes / CHUNK_BYTES + (bytes % CHUNK_BYTES != 0);
}

/* Stored. */
struct attr {
	uint64_t ino;
	uint64_t parent; /* the directory that it was last given a name in */
	uint64_t size;
	uint64_t used_bytes;
	union {
		uint64_t rdev;
		uint64_t unseen_links; /* of a regular file: its names in the backing directory that the mount lacks */
	};
	int64_t atime_ns, mtime_ns, ctime_ns;
	/* Rises when the content may have changed. Two equal versions, both seen with no writers, are one content. */
	uint64_t version;
	uint64_t saved_version; /* see SET_SAVED */
	uint32_t generation;	/* of the chunk map: rises when a claim ends or moves */
	uint32_t mode, nlink, uid, gid;
	uint32_t layout;  /* enum layout */
	uint32_t writers; /* nodes that have it open for writing */
	uint8_t resting;  /* see file_is_resting() */
	uint8_t torn;	  /* see file_is_torn() */
	uint16_t marks;
};

/* Such a file is not read through the kernel's cache, which would fail the whole page that has a gap's first byte. */
static inline bool may_have_gaps(bool is_torn)
{
	return is_torn && job_is_mirrored();
}

/* Where a file's permissions, access time and content come from, which decides how it is copied out. Stored. */
enum {
	MARK_UMASK = 077,	       /* the bits that its maker asked for, and that the umask took */
	MARK_MADE = 1 << 6,	       /* by the job; else it is a copy of an outside file */
	MARK_NO_MODE = 1 << 7,	       /* the root, until it is given one */
	MARK_MODE_CHOSEN = 1 << 8,     /* by chmod */
	MARK_OWNER_CHOSEN = 1 << 9,    /* by chown or chgrp */
	MARK_SETGID_CLEARED = 1 << 10, /* a directory has had the bit, and a chmod has taken it */
	MARK_ATIME_SET = 1 << 11,      /* by utimensat, and it has not been written since */
	MARK_GROUP_LOST = 1 << 12,     /* its original has a group that the user is not in */
	MARK_ACL = 1 << 13,	       /* its original has an ACL, which it keeps as a private attribute */
	MARK_REWRITTEN = 1 << 14,      /* a copy of an outside file has been emptied, or written in full */
	MARK_MODE_ADJUSTED = 1 << 15,  /* no chmod has changed who else may read or write it, as with u+x */
	MARKS_CHOSEN = MARK_MODE_CHOSEN | MARK_OWNER_CHOSEN | MARK_MODE_ADJUSTED,
};

enum {
	SET_MODE = 1 << 0,
	SET_UID = 1 << 1,
	SET_GID = 1 << 2,
	SET_SIZE = 1 << 3,
	SET_ATIME = 1 << 4,
	SET_MTIME = 1 << 5,
	SET_ATIME_NOW = 1 << 6,
	SET_MTIME_NOW = 1 << 7,
	SET_LAYOUT = 1 << 8,	  /* of a directory */
	SET_SAVED = 1 << 9,	  /* records that `saved_version` has a copy outside the job; changes no time */
	SET_DROP_SETID = 1 << 10, /* clears set-user-ID, and set-group-ID of a group-executable file */
	SET_UNSAVED = 1 << 14,	  /* alone: the copy that `saved_version` names is gone; see SAVED_COPY */
	SET_MARKS = 1 << 15,	  /* to `marks`, whatever else the change would make of them */
};

struct attr_change {
	uint32_t what; /* SET_ bits */
	uint32_t mode, uid, gid, layout, marks;
	uint64_t size, saved_version;
	int64_t atime_ns, mtime_ns;
};

/* Chunks first to end - 1 lie at one volume. */
struct extent {
	uint64_t first, end;
	uint32_t volume;
	uint32_t tentative; /* claimed ahead by a writer, which may give it back: not to be cached */
};

/* How much of a file one node holds: as an owner, and as its ward's partner. */
struct held_bytes {
	uint64_t own, second;
};

struct space {
	uint64_t used_bytes, free_bytes, used_inodes, free_inodes;
};

#endif
