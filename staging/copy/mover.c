/* A mover's life: joining, reporting and leaving. One fiber for each mover reports, and at last frees it. */
#include "staging/copy/mover.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "staging/copy/dispatch.h"

#define REPORT_NS (100 * NS_PER_MS)
/* Even with nothing to say, so that a mover notices when its leader is gone. */
#define QUIET_REPORTS 20
#define FEW_CHANGES 32
#define LEAVE_NS (12 * NS_PER_S)

static struct list movers;
static struct waitq movers_changed;

static void mover_stop(struct mover *mover, enum stop stop)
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
	const size_t notes_len = json_dumpb(mover->notes, NULL, 0, JSON_COMPACT);
	struct message message = { .kind = MSG_REPORT, .len = sizeof(mover->counts) + notes_len };
	char *body = xmalloc(message.len);
	const int64_t sent_ns = monotonic_ns();
	int stop;

	json_dumpb(mover->notes, mempcpy(body, mover->counts, sizeof(mover->counts)), notes_len, JSON_COMPACT);
	memset(mover->counts, 0, sizeof(mover->counts));
	json_array_clear(mover->notes);
	mover->notes_bytes = 0;
	message.body = body;
	stop = mover_send(mover, leader_of(mover->id), &message);
	free(body);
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
	if (list_empty(&movers))
		channels_rest();
	waitq_wake_all(&movers_changed);
}

static void tend_mover(void *arg)
{
	struct mover *mover = arg;

	for (unsigned int quiet = 0; mover->users || !(mover->ended || mover->err);) {
		if (!waitq_wait(&mover->changed, monotonic_ns() + REPORT_NS) || mover->joining || mover->ended ||
		    mover->err)
			continue;
		if (leader_of(mover->id) == job.self)
			notice_pause(mover);
		quiet = has_news(mover) ? 0 : quiet + 1;
		if (quiet % QUIET_REPORTS == 0)
			mover_catch_up(mover);
	}
	mover_free(mover);
}

static int join(struct mover *mover)
{
	struct message message = { .kind = MSG_JOIN, .out = xmalloc(RPC_MAX_PAYLOAD), .out_cap = RPC_MAX_PAYLOAD };
	int err = mover_send(mover, leader_of(mover->id), &message);
	json_t *options = err < 0 ? NULL : json_loadb(message.out, message.out_len, 0, NULL);
	struct reason why;

	free(message.out);
	if (err >= 0) {
		mover_stop(mover, MIN(err, STOP_CANCELLED));
		err = options_parse(options, &mover->options, &why);
	}
	if (!err)
		probe_choose_ways(mover, json_object_get(options, "probes"));
	json_decref(options);
	return err;
}

static struct mover *mover_new(uint64_t id)
{
	struct mover *mover = xcalloc(1, sizeof(*mover));
	const size_t spread = MIN(job.nr_nodes, 8);

	mover->id = id;
	mover->notes = json_array();
	mover->joining = true;
	mover->heard_ns = monotonic_ns();
	mover->users = 1;
	mover->walkers.free = 16;
	mover->examiners.free = 12 * spread;
	mover->senders.free = 16 * spread;
	mover->drivers.free = 8;
	list_append(&movers, &mover->link);
	channels_wake();
	fiber_spawn(tend_mover, mover);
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

int mover_get(uint64_t id, struct mover **found)
{
	struct mover *mover = mover_find(id);
	int err;

	if (!mover) {
		mover = mover_new(id);
		mover->err = join(mover);
		mover->joining = false;
		waitq_wake_all(&mover->changed);
	}
	while (mover->joining)
		waitq_wait(&mover->changed, NO_DEADLINE);
	err = mover->err;
	if (err)
		mover_put(mover);
	*found = err ? NULL : mover;
	return err;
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

int mover_send(struct mover *mover, uint32_t node, struct message *message)
{
	int result;

	message->transfer = mover->id;
	if (mover_knows_lost(mover, node))
		return -EHOSTDOWN;
	result = message_send(node, message);
	if ((result == -EHOSTDOWN || result == -ECONNRESET) && node != leader_of(mover->id) &&
	    message->kind != MSG_PHASE)
		mover_meet_loss(mover);
	return result;
}

int mover_send_batch(struct mover *mover, uint32_t node, struct message *message, const struct batch *batch)
{
	const size_t len = batch_packed_len(batch);
	char *body = xmalloc(len + message->len);
	int result;

	batch_pack(batch, body);
	if (message->len)
		memcpy(body + len, message->body, message->len);
	message->args[0] = len;
	message->body = body;
	message->len += len;
	result = mover_send(mover, node, message);
	message->body = NULL;
	free(body);
	return result;
}

int mover_serve_batch(struct message *message, int (*fn)(struct mover *, struct batch *, struct message *))
{
	struct batch *batch = message->args[0] <= message->len ? batch_unpack(message->body, message->args[0]) : NULL;
	struct mover *mover;
	int result = batch && batch->count ? mover_get(message->transfer, &mover) : -EPROTO;

	if (result) {
		batch_free(batch);
		return result;
	}
	message->body = (const char *)message->body + message->args[0];
	message->len -= message->args[0];
	result = fn(mover, batch, message);
	mover_put(mover);
	return result;
}

int mover_throttle(struct mover *mover, uint64_t bytes)
{
	int64_t wait_ns = 0;
	struct message message = { .kind = MSG_TAKE, .args = { bytes }, .out = &wait_ns, .out_cap = sizeof(wait_ns) };

	if (mover->options.bytes_per_s && bytes && !mover->stop && !mover_send(mover, leader_of(mover->id), &message)) {
		const int64_t until_ns = monotonic_ns() + wait_ns;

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

static int serve_stop(struct message *message)
{
	struct mover *mover = mover_find(message->transfer);

	if (mover) {
		mover_stop(mover, MIN(message->args[0], STOP_CANCELLED));
		mover_put(mover);
	}
	return 0;
}

static int serve_sees(struct message *message)
{
	struct mover *mover;
	int result = mover_get(message->transfer, &mover);

	if (result)
		return result;
	result = mover->via[message->args[0] ? TARGET : SOURCE] == job.self;
	mover_put(mover);
	return result;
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

static int serve_roll(struct message *message)
{
	const int64_t since_ns = monotonic_ns(), deadline_ns = awake_ns() + LEAVE_NS;
	struct mover *mover;

	(void)message;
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
	message_serve(MSG_ROLL, serve_roll);
	message_serve(MSG_STOP, serve_stop);
	message_serve(MSG_SEES, serve_sees);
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
