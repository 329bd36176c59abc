/*
 * How a layer declares its operations, and those that the network needs itself.
 *
 * A table is a macro with a row X(number, NAME, request, reply, flags) for each. The request and the reply are structs,
 * the fixed parts of the messages. Fields are in the host's byte order, which the handshake checks. A change of any
 * table or struct raises PROTOCOL_VERSION; only equal versions talk.
 */
#ifndef STAGEFS_NET_OP_H
#define STAGEFS_NET_OP_H

#include "fs/base/util.h"

#define PROTOCOL_VERSION 8

/* Numbers below 100 are the network's and the file system's, 220 to 249 the second copy's, and the rest staging's. */
#define RPC_MAX_OPS 256
#define RPC_MAX_FIXED_BYTES 256

enum rpc_flag {
	RPC_BULK = 1 << 0,    /* takes the connection for bulk data */
	RPC_NESTS = 1 << 1,   /* its handler makes bulk calls itself */
	RPC_SLOW = 1 << 2,    /* may rightly take long, so that is no sign of trouble elsewhere */
	RPC_UPKEEP = 1 << 3,  /* only keeps in touch: it is not counted, nor deferred when memory is short */
	RPC_UNHELD = 1 << 4,  /* passes rpc_hold() */
	RPC_UNGATED = 1 << 5, /* neither it nor its reply waits at the gate (gate.h), as with RPC_UPKEEP */
	RPC_HOME = 1 << 6,    /* it answers from the database, so its reply waits there even within the node */
	RPC_CHANGES = 1 << 7, /* another node acts on its effect, so a node that is cut off (gate.h) refuses it */
};

struct rpc_op {
	uint32_t number, req_len, rep_len, flags;
};

/* The two things to do with a table: name its numbers in an enum, and make the rows for rpc_define(). */
#define RPC_OP_NUMBER(number, name, req, rep, flags) OP_##name = (number),
#define RPC_OP_ROW(number, name, req, rep, flags) { number, sizeof(struct req), sizeof(struct rep), flags },

/* For an operation with no fixed part, or one whose payload says it all. */
struct nothing {
	uint64_t unused;
};

struct number_rep {
	uint64_t value;
};

/* What each end of a new connection says of itself. */
struct hello_req {
	uint64_t boot;	    /* random: names this run of the daemon */
	uint16_t rejoined;  /* it replaces one that died while the job ran */
	uint16_t stands_in; /* for its node, on the second copy */
	uint32_t bulk;	    /* which of the caller's two connections this is */
	uint32_t epoch, your_epoch;
	uint32_t address_len;
	uint8_t address[28];
};

/* Asks a node to pass a call on to `count` others: see broadcast.h. */
struct broadcast_req {
	uint32_t op, count, out_cap;
	uint32_t leaves_first, patience_ms;
};

/* A bundle of `count` calls on their way to `node`: see funnel.h. */
struct funnel_req {
	uint32_t node, op, count;
};

#define NET_OPS(X)                                                          \
	X(1, PING, nothing, number_rep, RPC_UPKEEP | RPC_UNHELD | RPC_SLOW) \
	X(2, CONTROL, nothing, nothing, RPC_UNHELD | RPC_SLOW)              \
	X(210, BROADCAST, broadcast_req, nothing, RPC_UNHELD | RPC_SLOW)    \
	X(211, FUNNEL, funnel_req, nothing, RPC_UNHELD | RPC_SLOW)          \
	X(60, HELLO, hello_req, hello_req, RPC_UPKEEP | RPC_UNHELD)         \
	X(61, AWAITED, number_rep, nothing, RPC_UPKEEP | RPC_UNHELD)

enum {
	NET_OPS(RPC_OP_NUMBER)
};

#endif
