/* Transfers between a path on the mount and its own place in the backing directory, whose names are the keeper's. */
#ifndef STAGEFS_STAGING_BACKED_H
#define STAGEFS_STAGING_BACKED_H

#include "staging/engine/share.h"

/* Sets ITEM_BACKED and ITEM_LEFT, once the sources are stamped. For a stage-out it waits for write-back, and stamps
 * them again. */
void backed_mark(struct share *share, struct batch *batch);
/* Once the targets are stamped: settles the items with ITEM_LEFT. */
void backed_judge(struct share *share, struct batch *batch);

#endif
