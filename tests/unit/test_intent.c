/* A change of names is whole or absent, whatever becomes of the node that asked for it, or of this one. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/meta/inode.h"
#include "fs/meta/names/entry.h"
#include "fs/meta/names/intent.h"
#include "fs/meta/server.h"
#include "tests/unit/peers.h"

#define COORDINATOR 1
#define DECIDER 2
#define FAR_INO (3ULL << INO_SERIAL_BITS | 9)

static char folder[] = "/tmp/sfs-intent-XXXXXX", path[sizeof(folder) + 16];

static bool has_no_room(uint64_t bytes)
{
	(void)bytes;
	return false;
}

static void ignore_growth(void)
{
}

static int serve(void *unused)
{
	static const struct db_space space = { has_no_room, ignore_growth };
	struct reason why;

	(void)unused;
	return db_open(path, &space, &why) || inode_start() || meta_serve();
}

/* Sends this node its share of change `id`, which gives FAR_INO that name in the root. */
static int ask(uint32_t op, uint64_t id, const char *name, bool commit)
{
	const struct txn_req req = { .id = id,
				     .coordinator = COORDINATOR,
				     .decider = op == OP_TXN_DECIDE ? 0 : DECIDER,
				     .shared = true,
				     .commit = commit };
	struct step step = { .kind = STEP_ENTRY, .dir = ROOT_INO, .ino = FAR_INO, .type = S_IFREG };

	step.name_len = (uint32_t)snprintf(step.name, sizeof(step.name), "%s", name);
	return peer_call(op, &(struct rpc){ .from = COORDINATOR, .req = &req, .in = &step, .in_len = sizeof(step) },
			 false);
}

/* As a client does, which waits for a prepared change. Once the root is quiet, absence comes as a lease. */
static int look_up(const char *name)
{
	const struct ino_req req = { ROOT_INO };
	struct lookup_rep entry;
	struct rpc call = { .req = &req, .rep = &entry, .in = name, .in_len = strlen(name) };
	const int err = home_call(ROOT_INO, OP_LOOKUP, &call);

	return err || entry.ino ? err : -ENOENT;
}

static int say_committed_if_odd(struct rpc *call)
{
	return (int)(((const struct txn_req *)call->req)->id % 2);
}

static int prepare_two(void *unused)
{
	(void)unused;
	return ask(OP_TXN_PREPARE, 1, "committed", false) || ask(OP_TXN_PREPARE, 2, "given up", false);
}

static void a_restart_settles_the_log_by_asking_the_decider(void)
{
	assert_int_equal(db_count(DB_INTENTS), 2);
	peers[DECIDER].handlers[OP_TXN_OUTCOME] = say_committed_if_odd;
	intent_recover();
	assert_int_equal(look_up("committed"), 0);
	assert_int_equal(look_up("given up"), -ENOENT);
	assert_int_equal(db_count(DB_INTENTS), 0);
}

static void a_prepared_name_is_locked_until_it_is_finished(void)
{
	struct entry entry;

	assert_int_equal(ask(OP_TXN_PREPARE, 10, "a", false), 0);
	assert_int_equal(entry_get(ROOT_INO, "a", &entry), -ENOENT);
	assert_int_equal(ask(OP_TXN_PREPARE, 11, "a", false), -EAGAIN);
	assert_int_equal(ask(OP_TXN_FINISH, 10, "a", true), 0);
	assert_int_equal(entry_get(ROOT_INO, "a", &entry), 0);
	assert_int_equal(entry.ino, FAR_INO);
	assert_int_equal(ask(OP_TXN_PREPARE, 12, "a", false), -EEXIST);
	assert_int_equal(db_count(DB_INTENTS), 0);
}

static void a_change_that_is_undone_leaves_nothing(void)
{
	assert_int_equal(ask(OP_TXN_PREPARE, 20, "b", false), 0);
	assert_int_equal(ask(OP_TXN_FINISH, 20, "b", false), 0);
	assert_int_equal(look_up("b"), -ENOENT);
	assert_int_equal(db_count(DB_INTENTS), 0);
}

static void the_decider_is_asked_if_no_outcome_comes(void)
{
	peers[DECIDER].handlers[OP_TXN_OUTCOME] = say_committed_if_odd;
	assert_int_equal(ask(OP_TXN_PREPARE, 31, "c", false), 0);
	assert_int_equal(look_up("c"), 0);
	assert_int_equal(peers[DECIDER].nr_calls[OP_TXN_OUTCOME], 1);
}

static void a_decider_keeps_to_what_it_has_said(void)
{
	assert_int_equal(ask(OP_TXN_DECIDE, 40, "d", false), 0);
	assert_int_equal(ask(OP_TXN_OUTCOME, 40, "d", false), 1);
	assert_int_equal(ask(OP_TXN_OUTCOME, 41, "e", false), 0);
	assert_int_equal(ask(OP_TXN_DECIDE, 41, "e", false), -EAGAIN);
	assert_int_equal(look_up("e"), -ENOENT);
}

static void a_name_gives_an_error_while_its_decider_is_lost(void)
{
	peers[DECIDER].is_silent = true;
	peers[DECIDER].handlers[OP_TXN_OUTCOME] = say_committed_if_odd;
	assert_int_equal(ask(OP_TXN_PREPARE, 51, "f", false), 0);
	assert_int_equal(look_up("f"), -EIO);
	peers[DECIDER].is_silent = false;
	while (node_is_lost(DECIDER))
		fiber_sleep(NS_PER_MS);
	assert_int_equal(look_up("f"), 0);
}

static void a_record_that_cannot_be_read_is_no_absence(void)
{
	const struct db_key key = db_key(COORDINATOR, 60);

	assert_int_equal(db_begin(DB_FREES), 0);
	db_put(DB_DECISIONS, DB_BYTES(key), (struct db_bytes){ "too long", 8 });
	assert_int_equal(db_commit(), 0);
	/* A change that has failed deletes nothing, so a loop that deletes what it finds must find no more. */
	assert_int_equal(db_begin(DB_FREES), 0);
	assert_int_equal(db_read(DB_DECISIONS, DB_BYTES(key), &(uint8_t){ 0 }, 1), -EIO);
	assert_int_equal(entry_get(ROOT_INO, "a", &(struct entry){ 0 }), -EIO);
	assert_int_equal(db_commit(), -EIO);
	assert_int_equal(ask(OP_TXN_OUTCOME, 60, "g", false), -EIO);
	assert_int_equal(look_up("a"), 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		fiber_test(a_restart_settles_the_log_by_asking_the_decider),
		fiber_test(a_prepared_name_is_locked_until_it_is_finished),
		fiber_test(a_change_that_is_undone_leaves_nothing),
		fiber_test(the_decider_is_asked_if_no_outcome_comes),
		fiber_test(a_decider_keeps_to_what_it_has_said),
		fiber_test(a_name_gives_an_error_while_its_decider_is_lost),
		fiber_test(a_record_that_cannot_be_read_is_no_absence),
	};
	int status;

	if (!mkdtemp(folder))
		return 1;
	job.store_path = folder;
	snprintf(path, sizeof(path), "%s/meta.db", folder);
	/* The daemon that dies with two changes prepared. */
	if (!fork()) {
		peers_begin(60 * NS_PER_S, serve);
		_exit(loop_call(prepare_two, NULL));
	}
	if (wait(&status) < 0 || status)
		return 1;
	peers_begin(2 * NS_PER_S, serve);
	unlink(path);
	rmdir(folder);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
