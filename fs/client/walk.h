/*
 * Tells why the kernel asks for a directory's attributes. It does so alike for stat() and to check a caller's rights on
 * the way through, which it repeats after each change there. Only stat() shows the times, and only those change.
 */
#ifndef STAGEFS_CLIENT_WALK_H
#define STAGEFS_CLIENT_WALK_H

#include <sys/types.h>

#include "fs/base/util.h"

/* Whether /proc proves that the thread's call will not show the times of `dir`. Waits. */
bool walk_needs_no_times(pid_t thread, uint64_t dir);

#endif
