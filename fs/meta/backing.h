/*
 * What the file system asks of a backing directory (--backing), which staging/writeback serves.
 *
 * A chunk that no store holds lies in the backing directory, and its extent has a volume for which volume_is_backing().
 * That volume names an edition of the file there: 0 for the one that was found, and one more for each that is written.
 * A later edition has the same bytes in such a chunk, so extents need no change when one replaces another.
 */
#ifndef STAGEFS_META_BACKING_H
#define STAGEFS_META_BACKING_H

#include "fs/meta/file.h"

/* Takes `len` bytes that belong at `offset`. May wait. */
typedef int backing_sink(void *arg, const void *data, size_t len, uint64_t offset);

struct backing_hooks {
	/*
	 * At the home of a directory with INODE_UNLISTED: brings in `name`, which has no entry, if it is there; or with
	 * NULL all names, and clears the flag. A name that is not there is no error. Waits.
	 */
	int (*import)(uint64_t dir, const char *name);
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
	/* At a file's home: whether write-back needs it to stand still just now, so that a new writer is to wait. */
	bool (*holds_up)(uint64_t ino);
	/* Whether --exclude keeps that path, from the mount's root, from being written back. */
	bool (*is_excluded)(const char *path, bool is_dir);

	/* Passes on the data in a range, but not the holes. After -EAGAIN what it passed is void: start over. Waits. */
	int (*read)(uint64_t ino, uint32_t edition, uint64_t offset, uint64_t len, backing_sink *sink, void *arg);
	/* As lseek() with SEEK_DATA or SEEK_HOLE, but gives FILE_MAX_BYTES if no data follows. Waits. */
	int64_t (*seek)(uint64_t ino, uint32_t edition, uint64_t offset, int whence);
};

/* NULL in a job without a backing directory. */
extern const struct backing_hooks *backing_hooks;

void backing_serve(void);

/* For the rest of fs/meta. Without a backing directory, these do nothing. */

/* Before `name` in `dir` is said to be missing; with NULL, before `dir` is listed or said to be empty. Waits. */
int backing_import(uint64_t dir, const char *name);
/* Within a change. */
void backing_note_entry(uint64_t dir, const char *name);
void backing_note_inode(uint64_t ino);
/* When the last node that had the file open for writing has closed it. */
void backing_note_closed(uint64_t ino);
/* How much of the file lies in the backing directory alone, in whole chunks. */
uint64_t backing_bytes(const struct inode *inode);
/* Whether `offset` is within a chunk that lies there, and not at its start. */
bool backing_splits(const struct inode *inode, uint64_t offset);
/* Before an open: attributes and cached data must be of the file that the rest will come from. Waits. */
void backing_before_open(uint64_t ino);
/* Before an open for writing. -EINPROGRESS: its node is to ask again in a moment, and to serve readers meanwhile. */
int backing_admit_writer(uint64_t ino);
/* Waits for the same reason. */
void backing_before_truncate(uint64_t ino);

/* For staging/writeback. */

/* Within a change: gives a new regular file, which the caller puts, all its content in edition 0. */
void backing_fill(struct inode *inode);

/* These call the file's home, and wait. */

/*
 * The backing directory holds `version` under the file's name now. If that is still its version, and it has no writer,
 * it becomes INODE_BACKED, and its chunks may be evicted; else -EBUSY.
 */
int backing_landed(uint64_t ino, uint64_t version);

/*
 * Has an INODE_BACKED file show what someone else has put in its place: drops what is cached, and takes size,
 * used_bytes, mode and times from `attr`, whose version it sets. -EBUSY if the file has changed here, or those who
 * have it open may have read some of it.
 */
int backing_renew(uint64_t ino, struct attr *attr);

#endif
