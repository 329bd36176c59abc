/*
 * The payload of OP_FUNNEL is, for each call, a struct bundled_call, its fixed part and its payload. That of the reply
 * is, in the same order, a struct bundled_reply and the reply.
 */
#include "fs/net/funnel.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/base/table.h"
#include "fs/cluster/job.h"
#include "fs/cluster/tree.h"
#include "fs/loop/loop.h"

#define GATHER_NS (5 * NS_PER_MS)
#define PATIENCE_NS (job.timeout_ns / 10)
/* Of one call's payload, and of its reply's. */
#define MOST_BYTES (16 * KIB)
#define CALLS_AT_ONCE 256
#define NOBODY UINT32_MAX

struct bundled_call {
	uint32_t from, in_len, out_cap;
	uint32_t epoch, your_epoch; /* as in a greeting */
};

struct bundled_reply {
	int32_t result;
	uint32_t len;
};

/* Calls that wait to be passed on: one of this node's, or a bundle that has come in. */
struct parcel {
	struct list link;
	uint32_t count;
	size_t len, out_cap;
	char *replies; /* NULL if there are none */
	size_t replies_len;
	bool done, left;
	struct waitq ended;
	char calls[];
};

/* The parcels for one node and operation. */
struct bundle {
	struct table_link by_callee; /* while it gathers */
	struct funnel_req req;
	struct list parcels;
	size_t len, out_cap;
	uint32_t caller;      /* if it has one call */
	uint32_t lone_caller; /* whose call has just gone alone, and been answered; or NOBODY */
};

static struct table gathering;

/* Passing on */

static uint32_t next_relay(uint32_t callee)
{
	uint32_t relay = wide_tree_parent(job.self, callee);

	while (relay != callee && node_is_quiet(relay))
		relay = wide_tree_parent(relay, callee);
	return relay;
}

/* How many bytes `count` replies take; 0 if they are not all there. */
static size_t length_of_replies(const char *replies, size_t len, uint32_t count)
{
	size_t at = 0;

	for (struct bundled_reply head; count--; at += sizeof(head) + head.len) {
		if (len - at < sizeof(head))
			return 0;
		memcpy(&head, replies + at, sizeof(head));
		if (head.len > len - at - sizeof(head))
			return 0;
	}
	return at;
}

static void free_parcel(struct parcel *parcel)
{
	free(parcel->replies);
	free(parcel);
}

static void hand_out(struct bundle *bundle, const char *replies, size_t len)
{
	list_for_each(parcel, &bundle->parcels, struct parcel, link) {
		const size_t share = length_of_replies(replies, len, parcel->count);

		parcel->replies = share ? memcpy(xmalloc(share), replies, share) : NULL;
		parcel->replies_len = share;
		replies += share;
		len = share ? len - share : 0;
		parcel->done = true;
		waitq_wake_all(&parcel->ended);
		if (parcel->left)
			free_parcel(parcel);
	}
}

static uint32_t only_caller(const struct parcel *parcel)
{
	struct bundled_call head;

	if (!parcel || parcel->count != 1)
		return NOBODY;
	memcpy(&head, parcel->calls, sizeof(head));
	return head.from;
}

static void send_bundle(void *arg)
{
	struct bundle *bundle = arg;
	struct rpc call = { .req = &bundle->req, .out_cap = MIN(bundle->out_cap, RPC_MAX_PAYLOAD) };
	char *calls = xmalloc(bundle->len);
	struct bundle *next;

	list_for_each(parcel, &bundle->parcels, struct parcel, link) {
		memcpy(calls + call.in_len, parcel->calls, parcel->len);
		call.in_len += parcel->len;
	}
	call.in = calls;
	/* Only the pages that the reply fills take memory. */
	call.out = xmalloc(call.out_cap);
	if (rpc_call(next_relay(bundle->req.node), OP_FUNNEL, &call))
		call.out_len = 0;
	next = table_find(&gathering, bundle->req.node, bundle->req.op, struct bundle, by_callee);
	if (next && bundle->req.count == 1)
		next->lone_caller = bundle->caller;
	hand_out(bundle, call.out, call.out_len);
	free(call.out);
	free(calls);
	free(bundle);
}

static struct bundle *new_bundle(uint32_t node, uint32_t op)
{
	struct bundle *bundle = xcalloc(1, sizeof(*bundle));

	bundle->req = (struct funnel_req){ .node = node, .op = op };
	bundle->lone_caller = NOBODY;
	return bundle;
}

static struct bundle *begin_bundle(uint32_t node, uint32_t op)
{
	struct bundle *bundle = new_bundle(node, op);

	table_insert(&gathering, &bundle->by_callee, node, op);
	return bundle;
}

/* The first bundle goes at once, and each later one a moment after the last. */
static void send_bundles(void *first)
{
	struct bundle *bundle = first;

	while (bundle->req.count) {
		table_remove(&gathering, &bundle->by_callee);
		fiber_spawn(send_bundle, bundle);
		bundle = begin_bundle(bundle->req.node, bundle->req.op);
		fiber_sleep(GATHER_NS);
	}
	table_remove(&gathering, &bundle->by_callee);
	free(bundle);
}

static struct parcel *new_parcel(uint32_t count, size_t len, size_t out_cap)
{
	struct parcel *parcel = xmalloc(sizeof(*parcel) + len);

	*parcel = (struct parcel){ .count = count, .len = len, .out_cap = out_cap };
	return parcel;
}

/* Returns whether the replies have come in time. Only then is the parcel still the caller's, to free. */
static bool pass_on(uint32_t node, uint32_t op, struct parcel *parcel)
{
	struct bundle *bundle = table_find(&gathering, node, op, struct bundle, by_callee);

	if (!bundle) {
		bundle = begin_bundle(node, op);
		fiber_spawn(send_bundles, bundle);
	} else if (!bundle->req.count && bundle->lone_caller != NOBODY && bundle->lone_caller == only_caller(parcel)) {
		/* One program that calls again and again would wait for company that does not come. */
		bundle->lone_caller = NOBODY;
		bundle = new_bundle(node, op);
		fiber_spawn(send_bundle, bundle);
	}
	list_append(&bundle->parcels, &parcel->link);
	bundle->caller = only_caller(parcel);
	bundle->req.count += parcel->count;
	bundle->len += parcel->len;
	bundle->out_cap += parcel->out_cap;
	waitq_wait(&parcel->ended, monotonic_ns() + PATIENCE_NS);
	if (parcel->replies)
		return true;
	parcel->left = true;
	if (parcel->done)
		free_parcel(parcel);
	return false;
}

static int relay_bundle(struct rpc *rpc)
{
	const struct funnel_req *req = rpc->req;
	struct parcel *parcel = new_parcel(req->count, rpc->in_len, rpc->out_cap);
	int err;

	memcpy(parcel->calls, rpc->in, rpc->in_len);
	if (!pass_on(req->node, req->op, parcel))
		return -EAGAIN;
	err = parcel->replies_len > rpc->out_cap ? -EMSGSIZE : 0;
	if (!err)
		memcpy(rpc->out, parcel->replies, rpc->out_len = parcel->replies_len);
	free_parcel(parcel);
	return err;
}

/* Calling */

static struct parcel *pack_call(uint32_t node, const struct rpc_op *op, const struct rpc *call)
{
	const struct bundled_call head = { job.self, (uint32_t)call->in_len, (uint32_t)MIN(call->out_cap, MOST_BYTES),
					   job.epoch, job.nodes[node].epoch };
	struct parcel *parcel = new_parcel(1, sizeof(head) + op->req_len + head.in_len,
					   sizeof(struct bundled_reply) + op->rep_len + head.out_cap);
	char *fixed = memset(mempcpy(parcel->calls, &head, sizeof(head)), 0, op->req_len);

	if (call->req)
		memcpy(fixed, call->req, op->req_len);
	if (head.in_len)
		memcpy(fixed + op->req_len, call->in, head.in_len);
	return parcel;
}

static int unpack_reply(const struct parcel *parcel, const struct rpc_op *op, struct rpc *call)
{
	const char *fixed = parcel->replies + sizeof(struct bundled_reply);
	struct bundled_reply head;

	memcpy(&head, parcel->replies, sizeof(head));
	if (head.result < 0 || head.len < op->rep_len || head.len - op->rep_len > call->out_cap)
		return -EAGAIN;
	call->from = job.self;
	call->delivery = RPC_ANSWERED;
	call->out_len = head.len - op->rep_len;
	if (call->rep)
		memcpy(call->rep, fixed, op->rep_len);
	if (call->out_len)
		memcpy(call->out, fixed + op->rep_len, call->out_len);
	return head.result;
}

/* Only a direct call is refused by a node that is cut off (gate.h). */
static bool may_be_bundled(const struct rpc_op *op)
{
	return op->number != OP_FUNNEL && !(op->flags & RPC_BULK) && !(op->flags & RPC_CHANGES && job_is_mirrored());
}

int funnel_call(uint32_t node, uint32_t op, struct rpc *call)
{
	int result = -EAGAIN;

	if (wide_tree_is_used() && node < job.nr_nodes && node != job.self && !node_is_quiet(node) &&
	    call->in_len <= MOST_BYTES && may_be_bundled(rpc_find_op(op))) {
		struct parcel *parcel = pack_call(node, rpc_find_op(op), call);

		if (pass_on(node, op, parcel)) {
			result = unpack_reply(parcel, rpc_find_op(op), call);
			free_parcel(parcel);
		}
	}
	return result < 0 ? rpc_call(node, op, call) : result;
}

/* Serving */

struct served_call {
	const struct rpc_op *op;
	struct bundled_call head;
	const char *request;
	struct bundled_reply answer;
	char *reply;
};

static bool find_calls(const struct rpc *rpc, struct served_call *calls)
{
	const struct funnel_req *req = rpc->req;
	const struct rpc_op *op = rpc_find_op(req->op);
	size_t at = 0;

	for (struct served_call *call = calls; call < calls + req->count; call++) {
		if (rpc->in_len - at < sizeof(call->head) + op->req_len)
			return false;
		memcpy(&call->head, (const char *)rpc->in + at, sizeof(call->head));
		call->op = op;
		call->request = (const char *)rpc->in + at + sizeof(call->head);
		at += sizeof(call->head) + op->req_len;
		if (call->head.in_len > rpc->in_len - at || call->head.out_cap > MOST_BYTES ||
		    call->head.from >= job.nr_nodes || call->head.from == job.self)
			return false;
		at += call->head.in_len;
	}
	return at == rpc->in_len;
}

/*
 * A node that we are about to take for lost must not learn otherwise through a relay: it would go on relying on us. Nor
 * must a daemon that has been given up be heard that way, at either end.
 */
static bool is_in_touch(const struct bundled_call *head)
{
	return !node_is_quiet(head->from) && head->epoch >= job.nodes[head->from].epoch &&
	       head->your_epoch <= job.epoch;
}

static int serve_call(void *calls, size_t i)
{
	struct served_call *served = (struct served_call *)calls + i;
	const struct rpc_op *op = served->op;
	uint64_t fixed[RPC_MAX_FIXED_BYTES / sizeof(uint64_t)];
	struct rpc call = {
		.req = memcpy(fixed, served->request, op->req_len),
		.rep = xmalloc(op->rep_len + served->head.out_cap),
		.in = served->request + op->req_len,
		.in_len = served->head.in_len,
		.out_cap = served->head.out_cap,
	};

	call.out = (char *)call.rep + op->rep_len;
	served->answer.result =
		is_in_touch(&served->head) ? rpc_call_for(served->head.from, op->number, &call) : -EAGAIN;
	served->answer.len = served->answer.result < 0 ? 0 : op->rep_len + (uint32_t)call.out_len;
	served->reply = xrealloc(call.rep, served->answer.len + 1);
	return 0;
}

static int serve_bundle(struct rpc *rpc)
{
	const struct funnel_req *req = rpc->req;
	struct served_call *calls = xcalloc(req->count, sizeof(*calls));
	int err = find_calls(rpc, calls) ? fiber_each(req->count, CALLS_AT_ONCE, serve_call, calls) : -EPROTO;

	for (const struct served_call *call = calls; call < calls + req->count; call++) {
		err = err ? err : rpc_answer(rpc, &call->answer, sizeof(call->answer));
		err = err ? err : rpc_answer(rpc, call->reply, call->answer.len);
		free(call->reply);
	}
	free(calls);
	return err;
}

static int serve_funnel(struct rpc *rpc)
{
	const struct funnel_req *req = rpc->req;
	const struct rpc_op *op = rpc_find_op(req->op);

	if (!op || !may_be_bundled(op) || req->node >= job.nr_nodes || !req->count ||
	    req->count > rpc->in_len / sizeof(struct bundled_call) || !rpc->out_cap)
		return -EINVAL;
	return req->node == job.self ? serve_bundle(rpc) : relay_bundle(rpc);
}

void funnel_serve(void)
{
	rpc_serve(OP_FUNNEL, serve_funnel);
}
