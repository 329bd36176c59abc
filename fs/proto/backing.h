/*
 * What the file system asks of a backing directory (--backing), which staging/writeback serves.
 *
 * A chunk that no store holds lies in the backing directory, and its extent has a volume for which volume_is_backing().
 * That volume names a revision of the file there: 0 for the one that was found, and one more for each that is written.
 * A later revision has the same bytes in such a chunk, so extents need no change when one replaces another.
 */
#ifndef STAGEFS_PROTO_BACKING_H
#define STAGEFS_PROTO_BACKING_H

#include <sys/stat.h>

#include "fs/proto/types.h"

/* Takes `len` bytes that belong at `offset`. May wait. */
typedef int backing_sink(void *arg, const void *data, size_t len, uint64_t offset);

enum use_kind {
	USE_FILE, /* anything but a directory */
	USE_DIR,
	USE_ABSENT,  /* `name` was missed in `dir` */
	USE_LISTING, /* of `dir` */
	NR_USES,
};

/* What a program has asked the mount about. */
struct backing_use {
	enum use_kind kind;
	uint64_t dir, ino;
	const char *name; /* or "" */
};

static inline struct backing_use backing_use_of(const struct attr *attr)
{
	return (struct backing_use){ S_ISDIR(attr->mode) ? USE_DIR : USE_FILE, attr->parent, attr->ino, "" };
}

struct backing_hooks {
	/*
	 * At the home of a directory with INODE_UNLISTED: brings in `name`, which has no entry, if it is there; or with
	 * NULL all names, and clears the flag. A name that is not there is no error. Waits.
	 */
	int (*import)(uint64_t dir, const char *name);
	/* There too: brings in all names unless they are many. Returns whether it has. Waits. */
	bool (*list_if_small)(uint64_t dir);
	/* Both within the change of the database that alters the entry, or the inode whose home this is. */
	void (*note_entry)(uint64_t dir, const char *name);
	void (*note_inode)(uint64_t ino);
	/*
	 * A writer has found no room. Returns 0 when writing back has got further, so that something may have become
	 * free to evict; -ENOSPC if nothing is left that could be written back. `sweeps` rises each time that every
	 * node's files have had their turn for a writer's sake. Waits.
	 */
	int (*hurry)(uint64_t *sweeps);
	/* Looks whether someone else has changed the file there, and if so tries backing_renew(). Waits. */
	int (*recheck)(uint64_t ino);
	/*
	 * Now and then has the mount take in what someone else has changed there. Returns whether it has waited for
	 * that, so that what the caller has found is to be found again.
	 */
	bool (*use)(const struct backing_use *use);
	/* At a file's home: whether write-back needs it to stand still just now, so that a new writer is to wait. */
	bool (*holds_up)(uint64_t ino);
	/* Whether --exclude keeps that path, from the mount's root, from being written back. */
	bool (*is_excluded)(const char *path, bool is_dir);

	/* Passes on the data in a range, but not the holes. After -EAGAIN what it passed is void: start over. Waits. */
	int (*read)(uint64_t ino, uint32_t revision, uint64_t offset, uint64_t len, backing_sink *sink, void *arg);
	/* As lseek() with SEEK_DATA or SEEK_HOLE, but gives FILE_MAX_BYTES if no data follows. Waits. */
	int64_t (*seek)(uint64_t ino, uint32_t revision, uint64_t offset, int whence);
};

/* All that the file system knows of --backing. NULL in a job without it. */
extern const struct backing_hooks *backing_hooks;

static inline bool has_backing(void)
{
	return job.backing_path;
}

/* Within a change. Without a backing directory, these do nothing. */
void backing_note_entry(uint64_t dir, const char *name);
void backing_note_inode(uint64_t ino);

/* The hook `use`, for the mount. Without a backing directory, these return false. */
bool backing_use_inode(const struct attr *attr);
bool backing_use_absent(uint64_t dir, const char *name);
bool backing_use_listing(uint64_t dir);

/* For write-back. These call the file's home, and wait. */

/*
 * The backing directory holds `version` under the file's name now. If that is still its version, and it has no writer,
 * it becomes INODE_BACKED, and its chunks may be evicted; else -EBUSY.
 */
int backing_committed(uint64_t ino, uint64_t version);

enum renewal {
	RENEW_UNREAD,	     /* -EBUSY if those who have it open may have read some of it */
	RENEW_UNDER_READERS, /* they go on with the new content */
	RENEW_ATTRS,	     /* the content is the same, and stays */
};

/*
 * Has an INODE_BACKED file show what someone else has put in its place: drops what is cached, and takes size,
 * used_bytes, mode and times from `attr`, whose version it sets. -EBUSY if the file has changed here.
 */
int backing_renew(uint64_t ino, struct attr *attr, enum renewal how);

#endif
