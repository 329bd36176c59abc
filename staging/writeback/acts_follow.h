/* Has the shadow tree follow what a deed has done, and reports the conflicts that it met. */
#ifndef STAGEFS_STAGING_WRITEBACK_ACTS_FOLLOW_H
#define STAGEFS_STAGING_WRITEBACK_ACTS_FOLLOW_H

#include "staging/writeback/acts_pack.h"

/* Within a change of the database. */
void acts_follow(const struct act *act, const struct deed *deed);

#endif
