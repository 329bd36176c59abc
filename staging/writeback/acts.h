/*
 * Changes of the backing directory, each of which the shadow tree follows. They are queued, written to the database,
 * done in order by the worker, and flushed. After a crash the directory itself tells which were done.
 *
 * Only the keeper's fiber makes changes; any may look and wait.
 */
#ifndef STAGEFS_STAGING_WRITEBACK_ACTS_H
#define STAGEFS_STAGING_WRITEBACK_ACTS_H

#include "staging/writeback/acts_pack.h"

/* The caller has planned it after acts_clear_way(). */
void acts_queue(const struct errand *errand);
/* Does what is queued if it bears on the inode, or on the name, which may be NULL. */
void acts_clear_way(uint64_t ino, uint64_t dir, const char *name);
void acts_finish(void);
/* After all that is queued. */
int acts_do(const struct errand *errand);
/* Before any request is served: if acts were cut short, no path can be trusted yet. */
int acts_init(void);
/* Settles what was cut short, and repeats flushes that failed. No act succeeds until this has. */
int acts_recover(void);
/* How many acts it has found to be done. */
uint64_t acts_nr_recovered(void);

/* Why the outcome of some acts is unknown; or 0. */
int acts_doubt(void);
/* The first name of those under way, for the caller to free; or NULL. */
char *acts_busy_path(void);
/* Rises when a directory begins to move, and when it has. */
uint64_t acts_move_clock(void);
/* Whether acts under way bear on the inode's names, stamp or path. With 0, on any path. */
bool acts_touch(uint64_t ino);
/* Waits until those under way have ended. Fails if their outcome cannot be found out. */
int acts_wait(void);

#endif
