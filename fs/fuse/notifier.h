/*
 * The process that tells the kernel to drop names and pages, and corrects its sizes.
 *
 * Such a call can block, unkillably, on a lock whose holder waits for the daemon. In a thread of a daemon that is then
 * killed, it would keep /dev/fuse open, and so the holder waiting, for ever. This process has a connection of its own
 * to the mount. When the daemon has gone it refuses requests until its calls have returned, and then ends.
 * It also runs watchdog.h.
 */
#ifndef STAGEFS_FUSE_NOTIFIER_H
#define STAGEFS_FUSE_NOTIFIER_H

#include <linux/limits.h>

#include "fs/proto/protocol.h"

/* How many calls it makes at once. */
#define NOTIFIER_THREADS 16

enum invalidation_kind {
	DROP_PAGES,
	DROP_NAME,
	RAISE_SIZE, /* to `len` */
	LOOK_AT,    /* stat() of the path in `name`; `len` becomes the size */
};

struct invalidation {
	uint64_t id; /* set by notifier_send() */
	uint64_t ino, offset, len;
	enum invalidation_kind kind;
	int err; /* what came of RAISE_SIZE */
	char name[PATH_MAX];
};

/* Does nothing the second time. */
void notifier_start(void);
/* Waits until the kernel has done it. Starts the process at first; if that cannot be had, a thread does the work. */
void notifier_send(struct invalidation *what);
void notifier_stop(void);

/* `stagefsd` with this word alone is a mount's helper process, and runs the function. */
#define MOUNT_NOTIFIER_FLAG "--notifier"
int mount_notifier_main(void);

#endif
