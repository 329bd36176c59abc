/* The store's data folder: where each inode's file lies, and how much room is used and left. For fibers. */
#ifndef STAGEFS_DATA_DISK_H
#define STAGEFS_DATA_DISK_H

#include "fs/base/util.h"
#include "fs/net/protocol.h"

/* Opens the folder below `store_fd`, and counts what it holds. */
int disk_open(int store_fd);
int disk_sync(void);

/* Returns a descriptor, or -ENOENT if the file is missing and `create` is not set. Waits. */
int disk_open_file(uint64_t ino, bool create);
/* Returns the first error, a missing file being none. `used_bytes[i]` is what was counted for it, or UNCOUNTED. */
#define UNCOUNTED UINT64_MAX
int disk_remove_files(const uint64_t *inos, const uint64_t *used_bytes, size_t count);

/* Notes that a file takes `now_bytes`, no longer `before_bytes`. */
void disk_count(uint64_t before_bytes, uint64_t now_bytes);
/* Sets aside room for a write that is about to start, if capacity and disk allow; disk_unreserve() follows it. */
bool disk_reserve(uint64_t bytes);
void disk_unreserve(uint64_t bytes);
uint64_t disk_block_bytes(void);
struct space disk_space(void);

#endif
