/*
 * Calls, and their dispatch.
 *
 * A request that lay in a stopped node's socket must not undo what was done after its caller gave up. So each says
 * until when its caller is sure to wait, and one that begins later asks the caller first. A write that had already
 * begun is waited for by later ones.
 */
#include "fs/net/rpc.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/log.h"
#include "fs/base/table.h"
#include "fs/cluster/job.h"
#include "fs/loop/buffer.h"
#include "fs/loop/shortage.h"
#include "fs/net/fabric.h"
#include "fs/net/peer.h"
#include "fs/net/quota.h"
#include "fs/net/stream.h"
#include "fs/net/tcp.h"

/* How many requests may hold a large buffer at once. The others' payloads stay with their senders meanwhile. */
#define MAX_LARGE_REQUESTS 64

struct op_info {
	uint32_t req_len, rep_len;
	bool bulk;
};

#define OP_INFO(number, name, req, rep, bulk) [number] = { sizeof(struct req), sizeof(struct rep), bulk },
static const struct op_info op_infos[NR_OPS] = { OPERATIONS(OP_INFO) };

#define OP_PARTS(number, name, req, rep, bulk) \
	struct req req_##name;                 \
	struct rep rep_##name;
union fixed_part {
	OPERATIONS(OP_PARTS)
};

struct pending {
	struct table_link by_id;
	struct peer_call sent;
	struct rpc *call;
	union fixed_part rep;
	int result;
	bool landing, done;
	struct waitq ended;
};

struct request {
	struct conn *conn;
	struct message_header header;
	union fixed_part req;
	void *payload;
	struct ticket ticket;
	struct list writing_link, deferred_link;
};

static struct {
	const struct transport *transport;
	rpc_handler *handlers[NR_OPS];
	bool (*passes)(enum op op);
	struct waitq released;
	struct list writing; /* other nodes' requests that may be changing a part, oldest first */
	struct waitq written;
	struct table pending;
	uint64_t last_id, doubts;
	struct quota large_requests;
	struct list deferred; /* requests that wait, without a fiber, while memory is short */
	struct rpc_counts counts;
} rpc = { .transport = &tcp_transport, .large_requests.left = MAX_LARGE_REQUESTS };

void rpc_serve(enum op op, rpc_handler *handler)
{
	rpc.handlers[op] = handler;
}

struct rpc_counts rpc_counts(void)
{
	rpc.counts.connections = stream_count();
	fabric_count(&rpc.counts);
	return rpc.counts;
}

void rpc_hold(bool (*passes)(enum op op))
{
	rpc.passes = passes;
	waitq_wake_all(&rpc.released);
}

static void await_release(enum op op)
{
	while (rpc.passes && op != OP_PING && op != OP_AWAITED && op != OP_HELLO && !rpc.passes(op))
		waitq_wait(&rpc.released, NO_DEADLINE);
}

static bool is_counted(enum op op)
{
	return op != OP_PING && (op < OP_HELLO || op > OP_RESTORE);
}

static uint32_t to_clock_ms(int64_t ns)
{
	return (uint32_t)(ns / NS_PER_MS);
}

static bool is_late(const struct request *request, int64_t now_ns)
{
	return request->header.clock_ms && (int32_t)(to_clock_ms(now_ns) - request->header.clock_ms) > 0;
}

static bool writes_part(enum op op, const struct object_req *req)
{
	return op == OP_OBJECT_WRITE || (op == OP_OBJECT && req && req->action >= OBJECT_CUT &&
					 req->action <= OBJECT_PUNCH && req->action != OBJECT_SYNC);
}

/* Whether a write to the file that came before `own` (NULL: any) may have been given up by its caller. */
static bool follows_late_write(uint64_t ino, const struct request *own)
{
	list_for_each(request, &rpc.writing, struct request, writing_link) {
		if (request == own)
			break;
		if (request->req.req_OBJECT.ino == ino && is_late(request, monotonic_ns()))
			return true;
	}
	return false;
}

static void await_late_writes(const struct object_req *req, const struct request *own)
{
	while (follows_late_write(req->ino, own))
		waitq_wait(&rpc.written, NO_DEADLINE);
}

static bool is_awaited(const struct request *request)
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

void rpc_doubt(void)
{
	rpc.doubts++;
}

/* Runs the handler, whose reply goes to `rep`. */
static int handle(enum op op, struct rpc *call, union fixed_part *rep)
{
	static const union fixed_part empty;
	const uint64_t doubts = rpc.doubts;
	struct rpc view = *call;
	int result;

	if (!rpc.handlers[op])
		return -ENOSYS;
	memset(rep, 0, op_infos[op].rep_len);
	view.req = call->req ? call->req : &empty;
	/* Handlers may do sums with these, and hand them to memcpy(), even where they are empty. */
	view.in = call->in ? call->in : &empty;
	view.out = call->out ? call->out : rep;
	view.rep = rep;
	view.out_len = 0;
	result = rpc.handlers[op](&view);
	if (rpc.doubts != doubts)
		result = -EIO;
	call->out_len = result < 0 ? 0 : view.out_len;
	return result;
}

static void free_request(struct request *request)
{
	buffer_put(request->payload, request->header.payload_len);
	ticket_return(&request->ticket);
	free(request);
}

static bool is_large(enum op op, size_t bytes)
{
	return op_infos[op].bulk && bytes > CONN_PROMPT_BYTES;
}

static int answer_hello(const struct request *request, struct hello_req *rep)
{
	peer_describe_self(rep, false);
	return peer_greeted(peer_of(request->conn->node), &request->req.req_HELLO, request->conn);
}

static int handle_request(struct request *request, struct rpc *call, union fixed_part *rep)
{
	enum op op = request->header.op;
	bool writes = writes_part(op, call->req);
	int result = -EIO;

	await_release(op);
	if (writes) {
		list_append(&rpc.writing, &request->writing_link);
		await_late_writes(call->req, request);
	}
	if (is_awaited(request))
		result = op == OP_HELLO ? answer_hello(request, &rep->rep_HELLO) : handle(op, call, rep);
	if (writes) {
		list_remove(&request->writing_link);
		waitq_wake_all(&rpc.written);
	}
	return result;
}

static void serve_request(void *arg)
{
	struct request *request = arg;
	struct message_header reply = { .id = request->header.id, .op = request->header.op };
	union fixed_part rep;
	struct rpc call = {
		.from = request->conn->node,
		.req = &request->req,
		.in = request->payload,
		.in_len = request->header.payload_len,
		.out_cap = request->header.out_cap,
	};

	/* These handlers make bulk calls themselves, so two nodes' tickets would wait for each other. */
	if (reply.op == OP_APPEND || reply.op == OP_COPIES_BULK)
		ticket_return(&request->ticket);
	if (is_large(reply.op, call.out_cap) && !is_large(reply.op, call.in_len) && !request->ticket.quota)
		ticket_take(&request->ticket, &rpc.large_requests);
	call.out = call.out_cap ? buffer_get(call.out_cap) : NULL;
	rpc.counts.calls_served += is_counted(reply.op);
	reply.result = handle_request(request, &call, &rep);
	reply.clock_ms = to_clock_ms(monotonic_ns());
	reply.fixed_len = reply.result < 0 ? 0 : op_infos[reply.op].rep_len;
	reply.payload_len = (uint32_t)call.out_len;
	conn_send(request->conn, &reply, &rep, call.out);
	buffer_put(call.out, call.out_cap);
	conn_put(request->conn);
	free_request(request);
}

static int request_arriving(struct conn *conn, const struct message_header *header, struct landing *landing,
			    bool may_wait)
{
	struct quota *quota = memory_is_short() ? &short_memory_quota : &rpc.large_requests;
	struct request *request;

	if (!header->op || header->op >= NR_OPS || header->fixed_len != op_infos[header->op].req_len ||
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
	*landing = (struct landing){ &request->req, request->payload, request };
	return 0;
}

static void start_deferred(void *arg)
{
	(void)arg;
	for (struct request *request; (request = list_first(&rpc.deferred, struct request, deferred_link));) {
		if (memory_is_short())
			ticket_take(&request->ticket, &short_memory_quota);
		list_remove(&request->deferred_link);
		fiber_spawn(serve_request, request);
	}
}

static void request_arrived(struct conn *conn, const struct message_header *header, void *owner)
{
	struct request *request = owner;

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

static int reply_arriving(struct conn *conn, const struct message_header *header, struct landing *landing,
			  bool may_wait)
{
	struct pending *pending = table_find(&rpc.pending, header->id, 0, struct pending, by_id);

	(void)may_wait;
	if (!pending || pending->landing || pending->sent.conn != conn ||
	    header->payload_len > pending->call->out_cap ||
	    header->fixed_len != (header->result < 0 ? 0 : op_infos[pending->sent.op].rep_len))
		return -EPROTO;
	pending->landing = true;
	*landing = (struct landing){ &pending->rep, pending->call->out, pending };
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
	enum op op = pending->sent.op;
	struct message_header header = {
		.id = ++rpc.last_id,
		.op = op,
		.fixed_len = op_infos[op].req_len,
		.payload_len = (uint32_t)call->in_len,
		.out_cap = (uint32_t)call->out_cap,
	};

	if (op != OP_PING && op != OP_HELLO && op != OP_AWAITED)
		header.clock_ms = peer_patient_until_ms(peer) | 1;
	call->delivery = RPC_IN_DOUBT;
	rpc.counts.calls_sent += is_counted(op);
	rpc.counts.recalls_sent += op == OP_RECALL;
	table_insert(&rpc.pending, &pending->by_id, header.id, 0);
	peer_add_call(peer, &pending->sent);
	conn_send(pending->sent.conn, &header, call->req ? call->req : &empty, call->in);
	while (!pending->done)
		waitq_wait(&pending->ended, NO_DEADLINE);
	return pending->result;
}

struct conn *rpc_connect(struct peer *peer, bool bulk, int64_t deadline_ns)
{
	struct conn *conn = rpc.transport->connect(peer->node, &calling_ops, deadline_ns);
	struct hello_req hello;
	struct rpc call = { .req = &hello };
	struct pending pending = { .sent = { .conn = conn, .op = OP_HELLO }, .call = &call };

	if (!conn)
		return NULL;
	peer_describe_self(&hello, bulk);
	if (!conn->broken && !call_over(peer, &pending) && !peer_greeted(peer, &pending.rep.rep_HELLO, NULL))
		return conn;
	conn_break(conn);
	conn_put(conn);
	errno = ECONNRESET;
	return NULL;
}

void rpc_ping_over(struct peer *peer, struct conn *conn)
{
	struct pending pending = { .sent = { .conn = conn, .op = OP_PING }, .call = &(struct rpc){ 0 } };

	conn_get(conn);
	call_over(peer, &pending);
	conn_put(conn);
}

static int call_peer(struct peer *peer, struct pending *pending)
{
	int result;

	pending->call->delivery = RPC_UNSENT;
	pending->sent.conn = peer_connection(peer, op_infos[pending->sent.op].bulk);
	if (!pending->sent.conn)
		return -EIO;
	result = call_over(peer, pending);
	conn_put(pending->sent.conn);
	return result;
}

static int call_self(enum op op, struct rpc *call, union fixed_part *rep)
{
	await_release(op);
	if (!list_empty(&rpc.writing) && writes_part(op, call->req))
		await_late_writes(call->req, NULL);
	return handle(op, call, rep);
}

int rpc_call(uint32_t node, enum op op, struct rpc *call)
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
		memcpy(call->rep, &pending.rep, op_infos[op].rep_len);
	return result;
}

struct detached {
	uint32_t node;
	enum op op;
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

int rpc_call_until(uint32_t node, enum op op, struct rpc *call, int64_t deadline_ns)
{
	struct detached *detached;
	int result;

	if (node == job.self)
		return rpc_call(node, op, call);
	detached = xmalloc(sizeof(*detached) + call->in_len);
	*detached = (struct detached){ .node = node, .op = op };
	detached->call = (struct rpc){ .req = &detached->req, .in = detached->in, .in_len = call->in_len };
	if (call->req)
		memcpy(&detached->req, call->req, op_infos[op].req_len);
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

int rpc_ask(uint32_t node, enum op op, const void *req, void *rep)
{
	struct rpc call = { .req = req, .rep = rep };

	return rpc_call(node, op, &call);
}

int rpc_listen(struct sockaddr_storage *address, socklen_t address_len)
{
	return tcp_listen(address, address_len);
}

int rpc_use_fabric(const struct sockaddr_storage *address, struct reason *why)
{
	return fabric_open(address, &rpc.transport, why);
}

static int serve_ping(struct rpc *call)
{
	((struct number_rep *)call->rep)->value = peer_bulk_is_arriving(peer_of(call->from));
	return 0;
}

int rpc_start(void)
{
	if (sodium_init() < 0)
		return -EIO;
	/* An earlier daemon's request may still be asked about. */
	rpc.last_id = (uint64_t)randombytes_random() << 31;
	rpc_serve(OP_PING, serve_ping);
	rpc_serve(OP_AWAITED, serve_awaited);
	return rpc.transport->accept_start(&serving_ops);
}
