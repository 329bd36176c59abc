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
#include "fs/net/nodes.h"
#include "fs/proto/protocol.h"

/* The most that a request or a reply carries beyond its fixed part. */
#define RPC_MAX_PAYLOAD (4 * MIB)

/* Tells a handler's own -EIO from that of a call that failed. */
enum delivery {
	RPC_ANSWERED,
	RPC_UNSENT,
	RPC_IN_DOUBT,
};

/* One call, as both caller and handler see it. protocol.h gives the types of `req` and `rep`. */
struct rpc {
	uint32_t from; /* the calling node: set by rpc_call() */
	const void *req;
	void *rep; /* zeroed for the handler; reaches the caller only on success. NULL if the caller has no use for it
		    */
	const void *in; /* the request's payload */
	size_t in_len;
	void *out; /* room for the reply's payload, and how much of it the handler used */
	size_t out_cap, out_len;
	enum delivery delivery; /* set by rpc_call() */
};

/* Returns 0, a positive result or -errno, which becomes the result of the call. */
typedef int rpc_handler(struct rpc *call);

void rpc_serve(enum op op, rpc_handler *handler);
int rpc_call(uint32_t node, enum op op, struct rpc *call);
/* A call without payloads. */
int rpc_ask(uint32_t node, enum op op, const void *req, void *rep);
/* A call whose reply is only its result. At the deadline this returns -ETIMEDOUT, and the call goes on by itself. */
int rpc_call_until(uint32_t node, enum op op, struct rpc *call, int64_t deadline_ns);

/* Until it is called with NULL, requests for which `passes` is false wait, this node's own too. */
void rpc_hold(bool (*passes)(enum op op));

/* What the handlers that are running have found out may be wrong: each of them fails with -EIO. */
void rpc_doubt(void);

/* Binds `address`, whose port is 0, and writes the chosen port back to it. Peers wait until rpc_start(). */
int rpc_listen(struct sockaddr_storage *address, socklen_t address_len);
/*
 * Has calls travel over libfabric, on the network of `address`. Every node of the job does so or none, before
 * rpc_start(), and not in a fiber.
 */
int rpc_use_fabric(const struct sockaddr_storage *address, struct reason *why);
/* Starts to accept peers. The job's table and secret are complete, and every handler is registered. */
int rpc_start(void);

/* Calls are those between nodes, those that only keep in touch aside. */
struct rpc_counts {
	uint64_t calls_sent, calls_served, connections;
	uint64_t recalls_sent;			  /* among calls_sent */
	const char *provider;			  /* libfabric's; NULL on tcp, where the rest is 0 */
	uint64_t fabric_messages, fabric_dropped; /* that arrived: with a valid token, and without */
	uint64_t rma_bytes;			  /* that this node has read */
};

struct rpc_counts rpc_counts(void);

#endif
