/* A share's life: joining, reporting and leaving. One fiber for each share reports, and at last frees it. */
#include "staging/copy/share.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "staging/copy/side.h"

#define REPORT_NS (100 * NS_PER_MS)
/* Even with nothing to say, so that a share notices when its leader is gone. */
#define QUIET_REPORTS 20
#define FEW_CHANGES 32
#define LEAVE_NS (12 * NS_PER_S)

static struct list shares;
static struct waitq shares_changed;

static void share_stop(struct share *share, enum stop stop)
{
	if (stop <= share->stop)
		return;
	share->stop = stop;
	share->stop_ns = awake_ns();
	waitq_wake_all(&share->changed);
	waitq_wake_all(&share->landing.changed);
}

static bool has_news(const struct share *share)
{
	for (size_t i = 0; i < NR_COUNTS; i++)
		if (share->counts[i])
			return true;
	return json_array_size(share->notes);
}

static int send_report(struct share *share)
{
	const size_t notes_len = json_dumpb(share->notes, NULL, 0, JSON_COMPACT);
	struct message message = { .kind = MSG_REPORT, .len = sizeof(share->counts) + notes_len };
	char *body = xmalloc(message.len);
	const int64_t sent_ns = monotonic_ns();
	int stop;

	json_dumpb(share->notes, mempcpy(body, share->counts, sizeof(share->counts)), notes_len, JSON_COMPACT);
	memset(share->counts, 0, sizeof(share->counts));
	json_array_clear(share->notes);
	share->notes_bytes = 0;
	message.body = body;
	stop = share_send(share, leader_of(share->id), &message);
	free(body);
	if (stop < 0)
		share->err = stop;
	else if (leader_of(share->id) != job.self)
		share->heard_ns = sent_ns;
	share_stop(share, stop < 0 ? STOP_INTERRUPTED : MIN(stop, STOP_CANCELLED));
	return share->err;
}

int share_report(struct share *share)
{
	mutex_lock(&share->reporting);
	if (has_news(share))
		send_report(share);
	mutex_unlock(&share->reporting);
	return share->err;
}

void share_catch_up(struct share *share)
{
	mutex_lock(&share->reporting);
	send_report(share);
	mutex_unlock(&share->reporting);
}

static int64_t latest_pause_ns;

int64_t share_latest_pause_ns(void)
{
	return latest_pause_ns;
}

/* While a leader was paused, the job may have found another. */
static void notice_pause(struct share *share)
{
	const struct options *options = &share->options;

	if (monotonic_ns() - share->heard_ns > MAX(job.timeout_ns / 2, 5 * REPORT_NS) && job.nr_nodes > 1 &&
	    !options->dry_run && !options->last_pass && !share->err) {
		share->err = -ECONNRESET;
		latest_pause_ns = realtime_ns();
		share_stop(share, STOP_AGAIN);
	}
	share->heard_ns = monotonic_ns();
}

bool share_may_act(struct share *share)
{
	if (leader_of(share->id) == job.self) {
		notice_pause(share);
	} else if (monotonic_ns() - share->heard_ns > job.timeout_ns / 2) {
		mutex_lock(&share->reporting);
		if (!share->err && monotonic_ns() - share->heard_ns > job.timeout_ns / 2)
			send_report(share);
		mutex_unlock(&share->reporting);
	}
	return !share->err;
}

static void share_free(struct share *share)
{
	struct spool *spools[] = { &share->held, &share->other_names, &share->removals, &share->leftovers,
				   &share->dirs };

	list_remove(&share->link);
	for (size_t i = 0; i < ARRAY_SIZE(spools); i++)
		spool_clear(spools[i]);
	options_clear(&share->options);
	json_decref(share->notes);
	free(share->tally.inos);
	free(share);
	if (list_empty(&shares))
		lanes_rest();
	waitq_wake_all(&shares_changed);
}

static void tend_share(void *arg)
{
	struct share *share = arg;

	for (unsigned int quiet = 0; share->users || !(share->ended || share->err);) {
		if (!waitq_wait(&share->changed, monotonic_ns() + REPORT_NS) || share->joining || share->ended ||
		    share->err)
			continue;
		if (leader_of(share->id) == job.self)
			notice_pause(share);
		quiet = has_news(share) ? 0 : quiet + 1;
		if (quiet % QUIET_REPORTS == 0)
			share_catch_up(share);
	}
	share_free(share);
}

static int join(struct share *share)
{
	struct message message = { .kind = MSG_JOIN, .out = xmalloc(RPC_MAX_PAYLOAD), .out_cap = RPC_MAX_PAYLOAD };
	int err = share_send(share, leader_of(share->id), &message);
	json_t *options = err < 0 ? NULL : json_loadb(message.out, message.out_len, 0, NULL);
	struct reason why;

	free(message.out);
	if (err >= 0) {
		share_stop(share, MIN(err, STOP_CANCELLED));
		err = options_parse(options, &share->options, &why);
	}
	if (!err)
		probe_choose_ways(share, json_object_get(options, "probes"));
	json_decref(options);
	return err;
}

static struct share *share_new(uint64_t id)
{
	struct share *share = xcalloc(1, sizeof(*share));
	const size_t spread = MIN(job.nr_nodes, 8);

	share->id = id;
	share->notes = json_array();
	share->joining = true;
	share->heard_ns = monotonic_ns();
	share->users = 1;
	share->walkers.free = 16;
	share->examiners.free = 12 * spread;
	share->senders.free = 16 * spread;
	share->drivers.free = 8;
	list_append(&shares, &share->link);
	lanes_wake();
	fiber_spawn(tend_share, share);
	return share;
}

struct share *share_find(uint64_t id)
{
	list_for_each(share, &shares, struct share, link) {
		if (share->id == id) {
			share->users++;
			return share;
		}
	}
	return NULL;
}

int share_get(uint64_t id, struct share **found)
{
	struct share *share = share_find(id);
	int err;

	if (!share) {
		share = share_new(id);
		share->err = join(share);
		share->joining = false;
		waitq_wake_all(&share->changed);
	}
	while (share->joining)
		waitq_wait(&share->changed, NO_DEADLINE);
	err = share->err;
	if (err)
		share_put(share);
	*found = err ? NULL : share;
	return err;
}

void share_put(struct share *share)
{
	if (!--share->users && (share->ended || share->err))
		waitq_wake_all(&share->changed);
}

void share_end(struct share *share)
{
	share->ended = true;
}

int share_send(struct share *share, uint32_t node, struct message *message)
{
	int result;

	message->transfer = share->id;
	if (share_knows_lost(share, node))
		return -EHOSTDOWN;
	result = message_send(node, message);
	if ((result == -EHOSTDOWN || result == -ECONNRESET) && node != leader_of(share->id) &&
	    message->kind != MSG_PHASE)
		share_meet_loss(share);
	return result;
}

int share_send_batch(struct share *share, uint32_t node, struct message *message, const struct batch *batch)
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
	result = share_send(share, node, message);
	message->body = NULL;
	free(body);
	return result;
}

int share_serve_batch(struct message *message, int (*fn)(struct share *, struct batch *, struct message *))
{
	struct batch *batch = message->args[0] <= message->len ? batch_unpack(message->body, message->args[0]) : NULL;
	struct share *share;
	int result = batch && batch->count ? share_get(message->transfer, &share) : -EPROTO;

	if (result) {
		batch_free(batch);
		return result;
	}
	message->body = (const char *)message->body + message->args[0];
	message->len -= message->args[0];
	result = fn(share, batch, message);
	share_put(share);
	return result;
}

int share_throttle(struct share *share, uint64_t bytes)
{
	int64_t wait_ns = 0;
	struct message message = { .kind = MSG_TAKE, .args = { bytes }, .out = &wait_ns, .out_cap = sizeof(wait_ns) };

	if (share->options.bytes_per_s && bytes && !share->stop && !share_send(share, leader_of(share->id), &message)) {
		const int64_t until_ns = monotonic_ns() + wait_ns;

		while (!share->stop && monotonic_ns() < until_ns)
			waitq_wait(&share->changed, until_ns);
	}
	return share->stop ? -ECANCELED : 0;
}

uint32_t share_flush_policy(struct share *share, size_t changes)
{
	share->nr_changes += changes;
	return share->nr_changes > FEW_CHANGES ? WITH_TICKET : 0;
}

static int serve_stop(struct message *message)
{
	struct share *share = share_find(message->transfer);

	if (share) {
		share_stop(share, MIN(message->args[0], STOP_CANCELLED));
		share_put(share);
	}
	return 0;
}

static int serve_sees(struct message *message)
{
	struct share *share;
	int result = share_get(message->transfer, &share);

	if (result)
		return result;
	result = share->via[message->args[0] ? TARGET : SOURCE] == job.self;
	share_put(share);
	return result;
}

static struct share *first_share(bool (*chosen)(const struct share *share, int64_t since_ns), int64_t since_ns)
{
	list_for_each(share, &shares, struct share, link)
		if (chosen(share, since_ns))
			return share;
	return NULL;
}

static bool is_in_doubt(const struct share *share, int64_t since_ns)
{
	return !share->err && !share->ended && share->heard_ns < since_ns && leader_of(share->id) != job.self;
}

static bool is_leaving(const struct share *share, int64_t unused)
{
	(void)unused;
	return share->err && !share->hung;
}

static int serve_roll(struct message *message)
{
	const int64_t since_ns = monotonic_ns(), deadline_ns = awake_ns() + LEAVE_NS;
	struct share *share;

	(void)message;
	while ((share = first_share(is_in_doubt, since_ns))) {
		share->users++;
		share_catch_up(share);
		share_put(share);
	}
	while (first_share(is_leaving, 0) && !waitq_wait(&shares_changed, deadline_ns))
		;
	return 0;
}

void shares_init(void)
{
	message_serve(MSG_ROLL, serve_roll);
	message_serve(MSG_STOP, serve_stop);
	message_serve(MSG_SEES, serve_sees);
}

void shares_stop(int64_t deadline_ns)
{
	while (!list_empty(&shares) && !waitq_wait(&shares_changed, deadline_ns))
		;
	list_for_each(share, &shares, struct share, link) {
		share->err = -ESHUTDOWN;
		share_stop(share, STOP_INTERRUPTED);
	}
}
