/*
 * The kernel dates a write to a store file by a clock that is up to two ticks behind ours. Writes by passthrough or a
 * grant have no other date, and so would seem older than changes that came before them. Under the node lock.
 */
#ifndef STAGEFS_BASE_FILETIME_H
#define STAGEFS_BASE_FILETIME_H

#include "fs/base/util.h"

/* After we have dated a change: from Linux 6.13 on, no later write on this host is then dated before it. */
void filetime_catch_up(int64_t time_ns);
/* The date for the write that gave a store file this time. On older kernels, the latest that it can have been. */
int64_t filetime_of_write(int64_t mtime_ns);

#endif
