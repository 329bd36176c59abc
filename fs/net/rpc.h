/*
 * Calls between nodes. A call to this node is a function call, and the same handler serves both kinds.
 *
 * Calls and handlers run in fibers and may wait. A call fails with -EIO if its node is lost (nodes.h) or its connection
 * breaks. It may have taken effect all the same, but a handler does not begin once its caller has given up. Nothing is
 * sent twice.
 */
#ifndef STAGEFS_NET_RPC_H
#define STAGEFS_NET_RPC_H

#include <sys/socket.h>

#include "fs/base/util.h"
#include "fs/net/fabric.h"
#include "fs/net/nodes.h"

/* Tells a handler's own -EIO from that of a call that failed. */
enum rpc_delivery {
	RPC_ANSWERED,
	RPC_UNSENT,
	RPC_IN_DOUBT,
};

/* One call, as both caller and handler see it. The operation's table (op.h) gives the types of `req` and `rep`. */
struct rpc {
	uint32_t from; /* the calling node: set by rpc_call() */
	const void *req;
	void *rep; /* zeroed for the handler; reaches the caller only on success. NULL if the caller has no use for it
		    */
	const void *in; /* the request's payload */
	size_t in_len;
	void *out; /* room for the reply's payload, and how much of it the handler used */
	size_t out_cap, out_len;
	enum rpc_delivery delivery; /* set by rpc_call() */
};

/* Returns 0, a positive result or -errno, which becomes the result of the call. */
typedef int rpc_handler(struct rpc *call);

/* Makes a table's operations known, before any is served or called. */
void rpc_define(const struct rpc_op *ops, size_t count);
/* NULL if no table has that number. */
const struct rpc_op *rpc_find_op(uint32_t number);
void rpc_serve(uint32_t op, rpc_handler *handler);
/*
 * For an operation that writes: `key_of` names what a request changes, or gives 0 for nothing. A request then waits for
 * earlier ones with its key that their callers may have given up.
 */
void rpc_order(uint32_t op, uint64_t (*key_of)(const void *req));

/* For an operation with RPC_CHANGES: requests of which `saves` is true go on while the node is cut off. */
void rpc_allow_saving(uint32_t op, bool (*saves)(const void *req));

/* Gives the operation RPC_NESTS, for this job. */
void rpc_nest(uint32_t op);

int rpc_call(uint32_t node, uint32_t op, struct rpc *call);
/* A call to this node, which another has made by way of relays. */
int rpc_call_for(uint32_t from, uint32_t op, struct rpc *call);
/* A call without payloads. */
int rpc_ask(uint32_t node, uint32_t op, const void *req, void *rep);
/* A call whose reply is only its result. At the deadline this returns -ETIMEDOUT, and the call goes on by itself. */
int rpc_call_until(uint32_t node, uint32_t op, struct rpc *call, int64_t deadline_ns);

/* In a handler: appends to the reply's payload. Returns -EMSGSIZE if the caller left no room. */
int rpc_answer(struct rpc *call, const void *data, size_t len);

/* While `held`, requests without RPC_UNHELD wait, this node's own too. */
void rpc_hold(bool held);

/* Binds `address`, whose port is 0, and writes the chosen port back to it. Peers wait until rpc_start(). */
int rpc_listen(struct sockaddr_storage *address, socklen_t address_len);
/*
 * Has calls travel over libfabric, on the network of `address`. Every node of the job does so or none, before
 * rpc_start(), and not in a fiber. If it is `optional`, a node that can open no provider reaches the others over TCP.
 */
int rpc_use_fabric(const struct sockaddr_storage *address, bool optional, struct reason *why);
/* In place of tcp, before rpc_start(). */
void rpc_use_transport(const struct transport *transport);
/* Starts to accept peers. The job's table and secret are complete, and every handler is registered. */
int rpc_start(void);

/* Calls are those between nodes, without RPC_UPKEEP. */
struct rpc_counts {
	uint64_t calls_sent, calls_served, connections, connections_opened;
	struct fabric_counts fabric;
};

struct rpc_counts rpc_counts(void);
uint64_t rpc_count_sent(uint32_t op);

#endif
