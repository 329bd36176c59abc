/* The records that a home stores, for all who read them: its own server, staging, and fsck. */
#ifndef STAGEFS_PROTO_RECORDS_H
#define STAGEFS_PROTO_RECORDS_H

#include <endian.h>
#include <sys/stat.h>

#include "fs/proto/types.h"

#define DIR_BYTES 4096
/* A symbolic link's target is kept as this extended attribute. */
#define XATTR_TARGET "stagefs.target"

enum {
	INODE_UNSETTLED = 1 << 0, /* owners may hold more than `size` and `used_bytes` say */
	INODE_CUTTING = 1 << 1,	  /* `size` is a truncation that some owners may not have carried out yet */
	INODE_AT_HOME = 1 << 2,	  /* all chunks are on home's `disk`, so there is no chunk map */
	INODE_UNSEEN = 1 << 3,	  /* since it was last settled, it could be written without a daemon's knowledge */
	INODE_BACKED = 1 << 4,	  /* the backing directory holds exactly this content */
	INODE_UNLISTED = 1 << 5,  /* a directory that may have more names in the backing directory */
	INODE_TORN = 1 << 6,	  /* it has been changed, and not closed in good order since */
	INODE_STOPPED = 1 << 7,	  /* it was changed and closed while the job's command was being stopped */
	INODE_CUT = 1 << 12,	  /* it has been shortened since the backing directory last held it */
	INODE_APPENDED = 1 << 13, /* all who have opened it for writing since then have used O_APPEND */
	INODE_SPLIT = 1 << 14,	  /* a directory whose entries lie with all nodes: see shard_of() */
	/* It still has the name that it records. Stores before format 4 do not say; a directory always has. */
	INODE_HAS_NAME = 1 << 15,
};

/* Stored, up to the end of the name. */
struct inode {
	struct attr attr;
	int64_t mtime_set_ns; /* when mtime was last set: an earlier write that is reported later leaves it alone */
	uint16_t flags, disk;
	uint32_t name_len;
	char name[NAME_BYTES + 1]; /* in attr.parent, so that the file can be saved by name if that directory is lost */
};

static inline bool inode_has_its_name(const struct inode *inode)
{
	return inode->name_len && (S_ISDIR(inode->attr.mode) || inode->flags & INODE_HAS_NAME);
}

static inline uint32_t inode_home_volume(const struct inode *inode)
{
	return volume_of(ino_node(inode->attr.ino), inode->disk);
}

/* Stored. The top bits of attr.saved_version may tell which copy it is. */
#define SAVED_VERSION ((1ULL << 40) - 1)
#define SAVED_FROM_IN (1ULL << 63)		     /* it is the original */
#define SAVED_COPY (~SAVED_VERSION & ~SAVED_FROM_IN) /* a hash of its path, or 0 */

/* Whether this version has a copy outside the job, as far as writers have told of their changes. */
static inline bool attr_is_saved(const struct attr *attr)
{
	return attr->version == (attr->saved_version & SAVED_VERSION);
}

/* Names that start so are the daemon's own: they are not listed, and setting one changes no time. */
#define XATTR_PRIVATE "stagefs."

/* Stored, with the name after it. */
struct entry {
	uint64_t ino;
	uint32_t type, unused;
};

/* The node that holds a split directory's entry. Hashes have 63 bits. */
static inline uint32_t shard_of(uint64_t hash, uint32_t nr_nodes)
{
	return (uint32_t)((hash >> 31) * nr_nodes >> 32);
}

/* The lowest hash in that node's range; for `nr_nodes`, one above the highest of all. */
static inline uint64_t shard_first(uint32_t node, uint32_t nr_nodes)
{
	return howmany((uint64_t)node << 32, nr_nodes) << 31;
}

/* Stored in the settings of every node, for a directory that is split or about to be. */
struct shard {
	uint64_t attempt;
	/* Since the split. The counts at home begin with the directory's version and subdirectories. */
	uint64_t nr_changes;
	int64_t changed_ns;
	int32_t subdirs;
	uint32_t is_final; /* the split is known to have been committed */
};

struct shard_key {
	char tag[8];
	uint64_t dir_be;
};

static inline struct shard_key shard_key(uint64_t dir)
{
	return (struct shard_key){ "shard", htobe64(dir) };
}

/* In `vacant`: it has no claim, but its object may still have data. See fs/meta/layout/disown.h. */
#define OWNER_STALE 2

/* A volume that has, or once had, a claim. Stored. */
struct owner {
	uint64_t length, used_bytes; /* of its object, when the file was last settled */
	uint32_t vacant;	     /* it has no claim and no data, only a record of the generation */
	uint32_t volume;
};

/* Objects lie in so many folders, each of which takes 4096 inodes of a home in a row. */
#define OBJECT_FOLDERS 256

static inline unsigned int object_folder(uint64_t ino)
{
	return ((ino >> 12) + ino_home(ino)) % OBJECT_FOLDERS;
}

/* What fsync has promised is kept as this extended attribute. */
#define XATTR_SYNCED "stagefs.synced"

/* Stored, up to the end of the name: the inode as it was last flushed. */
struct sync_mark {
	uint64_t size, parent;
	char name[NAME_BYTES + 1];
};

/* When it was last renamed, by realtime_ns(). Stored in place of a saved version, and long ago if it is one. */
static inline int64_t dir_moved_ns(const struct attr *dir)
{
	return (int64_t)dir->saved_version;
}

/* Of a copy of an outside file: whether a program may have given it another name since. */
static inline bool attr_was_renamed(const struct attr *attr)
{
	return S_ISDIR(attr->mode) ? dir_moved_ns(attr) > (int64_t)SAVED_VERSION : !attr->saved_version;
}

#endif
