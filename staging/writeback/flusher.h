/* The flusher's fiber, on node 0: decides when a pass (pass.h) runs, and answers those who wait for one. */
#ifndef STAGEFS_STAGING_WRITEBACK_FLUSHER_H
#define STAGEFS_STAGING_WRITEBACK_FLUSHER_H

#include "staging/common/filter.h"
#include "staging/writeback/flush_request.h"

/* `filter` stays in use. */
void flusher_start(const struct filter *filter);
void flusher_stop(void);
void flusher_wake(void);

void flusher_submit(struct flush_request *request);
/* Waits a little, and returns whether it has ended. */
bool flusher_await(struct flush_request *request, int64_t deadline_ns);
/* Whether it has ended or not. */
void flusher_withdraw(struct flush_request *request);

/* The hook `hurry`. */
int flusher_hurry(void);
/* Adds "errors", "error_count", "waiting", "waiting_count", "written_bytes" and "written_files". */
void flusher_report(json_t *status);

#endif
