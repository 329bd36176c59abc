/*
 * Staging, as the daemon's main and its other commands see it. All run in a fiber.
 *
 * Node 0 keeps the job's transfers, but another node keeps those that began while it was lost: ask all for the lists.
 */
#ifndef STAGEFS_STAGING_TRANSFER_STAGING_H
#define STAGEFS_STAGING_TRANSFER_STAGING_H

#include "fs/control/json.h"
#include "staging/common/filter.h"

/* After fs_init(), before rpc_start(). Transfers that the store shows as running were killed, and are queued again. */
void staging_init(void);
/* Lets those run, once the job is up. Does not wait. */
void staging_begin(void);

/* Returns 0 once no transfer kept here is running or queued, or -ETIMEDOUT at the deadline (clock.h). */
int staging_wait_idle(int64_t deadline_ns);

/* Cancels what runs, refuses new transfers, and ends the worker process, in bounded time. Other nodes still serve. */
void staging_stop(void);

/*
 * A new array of the transfers that run, or that have ended and were not yet waited for. Each is an object with at
 * least "id", "direction", "state", "files", "bytes", "total_files", "total_bytes", and "line": all that in words.
 */
json_t *staging_transfers(void);
/* A new object that sums up all transfers: "count", "unfinished", "files", "bytes", and "latest", a list as above. */
json_t *staging_history(void);

/* A new array of lines (json_bytes), one for each stage-out that has failed and was not made good since. */
json_t *staging_failed_outs(void);

/*
 * Finds the files and symbolic links that have no copy outside, are not `scratch`, and were not left out by the
 * patterns of a stage-out kept here. Returns a new object: their "count"; how many of those are "unreadable" and so
 * only in doubt; and the first few "names". With `marks`, all else is marked as saved, for a transfer that is
 * "unsaved_only".
 */
json_t *staging_unsaved(const struct filter *scratch, bool marks);

#endif
