/*
 * Calls, their dispatch, and the watch on silent nodes.
 *
 * A handler may rightly take long (a lock, a large fsync), so the deadline is on silence: while calls wait for a node
 * it is pinged, and they fail when it has sent nothing for the job's timeout. Silence is counted in ticks, so that a
 * pause of this node does not count against another.
 */
#include "fs/net/rpc.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/buffer.h"
#include "fs/base/log.h"
#include "fs/base/table.h"
#include "fs/job/job.h"
#include "fs/net/fabric.h"
#include "fs/net/quota.h"
#include "fs/net/tcp.h"

#define TICKS_PER_TIMEOUT 10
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

struct peer {
	uint32_t node;
	struct conn *conns[2]; /* by op_info.bulk */
	struct rounds connecting[2];
	struct list calls;
	struct timer tick;
	unsigned int silent_ticks;
	bool pinging, unreachable;
};

struct pending {
	struct table_link by_id;
	struct list link; /* in peer.calls */
	struct conn *conn;
	enum op op;
	struct rpc *call;
	union fixed_part rep;
	int result;
	bool done;
	struct waitq ended;
};

struct request {
	struct conn *conn;
	struct message_header header;
	union fixed_part req;
	void *payload;
	struct ticket ticket;
};

static struct {
	const struct transport *transport;
	rpc_handler *handlers[NR_OPS];
	struct peer **peers;
	struct table pending;
	uint64_t last_id;
	struct quota large_requests;
	struct rpc_counts counts;
} rpc = { .transport = &tcp_transport, .large_requests.left = MAX_LARGE_REQUESTS };

void rpc_serve(enum op op, rpc_handler *handler)
{
	rpc.handlers[op] = handler;
}

struct rpc_counts rpc_counts(void)
{
	rpc.counts.connections = tcp_nr_connections();
	fabric_count(&rpc.counts);
	return rpc.counts;
}

/* Runs the handler, whose reply goes to `rep`. */
static int handle(enum op op, struct rpc *call, union fixed_part *rep)
{
	static const union fixed_part empty;
	struct rpc view = *call;
	int result;

	if (!rpc.handlers[op])
		return -ENOSYS;
	memset(rep, 0, op_infos[op].rep_len);
	view.req = call->req ? call->req : &empty;
	view.rep = rep;
	view.out_len = 0;
	result = rpc.handlers[op](&view);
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

	/* An append's handler makes bulk calls itself, so two nodes' tickets would wait for each other. */
	if (reply.op == OP_APPEND)
		ticket_return(&request->ticket);
	if (is_large(reply.op, call.out_cap) && !is_large(reply.op, call.in_len))
		ticket_take(&request->ticket, &rpc.large_requests);
	call.out = call.out_cap ? buffer_get(call.out_cap) : NULL;
	rpc.counts.calls_served += reply.op != OP_PING;
	reply.result = handle(reply.op, &call, &rep);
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
	struct request *request;

	if (!header->op || header->op >= NR_OPS || header->fixed_len != op_infos[header->op].req_len ||
	    header->payload_len > RPC_MAX_PAYLOAD || header->out_cap > RPC_MAX_PAYLOAD)
		return -EPROTO;
	if (is_large(header->op, header->payload_len) && !rpc.large_requests.left && !may_wait)
		return -EAGAIN;
	request = xcalloc(1, sizeof(*request));
	if (is_large(header->op, header->payload_len))
		ticket_take(&request->ticket, &rpc.large_requests);
	request->conn = conn;
	request->header = *header;
	request->payload = header->payload_len ? buffer_get(header->payload_len) : NULL;
	*landing = (struct landing){ &request->req, request->payload, request };
	return 0;
}

static void request_arrived(struct conn *conn, const struct message_header *header, void *owner)
{
	(void)header;
	conn_get(conn);
	fiber_spawn(serve_request, owner);
}

static void caller_closed(struct conn *conn, void *owner)
{
	(void)conn;
	if (owner)
		free_request(owner);
}

static void end_call(struct pending *pending, int result)
{
	table_remove(&rpc.pending, &pending->by_id);
	list_remove(&pending->link);
	pending->result = result;
	pending->done = true;
	waitq_wake_all(&pending->ended);
}

static int reply_arriving(struct conn *conn, const struct message_header *header, struct landing *landing,
			  bool may_wait)
{
	struct pending *pending = table_find(&rpc.pending, header->id, 0, struct pending, by_id);

	(void)may_wait;
	if (!pending || pending->conn != conn || header->payload_len > pending->call->out_cap ||
	    header->fixed_len != (header->result < 0 ? 0 : op_infos[pending->op].rep_len))
		return -EPROTO;
	*landing = (struct landing){ &pending->rep, pending->call->out, pending };
	return 0;
}

static void reply_arrived(struct conn *conn, const struct message_header *header, void *owner)
{
	struct pending *pending = owner;

	(void)conn;
	pending->call->out_len = header->payload_len;
	end_call(pending, header->result);
}

static void callee_closed(struct conn *conn, void *owner)
{
	struct peer *peer = rpc.peers[conn->node];

	(void)owner;
	list_for_each(pending, &peer->calls, struct pending, link)
		if (pending->conn == conn)
			end_call(pending, -EIO);
}

static const struct conn_ops serving_ops = { request_arriving, request_arrived, caller_closed };
static const struct conn_ops calling_ops = { reply_arriving, reply_arrived, callee_closed };

static void ping(void *arg)
{
	struct peer *peer = arg;

	rpc_ask(peer->node, OP_PING, NULL, NULL);
	peer->pinging = false;
}

static void on_tick(struct timer *timer)
{
	struct peer *peer = container_of(timer, struct peer, tick);

	peer->silent_ticks++;
	for (size_t i = 0; i < ARRAY_SIZE(peer->conns); i++)
		if (peer->conns[i] && peer->conns[i]->heard) {
			peer->conns[i]->heard = false;
			peer->silent_ticks = 0;
		}
	if (list_empty(&peer->calls)) {
		peer->silent_ticks = 0;
		return;
	}
	if (peer->silent_ticks >= TICKS_PER_TIMEOUT - 1) {
		log_error("node %u (%s) does not answer", peer->node, job.nodes[peer->node].host);
		list_for_each(pending, &peer->calls, struct pending, link)
			conn_break(pending->conn);
		peer->silent_ticks = 0;
	} else if (peer->silent_ticks && !peer->pinging) {
		peer->pinging = true;
		fiber_spawn(ping, peer);
	}
	timer_set(timer, monotonic_ns() + job.timeout_ns / TICKS_PER_TIMEOUT, on_tick);
}

static struct peer *peer_of(uint32_t node)
{
	if (!rpc.peers)
		rpc.peers = xcalloc(job.nr_nodes, sizeof(void *));
	if (!rpc.peers[node]) {
		rpc.peers[node] = xcalloc(1, sizeof(struct peer));
		rpc.peers[node]->node = node;
	}
	return rpc.peers[node];
}

static bool is_usable(const struct conn *conn)
{
	return conn && !conn->broken;
}

struct dialling {
	struct peer *peer;
	struct conn **conn;
	int64_t deadline_ns;
};

static int reconnect(void *arg)
{
	struct dialling *dialling = arg;
	struct peer *peer = dialling->peer;
	struct conn *conn;

	if (is_usable(*dialling->conn))
		return 0;
	conn = rpc.transport->connect(peer->node, &calling_ops, dialling->deadline_ns);
	if (!conn && !peer->unreachable)
		log_error("cannot reach node %u (%s): %s", peer->node, job.nodes[peer->node].host, strerror(errno));
	peer->unreachable = !conn;
	if (*dialling->conn)
		conn_put(*dialling->conn);
	*dialling->conn = conn;
	return 0;
}

/* A connection that the caller puts, or NULL. */
static struct conn *connection(struct peer *peer, bool bulk)
{
	struct dialling dialling = { peer, &peer->conns[bulk], 0 };

	if (!is_usable(*dialling.conn)) {
		dialling.deadline_ns = monotonic_ns() + job.timeout_ns;
		rounds_join(&peer->connecting[bulk], reconnect, &dialling);
	}
	if (!is_usable(*dialling.conn))
		return NULL;
	conn_get(*dialling.conn);
	return *dialling.conn;
}

static int call_peer(struct peer *peer, struct pending *pending)
{
	static const union fixed_part empty;
	const struct rpc *call = pending->call;
	struct message_header header = {
		.id = ++rpc.last_id,
		.op = pending->op,
		.fixed_len = op_infos[pending->op].req_len,
		.payload_len = (uint32_t)call->in_len,
		.out_cap = (uint32_t)call->out_cap,
	};

	pending->conn = connection(peer, op_infos[pending->op].bulk);
	if (!pending->conn)
		return -EIO;
	rpc.counts.calls_sent += pending->op != OP_PING;
	rpc.counts.recalls_sent += pending->op == OP_RECALL;
	table_insert(&rpc.pending, &pending->by_id, header.id, 0);
	list_append(&peer->calls, &pending->link);
	if (!timer_is_set(&peer->tick))
		timer_set(&peer->tick, monotonic_ns() + job.timeout_ns / TICKS_PER_TIMEOUT, on_tick);
	conn_send(pending->conn, &header, call->req ? call->req : &empty, call->in);
	while (!pending->done)
		waitq_wait(&pending->ended, NO_DEADLINE);
	conn_put(pending->conn);
	return pending->result;
}

int rpc_call(uint32_t node, enum op op, struct rpc *call)
{
	struct pending pending = { .op = op, .call = call };
	int result;

	if (node >= job.nr_nodes)
		return -ESTALE;
	if (call->in_len > RPC_MAX_PAYLOAD || call->out_cap > RPC_MAX_PAYLOAD)
		return -EMSGSIZE;
	call->from = job.self;
	call->out_len = 0;
	result = node == job.self ? handle(op, call, &pending.rep) : call_peer(peer_of(node), &pending);
	if (result >= 0 && call->rep)
		memcpy(call->rep, &pending.rep, op_infos[op].rep_len);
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
	(void)call;
	return 0;
}

int rpc_start(void)
{
	if (sodium_init() < 0)
		return -EIO;
	rpc_serve(OP_PING, serve_ping);
	return rpc.transport->accept_start(&serving_ops);
}
