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

static struct extend_rep extended[NR_NODES];
static struct lease_key excluded[16];

/* Returns how many leases are left out. */
static size_t extend(uint32_t node)
{
	const struct number_rep heard = { extended[node].heard };
	struct rpc call = { node, &heard, &extended[node], .out = excluded, .out_cap = sizeof(excluded) };

	assert_int_equal(peer_call(OP_EXTEND, &call, false), 0);
	return call.out_len / sizeof(*excluded);
}

static void outlive_leases(void)
{
	fiber_sleep(LEASE_NS + KERNEL_LETS_GO_NS + NS_PER_MS);
}

static void only_a_holder_with_a_term_is_called_and_the_other_hears_later(void)
{
	assert_true(lease_grant_attr(60, 2) && lease_grant_attr(60, 3));
	extend(3);
	outlive_leases();
	extend(2);
	/* A grant to one holder prolongs no other's. */
	assert_true(lease_grant_attr(60, 1));
	lease_unbar(lease_bar_attr(60, NO_NODE));
	assert_int_equal(peers[2].nr_calls[OP_RECALL], 1);
	assert_int_equal(peers[3].nr_calls[OP_RECALL], 0);
	assert_int_equal(extend(2), 0);
	/* Until it is known to have heard. */
	for (uint64_t heard = extended[3].heard, tries = 0; tries < 2; tries++) {
		extended[3].heard = heard;
		assert_int_equal(extend(3), 1);
		assert_true(excluded[0].ino == 60 && excluded[0].part == LEASE_ATTR && !extended[3].restart);
	}
	assert_int_equal(extend(3), 0);
}

static int extend_during_recall(struct rpc *call)
{
	(void)call;
	assert_int_equal(extend(2), 1);
	assert_int_equal(excluded[0].ino, 70);
	return 0;
}

static void a_term_that_overtakes_a_recall_leaves_its_lease_out(void)
{
	extend(2);
	peers[2].handlers[OP_RECALL] = extend_during_recall;
	assert_true(lease_grant_attr(70, 2));
	lease_unbar(lease_bar_attr(70, NO_NODE));
	assert_int_equal(peers[2].nr_calls[OP_RECALL], 1);
}

static void a_holder_that_falls_far_behind_starts_afresh(void)
{
	for (uint64_t ino = 1000; ino <= 1000 + MAX_EXCLUDED; ino++) {
		assert_true(lease_grant_attr(ino, 3));
		lease_outdate_attr(ino, false);
	}
	assert_int_equal(extend(3), 0);
	assert_true(extended[3].restart);
	extend(3);
	assert_false(extended[3].restart);
}

static uint32_t nr_unanswered[NR_NODES];

static void note_unanswered(uint64_t ino, uint32_t node, int64_t until_ns)
{
	nr_unanswered[node] += ino == 80 && until_ns <= monotonic_ns();
}

static void a_holder_is_not_forgotten_in_silence(void)
{
	lease_on_unanswered(note_unanswered);
	assert_true(lease_grant_attr(80, 1));
	/* As many as home will have. */
	for (uint64_t ino = 100000; ino < 1000000 && lease_grant_attr(ino, 2);)
		ino++;
	for (int tries = 0; tries < 10 && !nr_unanswered[1]; tries++)
		outlive_leases();
	assert_int_equal(nr_unanswered[1], 1);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		fiber_test(a_change_recalls_all_holders_but_its_origin),
		fiber_test(nothing_is_granted_until_the_last_change_ends),
		fiber_test(names_and_times_have_leases_of_their_own),
		fiber_test(a_silent_holder_is_outwaited),
		fiber_test(a_busy_directory_leases_only_its_subdirectories),
		fiber_test(only_a_holder_with_a_term_is_called_and_the_other_hears_later),
		fiber_test(a_term_that_overtakes_a_recall_leaves_its_lease_out),
		fiber_test(a_holder_that_falls_far_behind_starts_afresh),
		fiber_test(a_holder_is_not_forgotten_in_silence),
	};

	peers_begin(4 * NS_PER_S, serve);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
