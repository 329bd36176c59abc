/* What each step of a change of names requires and does, at the node that holds its record. Nothing here waits. */
#ifndef STAGEFS_META_NAMES_STEP_H
#define STAGEFS_META_NAMES_STEP_H

#include "fs/proto/names.h"

/* Whether the step can be taken now. -ESTALE: the entry is no longer what the coordinator found. */
int step_check(const struct step *step);

/* These three work within a change of the database. A new inode exists from before its name is decided. */
void step_prepare(const struct newborn *newborn);
void step_undo(const struct step *step);
void step_apply(const struct step *step, const struct txn_req *req);
/* After the change that applied it is committed. */
void step_applied(const struct step *step);

#endif
