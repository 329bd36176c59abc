/*
 * The payload of OP_BROADCAST is a byte for each node of the group, set if it is lost; then the call's fixed part and
 * payload. That of its reply is, for each node, a struct relayed_reply and the node's reply.
 */
#include "fs/net/broadcast.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/cluster/options.h"
#include "fs/loop/loop.h"
#include "fs/net/gate.h"

#define CALLS_AT_ONCE 256
#define WATCH_EVERY_NS MIN(job.timeout_ns / 50, NS_PER_S)

struct relayed_reply {
	int32_t result;
	uint32_t lost, len;
};

struct broadcast_subtree {
	struct broadcast *broadcast;
	struct broadcast_call call;
	uint32_t nr_groups;
};

struct call_timeout {
	struct timer timer;
	uint32_t node;
};

struct relay_watch {
	struct timer timer;
	uint32_t relay, end; /* its group is the nodes between them */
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
	const struct broadcast_subtree *tree = arg;
	const struct broadcast_call *call = &tree->call;
	const size_t rep_len = rpc_find_op(call->op)->rep_len;
	struct call_timeout timeout = { .node = call->first + (uint32_t)i };
	struct broadcast_node *node = &tree->broadcast->nodes[timeout.node];
	struct rpc rpc = { .req = call->req, .in = call->in, .in_len = call->in_len, .out_cap = call->out_cap };
	int result;

	if (node->lost) {
		set_reply(node, -EIO, NULL, 0);
		return 0;
	}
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

static int unpack_replies(const struct broadcast_subtree *group, const char *at, size_t left)
{
	const size_t rep_len = rpc_find_op(group->call.op)->rep_len;

	for (uint32_t n = group->call.first; n < group->call.end; n++) {
		struct relayed_reply head;

		if (left < sizeof(head))
			return -EPROTO;
		memcpy(&head, at, sizeof(head));
		if (head.len > left - sizeof(head) || (head.result >= 0 && head.len < rep_len))
			return -EPROTO;
		group->broadcast->nodes[n].lost |= head.lost != 0;
		set_reply(&group->broadcast->nodes[n], head.result, at + sizeof(head), head.len);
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
	for (uint32_t node = watch->relay + 1; node < watch->end && node - watch->relay <= CALLS_AT_ONCE; node++)
		node_suspect(node);
}

static int call_through(const struct broadcast_subtree *group, uint32_t relay)
{
	const struct broadcast_call *call = &group->call;
	const struct rpc_op *op = rpc_find_op(call->op);
	const size_t count = call->end - call->first;
	const struct broadcast_req req = {
		.op = call->op,
		.first = call->first,
		.end = call->end,
		.out_cap = (uint32_t)call->out_cap,
		.leaves_first = call->leaves_first,
		.patience_ms = group->broadcast->patience_ms,
	};
	struct rpc rpc = { .req = &req, .in_len = count + op->req_len + call->in_len };
	struct relay_watch watch = { .relay = relay, .end = call->end };
	uint8_t *in = xcalloc(1, rpc.in_len);
	int err;

	for (size_t i = 0; i < count; i++)
		in[i] = group->broadcast->nodes[call->first + i].lost;
	if (call->req)
		memcpy(in + count, call->req, op->req_len);
	if (call->in_len)
		memcpy(in + count + op->req_len, call->in, call->in_len);
	rpc.in = in;
	rpc.out_cap = MIN(count * (sizeof(struct relayed_reply) + op->rep_len + call->out_cap), RPC_MAX_PAYLOAD);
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

/* Each group makes two tasks, which run side by side: its first node, and the rest. */
static int call_half_group(void *arg, size_t task)
{
	const struct broadcast_subtree *tree = arg;
	const uint64_t count = tree->call.end - tree->call.first, group = task / 2;
	const uint32_t offset = (uint32_t)(group * count / tree->nr_groups), relay = tree->call.first + offset;
	struct broadcast_subtree rest = *tree;

	rest.call.first = relay + 1;
	rest.call.end = tree->call.first + (uint32_t)((group + 1) * count / tree->nr_groups);
	if (task % 2 && rest.call.first < rest.call.end &&
	    (tree->broadcast->nodes[relay].lost || call_through(&rest, relay) != 0))
		fiber_each(rest.call.end - rest.call.first, CALLS_AT_ONCE, call_directly, &rest);
	return task % 2 == tree->call.leaves_first ? call_directly(arg, offset) : 0;
}

void broadcast_call(struct broadcast *broadcast, const struct broadcast_call *call)
{
	struct broadcast_subtree tree = {
		broadcast, *call, tree_groups(call->end - call->first, job.fan_out ? job.fan_out : JOB_FAN_OUT)
	};

	fiber_each(2 * (size_t)tree.nr_groups, CALLS_AT_ONCE, call_half_group, &tree);
}

static int pack_reply(const struct broadcast_node *node, struct rpc *rpc)
{
	const struct relayed_reply head = { node->result, node->lost, (uint32_t)node->reply_len };
	char *at = (char *)rpc->out + rpc->out_len;

	if (sizeof(head) + head.len > rpc->out_cap - rpc->out_len)
		return -EMSGSIZE;
	memcpy(at, &head, sizeof(head));
	if (head.len)
		memcpy(at + sizeof(head), node->reply, head.len);
	rpc->out_len += sizeof(head) + head.len;
	return 0;
}

static int serve_broadcast(struct rpc *rpc)
{
	const struct broadcast_req *req = rpc->req;
	const struct rpc_op *op = rpc_find_op(req->op);
	const size_t count = req->end - req->first;
	const uint8_t *in = rpc->in;
	uint64_t fixed[RPC_MAX_FIXED_BYTES / sizeof(uint64_t)];
	struct broadcast broadcast;
	int err = 0;

	if (!op || req->op == OP_BROADCAST || (op->flags & RPC_UPKEEP) || req->first >= req->end ||
	    req->end > job.nr_nodes || req->out_cap > RPC_MAX_PAYLOAD || rpc->in_len < count + op->req_len)
		return -EINVAL;
	broadcast = broadcast_begin();
	broadcast.patience_ms = req->patience_ms;
	for (size_t i = 0; i < count; i++)
		broadcast.nodes[req->first + i].lost = in[i];
	memcpy(fixed, in + count, op->req_len);
	broadcast_call(&broadcast, &(struct broadcast_call){
					   .op = req->op,
					   .req = fixed,
					   .in = in + count + op->req_len,
					   .in_len = rpc->in_len - count - op->req_len,
					   .out_cap = req->out_cap,
					   .first = req->first,
					   .end = req->end,
					   .leaves_first = req->leaves_first,
				   });
	for (uint32_t n = req->first; !err && n < req->end; n++)
		err = pack_reply(&broadcast.nodes[n], rpc);
	if (err)
		rpc->out_len = 0;
	broadcast_end(&broadcast);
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
