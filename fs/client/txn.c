#include "fs/client/txn.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/base/crash.h"
#include "fs/cluster/job.h"
#include "fs/loop/loop.h"
#include "fs/net/rpc.h"
#include "fs/proto/protocol.h"
#include "fs/proto/timing.h"

#define QUICK_RETRIES 2
#define MAX_BACKOFF_MS 16
/* Only a crowd of changes to the same names takes this long: one that is stuck behind a lost node fails at once. */
#define MAX_RETRYING_NS MAX(3 * job.timeout_ns, 30 * NS_PER_S)

/* One try at a change. */
struct attempt {
	struct list link; /* in `attempts`, by id, until every node has finished */
	struct txn_req req;
	uint32_t prepared[MAX_STEPS + 1]; /* the node of each part, or NO_NODE once it has finished */
	size_t nr_prepared;
	int outcome; /* 1, 0, or negative while it is unknown */
};

static struct list attempts;
static uint64_t last_id;

struct step *txn_add(struct txn *txn, enum step_kind kind, uint64_t dir, const char *name, uint64_t ino)
{
	struct step *step = &txn->steps[txn->nr_steps++];

	*step = (struct step){ .kind = kind, .dir = dir, .ino = ino };
	if (name) {
		step->name_len = (uint32_t)strlen(name);
		memcpy(step->name, name, step->name_len + 1);
	}
	return step;
}

static struct attempt *begin_attempt(struct txn *txn, uint32_t decider)
{
	struct attempt *attempt = xcalloc(1, sizeof(*attempt));

	txn->time_ns = txn->newborn ? txn->newborn->inode.attr.ctime_ns : realtime_ns();
	attempt->req = (struct txn_req){
		.id = (uint64_t)job.incarnation << ID_COUNTER_BITS | ++last_id,
		.time_ns = txn->time_ns,
		.coordinator = job.self,
		.decider = decider,
		.may_wait = true,
		.from_kernel = txn->kernel_carries ? KERNEL_CARRIES : txn->from_kernel,
	};
	list_append(&attempts, &attempt->link);
	attempt->req.done_below = list_first(&attempts, struct attempt, link)->req.id;
	return attempt;
}

/* Returns whether all have finished now. */
static bool try_to_finish(struct attempt *attempt)
{
	struct txn_req req = attempt->req;
	bool finished = true;

	if (attempt->outcome < 0)
		return false;
	req.commit = (uint32_t)attempt->outcome;
	/* Backwards, so that the lock on moving directories goes last. */
	for (req.part = (uint32_t)attempt->nr_prepared; req.part--;) {
		uint32_t *node = &attempt->prepared[req.part];

		if (*node != NO_NODE && rpc_ask(*node, OP_TXN_FINISH, &req, NULL) < 0)
			finished = false;
		else
			*node = NO_NODE;
		crash_point("change-finishing");
	}
	if (finished) {
		list_remove(&attempt->link);
		free(attempt);
	}
	return finished;
}

static uint32_t awaited_node(const struct attempt *attempt)
{
	uint32_t node = attempt->req.decider;

	for (size_t i = 0; i < attempt->nr_prepared && attempt->outcome >= 0; i++)
		if (attempt->prepared[i] != NO_NODE)
			node = attempt->prepared[i];
	return node;
}

/* The decider must remember the outcome for as long as a node may need it, so the attempt stays until none does. */
static void finish_in_background(void *arg)
{
	struct attempt *attempt = arg;

	for (;;) {
		if (attempt->outcome < 0)
			attempt->outcome = rpc_ask(attempt->req.decider, OP_TXN_OUTCOME, &attempt->req, NULL);
		if (try_to_finish(attempt))
			return;
		node_pause(awaited_node(attempt));
	}
}

/* Only this node's own share can have the newborn. */
static int send_share(struct attempt *attempt, uint32_t node, uint32_t op, const struct newborn *newborn,
		      struct rpc *call)
{
	struct txn_req req = attempt->req;
	char *payload = NULL;
	int err;

	if (newborn && node == job.self) {
		req.newborn_bytes = (uint32_t)(offsetof(struct newborn, target) + strlen(newborn->target) + 1);
		payload = xmalloc(call->in_len + sizeof(*newborn));
		memcpy(mempcpy(payload, call->in, call->in_len), newborn, req.newborn_bytes);
		call->in = payload;
		call->in_len += req.newborn_bytes;
	}
	call->req = &req;
	err = rpc_call(node, op, call);
	call->req = call->in = NULL;
	free(payload);
	return err;
}

static int prepare(struct attempt *attempt, uint32_t node, const struct step *steps, size_t count,
		   const struct newborn *newborn)
{
	struct rpc call = { .in = steps, .in_len = count * sizeof(*steps) };
	int err;

	attempt->req.part = (uint32_t)attempt->nr_prepared;
	err = send_share(attempt, node, OP_TXN_PREPARE, newborn, &call);
	/* A node whose answer was lost will ask for the outcome by itself. */
	if (err)
		return err;
	crash_point("change-prepared");
	attempt->prepared[attempt->nr_prepared++] = node;
	attempt->req.shared = true;
	/* Nobody can wait for an inode that has no name yet, and nobody who waits for the move lock holds anything. */
	if (steps[0].kind != STEP_MOVE_LOCK && !(count == 1 && steps[0].kind == STEP_NEW))
		attempt->req.may_wait = false;
	return 0;
}

static int decide(struct attempt *attempt, struct txn *txn, const struct step *steps, size_t count)
{
	struct txn_rep rep = { 0 };
	struct rpc call = { .rep = &rep, .in = steps, .in_len = count * sizeof(*steps) };
	int64_t asked_ns = monotonic_ns();
	int err;

	err = send_share(attempt, attempt->req.decider, OP_TXN_DECIDE, txn->newborn, &call);
	crash_point("change-decided");
	attempt->outcome = err == -EIO && attempt->req.shared && call.delivery != RPC_UNSENT ? err : !err;
	txn->name_until_ns = rep.leased ? asked_ns + MIN(KERNEL_NAME_NS, LEASE_NS) : 0;
	return err;
}

/* Copies the steps that `node` holds, and marks them in `nodes` as taken. */
static size_t take_share(const struct txn *txn, uint32_t *nodes, uint32_t node, struct step *share)
{
	size_t count = 0;

	for (size_t i = 0; i < txn->nr_steps; i++) {
		if (nodes[i] == node) {
			share[count++] = txn->steps[i];
			nodes[i] = NO_NODE;
		}
	}
	return count;
}

static int try_once(struct txn *txn)
{
	static const struct step move_lock = { .kind = STEP_MOVE_LOCK };
	uint32_t nodes[MAX_STEPS] = { 0 };
	struct step share[MAX_STEPS];
	struct attempt *attempt;
	int err = 0;

	for (size_t i = 0; i < txn->nr_steps; i++)
		nodes[i] = step_node(&txn->steps[i]);
	attempt = begin_attempt(txn, nodes[0]);
	if (txn->check_move)
		err = prepare(attempt, step_node(&move_lock), &move_lock, 1, NULL);
	if (txn->check_move && !err)
		err = txn->check_move(txn);
	for (size_t i = 1; i < txn->nr_steps && !err; i++) {
		uint32_t node = nodes[i];

		if (node != NO_NODE && node != nodes[0])
			err = prepare(attempt, node, share, take_share(txn, nodes, node, share), txn->newborn);
	}
	if (!err)
		err = decide(attempt, txn, share, take_share(txn, nodes, nodes[0], share));
	if (!try_to_finish(attempt))
		fiber_spawn(finish_in_background, attempt);
	return err;
}

/* Asks where the entries lie, unless there has been news since the try began. */
static int find_entries(const struct txn *txn, uint64_t nr_news)
{
	const bool has_news = nr_news != dir_count_news();
	int err = 0;

	for (size_t i = 0; i < txn->nr_steps && !has_news && !err; i++)
		if (txn->steps[i].kind == STEP_ENTRY)
			err = dir_ask_split(txn->steps[i].dir);
	return err ? err : nr_news == dir_count_news() ? -EIO : -EAGAIN;
}

int txn_run(struct txn *txn)
{
	int64_t deadline_ns = awake_ns() + MAX_RETRYING_NS;

	for (uint32_t tries = 1;; tries++) {
		const uint64_t nr_news = dir_count_news();
		int err = try_once(txn);

		if (err == -EREMOTE)
			err = find_entries(txn, nr_news);
		if (err != -EAGAIN)
			return err;
		if (awake_ns() > deadline_ns)
			return -EIO;
		if (tries <= QUICK_RETRIES)
			fiber_yield();
		else
			fiber_sleep(randombytes_uniform(MIN(tries, MAX_BACKOFF_MS) * NS_PER_MS));
	}
}
