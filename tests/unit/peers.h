/* A job whose other nodes are played in this process, behind a transport that has no socket. This is node 0. */
#ifndef STAGEFS_TESTS_UNIT_PEERS_H
#define STAGEFS_TESTS_UNIT_PEERS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "fs/proto/protocol.h"

#define NR_NODES 4

struct peer_node {
	bool is_silent;
	unsigned int nr_calls[RPC_MAX_OPS];
	rpc_handler *handlers[RPC_MAX_OPS]; /* without one, a call succeeds */
};

extern struct peer_node peers[NR_NODES];

/* Starts the loop, and in a fiber `serve` and then the network. */
void peers_begin(int64_t timeout_ns, int (*serve)(void *unused));
/* A request from `call->from`. With `is_late`, its caller may have given it up. Waits. */
int peer_call(uint32_t op, struct rpc *call, bool is_late);
/* What this node makes of a request's header. */
int peer_offer(const struct message_header *header);

void run_in_fiber(void **test);
/* A test that takes no argument. Each begins with peers that answer, and have counted nothing. */
#define fiber_test(test)                                        \
	{                                                       \
#test, run_in_fiber, NULL, NULL, (void *)(test) \
	}

#endif
