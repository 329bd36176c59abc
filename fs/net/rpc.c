/*
 * Calls, and their dispatch.
 *
 * A request that lay in a stopped node's socket must not undo what was done after its caller gave up. So each says
 * until when its caller is sure to wait, and one that begins later asks the caller first. A write that had already
 * begun is waited for by later ones.
 */
#include "fs/net/rpc.h"

#include <assert.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/log.h"
#include "fs/base/memory.h"
#include "fs/base/table.h"
#include "fs/cluster/job.h"
#include "fs/loop/buffer.h"
#include "fs/net/fabric.h"
#include "fs/net/gate.h"
#include "fs/net/peer.h"
#include "fs/net/quota.h"
#include "fs/net/stream.h"
#include "fs/net/tcp.h"

/* How many requests may hold a large buffer at once. The others' payloads stay with their senders meanwhile. */
#define MAX_LARGE_REQUESTS 64

struct operation {
	struct rpc_op row;
	rpc_handler *handler;
	uint64_t (*key_of)(const void *req);
	bool (*saves)(const void *req);
	uint64_t nr_sent;
};

union fixed_part {
	struct hello_req hello;
	uint64_t words[RPC_MAX_FIXED_BYTES / sizeof(uint64_t)];
};

struct pending {
	struct table_link by_id;
	struct peer_call sent;
	struct rpc *call;
	union fixed_part rep;
	int result;
	bool is_arriving, done;
	struct waitq ended;
};

struct rpc_request {
	struct conn *conn;
	struct message_header header;
	union fixed_part req;
	void *payload;
	uint64_t key;
	struct ticket ticket;
	struct list writing_link, deferred_link;
};

static struct {
	const struct transport *transport;
	struct operation ops[RPC_MAX_OPS];
	bool held;
	struct waitq released;
	struct list writing; /* other nodes' requests that have a key (see rpc_order()), oldest first */
	struct waitq written;
	struct table pending;
	uint64_t last_id;
	struct quota large_requests;
	struct list deferred; /* requests that wait, without a fiber, while memory is short */
	struct rpc_counts counts;
} rpc = { .transport = &tcp_transport, .large_requests.left = MAX_LARGE_REQUESTS };

void rpc_define(const struct rpc_op *ops, size_t count)
{
	for (const struct rpc_op *op = ops; op < ops + count; op++) {
		assert(op->number < RPC_MAX_OPS && !rpc_find_op(op->number));
		assert(MAX(op->req_len, op->rep_len) <= RPC_MAX_FIXED_BYTES);
		rpc.ops[op->number].row = *op;
	}
}

const struct rpc_op *rpc_find_op(uint32_t number)
{
	return number < RPC_MAX_OPS && rpc.ops[number].row.number ? &rpc.ops[number].row : NULL;
}

static bool has_flag(uint32_t op, enum rpc_flag flag)
{
	return rpc.ops[op].row.flags & flag;
}

void rpc_serve(uint32_t op, rpc_handler *handler)
{
	rpc.ops[op].handler = handler;
}

void rpc_order(uint32_t op, uint64_t (*key_of)(const void *req))
{
	rpc.ops[op].key_of = key_of;
}

void rpc_allow_saving(uint32_t op, bool (*saves)(const void *req))
{
	rpc.ops[op].saves = saves;
}

void rpc_nest(uint32_t op)
{
	rpc.ops[op].row.flags |= RPC_NESTS;
}

uint64_t rpc_count_sent(uint32_t op)
{
	return rpc.ops[op].nr_sent;
}

struct rpc_counts rpc_counts(void)
{
	rpc.counts.connections = stream_count();
	rpc.counts.connections_opened = stream_count_started();
	fabric_count(&rpc.counts.fabric);
	return rpc.counts;
}

void rpc_hold(bool held)
{
	rpc.held = held;
	waitq_wake_all(&rpc.released);
}

static void await_release(uint32_t op)
{
	while (rpc.held && !has_flag(op, RPC_UNHELD))
		waitq_wait(&rpc.released, NO_DEADLINE);
}

static bool is_counted(uint32_t op)
{
	return !has_flag(op, RPC_UPKEEP);
}

static bool is_gated(uint32_t op)
{
	return !has_flag(op, RPC_UPKEEP | RPC_UNGATED);
}

static void pass_gate(uint32_t op)
{
	if (is_gated(op))
		gate_pass();
}

static uint32_t to_clock_ms(int64_t ns)
{
	return (uint32_t)(ns / NS_PER_MS);
}

static bool is_late(const struct rpc_request *request, int64_t now_ns)
{
	return request->header.clock_ms && (int32_t)(to_clock_ms(now_ns) - request->header.clock_ms) > 0;
}

static uint64_t key_of(uint32_t op, const void *req)
{
	return rpc.ops[op].key_of && req ? rpc.ops[op].key_of(req) : 0;
}

/*
 * A node that is cut off may be rebuilt from a copy that lacks its latest changes, so no other node may build on them.
 * A stand-in has no programs, and must settle what its node had begun before that can be saved.
 */
static bool is_refused(uint32_t node, uint32_t op, const void *req)
{
	if (!gate.is_cut_off || !is_gated(op) || peer_of(node)->stands_in)
		return false;
	if (req && rpc.ops[op].saves && rpc.ops[op].saves(req))
		return false;
	return has_flag(op, RPC_CHANGES) || key_of(op, req);
}

/* Whether a write with that key that came before `own` (NULL: any) may have been given up by its caller. */
static bool follows_late_write(uint64_t key, const struct rpc_request *own)
{
	list_for_each(request, &rpc.writing, struct rpc_request, writing_link) {
		if (request == own)
			break;
		if (request->key == key && is_late(request, monotonic_ns()))
			return true;
	}
	return false;
}

static void await_late_writes(uint64_t key, const struct rpc_request *own)
{
	while (follows_late_write(key, own))
		waitq_wait(&rpc.written, NO_DEADLINE);
}

static bool is_awaited(const struct rpc_request *request)
{
	const struct number_rep id = { request->header.id };
	int64_t now = monotonic_ns();

	if (request->conn->broken)
		return false;
	if (is_late(request, now))
		return rpc_ask(request->conn->node, OP_AWAITED, &id, NULL) > 0;
	if (request->header.clock_ms)
		peer_heard(peer_of(request->conn->node), now);
	return true;
}

static int serve_awaited(struct rpc *call)
{
	const struct number_rep *id = call->req;
	const struct pending *pending = table_find(&rpc.pending, id->value, 0, struct pending, by_id);

	return pending && !pending->sent.conn->broken;
}

/* Runs the handler, whose reply goes to `rep`. */
static int handle(uint32_t op, struct rpc *call, union fixed_part *rep)
{
	static const union fixed_part empty;
	struct rpc view = *call;
	int result;

	if (!rpc.ops[op].handler)
		return -ENOSYS;
	memset(rep, 0, rpc.ops[op].row.rep_len);
	view.req = call->req ? call->req : &empty;
	/* Handlers may do sums with these, and hand them to memcpy(), even where they are empty. */
	view.in = call->in ? call->in : &empty;
	view.out = call->out ? call->out : rep;
	view.rep = rep;
	view.out_len = 0;
	result = rpc.ops[op].handler(&view);

	call->out_len = result < 0 ? 0 : view.out_len;
	return result;
}

static void free_request(struct rpc_request *request)
{
	buffer_put(request->payload, request->header.payload_len);
	ticket_return(&request->ticket);
	free(request);
}

static bool is_large(uint32_t op, size_t bytes)
{
	return has_flag(op, RPC_BULK) && bytes > CONN_PROMPT_BYTES;
}

static int answer_hello(const struct rpc_request *request, struct hello_req *rep)
{
	peer_describe_self(peer_of(request->conn->node), rep, false);
	return peer_greeted(peer_of(request->conn->node), &request->req.hello, request->conn);
}

static int handle_request(struct rpc_request *request, struct rpc *call, union fixed_part *rep)
{
	uint32_t op = request->header.op;
	int result = -EIO;

	await_release(op);
	request->key = key_of(op, call->req);
	if (request->key) {
		list_append(&rpc.writing, &request->writing_link);
		await_late_writes(request->key, request);
	}
	if (is_awaited(request) && !is_refused(call->from, op, call->req))
		result = op == OP_HELLO ? answer_hello(request, &rep->hello) : handle(op, call, rep);
	if (request->key) {
		list_remove(&request->writing_link);
		waitq_wake_all(&rpc.written);
	}
	return result;
}

static void serve_request(void *arg)
{
	struct rpc_request *request = arg;
	struct message_header reply = { .id = request->header.id, .op = request->header.op };
	union fixed_part rep;
	struct rpc call = {
		.from = request->conn->node,
		.req = &request->req,
		.in = request->payload,
		.in_len = request->header.payload_len,
		.out_cap = request->header.out_cap,
	};

	/* Else two nodes' tickets would wait for each other. */
	if (has_flag(reply.op, RPC_NESTS))
		ticket_return(&request->ticket);
	else if (is_large(reply.op, call.out_cap) && !is_large(reply.op, call.in_len) && !request->ticket.quota)
		ticket_take(&request->ticket, &rpc.large_requests);
	call.out = call.out_cap ? buffer_get(call.out_cap) : NULL;
	rpc.counts.calls_served += is_counted(reply.op);
	reply.result = handle_request(request, &call, &rep);
	pass_gate(reply.op);
	if (is_refused(call.from, reply.op, call.req)) {
		reply.result = -EIO;
		call.out_len = 0;
	}
	reply.clock_ms = to_clock_ms(monotonic_ns());
	reply.fixed_len = reply.result < 0 ? 0 : rpc.ops[reply.op].row.rep_len;
	reply.payload_len = (uint32_t)call.out_len;
	conn_send(request->conn, &reply, &rep, call.out);
	buffer_put(call.out, call.out_cap);
	conn_put(request->conn);
	free_request(request);
}

static int request_arriving(struct conn *conn, const struct message_header *header, struct destination *destination,
			    bool may_wait)
{
	struct quota *quota = memory_is_short() ? &short_memory_quota : &rpc.large_requests;
	struct rpc_request *request;

	if (!rpc_find_op(header->op) || header->fixed_len != rpc.ops[header->op].row.req_len ||
	    header->payload_len > RPC_MAX_PAYLOAD || header->out_cap > RPC_MAX_PAYLOAD)
		return -EPROTO;
	if (is_large(header->op, header->payload_len) && !quota->left && !may_wait)
		return -EAGAIN;
	request = xcalloc(1, sizeof(*request));
	if (is_large(header->op, header->payload_len)) {
		conn->nr_held++;
		ticket_take(&request->ticket, quota);
		conn->nr_held--;
	}
	request->conn = conn;
	request->header = *header;
	request->payload = header->payload_len ? buffer_get(header->payload_len) : NULL;
	*destination = (struct destination){ &request->req, request->payload, request };
	return 0;
}

static void start_deferred(void *arg)
{
	(void)arg;
	for (struct rpc_request *request; (request = list_first(&rpc.deferred, struct rpc_request, deferred_link));) {
		if (memory_is_short())
			ticket_take(&request->ticket, &short_memory_quota);
		list_remove(&request->deferred_link);
		fiber_spawn(serve_request, request);
	}
}

static void request_arrived(struct conn *conn, const struct message_header *header, void *owner)
{
	struct rpc_request *request = owner;

	conn_get(conn);
	if (!is_counted(header->op) || request->ticket.quota || (list_empty(&rpc.deferred) && !memory_is_short())) {
		fiber_spawn(serve_request, request);
		return;
	}
	if (list_empty(&rpc.deferred))
		fiber_spawn(start_deferred, NULL);
	list_append(&rpc.deferred, &request->deferred_link);
}

static void request_abandoned(struct conn *conn, void *owner)
{
	(void)conn;
	free_request(owner);
}

static void end_call(struct pending *pending, int result)
{
	table_remove(&rpc.pending, &pending->by_id);
	list_remove(&pending->sent.link);
	pending->result = result;
	pending->done = true;
	waitq_wake_all(&pending->ended);
}

static int reply_arriving(struct conn *conn, const struct message_header *header, struct destination *destination,
			  bool may_wait)
{
	struct pending *pending = table_find(&rpc.pending, header->id, 0, struct pending, by_id);

	(void)may_wait;
	if (!pending || pending->is_arriving || pending->sent.conn != conn ||
	    header->payload_len > pending->call->out_cap ||
	    header->fixed_len != (header->result < 0 ? 0 : rpc.ops[pending->sent.op].row.rep_len))
		return -EPROTO;
	pending->is_arriving = true;
	*destination = (struct destination){ &pending->rep, pending->call->out, pending };
	return 0;
}

static void reply_arrived(struct conn *conn, const struct message_header *header, void *owner)
{
	struct pending *pending = owner;
	struct peer *peer = peer_of(conn->node);

	peer->clock_ms = header->clock_ms;
	peer->heard_ns = peer->clock_read_ns = monotonic_ns();
	pending->call->delivery = RPC_ANSWERED;
	pending->call->out_len = header->payload_len;
	end_call(pending, header->result);
}

static void reply_abandoned(struct conn *conn, void *owner)
{
	(void)conn;
	end_call(owner, -EIO);
}

static void callee_closed(struct conn *conn)
{
	struct peer *peer = peer_of(conn->node);

	list_for_each(pending, &peer->calls, struct pending, sent.link)
		if (pending->sent.conn == conn)
			end_call(pending, -EIO);
}

static const struct conn_ops serving_ops = { request_arriving, request_arrived, request_abandoned,
					     peer_incoming_closed };
static const struct conn_ops calling_ops = { reply_arriving, reply_arrived, reply_abandoned, callee_closed };

static int call_over(struct peer *peer, struct pending *pending)
{
	static const union fixed_part empty;
	struct rpc *call = pending->call;
	uint32_t op = pending->sent.op;
	struct message_header header = {
		.id = ++rpc.last_id,
		.op = op,
		.fixed_len = rpc.ops[op].row.req_len,
		.payload_len = (uint32_t)call->in_len,
		.out_cap = (uint32_t)call->out_cap,
	};

	if (op != OP_PING && op != OP_HELLO && op != OP_AWAITED)
		header.clock_ms = peer_patient_until_ms(peer) | 1;
	call->delivery = RPC_IN_DOUBT;
	rpc.counts.calls_sent += is_counted(op);
	rpc.ops[op].nr_sent++;
	table_insert(&rpc.pending, &pending->by_id, header.id, 0);
	pending->sent.may_be_slow = has_flag(op, RPC_SLOW);
	peer_add_call(peer, &pending->sent);
	conn_send(pending->sent.conn, &header, call->req ? call->req : &empty, call->in);
	while (!pending->done)
		waitq_wait(&pending->ended, NO_DEADLINE);
	return pending->result;
}

static struct conn *connect_and_greet(struct peer *peer, bool bulk, int64_t deadline_ns)
{
	struct conn *conn = rpc.transport->connect(peer->node, &calling_ops, deadline_ns);
	struct hello_req hello;
	struct rpc call = { .req = &hello };
	struct pending pending = { .sent = { .conn = conn, .op = OP_HELLO }, .call = &call };

	if (!conn)
		return NULL;
	peer_describe_self(peer, &hello, bulk);
	if (!conn->broken && !call_over(peer, &pending) && !peer_greeted(peer, &pending.rep.hello, NULL))
		return conn;
	if (pending.result == -ESTALE)
		node_fence(job.self, job.epoch + 1);
	conn_break(conn);
	conn_put(conn);
	errno = ECONNRESET;
	return NULL;
}

static void ping_over(struct peer *peer, struct conn *conn)
{
	struct pending pending = { .sent = { .conn = conn, .op = OP_PING }, .call = &(struct rpc){ 0 } };

	conn_get(conn);
	call_over(peer, &pending);
	conn_put(conn);
}

static int call_peer(struct peer *peer, struct pending *pending)
{
	int result;

	pass_gate(pending->sent.op);
	pending->call->delivery = RPC_UNSENT;
	if (is_refused(peer->node, pending->sent.op, pending->call->req))
		return -EIO;
	pending->sent.conn = peer_connection(peer, has_flag(pending->sent.op, RPC_BULK));
	if (!pending->sent.conn)
		return -EIO;
	result = call_over(peer, pending);
	conn_put(pending->sent.conn);
	return result;
}

static int call_self(uint32_t op, struct rpc *call, union fixed_part *rep)
{
	int result;

	await_release(op);
	if (!list_empty(&rpc.writing) && key_of(op, call->req))
		await_late_writes(key_of(op, call->req), NULL);
	result = handle(op, call, rep);
	if (has_flag(op, RPC_HOME))
		pass_gate(op);
	return result;
}

int rpc_call(uint32_t node, uint32_t op, struct rpc *call)
{
	struct pending pending = { .sent.op = op, .call = call };
	int result;

	call->delivery = RPC_ANSWERED;
	if (node >= job.nr_nodes)
		return -ESTALE;
	if (call->in_len > RPC_MAX_PAYLOAD || call->out_cap > RPC_MAX_PAYLOAD)
		return -EMSGSIZE;
	call->from = job.self;
	call->out_len = 0;
	result = node == job.self ? call_self(op, call, &pending.rep) : call_peer(peer_of(node), &pending);
	if (result >= 0 && call->rep)
		memcpy(call->rep, &pending.rep, rpc.ops[op].row.rep_len);
	return result;
}

int rpc_call_for(uint32_t from, uint32_t op, struct rpc *call)
{
	union fixed_part rep;
	int result;

	call->from = from;
	result = call_self(op, call, &rep);
	if (result >= 0)
		memcpy(call->rep, &rep, rpc.ops[op].row.rep_len);
	return result;
}

int rpc_answer(struct rpc *call, const void *data, size_t len)
{
	if (len > call->out_cap - call->out_len)
		return -EMSGSIZE;
	if (len)
		memcpy((char *)call->out + call->out_len, data, len);
	call->out_len += len;
	return 0;
}

struct detached {
	uint32_t node;
	uint32_t op;
	union fixed_part req;
	struct rpc call;
	int result;
	bool done, left;
	struct waitq ended;
	char in[];
};

static void run_detached(void *arg)
{
	struct detached *detached = arg;

	detached->result = rpc_call(detached->node, detached->op, &detached->call);
	detached->done = true;
	waitq_wake_all(&detached->ended);
	if (detached->left)
		free(detached);
}

int rpc_call_until(uint32_t node, uint32_t op, struct rpc *call, int64_t deadline_ns)
{
	struct detached *detached;
	int result;

	if (node == job.self)
		return rpc_call(node, op, call);
	detached = xmalloc(sizeof(*detached) + call->in_len);
	*detached = (struct detached){ .node = node, .op = op };
	detached->call = (struct rpc){ .req = &detached->req, .in = detached->in, .in_len = call->in_len };
	if (call->req)
		memcpy(&detached->req, call->req, rpc.ops[op].row.req_len);
	if (call->in_len)
		memcpy(detached->in, call->in, call->in_len);
	fiber_spawn(run_detached, detached);
	waitq_wait(&detached->ended, deadline_ns);
	detached->left = !detached->done;
	if (detached->left)
		return -ETIMEDOUT;
	result = detached->result;
	free(detached);
	return result;
}

int rpc_ask(uint32_t node, uint32_t op, const void *req, void *rep)
{
	struct rpc call = { .req = req, .rep = rep };

	return rpc_call(node, op, &call);
}

int rpc_listen(struct sockaddr_storage *address, socklen_t address_len)
{
	return tcp_listen(address, address_len);
}

int rpc_use_fabric(const struct sockaddr_storage *address, bool optional, struct reason *why)
{
	return fabric_open(address, optional, &rpc.transport, why);
}

void rpc_use_transport(const struct transport *transport)
{
	rpc.transport = transport;
}

static int serve_ping(struct rpc *call)
{
	((struct number_rep *)call->rep)->value = peer_bulk_is_arriving(peer_of(call->from));
	return 0;
}

static int ping(uint32_t node, struct number_rep *bulk_is_arriving)
{
	return rpc_ask(node, OP_PING, NULL, bulk_is_arriving);
}

int rpc_start(void)
{
	static const struct rpc_op ops[] = { NET_OPS(RPC_OP_ROW) };

	if (sodium_init() < 0)
		return -EIO;
	/* An earlier daemon's request may still be asked about. */
	rpc.last_id = (uint64_t)randombytes_random() << 31;
	rpc_define(ops, ARRAY_SIZE(ops));
	peers_start((struct peer_calls){ connect_and_greet, ping, ping_over });
	rpc_serve(OP_PING, serve_ping);
	rpc_serve(OP_AWAITED, serve_awaited);
	return rpc.transport->accept_start(&serving_ops);
}
