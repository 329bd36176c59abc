/*
 * Keeps read() from returning the zeros with which the kernel pads pages beyond the end of a file.
 *
 * A cached read() takes all that lies below the kernel's size for data. So a read that ends early is answered only once
 * that size is no greater, and its pages are dropped before the size grows again. None of this applies to a file that
 * no handle reads through the cache.
 */
#ifndef STAGEFS_FUSE_PADDING_H
#define STAGEFS_FUSE_PADDING_H

#include "fs/client/kernel.h"

/* Only this one does not wait. The kernel has, or is about to get, padding from `end` on. */
void padding_add(struct handle *handle, uint64_t end);
/* Before the kernel is given `size`. False if new pages end before that too, so that the file has been truncated. */
bool padding_drop(uint64_t ino, uint64_t size);
/*
 * Before a read for the cache that met the file's end at `end` is answered. False if it must be done again first, after
 * which `tries` is one more.
 */
bool padding_admit(struct handle *handle, uint64_t end, unsigned int tries);

#endif
