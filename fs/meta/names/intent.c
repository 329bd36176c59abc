#include "fs/meta/names/intent.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/crash.h"
#include "fs/base/log.h"
#include "fs/cluster/job.h"
#include "fs/db/db.h"
#include "fs/loop/loop.h"
#include "fs/meta/coherence/lease.h"
#include "fs/meta/inode.h"
#include "fs/meta/names/entry.h"
#include "fs/meta/names/pending.h"
#include "fs/meta/names/shard.h"
#include "fs/meta/names/split.h"
#include "fs/meta/names/step.h"
#include "fs/meta/names/tally.h"
#include "fs/net/rpc.h"
#include "fs/proto/protocol.h"

_Static_assert(sizeof(struct txn_req) == 56, "store format");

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
	list_for_each(share, pending_shares(), struct share, link) {
		const struct txn_req *own = &share->intent.req;

		if (share->prepared && own->id == req->id && own->coordinator == req->coordinator &&
		    own->part == req->part)
			return share;
	}
	return NULL;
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
			err = entry_import(steps[i].dir, steps[i].name);
		else if (steps[i].kind == STEP_UNLINK)
			err = entry_import(steps[i].ino, NULL);
	}
	return err;
}

/* What steps in or on split directories need of other nodes. */
static int consult_shards(const struct step *steps, size_t count)
{
	int err = 0;

	for (size_t i = 0; i < count && !err; i++)
		if (steps[i].kind == STEP_UNLINK)
			err = tally_check_empty(steps[i].ino);
	for (size_t i = 0; i < count && !err; i++)
		if (steps[i].kind == STEP_ENTRY && held_as_shard(steps[i].dir))
			err = tally_announce(steps[i].dir);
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
	err = pending_admit(steps, count, req->may_wait);
	if (!err)
		err = check_steps(steps, count);
	if (err)
		return err;
	share = pending_add(req, steps, count);
	err = consult_shards(steps, count);
	if (!err)
		pending_bar_leases(share);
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
		pending_end(share);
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
			lease_force_name(step->dir, entry_hash(step->name), req->coordinator,
					 req->from_kernel == KERNEL_CARRIES ? LEASE_NS : KERNEL_NAME_NS);
		step_applied(step);
		split_consider(step, req);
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
		pending_end(share);
	return err;
}

static void ask_for_outcome(void *arg)
{
	struct txn_req *req = arg;

	while (find_prepared(req)) {
		int outcome = rpc_ask(req->decider, OP_TXN_OUTCOME, req, NULL);

		if (outcome < 0 || finish(req, outcome))
			node_pause(req->decider);
	}
	free(req);
}

static void on_overdue(struct timer *timer)
{
	struct txn_req *req = xmalloc(sizeof(*req));

	*req = container_of(timer, struct share, overdue)->intent.req;
	fiber_spawn(ask_for_outcome, req);
}

static int prepare(const struct txn_req *req, const struct step *steps, size_t count, const struct newborn *newborn)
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
		pending_end(share);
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

	for (; !db_seek_within(DB_DECISIONS, req->coordinator, id, &id, &value) && id < req->done_below; id++) {
		struct db_key key = db_key(req->coordinator, id);

		if (value.len && *(const uint8_t *)value.data)
			db_delete(DB_DECISIONS, DB_BYTES(key));
	}
}

static int decide(const struct txn_req *req, const struct step *steps, size_t count, const struct newborn *newborn,
		  struct txn_rep *rep)
{
	struct db_key key = decision_key(req);
	uint8_t committed = 1;
	struct share *share;
	int err = begin_share(req, steps, count, &share);

	if (err)
		return err;
	if (req->shared && !db_read(DB_DECISIONS, DB_BYTES(key), &committed, sizeof(committed))) {
		db_abort();
		pending_end(share);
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
	pending_end(share);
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

static bool newborn_is_valid(const struct newborn *newborn, size_t len)
{
	const size_t fixed = offsetof(struct newborn, target);

	return len > fixed && len <= sizeof(*newborn) && !newborn->target[len - fixed - 1] &&
	       newborn->inode.name_len <= NAME_BYTES;
}

/* -EAGAIN if it would have to wait for another change and may not, or if the change was given up meanwhile. */
static int serve_share(struct rpc *call, bool decides)
{
	const struct txn_req *req = call->req;
	const size_t extra = req->newborn_bytes;
	const struct newborn *newborn = NULL;
	int count = extra > call->in_len ? -EPROTO : count_steps(call->in, call->in_len - extra);

	if (count < 0)
		return count;
	if (extra) {
		newborn = (const void *)((const struct step *)call->in + count);
		if (call->from != job.self || !newborn_is_valid(newborn, extra))
			return -EPROTO;
	}
	return decides ? decide(req, call->in, (size_t)count, newborn, call->rep)
		       : prepare(req, call->in, (size_t)count, newborn);
}

static int serve_prepare(struct rpc *call)
{
	return serve_share(call, false);
}

static int serve_decide(struct rpc *call)
{
	return serve_share(call, true);
}

static int serve_new_ino(struct rpc *call)
{
	struct number_rep *ino = call->rep;

	ino->value = inode_next_number();
	return ino->value ? 0 : -ENOSPC;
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
	int err = db_read(DB_DECISIONS, DB_BYTES(key), &committed, sizeof(committed));

	if (err != -ENOENT)
		return err ? err : committed != 0;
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
		pending_add(&intent.req, intent.steps, (size_t)count)->prepared = true;
}

/* The coordinator will not tell the outcome. */
static void on_coordinator_gone(uint32_t node)
{
	list_for_each(share, pending_shares(), struct share, link)
		if (share->intent.req.coordinator == node && timer_is_set(&share->overdue))
			timer_set(&share->overdue, monotonic_ns(), on_overdue);
}

int intent_serve(void)
{
	static struct node_hooks hooks = { .lost = on_coordinator_gone, .restarted = on_coordinator_gone };
	struct db_bytes key, value;
	int err = db_seek(DB_INTENTS, (struct db_bytes){ 0 }, &key, &value);

	for (; !err; err = db_next(DB_INTENTS, &key, &value))
		load_intent(value);
	/* No lease has been granted yet, so this does not wait. */
	list_for_each(share, pending_shares(), struct share, link)
		pending_bar_leases(share);
	nodes_watch(&hooks);
	rpc_serve(OP_TXN_PREPARE, serve_prepare);
	rpc_serve(OP_TXN_DECIDE, serve_decide);
	rpc_serve(OP_TXN_FINISH, serve_finish);
	rpc_serve(OP_TXN_OUTCOME, serve_outcome);
	rpc_serve(OP_NEW_INO, serve_new_ino);
	return unless_absent(err);
}

void intent_recover(void)
{
	list_for_each(share, pending_shares(), struct share, link)
		if (share->prepared && !timer_is_set(&share->overdue))
			on_overdue(&share->overdue);
}
