#include "staging/copy/mover.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/cluster/job.h"

#define REPORT_NS (100 * NS_PER_MS)
/* Even with nothing to say, so that a mover notices when its leader is gone. */
#define QUIET_REPORTS 20
/* For each so many nodes, news waits as long again. */
#define NODES_PER_TICK 128
#define FEW_CHANGES 32
#define LEAVE_NS (12 * NS_PER_S)

static struct list movers;
static struct waitq movers_changed;

void mover_stop(struct mover *mover, enum stop stop)
{
	if (stop <= mover->stop)
		return;
	mover->stop = stop;
	mover->stop_ns = awake_ns();
	waitq_wake_all(&mover->changed);
	waitq_wake_all(&mover->commits.changed);
}

static bool has_news(const struct mover *mover)
{
	for (size_t i = 0; i < NR_COUNTS; i++)
		if (mover->counts[i])
			return true;
	return json_array_size(mover->notes);
}

static int send_report(struct mover *mover)
{
	const size_t len = json_dumpb(mover->notes, NULL, 0, JSON_COMPACT);
	struct report_req req = { .pass = mover->id, .mover = mover->instance, .serial = ++mover->nr_reports };
	char *notes = xmalloc(len);
	struct rpc call = { .req = &req, .in = notes, .in_len = len };
	const int64_t sent_ns = monotonic_ns();
	int stop;

	json_dumpb(mover->notes, notes, len, JSON_COMPACT);
	memcpy(req.counts, mover->counts, sizeof(req.counts));
	memset(mover->counts, 0, sizeof(mover->counts));
	json_array_clear(mover->notes);
	mover->notes_bytes = 0;
	/* The leader keeps a dry run waiting for its reader, and would keep a whole bundle waiting. */
	stop = mover->options.dry_run ? staging_call(leader_of(mover->id), OP_REPORT, &call)
				      : staging_call_leader(mover->id, OP_REPORT, &call);
	free(notes);
	if (stop < 0)
		mover->err = stop;
	else if (leader_of(mover->id) != job.self)
		mover->heard_ns = sent_ns;
	mover_stop(mover, stop < 0 ? STOP_INTERRUPTED : MIN(stop, STOP_CANCELLED));
	return mover->err;
}

int mover_report(struct mover *mover)
{
	mutex_lock(&mover->reporting);
	if (has_news(mover))
		send_report(mover);
	mutex_unlock(&mover->reporting);
	return mover->err;
}

void mover_catch_up(struct mover *mover)
{
	mutex_lock(&mover->reporting);
	send_report(mover);
	mutex_unlock(&mover->reporting);
}

static int64_t latest_pause_ns;

int64_t mover_latest_pause_ns(void)
{
	return latest_pause_ns;
}

/* While a leader was paused, the job may have found another. */
static void notice_pause(struct mover *mover)
{
	const struct options *options = &mover->options;

	if (monotonic_ns() - mover->heard_ns > MAX(job.timeout_ns / 2, 5 * REPORT_NS) && job.nr_nodes > 1 &&
	    !options->dry_run && !options->last_pass && !mover->err) {
		mover->err = -ECONNRESET;
		latest_pause_ns = realtime_ns();
		mover_stop(mover, STOP_AGAIN);
	}
	mover->heard_ns = monotonic_ns();
}

bool mover_may_act(struct mover *mover)
{
	if (leader_of(mover->id) == job.self) {
		notice_pause(mover);
	} else if (monotonic_ns() - mover->heard_ns > job.timeout_ns / 2) {
		mutex_lock(&mover->reporting);
		if (!mover->err && monotonic_ns() - mover->heard_ns > job.timeout_ns / 2)
			send_report(mover);
		mutex_unlock(&mover->reporting);
	}
	return !mover->err;
}

static void mover_free(struct mover *mover)
{
	struct spool *spools[] = { &mover->held, &mover->other_names, &mover->removals, &mover->leftovers,
				   &mover->dirs };

	list_remove(&mover->link);
	for (size_t i = 0; i < ARRAY_SIZE(spools); i++)
		spool_clear(spools[i]);
	options_clear(&mover->options);
	json_decref(mover->notes);
	free(mover->entries.inos);
	free(mover);

	waitq_wake_all(&movers_changed);
}

void mover_run(struct mover *mover)
{
	const unsigned int busy_ticks = MIN(1 + job.nr_nodes / NODES_PER_TICK, QUIET_REPORTS);

	for (unsigned int ticks = 0; mover->users || !(mover->ended || mover->err);) {
		if (!waitq_wait(&mover->changed, monotonic_ns() + REPORT_NS) || mover->joining || mover->ended ||
		    mover->err)
			continue;
		if (leader_of(mover->id) == job.self)
			notice_pause(mover);
		if (++ticks >= (has_news(mover) ? busy_ticks : QUIET_REPORTS)) {
			ticks = 0;
			mover_catch_up(mover);
		}
	}
	mover_free(mover);
}

struct mover *mover_new(uint64_t id)
{
	struct mover *mover = xcalloc(1, sizeof(*mover));
	const size_t spread = MIN(job.nr_nodes, 8);

	mover->id = id;
	mover->notes = json_array();
	mover->joining = true;
	mover->heard_ns = monotonic_ns();
	mover->instance = (uint64_t)mover->heard_ns;
	mover->users = 1;
	mover->walkers.free = 16;
	mover->examiners.free = 12 * spread;
	mover->senders.free = 16 * spread;
	mover->drivers.free = 8;
	list_append(&movers, &mover->link);
	return mover;
}

struct mover *mover_find(uint64_t id)
{
	list_for_each(mover, &movers, struct mover, link) {
		if (mover->id == id) {
			mover->users++;
			return mover;
		}
	}
	return NULL;
}

void mover_put(struct mover *mover)
{
	if (!--mover->users && (mover->ended || mover->err))
		waitq_wake_all(&mover->changed);
}

void mover_end(struct mover *mover)
{
	mover->ended = true;
}

int mover_call(struct mover *mover, uint32_t node, uint32_t op, struct rpc *call)
{
	int result;

	if (mover_knows_lost(mover, node))
		return -EHOSTDOWN;
	result = staging_call(node, op, call);
	if ((result == -EHOSTDOWN || result == -ECONNRESET) && node != leader_of(mover->id))
		mover_meet_loss(mover);
	return result;
}

int mover_call_with_batch(struct mover *mover, uint32_t node, uint32_t op, struct rpc *call, const struct batch *batch)
{
	char *payload = xmalloc(call->in_len + batch_packed_len(batch));
	int result;

	if (call->in_len)
		memcpy(payload, call->in, call->in_len);
	call->in_len += batch_pack(batch, payload + call->in_len);
	call->in = payload;
	result = mover_call(mover, node, op, call);
	call->in = NULL;
	free(payload);
	return result;
}

int mover_throttle(struct mover *mover, uint64_t bytes)
{
	struct number_rep wait_ns = { 0 };
	struct rpc call = { .req = &(struct throttle_req){ mover->id, bytes }, .rep = &wait_ns };

	if (mover->options.bytes_per_s && bytes && !mover->stop &&
	    !staging_call_leader(mover->id, OP_THROTTLE, &call)) {
		const int64_t until_ns = monotonic_ns() + (int64_t)wait_ns.value;

		while (!mover->stop && monotonic_ns() < until_ns)
			waitq_wait(&mover->changed, until_ns);
	}
	return mover->stop ? -ECANCELED : 0;
}

uint32_t mover_flush_policy(struct mover *mover, size_t changes)
{
	mover->nr_changes += changes;
	return mover->nr_changes > FEW_CHANGES ? WITH_TICKET : 0;
}

static int serve_stop(struct rpc *call)
{
	const struct stop_req *req = call->req;
	struct mover *mover = mover_find(req->pass);

	if (mover) {
		mover_stop(mover, MIN(req->stop, STOP_CANCELLED));
		mover_put(mover);
	}
	return 0;
}

static struct mover *first_mover(bool (*chosen)(const struct mover *mover, int64_t since_ns), int64_t since_ns)
{
	list_for_each(mover, &movers, struct mover, link)
		if (chosen(mover, since_ns))
			return mover;
	return NULL;
}

static bool is_in_doubt(const struct mover *mover, int64_t since_ns)
{
	return !mover->err && !mover->ended && mover->heard_ns < since_ns && leader_of(mover->id) != job.self;
}

static bool is_leaving(const struct mover *mover, int64_t unused)
{
	(void)unused;
	return mover->err && !mover->hung;
}

static int serve_roll(struct rpc *call)
{
	const int64_t since_ns = monotonic_ns(), deadline_ns = awake_ns() + LEAVE_NS;
	struct mover *mover;

	(void)call;
	while ((mover = first_mover(is_in_doubt, since_ns))) {
		mover->users++;
		mover_catch_up(mover);
		mover_put(mover);
	}
	while (first_mover(is_leaving, 0) && !waitq_wait(&movers_changed, deadline_ns))
		;
	return 0;
}

void movers_init(void)
{
	staging_serve(OP_ROLL_CALL, serve_roll);
	staging_serve(OP_STOP_PASS, serve_stop);
}

void movers_stop(int64_t deadline_ns)
{
	while (!list_empty(&movers) && !waitq_wait(&movers_changed, deadline_ns))
		;
	list_for_each(mover, &movers, struct mover, link) {
		mover->err = -ESHUTDOWN;
		mover_stop(mover, STOP_INTERRUPTED);
	}
}
