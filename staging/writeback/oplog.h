/*
 * The operation log. Each change of the backing directory is queued, logged in the database, run in order by the
 * worker, flushed, and then applied to the backing index. After a crash the directory itself tells which were done.
 *
 * Only the flusher's fiber makes changes; any fiber may ask and wait.
 */
#ifndef STAGEFS_STAGING_WRITEBACK_OPLOG_H
#define STAGEFS_STAGING_WRITEBACK_OPLOG_H

#include "staging/writeback/oplog_pack.h"

/* The caller has planned it after oplog_run_if_related(). */
void oplog_queue(const struct queued_op *queued);
/* Does what is queued if it bears on the inode, or on the name, which may be NULL. */
void oplog_run_if_related(uint64_t ino, uint64_t dir, const char *name);
void oplog_run_queued(void);
/* After all that is queued. */
int oplog_run_now(const struct queued_op *queued);
/* Before any request is served: if operations were cut short, no path can be trusted yet. */
int oplog_init(void);
/* Settles what was cut short, and repeats flushes that failed. No operation succeeds until this has. */
int oplog_recover(void);
/* How many operations it has found to be done. */
uint64_t oplog_nr_recovered(void);

/* Why the outcome of some operations is unknown; or 0. */
int oplog_doubt(void);
/* The first name of those under way, for the caller to free; or NULL. */
char *oplog_busy_path(void);
/* Rises when a directory begins to move, and when it has. */
uint64_t oplog_move_clock(void);
/* Whether operations under way bear on the inode's names, stamp or path. With 0, on any path. */
bool oplog_affects(uint64_t ino);
/* Waits until those under way have ended. Fails if their outcome cannot be found out. */
int oplog_wait(void);

#endif
