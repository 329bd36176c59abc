/* Transfers between a path on the mount and its own place in the backing directory, whose names are the keeper's. */
#ifndef STAGEFS_STAGING_BACKED_H
#define STAGEFS_STAGING_BACKED_H

#include "staging/engine/share.h"

/* Sets ITEM_BACKED, once the sources are stamped. For a stage-out it waits for write-back, and stamps them again. */
void backed_mark(struct share *share, struct batch *batch);
/* For such an item whose target exists. Returns false if it is to be copied, which only an excluded file is. */
bool backed_judge(struct share *share, const struct batch *batch, struct item *item);

#endif
