/*
 * Tells whether a handle's writes are finely interleaved with those of other nodes: whether it writes runs of less than
 * a chunk, with gaps that this node's other handles do not fill. That is only advice for a claim. Nothing here waits.
 */
#ifndef STAGEFS_CLIENT_STRIDE_H
#define STAGEFS_CLIENT_STRIDE_H

#include "fs/base/util.h"

/* Zeroed, it is ready for use. */
struct stride {
	uint64_t first, end;	       /* of the latest unbroken run of writes */
	uint64_t period;	       /* from the start of the run before it */
	uint64_t longest;	       /* of the short runs that came just before it */
	uint64_t nr_short, nr_regular; /* those runs, and how many of the last ones had that period */
};

/* Before a write. */
void stride_note(struct stride *stride, uint64_t offset, uint64_t len);
/* How many nodes seem to take turns, if each has `nr_handles` that write in this way; 0 if it is not interleaved. */
uint32_t stride_count_nodes(const struct stride *stride, unsigned int nr_handles);
/* For one that is: whether its runs come regularly, and `nr_nodes` with equally many such writers fill the gaps. */
bool stride_suits(const struct stride *stride, uint32_t nr_nodes);
/* For one that is: how many further chunks are likely to be shared so widely that no node writes half of one. */
uint32_t stride_plan_ahead(const struct stride *stride, unsigned int nr_handles);

#endif
