/* A grace period, as in RCU, for the threads that may be using a file of the mount. */
#ifndef STAGEFS_FUSE_GRACE_H
#define STAGEFS_FUSE_GRACE_H

#include "fs/base/util.h"

/*
 * Waits until each of them that is ready to run has run, or has gone to sleep. None is then still within a
 * stretch of the kernel's code that is short and does not sleep. False if the deadline, by awake_ns(), comes first.
 */
bool grace_wait(uint64_t ino, int64_t deadline_ns);

#endif
