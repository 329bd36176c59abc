#include "tests/unit/peers.h"

#include <stdlib.h>
#include <string.h>

struct message {
	struct conn *conn;
	struct message_header header;
	uint64_t fixed[RPC_MAX_FIXED_BYTES / sizeof(uint64_t)];
	char payload[4 * KIB];
	bool is_answered;
	struct waitq answered;
};

struct peer_node peers[NR_NODES];

static const struct transport transport;
static const struct conn_ops *serving;

static void pack(struct message *message, const struct message_header *header, const void *fixed, const void *payload)
{
	assert_true(header->payload_len <= sizeof(message->payload));
	message->header = *header;
	if (header->fixed_len)
		memcpy(message->fixed, fixed, header->fixed_len);
	if (header->payload_len)
		memcpy(message->payload, payload, header->payload_len);
}

static void deliver(struct conn *conn, const struct message_header *header, const void *fixed, const void *payload)
{
	struct destination to;

	assert_int_equal(conn->ops->arriving(conn, header, &to, true), 0);
	if (header->fixed_len)
		memcpy(to.fixed, fixed, header->fixed_len);
	if (header->payload_len)
		memcpy(to.payload, payload, header->payload_len);
	conn->heard = true;
	conn->ops->arrived(conn, header, to.owner);
}

static void answer(void *arg)
{
	struct message *request = arg, reply = { .header = request->header };
	struct peer_node *peer = &peers[request->conn->node];
	struct rpc call = { .req = request->fixed,
			    .rep = reply.fixed,
			    .in = request->payload,
			    .in_len = request->header.payload_len,
			    .out = reply.payload,
			    .out_cap = request->header.out_cap };
	const uint32_t op = request->header.op;

	peer->nr_calls[op]++;
	reply.header.result = peer->handlers[op] ? peer->handlers[op](&call) : 0;
	reply.header.fixed_len = reply.header.result < 0 ? 0 : rpc_find_op(op)->rep_len;
	reply.header.payload_len = (uint32_t)call.out_len;
	if (!peer->is_silent && !request->conn->broken)
		deliver(request->conn, &reply.header, reply.fixed, reply.payload);
	conn_put(request->conn);
	free(request);
}

/* A connection that a peer has made carries one request, and `user` is where its reply goes. */
static void send_message(struct conn *conn, const struct message_header *header, const void *fixed, const void *payload)
{
	struct message *message = conn->user ? conn->user : xcalloc(1, sizeof(*message));

	pack(message, header, fixed, payload);
	if (conn->user) {
		message->is_answered = true;
		waitq_wake_all(&message->answered);
		return;
	}
	message->conn = conn;
	conn_get(conn);
	fiber_spawn(answer, message);
}

static struct conn *new_conn(uint32_t node, const struct conn_ops *ops, unsigned int refs)
{
	struct conn *conn = xmalloc(sizeof(*conn));

	*conn = (struct conn){ .transport = &transport, .ops = ops, .node = node, .refs = refs };
	return conn;
}

static struct conn *connect_to(uint32_t node, const struct conn_ops *ops, int64_t deadline_ns)
{
	(void)deadline_ns;
	errno = ETIMEDOUT;
	return peers[node].is_silent ? NULL : new_conn(node, ops, 2);
}

static int start_accepting(const struct conn_ops *ops)
{
	serving = ops;
	return 0;
}

static void close_conn(void *arg)
{
	struct conn *conn = arg;

	conn->ops->closed(conn);
	conn_put(conn);
}

static void shut(struct conn *conn)
{
	fiber_spawn(close_conn, conn);
}

static void free_conn(struct conn *conn)
{
	free(conn);
}

static const struct transport transport = { connect_to, start_accepting, send_message, shut, free_conn };

int peer_call(uint32_t op, struct rpc *call, bool is_late)
{
	const struct message_header header = { .id = 1,
					       .op = op,
					       .fixed_len = rpc_find_op(op)->req_len,
					       .payload_len = (uint32_t)call->in_len,
					       .out_cap = (uint32_t)call->out_cap,
					       .clock_ms = is_late ? (uint32_t)(monotonic_ns() / NS_PER_MS - 1000) | 1
								   : 0 };
	struct conn *conn = new_conn(call->from, serving, 1);
	struct message reply = { 0 };

	conn->user = &reply;
	deliver(conn, &header, call->req, call->in);
	while (!reply.is_answered)
		waitq_wait(&reply.answered, NO_DEADLINE);
	if (call->rep)
		memcpy(call->rep, reply.fixed, reply.header.fixed_len);
	call->out_len = MIN(reply.header.payload_len, call->out_cap);
	if (call->out_len)
		memcpy(call->out, reply.payload, call->out_len);
	conn->user = NULL;
	conn_put(conn);
	return reply.header.result;
}

int peer_offer(const struct message_header *header)
{
	struct conn conn = { .transport = &transport, .node = 1 };
	struct destination to;
	const int err = serving->arriving(&conn, header, &to, true);

	if (!err)
		serving->abandoned(&conn, to.owner);
	return err;
}

static int start_network(void *unused)
{
	(void)unused;
	rpc_use_transport(&transport);
	return rpc_start();
}

void peers_begin(int64_t timeout_ns, int (*serve)(void *unused))
{
	static struct job_node nodes[NR_NODES] = {
		{ .host = "n0" }, { .host = "n1" }, { .host = "n2" }, { .host = "n3" }
	};

	/* A failure in a fiber cannot jump back to cmocka's thread. */
	setenv("CMOCKA_TEST_ABORT", "1", 1);
	job.nodes = nodes;
	job.nr_nodes = NR_NODES;
	job.nr_disks = 1;
	job.timeout_ns = timeout_ns;
	job_assign_homes();
	protocol_define();
	if (loop_start() || loop_call(serve, NULL) || loop_call(start_network, NULL))
		abort();
}

static int start_test(void *test)
{
	memset(peers, 0, sizeof(peers));
	for (uint32_t node = 1; node < NR_NODES; node++)
		while (!node_answers(node))
			fiber_sleep(NS_PER_MS);
	((void (*)(void))test)();
	return 0;
}

void run_in_fiber(void **test)
{
	loop_call(start_test, *test);
}
