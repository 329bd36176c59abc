/*
 * Deals a claim's chunks out to several nodes: always in a striped file, and else for finely interleaved writes.
 *
 * Those would all go to the node that is a little ahead. So while several nodes have the file open for writing, the
 * claimer gets a chunk only as long as it has little more than an even share, and otherwise the next of them in turn.
 * If the gaps leave room for every node of the job, those that have yet to open the file take their turn too,
 * and if the claimer expects them all, it need not have company yet.
 */
#ifndef STAGEFS_META_LAYOUT_DEAL_H
#define STAGEFS_META_LAYOUT_DEAL_H

#include "fs/meta/file.h"
#include "fs/proto/messages.h"

struct deal {
	uint32_t claimer;
	size_t count;
	uint64_t chunks[MAX_CLAIM_CHUNKS + MAX_SPREAD_AHEAD]; /* which are holes */
	uint32_t nodes[MAX_CLAIM_CHUNKS + MAX_SPREAD_AHEAD];
};

/* For the holder of the mutex. Returns whether the claim is one to deal out. Waits. */
bool deal_plan(struct file *file, uint32_t claimer, const struct claim_req *req, struct deal *deal);
/* Where chunk number `i` of the deal goes. Does not wait. */
uint32_t deal_volume(const struct inode *inode, const struct deal *deal, size_t i);
/* Notes chunks that a node has got without a deal. Does not wait. */
void deal_count(struct file *file, uint32_t node, uint64_t nr_chunks);

#endif
