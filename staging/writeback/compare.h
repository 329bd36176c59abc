/*
 * Compares a file on the mount with one in the backing directory, by the sums of their chunks. The nodes that hold the
 * mount's chunks sum them. The other file is read, unless the flusher remembers its sums. All of it is for node 0.
 */
#ifndef STAGEFS_STAGING_WRITEBACK_COMPARE_H
#define STAGEFS_STAGING_WRITEBACK_COMPARE_H

#include "staging/writeback/backing_index.h"

/* A revision's file, as it was just found. */
struct outside_file {
	uint64_t ino;
	uint32_t revision;
	const char *path;
	struct stamp stamp;
	bool is_as_recorded; /* so remembered sums hold; else it may go on growing */
};

/* Runs one NSOP_READ or NSOP_WRITE with `op->data_len` bytes at `data`, at most a chunk. Waits. */
int outside_run(const struct outside_file *file, struct nsop *op, char *data);

/* The sum of the first `len` bytes of a chunk. Waits. */
int outside_sum(const struct outside_file *file, uint64_t chunk, size_t len, uint64_t *sum);

/*
 * The first chunk from `first` on that differs within the first `size` bytes; or chunks_for(size), or -errno. A chunk
 * that only the backing directory holds cannot differ. Without `reads`, data whose sum is unknown there does. Waits.
 */
int64_t compare_from(const struct outside_file *file, uint64_t first, uint64_t size, bool reads);
/* Whether the file still starts with what the stores hold of the mount's first `size` bytes. 1, 0 or -errno. */
int compare_start(const struct outside_file *file, uint64_t size);
/* The same for the last chunk of those that the stores hold. 0 if they hold none. */
int compare_last_stored(const struct outside_file *file, uint64_t size);

/* Notes the sum of a revision's chunk, which ends at the chunk's end or the file's. An even one says: unknown. */
void sums_remember(uint64_t ino, uint32_t revision, uint64_t chunk, uint64_t sum);
void sums_forget(uint64_t ino);

#endif
