/* fcntl and flock locks, at their file's home. A waiter is a parked fiber, so any number can wait. */
#ifndef STAGEFS_META_COHERENCE_LOCK_H
#define STAGEFS_META_COHERENCE_LOCK_H

#include "fs/base/util.h"
#include "fs/proto/protocol.h"

void lock_serve(void);

/* For a node's session. Neither waits. */
void lock_end_waits(uint32_t node);
/* Puts the locks among `rows` in place of all that the node holds. Returns whether each was free. */
bool lock_restore(uint32_t node, const struct holding *rows, size_t count);

#endif
