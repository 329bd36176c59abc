/*
 * Once the daemon has read a request, the kernel waits for its answer even if the caller is killed. So a request whose
 * caller is dying is abandoned: the kernel is answered early, and the handler runs to its end all the same. Handlers
 * need do nothing for this, bar expecting their own reply to fail.
 */
#ifndef STAGEFS_FUSE_INTERRUPT_H
#define STAGEFS_FUSE_INTERRUPT_H

#include "fs/fuse/request.h"

/* For each request as it is read. Does not wait. */
void interrupt_add(struct fuse_request *request);
/* For an INTERRUPT, once all requests that were read before it have been added. Does not wait. */
void interrupt_note(uint64_t unique);
/* After its handler. */
void interrupt_remove(struct fuse_request *request);

/*
 * The kernel no longer keeps what follows an abandoned request from overtaking it. So a release must wait for those
 * that use its handle, and a change for those that change its inode.
 */
bool interrupt_must_wait(const struct fuse_request *request, bool for_flushes);
void interrupt_wait(const struct fuse_request *request, bool for_flushes);

#endif
