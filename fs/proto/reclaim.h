/*
 * The one way to ask for room. A node frees what removed files hold and, with a backing directory, evicts what that
 * holds too or waits until it holds more. `disk` may be NO_VOLUME, for any. All of these wait.
 */
#ifndef STAGEFS_PROTO_RECLAIM_H
#define STAGEFS_PROTO_RECLAIM_H

#include "fs/proto/protocol.h"

/* Frees the removed files whose home this node is. */
void reclaim_removed_here(void);
/* The same on all nodes. */
void reclaim_removed_everywhere(void);
/* OP_JOB_SPACE, to the first node that is up. Returns for how many milliseconds the answer may be given again. */
int reclaim_ask_space(const struct space_req *req, struct space *space);

/*
 * Evicts on that node until `bytes` fit. Returns whether it had to, or -ENOSPC. With `may_wait`, fails only when
 * nothing more can be written back.
 */
int reclaim_ask(uint32_t node, uint32_t disk, uint64_t bytes, bool may_wait);
/* On some node other than `except`, for a chunk that has to spill. */
int reclaim_ask_others(uint32_t except, uint64_t bytes);
/*
 * Whether a call to which `node` has answered `result` is worth another try: after -ENOSPC, waits until that node's
 * database can grow. `seen` starts at 0. Not for the flusher, nor for one who holds what write-back may need.
 */
bool reclaim_retry(uint32_t node, int result, int *seen);
/* rpc_call() with those retries. */
int reclaim_call(uint32_t node, uint32_t op, struct rpc *call);

#endif
