/* Buffers for file data. Large ones are reused while there is traffic, and go back to the system when it ends. */
#ifndef STAGEFS_LOOP_BUFFER_H
#define STAGEFS_LOOP_BUFFER_H

#include "fs/base/util.h"

/* A chunk and the headers before it. */
#define BUFFER_POOLED_BYTES (MIB + 64 * KIB)

/* Under the node lock. `bytes` must be the same in both calls. */
void *buffer_get(size_t bytes);
void buffer_put(void *buffer, size_t bytes);
/* The memory that such a buffer may take. */
size_t buffer_memory(size_t bytes);

#endif
