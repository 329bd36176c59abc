#include "fs/meta/names/intent.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/crash.h"
#include "fs/base/log.h"
#include "fs/cluster/job.h"
#include "fs/db/db.h"
#include "fs/loop/loop.h"
#include "fs/meta/backing.h"
#include "fs/meta/coherence/lease.h"
#include "fs/meta/names/entry.h"
#include "fs/net/rpc.h"

_Static_assert(sizeof(struct txn_req) == 56, "store format");

#define ASK_AGAIN_NS MIN(NS_PER_S, job.timeout_ns / 8)
#define LOOK_AGAIN_NS MIN(100 * NS_PER_MS, job.timeout_ns / 20)

/* Stored, up to the last step in use. */
struct intent {
	struct txn_req req;
	struct step steps[MAX_STEPS];
};

struct share {
	struct list link;
	struct intent intent;
	size_t nr_steps;
	struct lease *bars[2 * MAX_STEPS];
	size_t nr_bars;
	bool prepared;
	struct timer overdue;
	struct waitq ended;
};

/* Few changes are under way at a node at once, so a list will do. */
static struct list shares;
static struct waitq node_returned;

static struct db_key intent_key(const struct txn_req *req)
{
	return db_key((uint64_t)req->part << 32 | req->coordinator, req->id);
}

static struct db_key decision_key(const struct txn_req *req)
{
	return db_key(req->coordinator, req->id);
}

static struct share *find_prepared(const struct txn_req *req)
{
	list_for_each(share, &shares, struct share, link) {
		const struct txn_req *own = &share->intent.req;

		if (share->prepared && own->id == req->id && own->coordinator == req->coordinator &&
		    own->part == req->part)
			return share;
	}
	return NULL;
}

static struct share *find_conflict(const struct step *steps, size_t count, bool prepared_only)
{
	list_for_each(share, &shares, struct share, link)
		for (size_t i = 0; i < share->nr_steps && (share->prepared || !prepared_only); i++)
			for (size_t j = 0; j < count; j++)
				if (step_conflicts(&share->intent.steps[i], &steps[j]))
					return share;
	return NULL;
}

/* Begins to find out whether the nodes that the share waits for are there. Returns whether it is stuck for now. */
static bool is_stuck(const struct share *share)
{
	if (!share->prepared)
		return false;
	node_suspect(share->intent.req.coordinator);
	node_suspect(share->intent.req.decider);
	return node_is_lost(share->intent.req.decider);
}

/* Time is counted in short waits, so that a pause of this node is not taken for a long one. */
static int wait_for_conflicts(const struct step *steps, size_t count, bool prepared_only)
{
	int64_t waited_ns = 0;
	struct share *other;

	while ((other = find_conflict(steps, count, prepared_only))) {
		if ((waited_ns || node_is_lost(other->intent.req.decider)) && is_stuck(other))
			return -EIO;
		if (waited_ns > 2 * job.timeout_ns)
			return -EIO;
		waited_ns = waitq_wait(&other->ended, monotonic_ns() + LOOK_AGAIN_NS) ? waited_ns + LOOK_AGAIN_NS : 0;
	}
	return 0;
}

static int refuse_conflicts(const struct step *steps, size_t count)
{
	const struct share *other = find_conflict(steps, count, false);

	if (!other)
		return 0;
	return other->prepared && node_is_lost(other->intent.req.decider) ? -EIO : -EAGAIN;
}

bool intent_changes_links(uint64_t ino)
{
	list_for_each(share, &shares, struct share, link)
		for (size_t i = 0; i < share->nr_steps && share->prepared; i++)
			if (share->intent.steps[i].ino == ino &&
			    (share->intent.steps[i].kind == STEP_LINK || share->intent.steps[i].kind == STEP_UNLINK))
				return true;
	return false;
}

static struct share *find_overdue(uint64_t dir)
{
	list_for_each(share, &shares, struct share, link)
		for (size_t i = 0; i < share->nr_steps && share->prepared && !timer_is_set(&share->overdue); i++)
			if (share->intent.steps[i].kind == STEP_ENTRY && share->intent.steps[i].dir == dir &&
			    !node_is_lost(share->intent.req.decider))
				return share;
	return NULL;
}

void intent_catch_up(uint64_t dir)
{
	struct share *share;

	for (int64_t waited_ns = 0; waited_ns < job.timeout_ns && (share = find_overdue(dir));
	     waited_ns += LOOK_AGAIN_NS)
		waitq_wait(&share->ended, monotonic_ns() + LOOK_AGAIN_NS);
}

void intent_pause(uint32_t node)
{
	waitq_wait(&node_returned, node_is_lost(node) ? NO_DEADLINE : monotonic_ns() + ASK_AGAIN_NS);
}

int intent_wait(const struct step *probe)
{
	return wait_for_conflicts(probe, 1, true);
}

static struct share *add_share(const struct txn_req *req, const struct step *steps, size_t count)
{
	struct share *share = xcalloc(1, sizeof(*share));

	share->intent.req = *req;
	share->nr_steps = count;
	memcpy(share->intent.steps, steps, count * sizeof(*steps));
	list_append(&shares, &share->link);
	return share;
}

static void end_share(struct share *share)
{
	while (share->nr_bars)
		lease_unbar(share->bars[--share->nr_bars]);
	timer_cancel(&share->overdue);
	list_remove(&share->link);
	waitq_wake_all(&share->ended);
	free(share);
}

static void bar_leases(struct share *share)
{
	const struct txn_req *req = &share->intent.req;
	uint32_t origin = req->from_kernel ? req->coordinator : NO_NODE;

	for (size_t i = 0; i < share->nr_steps; i++) {
		const struct step *step = &share->intent.steps[i];

		if (step->kind == STEP_ENTRY && step->old_ino)
			share->bars[share->nr_bars++] =
				lease_bar_name(step->dir, entry_hash(step->name), step->name, origin);
		if (step_changes_links(step))
			share->bars[share->nr_bars++] = lease_bar_attr(step->dir, origin);
		else if (step->kind == STEP_ENTRY)
			share->bars[share->nr_bars++] = lease_bar_times(step->dir, origin);
		if (step->kind == STEP_LINK || step->kind == STEP_UNLINK || step->kind == STEP_MOVE)
			share->bars[share->nr_bars++] = lease_bar_attr(step->ino, origin);
	}
}

static int check_steps(const struct step *steps, size_t count)
{
	int err = 0;

	for (size_t i = 0; i < count && !err; i++)
		err = step_check(&steps[i]);
	return err;
}

/* What the steps take to be missing may still be in the backing directory. */
static int import_names(const struct step *steps, size_t count)
{
	int err = 0;

	for (size_t i = 0; i < count && !err; i++) {
		if (steps[i].kind == STEP_ENTRY && !steps[i].old_ino)
			err = backing_import(steps[i].dir, steps[i].name);
		else if (steps[i].kind == STEP_UNLINK)
			err = backing_import(steps[i].ino, NULL);
	}
	return err;
}

/* Locks, checks and recalls. On success a change of the database is open, and the caller ends the share. */
static int begin_share(const struct txn_req *req, const struct step *steps, size_t count, struct share **result)
{
	enum db_need need = DB_FREES;
	struct share *share;
	int err = import_names(steps, count);

	if (err)
		return err;
	if (req->may_wait)
		err = wait_for_conflicts(steps, count, false);
	else
		err = refuse_conflicts(steps, count);
	if (!err)
		err = check_steps(steps, count);
	if (err)
		return err;
	share = add_share(req, steps, count);
	bar_leases(share);
	for (size_t i = 0; i < count; i++) {
		if (step_grows(&steps[i]))
			need = DB_GROWS;
		/* Names are locked during the recalls, but content is not. */
		if (steps[i].only_version && !err)
			err = step_check(&steps[i]);
	}
	if (!err)
		err = db_begin(need);
	if (err)
		end_share(share);
	*result = share;
	return err;
}

/* Ends the open change of the database with the share's steps. */
static int apply_and_commit(const struct share *share)
{
	const struct txn_req *req = &share->intent.req;
	int err;

	for (size_t i = 0; i < share->nr_steps; i++)
		step_apply(&share->intent.steps[i], req);
	err = db_commit();
	for (size_t i = 0; i < share->nr_steps && !err; i++) {
		const struct step *step = &share->intent.steps[i];

		/* The kernel that asked keeps the name, so later changes must tell it. */
		if (step->kind == STEP_ENTRY && step->ino && req->from_kernel)
			lease_force_name(step->dir, entry_hash(step->name), req->coordinator);
		step_applied(step);
	}
	return err;
}

static int finish(const struct txn_req *req, bool commit)
{
	struct share *share = find_prepared(req);
	struct db_key key = intent_key(req);
	int err = share ? db_begin(DB_FREES) : 0;

	if (!share || err)
		return err;
	db_delete(DB_INTENTS, DB_BYTES(key));
	for (size_t i = 0; i < share->nr_steps && !commit; i++)
		step_undo(&share->intent.steps[i]);
	crash_point("finish-begun");
	err = commit ? apply_and_commit(share) : db_commit();
	crash_point("finish-recorded");
	if (!err)
		end_share(share);
	return err;
}

static void ask_for_outcome(void *arg)
{
	struct txn_req *req = arg;

	while (find_prepared(req)) {
		int outcome = rpc_ask(req->decider, OP_TXN_OUTCOME, req, NULL);

		if (outcome < 0 || finish(req, outcome))
			intent_pause(req->decider);
	}
	free(req);
}

static void on_overdue(struct timer *timer)
{
	struct txn_req *req = xmalloc(sizeof(*req));

	*req = container_of(timer, struct share, overdue)->intent.req;
	fiber_spawn(ask_for_outcome, req);
}

int intent_prepare(const struct txn_req *req, const struct step *steps, size_t count, const struct newborn *newborn)
{
	struct db_key key = intent_key(req);
	struct share *share;
	int err = begin_share(req, steps, count, &share);

	if (err)
		return err;
	if (newborn)
		step_prepare(newborn);
	db_put(DB_INTENTS, DB_BYTES(key), (struct db_bytes){ &share->intent, sizeof(*req) + count * sizeof(*steps) });
	crash_point("prepare-begun");
	err = db_commit();
	crash_point("prepare-recorded");
	if (err) {
		end_share(share);
		return err;
	}
	share->prepared = true;
	/* Soon enough for those who wait for the name; asking gives the change up, if it is still undecided. */
	timer_set(&share->overdue, monotonic_ns() + job.timeout_ns / 2, on_overdue);
	return 0;
}

/* A record that the change was given up stays for good, since its DECIDE could still be on the way. */
static void forget_decisions(const struct txn_req *req)
{
	uint64_t id = req->done_below >> ID_COUNTER_BITS << ID_COUNTER_BITS;
	struct db_bytes value;

	for (; db_seek_within(DB_DECISIONS, req->coordinator, id, &id, &value) && id < req->done_below; id++) {
		struct db_key key = db_key(req->coordinator, id);

		if (value.len && *(const uint8_t *)value.data)
			db_delete(DB_DECISIONS, DB_BYTES(key));
	}
}

int intent_decide(const struct txn_req *req, const struct step *steps, size_t count, const struct newborn *newborn,
		  struct txn_rep *rep)
{
	struct db_key key = decision_key(req);
	uint8_t committed = 1;
	struct share *share;
	int err = begin_share(req, steps, count, &share);

	if (err)
		return err;
	if (req->shared && db_read(DB_DECISIONS, DB_BYTES(key), &committed, sizeof(committed))) {
		db_abort();
		end_share(share);
		return -EAGAIN;
	}
	if (req->shared) {
		forget_decisions(req);
		db_put(DB_DECISIONS, DB_BYTES(key), DB_BYTES(committed));
	}
	if (newborn)
		step_prepare(newborn);
	crash_point("decide-begun");
	err = apply_and_commit(share);
	crash_point("decide-recorded");
	end_share(share);
	rep->leased = req->from_kernel && !lease_is_contended(steps[0].dir);
	return err;
}

/* Returns how many steps the payload holds, or -EPROTO. */
static int count_steps(const struct step *steps, size_t len)
{
	size_t count = len / sizeof(*steps);

	if (!count || count > MAX_STEPS || len % sizeof(*steps))
		return -EPROTO;
	for (size_t i = 0; i < count; i++)
		if (!step_is_valid(&steps[i]))
			return -EPROTO;
	return (int)count;
}

static int serve_prepare(struct rpc *call)
{
	int count = count_steps(call->in, call->in_len);

	return count < 0 ? count : intent_prepare(call->req, call->in, (size_t)count, NULL);
}

static int serve_decide(struct rpc *call)
{
	int count = count_steps(call->in, call->in_len);

	return count < 0 ? count : intent_decide(call->req, call->in, (size_t)count, NULL, call->rep);
}

static int serve_finish(struct rpc *call)
{
	const struct txn_req *req = call->req;

	return finish(req, req->commit);
}

/* Returns 1 if the change was committed; else makes sure that it never will be, and returns 0. */
static int serve_outcome(struct rpc *call)
{
	struct db_key key = decision_key(call->req);
	uint8_t committed = 0;
	int err;

	if (db_read(DB_DECISIONS, DB_BYTES(key), &committed, sizeof(committed)))
		return committed != 0;
	err = db_begin(DB_FREES);
	if (err)
		return err;
	db_put(DB_DECISIONS, DB_BYTES(key), DB_BYTES(committed));
	return db_commit();
}

static void load_intent(struct db_bytes value)
{
	struct intent intent;
	int count = -EPROTO;

	if (value.len > sizeof(intent.req) && value.len <= sizeof(intent)) {
		memcpy(&intent, value.data, value.len);
		count = count_steps(intent.steps, value.len - sizeof(intent.req));
	}
	if (count < 0)
		log_error("the intent log holds a damaged record");
	else
		add_share(&intent.req, intent.steps, (size_t)count)->prepared = true;
}

/* The coordinator will not tell the outcome. */
static void on_coordinator_gone(uint32_t node)
{
	list_for_each(share, &shares, struct share, link)
		if (share->intent.req.coordinator == node && timer_is_set(&share->overdue))
			timer_set(&share->overdue, monotonic_ns(), on_overdue);
}

static void on_return(uint32_t node)
{
	(void)node;
	waitq_wake_all(&node_returned);
}

void intent_serve(void)
{
	static struct node_hooks hooks = { .lost = on_coordinator_gone,
					   .returned = on_return,
					   .restarted = on_coordinator_gone };
	struct db_bytes key, value;

	for (bool more = db_seek(DB_INTENTS, (struct db_bytes){ 0 }, &key, &value); more;
	     more = db_next(DB_INTENTS, &key, &value))
		load_intent(value);
	/* No lease has been granted yet, so this does not wait. */
	list_for_each(share, &shares, struct share, link)
		bar_leases(share);
	nodes_watch(&hooks);
	rpc_serve(OP_TXN_PREPARE, serve_prepare);
	rpc_serve(OP_TXN_DECIDE, serve_decide);
	rpc_serve(OP_TXN_FINISH, serve_finish);
	rpc_serve(OP_TXN_OUTCOME, serve_outcome);
}

void intent_recover(void)
{
	list_for_each(share, &shares, struct share, link)
		if (share->prepared && !timer_is_set(&share->overdue))
			on_overdue(&share->overdue);
}

bool intent_is_held(const struct step *probe)
{
	return find_conflict(probe, 1, false);
}
