/* The records of the inodes whose home this node is. Nothing here waits. */
#ifndef STAGEFS_META_INODE_H
#define STAGEFS_META_INODE_H

#include "fs/base/util.h"
#include "fs/db/db.h"
#include "fs/proto/protocol.h"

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
};

/* Stored, up to the end of the name. */
struct inode {
	struct attr attr;
	int64_t mtime_set_ns; /* when mtime was last set: an earlier write that is reported later leaves it alone */
	uint16_t flags, disk;
	uint32_t name_len;
	char name[NAME_BYTES + 1]; /* in attr.parent, so that the file can be saved by name if that directory is lost */
};

static inline uint32_t inode_home_volume(const struct inode *inode)
{
	return volume_of(ino_home(inode->attr.ino), inode->disk);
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

/* When it was last renamed, by realtime_ns(). Stored in place of a saved version, and long ago if it is one. */
static inline int64_t dir_moved_ns(const struct attr *dir)
{
	return (int64_t)dir->saved_version;
}

/* Counts this start, and makes the root if it belongs here and is missing. */
int inode_start(void);
/* How often this store has been opened. */
uint32_t inode_incarnation(void);
/* When that last happened (realtime_ns), or 0 if the store is new. */
int64_t inode_reopened_ns(void);
/* A number that has never been used, or 0 with a full disk. */
uint64_t inode_next_number(void);

/* -ESTALE if there is none. */
int inode_get(uint64_t ino, struct inode *inode);
/* Reads the inode and begins a change of the database, which is open only on success. */
int inode_begin(uint64_t ino, struct inode *inode, enum db_need need);
/* Within a change of the database. */
void inode_put(const struct inode *inode);
/* A change of its own, which only rewrites a record. */
int inode_save(const struct inode *inode);
/* Within a change of the database: the record, and its extended attributes. */
void inode_delete(uint64_t ino);

/* If set, hears of every record that is put, and with NULL of every one that is deleted. Must not wait. */
extern void (*inode_watcher)(uint64_t ino, const struct attr *attr);

/* Notes a change of the content at `time_ns`, unless a later one is known. Returns whether the inode changed. */
bool inode_touch(struct inode *inode, int64_t time_ns);
uint64_t inode_count_unsaved(void);

#endif
