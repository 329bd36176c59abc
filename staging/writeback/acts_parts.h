/* What the files behind acts.h share. */
#ifndef STAGEFS_STAGING_WRITEBACK_ACTS_PARTS_H
#define STAGEFS_STAGING_WRITEBACK_ACTS_PARTS_H

#include "staging/writeback/acts.h"
#include "staging/writeback/outside.h"

#define ROW_MOST 64

/* The caller frees it. */
char *acts_path_at(const struct shadow *where);
/* Both append to the `*used` bytes of a lane's buffer, and give 0 or false if there is no room. */
uint32_t acts_put_path(char *buffer, size_t *used, const struct shadow *where);
bool acts_pack(char *buffer, size_t *used, const struct errand *errand, struct deed *deed);
int acts_run_deeds(struct worker_channel *channel, size_t count, size_t len, struct request *request);
/* Within a change of the database. */
void acts_follow(const struct act *act, const struct deed *deed);

#endif
