/* No change goes on while another node may still believe what it has cached. */
#include <string.h>

#include "fs/meta/coherence/lease.h"
#include "tests/unit/peers.h"

static struct lease_key recalled;
static char recalled_name[NAME_BYTES + 1];

static int note_recall(struct rpc *call)
{
	recalled = *(const struct lease_key *)call->req;
	*(char *)mempcpy(recalled_name, call->in, call->in_len) = '\0';
	return 0;
}

static int serve(void *unused)
{
	(void)unused;
	lease_start();
	return 0;
}

static void a_change_recalls_all_holders_but_its_origin(void)
{
	assert_true(lease_grant_attr(10, 1) && lease_grant_attr(10, 2) && lease_grant_attr(11, 3));
	lease_unbar(lease_bar_attr(10, 2));
	assert_int_equal(peers[1].nr_calls[OP_RECALL], 1);
	assert_int_equal(peers[2].nr_calls[OP_RECALL] + peers[3].nr_calls[OP_RECALL], 0);
	lease_unbar(lease_bar_attr(10, NO_NODE));
	assert_int_equal(peers[1].nr_calls[OP_RECALL], 1);
	assert_int_equal(peers[2].nr_calls[OP_RECALL], 1);
}

static void nothing_is_granted_until_the_last_change_ends(void)
{
	struct lease *first = lease_bar_attr(20, NO_NODE), *second = lease_bar_attr(20, NO_NODE);

	assert_false(lease_grant_attr(20, 1));
	assert_true(lease_grant_attr(21, 1));
	lease_unbar(first);
	assert_false(lease_grant_attr(20, 1));
	lease_unbar(second);
	assert_true(lease_grant_attr(20, 1));
}

static void names_and_times_have_leases_of_their_own(void)
{
	peers[1].handlers[OP_RECALL] = peers[2].handlers[OP_RECALL] = note_recall;
	assert_true(lease_grant_name(30, 1000, false, 1) && lease_grant_times(30, 2) && lease_grant_attr(30, 3));
	lease_unbar(lease_bar_name(30, 1000, "name", NO_NODE));
	assert_string_equal(recalled_name, "name");
	lease_unbar(lease_bar_times(30, NO_NODE));
	assert_true(recalled.ino == 30 && recalled.part == LEASE_TIMES && !*recalled_name);
	assert_int_equal(peers[3].nr_calls[OP_RECALL], 0);
}

static void a_silent_holder_is_outwaited(void)
{
	const int64_t asked_ns = monotonic_ns();

	assert_true(lease_grant_attr(40, 1));
	peers[1].is_silent = true;
	lease_unbar(lease_bar_attr(40, NO_NODE));
	assert_true(monotonic_ns() >= asked_ns + LEASE_NS);
}

static void a_busy_directory_leases_only_its_subdirectories(void)
{
	uint64_t hash = 1000;

	for (; hash < 1100 && lease_grant_name(50, hash, false, 2); hash++)
		lease_unbar(lease_bar_name(50, hash, "name", NO_NODE));
	assert_true(hash > 1000 && hash < 1100);
	assert_true(lease_grant_name(50, hash, true, 2));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		fiber_test(a_change_recalls_all_holders_but_its_origin),
		fiber_test(nothing_is_granted_until_the_last_change_ends),
		fiber_test(names_and_times_have_leases_of_their_own),
		fiber_test(a_silent_holder_is_outwaited),
		fiber_test(a_busy_directory_leases_only_its_subdirectories),
	};

	peers_begin(4 * NS_PER_S, serve);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
