#include "staging/copy/message.h"

#include <stdlib.h>

#include "fs/cluster/job.h"
#include "fs/loop/loop.h"
#include "fs/net/broadcast.h"
#include "fs/net/funnel.h"

static rpc_handler *handlers[RPC_MAX_OPS];

void staging_define_ops(void)
{
	static const struct rpc_op ops[] = { TRANSFER_OPS(RPC_OP_ROW) };

	rpc_define(ops, ARRAY_SIZE(ops));
}

void staging_serve(uint32_t op, rpc_handler *handler)
{
	handlers[op] = handler;
	rpc_serve(op, handler);
}

static int call_by(int (*make_call)(uint32_t node, uint32_t op, struct rpc *call), uint32_t node, uint32_t op,
		   struct rpc *call)
{
	int result;

	call->from = job.self;
	call->out_len = 0;
	if (node == job.self)
		return handlers[op](call);
	result = make_call(node, op, call);
	return result == -EIO ? -EHOSTDOWN : result;
}

int staging_call(uint32_t node, uint32_t op, struct rpc *call)
{
	return call_by(rpc_call, node, op, call);
}

int staging_call_leader(uint64_t pass, uint32_t op, struct rpc *call)
{
	return call_by(funnel_call, leader_of(pass), op, call);
}

struct round {
	uint32_t op;
	struct rpc call;
	const struct staging_round *nodes;
};

static void call_others(const struct round *round)
{
	const struct staging_round *nodes = round->nodes;
	struct broadcast broadcast = broadcast_begin();
	bool *chosen = xcalloc(job.nr_nodes, sizeof(*chosen));

	for (uint32_t node = 0; node < job.nr_nodes; node++) {
		chosen[node] = node != job.self && (!nodes->is_chosen || nodes->is_chosen(nodes->arg, node));
		broadcast.nodes[node].lost = !chosen[node];
	}
	broadcast_call(&broadcast, &(struct broadcast_call){ .op = round->op,
							     .req = round->call.req,
							     .in = round->call.in,
							     .in_len = round->call.in_len,
							     .end = job.nr_nodes,
							     .insists = true });
	for (uint32_t node = 0; nodes->take && node < job.nr_nodes; node++)
		if (chosen[node])
			nodes->take(nodes->arg, node,
				    broadcast.nodes[node].result == -EIO ? -EHOSTDOWN : broadcast.nodes[node].result);
	free(chosen);
	broadcast_end(&broadcast);
}

static void call_self(struct round *round)
{
	const struct staging_round *nodes = round->nodes;
	int result;

	if (nodes->is_chosen && !nodes->is_chosen(nodes->arg, job.self))
		return;
	result = staging_call(job.self, round->op, &round->call);
	if (nodes->take)
		nodes->take(nodes->arg, job.self, result);
}

static int call_half(void *round, size_t is_self)
{
	if (is_self)
		call_self(round);
	else
		call_others(round);
	return 0;
}

void staging_call_all(uint32_t op, struct rpc call, struct staging_round nodes)
{
	fiber_each(2, 2, call_half, &(struct round){ op, call, &nodes });
}
