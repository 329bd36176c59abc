/*
 * Sets the size that the kernel keeps for a file, its i_size: the last two of struct kernel_hooks.
 *
 * A notification can only raise it. To lower it, the kernel must be made to ask: the notifier calls stat() on a name in
 * the root that is in no listing, and stands for the inode.
 */
#ifndef STAGEFS_FUSE_ISIZE_H
#define STAGEFS_FUSE_ISIZE_H

#include "fs/client/kernel.h"

void isize_raise(uint64_t ino, uint64_t size);
void isize_refresh(uint64_t ino);

/* Before the reply to an OPEN: the file may have changed since the kernel looked at it. Waits, unless O_TRUNC. */
void isize_opened(const struct handle *handle, int flags);
/* The kernel has been told of this size, or takes it from the reply to a write. Does not wait. */
void isize_reached(uint64_t ino, uint64_t size);
/* Answers the preload library's fallocate(): see fs/proto/grant.h. */
int isize_inflate(struct handle *handle);
/*
 * Before a read for the page cache is answered with `len` bytes. The kernel takes the end of a short one for the end of
 * the file, so one that starts beyond that must fail. Returns `len` or -errno.
 */
ssize_t isize_check_fill(struct handle *handle, uint64_t offset, ssize_t len);

#endif
