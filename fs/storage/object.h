/*
 * An object is what one disk holds of a file: a sparse store file with that disk's chunks at their own offsets, made at
 * the first write.
 */
#ifndef STAGEFS_STORAGE_OBJECT_H
#define STAGEFS_STORAGE_OBJECT_H

#include "fs/base/table.h"
#include "fs/loop/loop.h"
#include "fs/proto/messages.h"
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
	bool has_end_mark;	 /* see disk_mark_end() */
	bool is_stray;		 /* see strays.h: none of its chunks may move */
	bool is_locked_by_stray; /* see revoke.h */
	bool doubted;		 /* the generation could not be read */
	uint32_t generation;	 /* requests of an older one are refused */
	uint64_t used_bytes;
	uint64_t written_bytes; /* by the daemon, since it took the object up */
	struct spans granted;	/* the chunks that processes hold grants on */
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

/* Begin and end I/O that may overlap other such I/O. -ESTALE for an old generation. */
int object_share(struct object *object, uint32_t generation);
void object_unshare(struct object *object);
void object_lock(struct object *object);
void object_unlock(struct object *object);

/* Refuses older generations from now on, through restarts too. */
int object_fence(struct object *object, uint32_t generation);

#endif
