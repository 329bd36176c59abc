/*
 * The mount as a write-back cache of job.backing_path, as the daemon's main sees it. All of these run in a fiber, and
 * in a job without a backing directory they do nothing and succeed.
 *
 * Node 0 is the flusher: it alone changes names in the backing directory. pass.h has the design.
 */
#ifndef STAGEFS_STAGING_WRITEBACK_BACKING_H
#define STAGEFS_STAGING_WRITEBACK_BACKING_H

#include "fs/base/util.h"
#include "fs/control/json.h"

/* On every node, after fs_init() and staging_init(), before rpc_start(). The patterns are copied. */
int backing_start(char *const *excludes, size_t nr_excludes, struct reason *why);

/* On every node, after rpc_start() and before the mount. Readies a new job's root; goes on with what was left. */
int backing_recover(struct reason *why);

/*
 * At node 0, for `down`, when no mount is left but all nodes still serve: writes everything back. Returns 0 when the
 * stores hold nothing that the backing directory lacks, excluded names aside; -EIO if something could not be written;
 * or -ECANCELED once `abandoned`, which may be NULL, has returned true. Appends lines for the user (json_bytes) to both
 * arrays; conflicts are warnings. It may be called again.
 */
int backing_drain(bool (*abandoned)(void *arg), void *arg, json_t *failures, json_t *warnings);

/*
 * At node 0, after backing_drain(), if the stores are going to be removed: removes what is kept under hidden names for
 * their sake, and makes the modes exact. Returns as that does. It may start `warnings` afresh, with those of the drain.
 */
int backing_tidy(bool (*abandoned)(void *arg), void *arg, json_t *failures, json_t *warnings);

/* On every node, before staging_stop(): begins no more work. It does not wait for the backing directory. */
void backing_stop(void);

/*
 * At node 0, a new object; elsewhere, and without a backing directory, NULL. Waits for the other nodes.
 *   path                       the backing directory
 *   dirty_bytes, dirty_files   still to drain
 *   pending_changes            names and inodes whose changes have not reached it; 0 when it is current
 *   written_bytes, written_files, conflict_count, error_count, waiting_count
 *   conflicts, errors, waiting the first few, as lines for the user (json_bytes)
 */
json_t *backing_status(void);

#endif
