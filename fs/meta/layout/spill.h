/* Moves a chunk whose owner is full to a node that has room. */
#ifndef STAGEFS_META_LAYOUT_SPILL_H
#define STAGEFS_META_LAYOUT_SPILL_H

#include "fs/meta/layout/size.h"

void spill_serve(void);

/* For the holder of the mutex. -ENOSPC if the file may not move, or no node has room for the chunk and `bytes` more. */
int spill_chunk(struct file *file, uint64_t chunk, uint64_t bytes);

#endif
