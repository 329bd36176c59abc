/* Has the kernel drop names, attributes and pages: the first three of struct kernel_hooks. */
#ifndef STAGEFS_FUSE_NOTIFY_H
#define STAGEFS_FUSE_NOTIFY_H

#include "fs/base/util.h"

bool notify_drop_name(uint64_t dir, const char *name, int64_t deadline_ns);
void notify_drop_name_soon(uint64_t dir, const char *name);
void notify_drop_attr(uint64_t ino);
bool notify_drop_pages(uint64_t ino, uint64_t offset, uint64_t len);
/* See isize.h. The second returns whether it was done in time. */
void notify_raise_size(uint64_t ino, uint64_t size, bool has_pages);
bool notify_look_at(const char *path);

/* Waits until no thread is in the kernel for one of these, or the deadline. */
void notify_wait_idle(int64_t deadline_ns);

#endif
