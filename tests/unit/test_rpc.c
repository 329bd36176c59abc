/* A call gets its answer or an error, and a request that its caller has given up undoes nothing. */
#include <string.h>

#include "tests/unit/peers.h"

#define TEST_OPS(X)                             \
	X(250, ECHO, number_rep, number_rep, 0) \
	X(251, STORE, number_rep, nothing, 0)

enum {
	TEST_OPS(RPC_OP_NUMBER)
};

static unsigned int nr_begun;
static bool stalls;
static struct waitq resumed;

static int echo(struct rpc *call)
{
	((struct number_rep *)call->rep)->value = ((const struct number_rep *)call->req)->value + 1;
	call->out_len = MIN(call->in_len, call->out_cap);
	memcpy(call->out, call->in, call->out_len);
	return 7;
}

static int store(struct rpc *call)
{
	nr_begun++;
	while (stalls && call->from)
		waitq_wait(&resumed, NO_DEADLINE);
	return 0;
}

static uint64_t key_of(const void *req)
{
	return ((const struct number_rep *)req)->value;
}

static int still_waits(struct rpc *call)
{
	(void)call;
	return 1;
}

static int serve(void *unused)
{
	static const struct rpc_op ops[] = { TEST_OPS(RPC_OP_ROW) };

	(void)unused;
	rpc_define(ops, ARRAY_SIZE(ops));
	rpc_serve(OP_ECHO, echo);
	rpc_serve(OP_STORE, store);
	rpc_order(OP_STORE, key_of);
	return 0;
}

static void a_call_to_self_is_like_any_other(void)
{
	peers[1].handlers[OP_ECHO] = echo;
	for (uint32_t node = 0; node < 2; node++) {
		struct number_rep rep = { 0 };
		char out[8] = "";
		struct rpc call = { .req = &(struct number_rep){ 41 },
				    .rep = &rep,
				    .in = "text",
				    .in_len = 5,
				    .out = out,
				    .out_cap = sizeof(out) };

		assert_int_equal(rpc_call(node, OP_ECHO, &call), 7);
		assert_int_equal(rep.value, 42);
		assert_string_equal(out, "text");
		assert_int_equal(rpc_count_sent(OP_ECHO), node);
	}
}

static void a_home_is_called_where_the_table_says(void)
{
	const uint64_t ino = 1ULL << INO_SERIAL_BITS | 5;

	job.home_nodes[1] = 3;
	assert_int_equal(home_ask(ino, OP_NOTE, &(struct note_req){ ino, 0 }, NULL), 0);
	job_assign_homes();
	assert_int_equal(peers[1].nr_calls[OP_NOTE], 0);
	assert_int_equal(peers[3].nr_calls[OP_NOTE], 1);
	assert_int_equal(home_ask((uint64_t)NR_NODES << INO_SERIAL_BITS, OP_NOTE, NULL, NULL), -ESTALE);
}

static void a_silent_node_is_lost_and_sent_nothing_twice(void)
{
	struct rpc call = { 0 };

	peers[2].is_silent = true;
	assert_int_equal(rpc_call(2, OP_STORE, &call), -EIO);
	assert_int_equal(call.delivery, RPC_IN_DOUBT);
	assert_int_equal(node_state(2), NODE_SILENT);
	assert_int_equal(rpc_call(2, OP_STORE, &call), -EIO);
	assert_int_equal(call.delivery, RPC_UNSENT);
	peers[2].is_silent = false;
	while (node_is_lost(2))
		fiber_sleep(NS_PER_MS);
	assert_int_equal(peers[2].nr_calls[OP_STORE], 1);
}

static void a_late_request_begins_only_if_its_caller_waits(void)
{
	struct rpc call = { .from = 1, .req = &(struct number_rep){ 1 } };

	nr_begun = 0;
	assert_int_equal(peer_call(OP_STORE, &call, true), -EIO);
	assert_int_equal(nr_begun, 0);
	peers[1].handlers[OP_AWAITED] = still_waits;
	assert_int_equal(peer_call(OP_STORE, &call, true), 0);
	assert_int_equal(nr_begun, 1);
}

static void store_late(void *unused)
{
	(void)unused;
	peer_call(OP_STORE, &(struct rpc){ .from = 1, .req = &(struct number_rep){ 1 } }, true);
}

static void store_here(void *done)
{
	*(bool *)done = !rpc_ask(0, OP_STORE, &(struct number_rep){ 1 }, NULL);
}

static void a_write_waits_for_a_late_one_with_its_key(void)
{
	static bool done;

	peers[1].handlers[OP_AWAITED] = still_waits;
	nr_begun = 0;
	stalls = true;
	fiber_spawn(store_late, NULL);
	while (!nr_begun)
		fiber_yield();
	fiber_spawn(store_here, &done);
	assert_int_equal(rpc_ask(0, OP_STORE, &(struct number_rep){ 2 }, NULL), 0);
	fiber_sleep(10 * NS_PER_MS);
	assert_false(done);
	stalls = false;
	waitq_wake_all(&resumed);
	while (!done)
		fiber_yield();
	assert_int_equal(nr_begun, 3);
}

static void a_hold_lets_only_marked_operations_pass(void)
{
	static bool done;

	rpc_hold(true);
	fiber_spawn(store_here, &done);
	assert_int_equal(peer_call(OP_PING, &(struct rpc){ .from = 1, .req = &(struct nothing){ 0 } }, false), 0);
	fiber_sleep(10 * NS_PER_MS);
	assert_false(done);
	rpc_hold(false);
	while (!done)
		fiber_yield();
}

static void a_header_must_fit_its_table(void)
{
	const uint32_t len = sizeof(struct number_rep);

	assert_int_equal(peer_offer(&(struct message_header){ .op = OP_ECHO, .fixed_len = len }), 0);
	assert_int_equal(peer_offer(&(struct message_header){ .op = OP_ECHO, .fixed_len = len + 1 }), -EPROTO);
	assert_int_equal(peer_offer(&(struct message_header){ .op = 255 }), -EPROTO);
	assert_int_equal(peer_offer(&(struct message_header){ .op = RPC_MAX_OPS }), -EPROTO);
	assert_int_equal(
		peer_offer(&(struct message_header){ .op = OP_ECHO, .fixed_len = len, .out_cap = RPC_MAX_PAYLOAD + 1 }),
		-EPROTO);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		fiber_test(a_call_to_self_is_like_any_other),
		fiber_test(a_home_is_called_where_the_table_says),
		fiber_test(a_silent_node_is_lost_and_sent_nothing_twice),
		fiber_test(a_late_request_begins_only_if_its_caller_waits),
		fiber_test(a_write_waits_for_a_late_one_with_its_key),
		fiber_test(a_hold_lets_only_marked_operations_pass),
		fiber_test(a_header_must_fit_its_table),
	};

	peers_begin(NS_PER_S, serve);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
