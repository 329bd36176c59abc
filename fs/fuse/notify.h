/* Has the kernel drop names, attributes and pages: the first three of struct kernel_hooks. */
#ifndef STAGEFS_FUSE_NOTIFY_H
#define STAGEFS_FUSE_NOTIFY_H

#include "fs/base/util.h"

/* A look needs the root's lock, which a create with O_TRUNC there holds while it truncates. */
#define NOTIFY_LOOK_NS (2 * NS_PER_S)

bool notify_drop_name(uint64_t dir, const char *name, int64_t deadline_ns);
/* The same under one of the directory's node ids: see alias.h. */
bool notify_drop_entry(uint64_t dir_id, const char *name, int64_t deadline_ns);
void notify_drop_name_soon(uint64_t dir, const char *name);
void notify_drop_attr(uint64_t ino);
bool notify_drop_pages(uint64_t ino, uint64_t offset, uint64_t len);
/* See isize.h. The second returns whether it was done in time. */
void notify_raise_size(uint64_t ino, uint64_t size);
bool notify_look_at(const char *path, int64_t deadline_ns, uint64_t *size);
/*
 * A look at a name that stands for the inode. It gives the size that the kernel then has, or 0 if the mount is out of
 * reach. Calls with the same `variant` of the name may wait for each other.
 */
bool notify_look_at_inode(uint64_t ino, unsigned int variant, int64_t deadline_ns, uint64_t *size);
/* The inode that such a name stands for, or 0. */
uint64_t notify_named_inode(uint64_t dir, const char *name);

/* Waits until no thread is in the kernel for one of these, or the deadline. */
void notify_wait_idle(int64_t deadline_ns);

#endif
