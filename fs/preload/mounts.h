/* Tells files on a StageFS mount from all others, without a request to any file system. */
#ifndef STAGEFS_PRELOAD_MOUNTS_H
#define STAGEFS_PRELOAD_MOUNTS_H

#include <stdint.h>

/* For a regular file on a mount, its size as the kernel last heard it; otherwise -1. */
int64_t mounts_file_size(int fd);

#endif
