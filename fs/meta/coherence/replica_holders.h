/*
 * Which nodes hold replicas of a file, as its home remembers it. Nothing that is read depends on this: it serves
 * `stagectl where`, and brings the replicas' space back when the file changes or goes.
 */
#ifndef STAGEFS_META_COHERENCE_REPLICA_HOLDERS_H
#define STAGEFS_META_COHERENCE_REPLICA_HOLDERS_H

#include "fs/net/rpc.h"
#include "fs/storage/replicas.h"

/* Of a struct copies_req. The first four carry a row of struct replica_id. */
enum copies_kind {
	COPIES_ANNOUNCE, /* to home: `root` has replicas, or all nodes if that is NO_NODE */
	COPIES_HOLDERS,	 /* to home -> a byte for each node: whether it may have any */
	COPIES_HELD,	 /* -> bytes */
	COPIES_WITHDRAW, /* versions before these are out of date */
	/* See staging/prefetch/relay.c. */
	COPIES_TURN,
	COPIES_SEND,
	COPIES_OFFER,
	COPIES_DATA,
	NR_COPIES_KINDS,
};

/* Before rpc_start(). */
void replica_holders_serve(void);
void copies_serve(enum copies_kind kind, rpc_handler *handler);

/* These wait, and reorder `ids`. */

/* After replicas were made on `holder`, or on all nodes if that is NO_NODE. */
void replicas_announce(struct replica_id *ids, size_t count, uint32_t holder);
/* Adds to bytes[n] what node n holds in replicas of these versions. A node that does not answer holds none. */
void replicas_where(struct replica_id *ids, size_t count, uint64_t *bytes);

#endif
