/* What the library keeps for one of the program's descriptors on the mount. */
#ifndef STAGEFS_PRELOAD_FILE_H
#define STAGEFS_PRELOAD_FILE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define FILE_NR_STORES 16 /* as many disks as a node may have */
#define FILE_NR_RUNS 64
#define NO_STORE (-1)

/* An answer of the daemon: bytes first to end - 1 are in a store file, or must go through the mount. */
struct run {
	uint64_t first, end;
	uint64_t known_bytes; /* a write that ends here or before needs no note */
	int64_t until_ns;     /* by this process's clock, or 0 */
	uint32_t epoch;
	uint16_t epoch_index;
	int16_t store; /* an index of file.stores, or NO_STORE */
	bool may_inflate;
};

/* For reading, or for writing. */
struct access {
	_Atomic bool allowed;
	_Atomic unsigned detours; /* calls sent to the mount without asking */
	unsigned nr_runs, victim;
	struct run runs[FILE_NR_RUNS]; /* no two overlap */
};

struct store {
	uint64_t dev, ino;
	_Atomic int fd;		 /* -1 once the program has taken the number */
	_Atomic uint64_t least;	 /* a length that it has had, and in the low bits the epoch of that */
	_Atomic int64_t used_ns; /* when we last began to write to it */
};

struct preload_file {
	/* descriptors.c */
	_Atomic bool taken;
	_Atomic int refs; /* one for the table, and one for each call under way */
	int fd;
	long flags;
	uint64_t dev, ino;
	/* grants.c. Only the thread that set `asking` changes what follows; `changes` is odd while it changes runs. */
	_Atomic bool asking;
	_Atomic unsigned changes;
	const _Atomic uint32_t *_Atomic epochs;
	uint32_t epoch_index, daemon;	   /* set before `epochs` */
	_Atomic uint32_t checked_epoch;	   /* in which the number was last seen to mean this file */
	_Atomic int64_t inflated_epoch;	   /* or -1 */
	struct grant_tally *_Atomic tally; /* set before the first run in a store */
	_Atomic int nr_stores;
	struct store stores[FILE_NR_STORES];
	/* For struct grant. They are only advice, so threads may race. */
	_Atomic uint64_t run_first, run_end, last_first, last_end;
	struct access access[2]; /* by "is it a write?" */
};

#endif
