/* The keeper's fiber, on node 0: decides when a round (round.h) runs, and answers those who wait for one. */
#ifndef STAGEFS_STAGING_WRITEBACK_KEEPER_H
#define STAGEFS_STAGING_WRITEBACK_KEEPER_H

#include "staging/common/filter.h"
#include "staging/writeback/demand.h"

/* `filter` stays in use. */
void keeper_start(const struct filter *filter);
void keeper_stop(void);
void keeper_nudge(void);

void keeper_submit(struct demand *demand);
/* Waits a little, and returns whether it has ended. */
bool keeper_await(struct demand *demand, int64_t deadline_ns);
/* Whether it has ended or not. */
void keeper_withdraw(struct demand *demand);

/* The hook `hurry`. */
int keeper_hurry(void);
/* Adds "errors", "error_count", "waiting", "waiting_count", "written_bytes" and "written_files". */
void keeper_report(json_t *status);

#endif
