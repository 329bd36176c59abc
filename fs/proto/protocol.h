/*
 * What nodes say to each other: the table of operations, and their fixed parts.
 *
 * Fields are in the host's byte order, which the handshake checks. A change here raises PROTOCOL_VERSION; only equal
 * versions talk. Structs marked "stored" are also part of the store format.
 */
#ifndef STAGEFS_PROTO_PROTOCOL_H
#define STAGEFS_PROTO_PROTOCOL_H

#include <stdbool.h>
#include <stdint.h>

#define PROTOCOL_VERSION 4

#define NAME_BYTES 255
#define CHUNK_BYTES (1ULL << 20)
#define FILE_MAX_BYTES ((uint64_t)INT64_MAX)
#define FILE_MAX_CHUNKS (FILE_MAX_BYTES / CHUNK_BYTES + 1)
#define NO_NODE UINT32_MAX

/* An inode's number carries its home: the node that made it, and keeps its attributes, chunk map and locks. */
#define ROOT_INO 1
#define INO_SERIAL_BITS 44

static inline uint32_t ino_home(uint64_t ino)
{
	return (uint32_t)(ino >> INO_SERIAL_BITS);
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

/* In a chunk map: the chunk lies in that edition of the file in the backing directory. See fs/meta/backing.h. */
static inline uint32_t backing_volume(uint32_t edition)
{
	return 1U << 31 | edition;
}

static inline bool volume_is_backing(uint32_t volume)
{
	return volume >> 31 && volume != NO_VOLUME;
}

static inline uint32_t volume_edition(uint32_t volume)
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
	uint64_t rdev;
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
	MARKS_CHOSEN = MARK_MODE_CHOSEN | MARK_OWNER_CHOSEN,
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

struct space {
	uint64_t used_bytes, free_bytes, used_inodes, free_inodes;
};

/* For an operation with no fixed part, or one whose payload says it all. */
struct nothing {
	uint64_t unused;
};

#include "fs/proto/messages.h"

/* Number, name, request, reply, and whether it has the connection for bulk data. Append; never reuse a number. */
#define OPERATIONS(X)                                       \
	X(1, PING, nothing, number_rep, false)              \
	X(2, CONTROL, nothing, nothing, false)              \
	X(3, STAGING, nothing, nothing, false)              \
	X(4, STAGING_BULK, nothing, nothing, true)          \
	X(5, GETATTR, note_req, attr_rep, false)            \
	X(6, GETATTR_MANY, nothing, nothing, false)         \
	X(7, GETATTR_SETTLED, note_req, attr_rep, false)    \
	X(8, SETATTR, setattr_req, attr_rep, false)         \
	X(9, GETXATTR, xattr_req, nothing, false)           \
	X(10, LISTXATTR, ino_req, nothing, false)           \
	X(11, SETXATTR, xattr_req, nothing, false)          \
	X(12, LOOKUP, ino_req, lookup_rep, false)           \
	X(13, LIST, list_req, nothing, false)               \
	X(14, PARENT, ino_req, number_rep, false)           \
	X(15, RECALL, recall_req, nothing, false)           \
	X(16, TXN_PREPARE, txn_req, nothing, false)         \
	X(17, TXN_DECIDE, txn_req, txn_rep, false)          \
	X(18, TXN_FINISH, txn_req, nothing, false)          \
	X(19, TXN_OUTCOME, txn_req, nothing, false)         \
	X(20, OPEN, open_req, open_rep, false)              \
	X(21, CLOSE, close_req, nothing, false)             \
	X(22, NOTE, note_req, nothing, false)               \
	X(23, SYNC, note_req, nothing, false)               \
	X(24, MAP, map_req, map_rep, false)                 \
	X(25, CLAIM, claim_req, map_rep, false)             \
	X(26, GIVE_BACK, ino_req, give_back, false)         \
	X(27, SPILL, spill_req, nothing, false)             \
	X(28, APPEND, append_req, size_req, true)           \
	X(29, WHERE, ino_req, nothing, false)               \
	X(30, WATCH, ino_req, nothing, false)               \
	X(31, WATCHED, ino_req, nothing, false)             \
	X(32, WROTE, pages_req, nothing, false)             \
	X(33, DROP_PAGES, pages_req, nothing, false)        \
	X(34, LOCK, lock_req, lock_range, false)            \
	X(35, DRAIN, ino_req, note_req, false)              \
	X(36, PURGE, nothing, nothing, false)               \
	X(37, ROOM, nothing, space, false)                  \
	X(38, JOB_SPACE, space_req, space, false)           \
	X(39, OBJECT, object_req, object_rep, false)        \
	X(40, OBJECT_READ, object_req, nothing, true)       \
	X(41, OBJECT_WRITE, object_req, nothing, true)      \
	X(42, OBJECT_DROP, object_req, nothing, false)      \
	X(43, DISK_ROOM, disk_room, disk_room, false)       \
	X(44, COPIES, copies_req, copies_rep, false)        \
	X(45, COPIES_BULK, copies_req, copies_rep, true)    \
	X(46, BACKING, nothing, nothing, false)             \
	X(47, CONTENT, content_req, nothing, false)         \
	X(48, LOAD_BEGIN, load_req, load_rep, false)        \
	X(49, LOAD_END, load_end_req, nothing, false)       \
	X(50, LOADING, load_end_req, nothing, false)        \
	X(51, EVICT, evict_req, nothing, false)             \
	X(52, LANDED, landed_req, nothing, false)           \
	X(53, RENEW, attr, number_rep, false)               \
	X(54, MAKE_ROOM, room_req, nothing, false)          \
	X(55, LOAD_HERE, load_here_req, nothing, false)     \
	X(56, NAMES_ROOM, nothing, nothing, false)          \
	X(59, CHECK_OBJECTS, nothing, nothing, false)       \
	X(60, HELLO, hello_req, hello_req, false)           \
	X(61, AWAITED, number_rep, nothing, false)          \
	X(62, KEEP, nothing, nothing, false)                \
	X(63, REMIND, nothing, nothing, false)              \
	X(64, SUSPEND, nothing, suspend_rep, false)         \
	X(65, RESTORE, restore_req, nothing, false)         \
	X(66, GETATTR_RECORDED, ino_req, attr_rep, false)   \
	X(67, WRITE_BACK, ino_req, nothing, false)          \
	X(68, SYNC_PATH, entry_req, entry_req, false)       \
	X(69, STAT, note_req, attr_rep, false)              \
	X(70, ASK_NOTE, ino_req, note_req, false)           \
	X(71, SETID, ino_req, nothing, false)               \
	X(72, FOLLOW_WAIT, deadlock_req, nothing, false)    \
	X(73, FOLLOW_HOLDERS, deadlock_req, nothing, false) \
	X(74, SHARED, ino_req, nothing, false)              \
	X(75, GREW, size_req, grew_rep, false)              \
	X(76, SIZE, size_req, nothing, false)               \
	X(77, APPEND_END, append_req, nothing, false)

#define OP_NUMBER(number, name, req, rep, bulk) OP_##name = (number),
enum op {
	OPERATIONS(OP_NUMBER) NR_OPS
};
#undef OP_NUMBER

#endif
