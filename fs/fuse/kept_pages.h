/*
 * The pages that the kernel keeps of a file, from one open to the next.
 *
 * Nothing is recalled while the file is closed. The kernel's inode remembers the version that its pages had at least,
 * and an open that finds another drops them first. While the file is open, fs/meta/coherence/pages.h keeps them true.
 */
#ifndef STAGEFS_FUSE_KEPT_PAGES_H
#define STAGEFS_FUSE_KEPT_PAGES_H

#include "fs/client/kernel.h"

/* Only the second waits. */

/* What the kernel may have from earlier opens. */
struct kept_pages kept_pages_of(uint64_t ino);
/* Before each open is answered, one at a time for a file. Returns whether the kernel may keep what it has. */
bool kept_pages_open(struct handle *handle);
/* After that has said so: whether read() should go through the cache. */
bool kept_pages_will_pay(const struct handle *handle);
void kept_pages_count_read(uint64_t ino, size_t len);
/* Before the kernel's cache is given pages. */
void kept_pages_fill(uint64_t ino);
void kept_pages_release(const struct handle *handle);

#endif
