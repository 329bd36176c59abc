/*
 * A file on the mount counts as saved only while its copy is there. When a stage-out of another file replaces that
 * copy, or pushes it out as an older NAME.prev, the file becomes unsaved again.
 */
#ifndef STAGEFS_STAGING_COPY_DISPLACED_H
#define STAGEFS_STAGING_COPY_DISPLACED_H

#include "staging/common/batch.h"

void displaced_init(void);
/* Before the renames, for the items with ITEM_DROP_PREV. If it cannot be recorded, their NAME.prev is kept. */
void displaced_before_commit(struct batch *batch);
/* After the renames, and before the sync state gets the new copies. */
int displaced_after_commit(const struct batch *batch);

#endif
