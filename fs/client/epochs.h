/*
 * The counters in shared memory by which the preload library learns that its grants have ended: see fs/proto/grant.h.
 */
#ifndef STAGEFS_CLIENT_EPOCHS_H
#define STAGEFS_CLIENT_EPOCHS_H

#include "fs/base/util.h"
#include "fs/proto/grant.h"

/* Has this node's processes ask again for their grants on the file. Does not wait. */
void grant_revoke(uint64_t ino);
/* Fills in the file's present epoch, and where to watch it. Returns false if there can be none. */
bool epochs_describe(uint64_t ino, struct grant *grant);

#endif
