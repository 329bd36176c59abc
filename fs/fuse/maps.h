/*
 * A process's shared mappings of the mount that it can write to, and reads whose buffer lies in one.
 *
 * The kernel pins such a buffer's pages, and drops them all the same at any open() or mmap() of their file. Our reply
 * would then fill pages that belong to no file. So the daemon writes those bytes to the mapped file itself.
 */
#ifndef STAGEFS_FUSE_MAPS_H
#define STAGEFS_FUSE_MAPS_H

#include "fs/client/kernel.h"

struct mapped {
	uint64_t start, end; /* addresses */
	uint64_t ino, offset;
};

/* Returns an array that the caller frees. Both wait. */
struct mapped *maps_list(pid_t pid, size_t *count);
/* Before a thread's read of `ino` at `offset`, on a descriptor with these flags, is answered with `data`. */
int maps_take_read(pid_t thread, int flags, uint64_t ino, const struct loan *data, uint64_t offset);

#endif
