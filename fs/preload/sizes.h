/* The library's part in keeping the kernel's size of a file, and the offset after an append, true. */
#ifndef STAGEFS_PRELOAD_SIZES_H
#define STAGEFS_PRELOAD_SIZES_H

#include <stdbool.h>

/* See fs/proto/grant.h. Returns whether the daemon has agreed. */
bool sizes_inflate(int fd);
/* Before a call that would show an inflated size, or before the descriptor goes to another process. */
void sizes_deflate(int fd);

/* Around a write with RWF_APPEND. The first returns whether the file is on the mount, and the second is due. */
bool sizes_begin_append(int fd);
void sizes_end_append(int fd, bool moved_offset);

/* For each read or write at the file's offset. */
void sizes_note_move(int fd, bool by_write);
/* After an lseek() that gave `result`. Returns the true one: another node's append may have overtaken ours. */
long sizes_sought(int fd, long distance, int whence, long result);

#endif
