/*
 * Drops the pages of open files when the daemon cannot, because it is stopped or dead.
 *
 * Mappings, splice and sendfile use cached pages without a look at any timeout, and a writer waits for a silent node
 * only until its session has ended. So the daemon lists each such file, with that time, in memory that it shares with
 * the notifier (notifier.h). It sets a timer of the notifier's to the earliest, and keeps putting it off.
 */
#ifndef STAGEFS_FUSE_WATCHDOG_H
#define STAGEFS_FUSE_WATCHDOG_H

#include "fs/base/util.h"

struct watchdog_fds {
	int list, timer;
};

/* The daemon's side. Nothing here waits. */

/* Call once. The descriptors are for the notifier. Returns 0 or -errno. */
int watchdog_start(struct watchdog_fds *fds);
/* Before the kernel is given pages of an open file, or told to keep them. `*place` is 0 at first. */
void watchdog_add(uint32_t *place, uint64_t ino);
void watchdog_remove(uint32_t *place);

/* The notifier's side. */

void watchdog_adopt(int list_fd);
/* Begins to drop the pages of the files whose time ends by then. */
void watchdog_drop(int64_t by_ns);
/* Call every few milliseconds for as long as it returns true. */
bool watchdog_tend(void);

#endif
