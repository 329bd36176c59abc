/*
 * Home's side of loading chunks from the backing directory. One node at a time may load a chunk, so it is read once
 * for the whole job. A load begins under the file's mutex but ends without it, and nobody waits for one with the mutex.
 */
#ifndef STAGEFS_META_LAYOUT_LOAD_H
#define STAGEFS_META_LAYOUT_LOAD_H

#include "fs/meta/file.h"

#define MAX_LOAD_CHUNKS 4

void load_serve(void);
/* The first chunk from `first` on that is being loaded, or FILE_MAX_CHUNKS. */
uint64_t load_next_busy(const struct file *file, uint64_t first);
/* What the file's loads are reading is out of date: none of them will count. */
void load_void_all(struct file *file);

#endif
