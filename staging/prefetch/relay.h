/* Passes chunks from this node to all others. */
#ifndef STAGEFS_STAGING_PREFETCH_RELAY_H
#define STAGEFS_STAGING_PREFETCH_RELAY_H

#include "fs/storage/replicas.h"
#include "staging/copy/mover.h"

#define PACKET_MOST_SEGMENTS 1024

/* A chunk of a file, or the whole of a small one. */
struct relay_segment {
	struct replica_id id;
	uint64_t chunk;
	uint32_t len;
	uint32_t owner; /* needs no replica; NO_NODE if there is none */
	uint32_t sparse, unused;
};

struct relay_req {
	uint64_t transfer;
	uint32_t nr_segments;
	/* The way of a packet to all nodes: see relay.c. */
	uint32_t root, last, turn, first, count;
};

struct relay_rep {
	uint64_t bytes;
	/* One more than a node that had no room, that could not write, and that did not answer; or 0. */
	uint32_t full, failing, lost, unused;
};

void relay_serve(void);

/* Both wait, and add what went wrong on any node to `trouble`. */

/* Has drafts take on their versions. Moves the segments that some node lacks to the front, and returns how many. */
size_t relay_offer(const struct mover *mover, struct relay_segment *segments, size_t count, struct relay_rep *trouble);
void relay_data(const struct mover *mover, const struct relay_segment *segments, size_t count,
		struct relay_rep *trouble);

#endif
