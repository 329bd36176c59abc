/*
 * How the daemon and its worker process meet. They share some lanes, each a socket and a stretch of memory. The daemon
 * fills a lane in and sends one byte; a thread of the worker carries the request out, and sends one byte back.
 */
#ifndef STAGEFS_STAGING_COMMON_LANES_H
#define STAGEFS_STAGING_COMMON_LANES_H

#include "staging/common/request.h"

#define NR_OWN_LANES 16
/* For other nodes' requests. Were they to share, two nodes that act for each other could each hold all lanes. */
#define NR_GUEST_LANES 8
#define NR_LANES (NR_OWN_LANES + NR_GUEST_LANES)

/* The memory is in one file, or in as many as `ulimit -f` makes necessary. */
#define MAX_MEMORY_FILES NR_LANES

/* The worker's descriptors. */
#define FIRST_LANE_FD 3
#define FIRST_MEMORY_FD (FIRST_LANE_FD + NR_LANES)

/* What O_DIRECT may ask of offsets, lengths and addresses: the largest page size in use. */
#define DIRECT_ALIGN (64 * KIB)

struct lane_memory {
	char buffer[BLOCK_BYTES];
	char packed[BATCH_MOST_BYTES];
	union {
		struct request request;
		char padding[DIRECT_ALIGN];
	};
};

_Static_assert(sizeof(struct lane_memory) % DIRECT_ALIGN == 0, "every lane's buffer starts on a page");

#define LANES_BYTES (NR_LANES * sizeof(struct lane_memory))

/* Maps the files one behind the other, until they make up LANES_BYTES. Returns NULL if that fails. */
struct lane_memory *lanes_map(const int *fds, size_t count);

/* The process that touches users' paths: the daemon starts its own program with this as the only argument. */
#define STAGING_WORKER_FLAG "--worker"
int staging_worker_main(void);

#endif
