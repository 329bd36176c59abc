/*
 * This node's read-only replicas of chunks that lie elsewhere.
 *
 * A replica is of one version of a file, and is used only under a lease on the attributes that shows that version. So
 * it needs no recall of its own, and may be dropped at any moment. No record of it outlives the daemon.
 */
#ifndef STAGEFS_STORAGE_REPLICAS_H
#define STAGEFS_STORAGE_REPLICAS_H

#include <sys/types.h>

#include "fs/proto/local.h"
#include "fs/proto/replicas.h"

/* Space. These do not wait. */

/* Drops at least `bytes` of the least recently used replicas, or all. Returns whether there were any. */
bool replicas_shed(uint64_t bytes);
/* The same, but only those that were last used before `ns` (monotonic_ns). */
bool replicas_shed_before(uint64_t bytes, int64_t ns);
/* The same, but only unasked ones. */
bool replicas_shed_unasked(uint64_t bytes);
/* Whether there are any that should not be dropped just so that a file can be written by passthrough. */
bool replicas_outweigh_passthrough(void);
/* Drops them until disk_room(disk) is at least `bytes`. Returns whether it now is. */
bool replicas_make_room(uint32_t disk, uint64_t bytes);
/* Whether any that were last used at or after `since_ns` (monotonic_ns) have had to go. */
bool replicas_shed_since(int64_t since_ns);

/* Both empty the folders of replicas, and wait. Replicas can be made only between the two calls. */
void replicas_start(void);
void replicas_stop(void);

void replicas_serve(void);

/* Making replicas. fs/proto/local.h has how they are read. */

struct replica_chunk {
	uint64_t chunk;
	const void *data;
	size_t len;  /* less than a chunk only at the end of the file */
	bool sparse; /* blocks of zeros become holes */
};

/* Makes room by dropping only replicas that were last used before `since_ns`; else -ENOSPC. Waits. */
int replica_put(const struct replica_id *id, const struct replica_chunk *chunk, int64_t since_ns);
/* Whether the chunk is here. That counts as a use, and as asking for the replica. Given both a version and a draft, the
 * draft becomes that version. */
bool replica_keep(const struct replica_id *id, uint64_t chunk);
/* Drops a few of the chunks before this one. Returns whether there were any. */
bool replica_forget_before(uint64_t ino, uint64_t chunk);

#endif
