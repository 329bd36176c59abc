/*
 * Makes room in a job with a backing directory: by evicting what it holds too, least recently used first, and by
 * waiting until it holds more. `disk` may be NO_VOLUME, for any. Without a backing directory, all give -ENOSPC.
 */
#ifndef STAGEFS_STORAGE_RECLAIM_H
#define STAGEFS_STORAGE_RECLAIM_H

#include "fs/net/rpc.h"

void reclaim_serve(void);

/* What the node could hold with nothing else on its disks. Does not wait. */
uint64_t reclaim_total_bytes(void);

/*
 * What processes use without the daemon, by a grant or by passthrough, cannot be evicted, so a cache keeps some of its
 * room free of it. The first says whether a holder may go from `held_bytes` to `bytes`. Neither waits.
 */
bool reclaim_may_hold(uint64_t held_bytes, uint64_t bytes);
void reclaim_hold(uint64_t *held_bytes, uint64_t bytes);

/* Some of an object is given up, as when a draft has it. Does not wait. */
void reclaim_note_punch(void);

/* Evicts on this node until `bytes` fit. Returns whether it had to, or -ENOSPC. */
int reclaim_make(uint32_t disk, uint64_t bytes);
/* The same on any node. With `may_wait`, fails only when nothing more can be written back. */
int reclaim_ask(uint32_t node, uint32_t disk, uint64_t bytes, bool may_wait);
/* On some node other than `except`, for a chunk that has to spill. */
int reclaim_ask_others(uint32_t except, uint64_t bytes);

/*
 * Whether a call to which `node` has answered `result` is worth another try: after -ENOSPC, waits until that node's
 * database can grow. `seen` starts at 0. Not for the keeper, nor for one who holds what write-back may need.
 */
bool reclaim_retry(uint32_t node, int result, int *seen);
/* rpc_call() with those retries. */
int reclaim_call(uint32_t node, enum op op, struct rpc *call);

#endif
