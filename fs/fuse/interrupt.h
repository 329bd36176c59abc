/*
 * Once the daemon has read a request, the kernel waits for its answer even if the caller is killed. So a request whose
 * caller is dying is abandoned: the kernel is answered early, and the handler runs to its end all the same. Handlers
 * need do nothing for this, bar expecting their own reply to fail.
 */
#ifndef STAGEFS_FUSE_INTERRUPT_H
#define STAGEFS_FUSE_INTERRUPT_H

#include "fs/base/list.h"
#include "fs/fuse/device.h"

struct interruptible {
	struct list link;
	const struct request_info *info;
	unsigned int looks;
	bool interrupted, abandoned;
};

/* For each request as it is read. Does not wait. */
void interrupt_add(struct interruptible *request, const struct request_info *info);
/* After its handler. */
void interrupt_remove(struct interruptible *request);

/*
 * The kernel no longer keeps what follows an abandoned request from overtaking it. So a release must wait for those
 * that use its handle, and a change for those that change its inode.
 */
bool interrupt_must_wait(const struct interruptible *request, bool for_flushes);
void interrupt_wait(const struct interruptible *request, bool for_flushes);

#endif
