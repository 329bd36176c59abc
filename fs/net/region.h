/*
 * Registered memory. libfabric is given no other, since it cannot be made to let go of a buffer.
 *
 * No peer can write to a region. A peer can read one that is larger than a note, if it is told the key, which is
 * random wherever the provider lets us choose it.
 */
#ifndef STAGEFS_NET_REGION_H
#define STAGEFS_NET_REGION_H

#include "fs/loop/loop.h"
#include "fs/net/provider.h"

/* The largest message: it holds 8 KiB of payload, and is below the size at which providers split one. */
#define NOTE_BYTES (12 * KIB)

struct region {
	struct fi_context2 context; /* the provider's, while an operation on the region is posted */
	struct list link;
	void *bytes;
	size_t size;
	struct fid_mr *mr;
	/* The operation on it: see endpoint.c. */
	enum {
		REGION_IDLE,
		REGION_RECEIVING,
		REGION_POSTED,
		REGION_ABANDONED
	} state;
	bool done;
	int result;
	struct waitq *ended;
};

/* At least `bytes`, up to RPC_MAX_PAYLOAD. NULL, logged, if memory cannot be registered. */
struct region *region_get(size_t bytes);
/* For reuse. One that libfabric still has is left to it, and comes back here when its operation ends. */
void region_put(struct region *region);
/* For one that a peer may still be reading. Its key ends; its bytes stay for ever, so no late read gets others. */
void region_retire(struct region *region);
/* What a peer gives as the address of the region's first byte. */
uint64_t region_address(const struct region *region);

#endif
