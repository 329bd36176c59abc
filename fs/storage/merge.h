/* Writing to a store file only those bytes that differ from their twin (twins.h). Needs no node lock. */
#ifndef STAGEFS_STORAGE_MERGE_H
#define STAGEFS_STORAGE_MERGE_H

#include <sys/types.h>

#include "fs/base/util.h"

/*
 * `data` has `len` new bytes, of which the last has changed, and then their twin. Unless `unseen_writers`, nobody else
 * may write to the file meanwhile. Returns `len`, or -1 with errno set.
 */
ssize_t merge_write(int fd, const char *data, size_t len, uint64_t offset, bool unseen_writers);

#endif
