/* This node's side of fs/proto/reclaim.h: it evicts what the backing directory holds too, least recently used first. */
#ifndef STAGEFS_STORAGE_RECLAIM_H
#define STAGEFS_STORAGE_RECLAIM_H

#include "fs/proto/local.h"

void reclaim_serve(void);

/*
 * What processes use without the daemon, by a grant or by passthrough, cannot be evicted, so a cache keeps some of its
 * room free of it. The first says whether a holder may go from `held_bytes` to `bytes`. Neither waits.
 */
bool reclaim_may_hold(uint64_t held_bytes, uint64_t bytes);
void reclaim_hold(uint64_t *held_bytes, uint64_t bytes);

/* Some of an object is given up, as when a temporary file has it. Does not wait. */
void reclaim_note_punch(void);

/* Loads that hold room just now will soon have something to evict. */
void reclaim_count_loads(int more);
/* See struct db_space. */
void reclaim_on_db_growth(void);

#endif
