/* Transfers between a path on the mount and its own place in the backing directory, where only write-back makes names.
 */
#ifndef STAGEFS_STAGING_COPY_BACKED_H
#define STAGEFS_STAGING_COPY_BACKED_H

#include "staging/copy/mover.h"

/*
 * Before a stage-out to any place in the backing directory, by whatever path: waits for write-back of that place. A
 * later rename or removal would take the copy along. If that fails, the stage-out may be what saves the files, so it
 * goes on.
 */
void backed_clear_way(const char *target);
/* Sets ITEM_BACKED and ITEM_LEFT, once the sources are stamped. For a stage-out it waits for write-back, and stamps
 * them again. */
void backed_mark(struct mover *mover, struct batch *batch);
/* Once the targets are stamped: settles the items with ITEM_LEFT. */
void backed_judge(struct mover *mover, struct batch *batch);

#endif
