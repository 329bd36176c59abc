/*
 * The payload of OP_BROADCAST is the numbers of the group's nodes, and then the call's fixed part and payload. That of
 * its reply is, for each node, a struct relayed_reply and the node's reply.
 */
#include "fs/net/broadcast.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/cluster/job.h"
#include "fs/cluster/tree.h"
#include "fs/loop/loop.h"
#include "fs/net/gate.h"

#define CALLS_AT_ONCE 256
#define WATCH_EVERY_NS MIN(job.timeout_ns / 50, NS_PER_S)

struct relayed_reply {
	int32_t result;
	uint32_t lost, len;
};

/* Some of the nodes that are to get a call. */
struct subtree {
	struct broadcast *broadcast;
	const struct broadcast_call *call;
	const uint32_t *nodes;
	uint32_t count;
	uint32_t nr_heard, nr_groups; /* the groups are cut from the first nodes; the others are quiet */
};

struct call_timeout {
	struct timer timer;
	uint32_t node;
};

struct relay_watch {
	struct timer timer;
	uint32_t relay;
	const struct subtree *group;
};

static void give_up(struct timer *timer)
{
	node_give_up(container_of(timer, struct call_timeout, timer)->node);
}

static void set_reply(struct broadcast_node *node, int result, const void *reply, size_t len)
{
	free(node->reply);
	node->result = result;
	node->reply_len = result < 0 ? 0 : len;
	node->reply = node->reply_len ? memcpy(xmalloc(len), reply, len) : NULL;
}

static int call_directly(void *arg, size_t i)
{
	const struct subtree *tree = arg;
	const struct broadcast_call *call = tree->call;
	const size_t rep_len = rpc_find_op(call->op)->rep_len;
	struct call_timeout timeout = { .node = tree->nodes[i] };
	struct broadcast_node *node = &tree->broadcast->nodes[timeout.node];
	struct rpc rpc = { .req = call->req, .in = call->in, .in_len = call->in_len, .out_cap = call->out_cap };
	int result;

	/* Only the pages that the reply fills take memory. */
	rpc.rep = xmalloc(rep_len + rpc.out_cap);
	rpc.out = (char *)rpc.rep + rep_len;
	if (tree->broadcast->patience_ms) {
		/* Our own wait must not count against the node. */
		gate_pass();
		timer_set(&timeout.timer, awake_ns() + tree->broadcast->patience_ms * NS_PER_MS, give_up);
	}
	result = rpc_call(timeout.node, call->op, &rpc);
	timer_cancel(&timeout.timer);
	node->lost = result < 0 && rpc.delivery != RPC_ANSWERED;
	set_reply(node, result, rpc.rep, rep_len + rpc.out_len);
	free(rpc.rep);
	return 0;
}

static int call_again_if_lost(void *arg, size_t i)
{
	const struct subtree *tree = arg;

	return tree->broadcast->nodes[tree->nodes[i]].lost ? call_directly(arg, i) : 0;
}

static int unpack_replies(const struct subtree *group, const char *at, size_t left)
{
	const size_t rep_len = rpc_find_op(group->call->op)->rep_len;

	for (uint32_t i = 0; i < group->count; i++) {
		struct broadcast_node *node = &group->broadcast->nodes[group->nodes[i]];
		struct relayed_reply head;

		if (left < sizeof(head))
			return -EPROTO;
		memcpy(&head, at, sizeof(head));
		if (head.len > left - sizeof(head) || (head.result >= 0 && head.len < rep_len))
			return -EPROTO;
		node->lost = head.lost != 0;
		set_reply(node, head.result, at + sizeof(head), head.len);
		at += sizeof(head) + head.len;
		left -= sizeof(head) + head.len;
	}
	return 0;
}

/* Neighbours often fall silent together. Pinging those below a quiet relay lets their timeouts run beside its own. */
static void watch_relay(struct timer *timer)
{
	const struct relay_watch *watch = container_of(timer, struct relay_watch, timer);

	if (!node_is_quiet(watch->relay)) {
		timer_set(timer, awake_ns() + WATCH_EVERY_NS, watch_relay);
		return;
	}
	for (uint32_t i = 0; i < MIN(watch->group->count, CALLS_AT_ONCE); i++)
		node_suspect(watch->group->nodes[i]);
}

static int call_through(const struct subtree *group, uint32_t relay)
{
	const struct broadcast_call *call = group->call;
	const struct rpc_op *op = rpc_find_op(call->op);
	const size_t list_len = group->count * sizeof(*group->nodes);
	const struct broadcast_req req = {
		.op = call->op,
		.count = group->count,
		.out_cap = (uint32_t)call->out_cap,
		.leaves_first = call->leaves_first,
		.patience_ms = group->broadcast->patience_ms,
	};
	struct rpc rpc = { .req = &req, .in_len = list_len + op->req_len + call->in_len };
	struct relay_watch watch = { .relay = relay, .group = group };
	char *in = memcpy(xcalloc(1, rpc.in_len), group->nodes, list_len);
	int err;

	if (call->req)
		memcpy(in + list_len, call->req, op->req_len);
	if (call->in_len)
		memcpy(in + list_len + op->req_len, call->in, call->in_len);
	rpc.in = in;
	rpc.out_cap = MIN(group->count * (sizeof(struct relayed_reply) + op->rep_len + call->out_cap), RPC_MAX_PAYLOAD);
	rpc.out = xmalloc(rpc.out_cap);
	timer_set(&watch.timer, awake_ns() + WATCH_EVERY_NS, watch_relay);
	err = rpc_call(relay, OP_BROADCAST, &rpc);
	timer_cancel(&watch.timer);
	if (!err)
		err = unpack_replies(group, rpc.out, rpc.out_len);
	free(rpc.out);
	free(in);
	return err;
}

static void call_subtree(struct subtree tree);

static void call_group(struct subtree *group, uint32_t relay)
{
	const int err = call_through(group, relay);

	if (err == -EMSGSIZE)
		call_subtree(*group);
	else if (err)
		fiber_each(group->count, CALLS_AT_ONCE, call_directly, group);
	else if (group->call->insists)
		fiber_each(group->count, CALLS_AT_ONCE, call_again_if_lost, group);
}

/* Each group makes two tasks, which run side by side: its first node, and the rest. Each quiet node makes one. */
static int run_task(void *arg, size_t task)
{
	const struct subtree *tree = arg;
	const uint64_t group = task / 2;
	struct subtree rest = *tree;
	uint32_t first;

	if (group >= tree->nr_groups)
		return call_directly(arg, tree->nr_heard + task - 2 * (size_t)tree->nr_groups);
	first = (uint32_t)(group * tree->nr_heard / tree->nr_groups);
	rest.nodes += first + 1;
	rest.count = (uint32_t)((group + 1) * tree->nr_heard / tree->nr_groups) - first - 1;
	if (task % 2 && rest.count && tree->nodes[first] == job.self)
		call_subtree(rest);
	else if (task % 2 && rest.count)
		call_group(&rest, tree->nodes[first]);
	return task % 2 == tree->call->leaves_first ? call_directly(arg, first) : 0;
}

/* A quiet node makes a bad relay, and a relay would begin its own timeout for it. So those are called directly. */
static void call_subtree(struct subtree tree)
{
	uint32_t *sorted = xcalloc(tree.count + 1, sizeof(*sorted)), nr_quiet = 0;

	tree.nr_heard = 0;
	for (uint32_t i = 0; i < tree.count; i++)
		sorted[node_is_quiet(tree.nodes[i]) ? tree.count - ++nr_quiet : tree.nr_heard++] = tree.nodes[i];
	tree.nodes = sorted;
	tree.nr_groups = tree_groups(tree.nr_heard, wide_tree_fan_out());
	fiber_each(2 * (size_t)tree.nr_groups + nr_quiet, CALLS_AT_ONCE, run_task, &tree);
	free(sorted);
}

void broadcast_call(struct broadcast *broadcast, const struct broadcast_call *call)
{
	uint32_t *nodes = xcalloc(call->end - call->first, sizeof(*nodes)), count = 0;

	for (uint32_t n = call->first; n < call->end; n++)
		if (broadcast->nodes[n].lost)
			set_reply(&broadcast->nodes[n], -EIO, NULL, 0);
		else
			nodes[count++] = n;
	call_subtree((struct subtree){ .broadcast = broadcast, .call = call, .nodes = nodes, .count = count });
	free(nodes);
}

static int pack_reply(const struct broadcast_node *node, struct rpc *rpc)
{
	const struct relayed_reply head = { node->result, node->lost, (uint32_t)node->reply_len };
	const int err = rpc_answer(rpc, &head, sizeof(head));

	return err ? err : rpc_answer(rpc, node->reply, head.len);
}

static int relay_call(struct rpc *rpc, const struct broadcast_call *call, const uint32_t *nodes)
{
	const struct broadcast_req *req = rpc->req;
	struct broadcast broadcast = broadcast_begin();
	int err = 0;

	broadcast.patience_ms = req->patience_ms;
	call_subtree((struct subtree){ .broadcast = &broadcast, .call = call, .nodes = nodes, .count = req->count });
	for (uint32_t i = 0; !err && i < req->count; i++)
		err = pack_reply(&broadcast.nodes[nodes[i]], rpc);
	broadcast_end(&broadcast);
	return err;
}

static int serve_broadcast(struct rpc *rpc)
{
	const struct broadcast_req *req = rpc->req;
	const struct rpc_op *op = rpc_find_op(req->op);
	const size_t list_len = req->count * sizeof(uint32_t);
	uint64_t fixed[RPC_MAX_FIXED_BYTES / sizeof(uint64_t)];
	struct broadcast_call call = { .op = req->op, .out_cap = req->out_cap, .leaves_first = req->leaves_first };
	uint32_t *nodes;
	int err = 0;

	if (!op || req->op == OP_BROADCAST || (op->flags & RPC_UPKEEP) || !req->count || req->count > job.nr_nodes ||
	    req->out_cap > RPC_MAX_PAYLOAD || rpc->in_len < list_len + op->req_len)
		return -EINVAL;
	nodes = memcpy(xmalloc(list_len), rpc->in, list_len);
	for (uint32_t i = 0; i < req->count; i++)
		err = nodes[i] < job.nr_nodes ? err : -EINVAL;
	call.req = memcpy(fixed, (const char *)rpc->in + list_len, op->req_len);
	call.in = (const char *)rpc->in + list_len + op->req_len;
	call.in_len = rpc->in_len - list_len - op->req_len;
	if (!err)
		err = relay_call(rpc, &call, nodes);
	free(nodes);
	return err;
}

struct broadcast broadcast_begin(void)
{
	return (struct broadcast){ .nodes = xcalloc(job.nr_nodes, sizeof(struct broadcast_node)) };
}

void broadcast_end(struct broadcast *broadcast)
{
	for (uint32_t n = 0; n < job.nr_nodes; n++)
		free(broadcast->nodes[n].reply);
	free(broadcast->nodes);
}

void broadcast_serve(void)
{
	rpc_serve(OP_BROADCAST, serve_broadcast);
}
