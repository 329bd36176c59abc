/* Loads chunks from the backing directory ahead of a sequential reader. vfs_load() is here too. */
#ifndef STAGEFS_CLIENT_BACKING_READAHEAD_H
#define STAGEFS_CLIENT_BACKING_READAHEAD_H

#include "fs/base/util.h"

struct handle;

/* Part of a handle. Zeroed, it is ready for use. */
struct backing_readahead {
	uint64_t next_offset;
	uint64_t run_first, end; /* chunks: where the unbroken run of reads began, and how far loads were started */
};

/* Call it before each read that a process makes through the mount. Does not wait. */
void backing_readahead_follow(struct handle *handle, uint64_t offset, uint64_t len);

#endif
