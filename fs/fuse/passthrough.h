/* What the daemon can still learn of, and do to, files in passthrough, whose use it does not see. */
#ifndef STAGEFS_FUSE_PASSTHROUGH_H
#define STAGEFS_FUSE_PASSTHROUGH_H

#include "fs/fuse/device.h"

/* Whether the process has a shared mapping of the file that it can write to; if so, from which byte to which. */
bool passthrough_find_mapping(pid_t pid, uint64_t ino, uint64_t *first, uint64_t *last);

/*
 * Returns whether every descriptor that is open on the file now gives EIO. The notifier looks up a name in the root
 * that is in no listing, and is told that the inode has become a socket: the kernel then gives up the one that it has.
 */
bool passthrough_revoke(uint64_t ino);
/* Answers a lookup of such a name, or returns false. Only this does not wait. */
bool passthrough_answer_lookup(uint64_t unique, uint64_t dir, const char *name);

#endif
