/*
 * Read-only replicas of chunks: what names one, and how the homes and holders are asked about them. Nothing that is
 * read depends on these calls. They serve `stagectl where`, and bring the replicas' space back.
 *
 * Each OP_REPLICAS_ request carries a row of struct replica_id. ANNOUNCE tells home which node has them, or NO_NODE for
 * all. HOLDERS gets a byte for each node from home: whether it may have any. HELD gets how many bytes a node has, and
 * WITHDRAW tells it that earlier versions are out of date.
 */
#ifndef STAGEFS_PROTO_REPLICAS_H
#define STAGEFS_PROTO_REPLICAS_H

#include "fs/base/util.h"

#define REPLICA_IDS_PER_CALL 2048

/*
 * What a replica is of. A file that is still being staged in has no version yet: its replica is a draft, which nobody
 * reads, and which is known by a number that names that attempt.
 */
struct replica_id {
	uint64_t ino;
	uint64_t version; /* 0 for a draft */
	uint64_t draft;
};

/* These wait. The first two reorder `ids`. */

/* After replicas were made on `holder`, or on all nodes if that is NO_NODE. */
void replicas_announce(struct replica_id *ids, size_t count, uint32_t holder);
/* Adds to bytes[n] what node n holds in replicas of these versions. A node that does not answer holds none. */
void replicas_where(struct replica_id *ids, size_t count, uint64_t *bytes);
/* Tells each node whose byte in `chosen` is set. */
void replicas_withdraw(struct replica_id *ids, size_t count, uint8_t *chosen);

#endif
