/*
 * A disk's object of a file: one sparse store file with that disk's chunks at their own offsets, made at the first
 * write. This file keeps objects open while they are in use, and some for a while after.
 */
#ifndef STAGEFS_STORAGE_OBJECT_H
#define STAGEFS_STORAGE_OBJECT_H

#include "fs/base/table.h"
#include "fs/loop/loop.h"
#include "fs/proto/protocol.h"
#include "fs/storage/spans.h"

struct object {
	struct table_link by_ino;
	struct list idle_link;	    /* while it has no reference */
	struct list uncounted_link; /* while used_bytes may be behind */
	uint64_t ino;
	uint32_t disk;
	unsigned int refs, nr_holds;
	int fd;	       /* -1 while there is no store file */
	int write_err; /* why `fd` is for reading only, or 0 */
	bool looked_for;
	bool is_stray;		 /* see strays.h: none of its chunks may move */
	bool is_locked_by_stray; /* see revoke.h */
	bool doubted;		 /* the generation could not be read */
	uint32_t generation;	 /* requests of an older one are refused */
	uint64_t used_bytes;
	struct spans granted; /* the chunks that processes hold grants on */
	/* Reads and writes run side by side. Whatever must not overlap them takes the mutex and waits for them to end.
	 */
	struct mutex mutex;
	unsigned int nr_sharing;
	struct waitq unshared;
	struct group_commit flushes;
	int64_t next_check_ns;	  /* for failed writes */
	unsigned int nr_changing; /* these two are tamper.h's */
	bool is_resizing;
};

/* If set, object_get() asks it first, and fails unless the inode's objects are known to have their lengths. May wait.
 */
extern int (*part_vouch)(uint64_t ino);

/* The caller puts the object. Without `create`, its fd may be -1, or for reading only. Waits. */
int object_get(uint64_t ino, uint32_t disk, bool create, struct object **result);
void object_put(struct object *object);
/* For an object that was got without `create`: returns the disk's error if it cannot be written. Waits. */
int object_make_writable(struct object *object);
/* As object_get(), but neither looks for the store file nor waits. */
struct object *object_take(uint64_t ino, uint32_t disk);
bool object_is_locked_by_stray(uint64_t ino, uint32_t disk);
/* As spans_find() on the granted chunks. Does not wait. */
struct span object_find_granted(uint64_t ino, uint32_t disk, struct span range);
/* As object_get() and object_put(), for as long as someone uses the store file behind the daemon's back. */
int object_hold(uint64_t ino, uint32_t disk, struct object **object);
void object_unhold(struct object *object);
/* object_hold() for what is only a faster way: -EMFILE long before the daemon runs out of descriptors. */
int object_lend(uint64_t ino, uint32_t disk, struct object **object);

/* Begin and end I/O that may overlap other such I/O. -ESTALE for an old generation. */
int object_share(struct object *object, uint32_t generation);
void object_unshare(struct object *object);
void object_lock(struct object *object);
void object_unlock(struct object *object);

/* Looks at the store file, and counts the space that it takes. */
int object_stat(struct object *object, struct object_rep *rep);
/* Returns -EIO if a process that has the store file open might get wrong bytes from it. */
int object_check(struct object *object);
/* Looks at each of the inode's store files that is open, and returns -EIO if one that is held is lost. */
int object_check_all(uint64_t ino);
/* After a write: counts its space, at once if the node has a capacity and else when someone asks. */
void object_changed(struct object *object);
void object_count_all(void);

/* Refuses older generations from now on, through restarts too. */
int object_fence(struct object *object, uint32_t generation);
/* For the holder of its lock: gives an empty object's store file back to the disk, unless someone else uses it. */
void object_discard(struct object *object);

int object_drop(uint32_t disk, const uint64_t *inos, size_t count);

#endif
