/* Loads chunks from the backing directory ahead of a sequential reader. vfs_load() is here too. */
#ifndef STAGEFS_CLIENT_BACKING_READAHEAD_H
#define STAGEFS_CLIENT_BACKING_READAHEAD_H

#include "fs/client/open_file.h"

/* Call it before each read that a process makes through the mount. Does not wait. */
void backing_readahead_follow(struct handle *handle, uint64_t offset, uint64_t len);

#endif
