/*
 * Makes the same call to every node, along a tree, so that no node has to talk to all others.
 *
 * The nodes are cut into at most wide_tree_fan_out() groups. The first node of each gets the call, and is also asked to
 * relay it to the rest of its group, in the same way. If it cannot, the caller calls those nodes itself. So a node may
 * get a call twice, and after the caller has gone on; and `from` may name a relay.
 */
#ifndef STAGEFS_NET_BROADCAST_H
#define STAGEFS_NET_BROADCAST_H

#include "fs/net/rpc.h"

#define BROADCAST_HURRIED_MS 3000

struct broadcast_node {
	bool lost;   /* a call to it was not answered, so it gets no more */
	int result;  /* of the last call */
	void *reply; /* its fixed part, then its payload; NULL if the call failed or was not made */
	size_t reply_len;
};

/* A series of calls. */
struct broadcast {
	struct broadcast_node *nodes;
	uint32_t patience_ms; /* for calls that are answered at once; unless 0, a node that takes longer is given up */
};

struct broadcast_call {
	uint32_t op;
	const void *req, *in; /* as in struct rpc */
	size_t in_len, out_cap;
	uint32_t first, end; /* the nodes to call */
	bool leaves_first;   /* a relay gets the call only after its group, since it may not survive it */
	bool insists;	     /* a node is lost only if this one cannot reach it either, which takes another timeout */
};

struct broadcast broadcast_begin(void);
/* Runs in a fiber, and waits for all. Replaces those nodes' results and replies. */
void broadcast_call(struct broadcast *broadcast, const struct broadcast_call *call);
void broadcast_end(struct broadcast *broadcast);

/* Before rpc_start(): has this node relay the calls of others. */
void broadcast_serve(void);

#endif
