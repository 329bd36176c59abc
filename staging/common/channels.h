/*
 * How the daemon and its worker process meet. They share some channels, each a socket and a stretch of memory. The
 * daemon fills a channel in and sends one byte; a thread of the worker carries the request out, and sends one byte
 * back.
 */
#ifndef STAGEFS_STAGING_COMMON_CHANNELS_H
#define STAGEFS_STAGING_COMMON_CHANNELS_H

#include "staging/common/request.h"

#define NR_OWN_CHANNELS 16
/* For other nodes' requests. Were they to share, two nodes that act for each other could each hold all channels. */
#define NR_REMOTE_CHANNELS 8
#define NR_CHANNELS (NR_OWN_CHANNELS + NR_REMOTE_CHANNELS)

/* The memory is in one file, or in as many as `ulimit -f` makes necessary. */
#define MAX_MEMORY_FILES NR_CHANNELS

/* The worker's descriptors. */
#define FIRST_CHANNEL_FD 3
#define FIRST_MEMORY_FD (FIRST_CHANNEL_FD + NR_CHANNELS)

/* What O_DIRECT may ask of offsets, lengths and addresses: the largest page size in use. */
#define DIRECT_ALIGN (64 * KIB)

struct channel_memory {
	char buffer[BLOCK_BYTES];
	char packed[BATCH_MOST_BYTES];
	union {
		struct request request;
		char padding[DIRECT_ALIGN];
	};
};

_Static_assert(sizeof(struct channel_memory) % DIRECT_ALIGN == 0, "every channel's buffer starts on a page");

#define CHANNELS_BYTES (NR_CHANNELS * sizeof(struct channel_memory))

/* Maps the files one behind the other, until they make up CHANNELS_BYTES. Returns NULL if that fails. */
struct channel_memory *channels_map(const int *fds, size_t count);

/* The process that touches users' paths: the daemon starts its own program with this as the only argument. */
#define STAGING_WORKER_FLAG "--worker"
int staging_worker_main(void);

#endif
