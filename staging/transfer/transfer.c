/* The life of a transfer on the leader, from its draft to its record; and the order among transfers. */
#include "staging/transfer/transfer.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/base/crash.h"
#include "fs/base/log.h"
#include "staging/copy/backed.h"
#include "staging/copy/engine.h"
#include "staging/transfer/staging.h"

#define DRAFT_NS (600 * NS_PER_S)
#define STOP_NS (15 * NS_PER_S)

static struct list transfers;
static struct waitq transfers_changed;
static bool begun, closed;

static void set_state(struct transfer *transfer, enum state state)
{
	assert(state > transfer->state && !transfer_ended(transfer));
	transfer->state = state;
	waitq_wake_all(&transfer->changed);
	waitq_wake_all(&transfers_changed);
}

struct transfer *transfer_find(uint64_t id)
{
	list_for_each(transfer, &transfers, struct transfer, link)
		if (transfer->id == id)
			return transfer;
	return NULL;
}

void transfer_put(struct transfer *transfer)
{
	if (--transfer->refs)
		return;
	for (size_t i = 0; i < transfer->nr_subtrees; i++)
		free(transfer->subtrees[i].path);
	options_clear(&transfer->options);
	json_decref(transfer->notes);
	json_decref(transfer->told);
	json_decref(transfer->more_lost);
	json_decref(transfer->unreachable);
	json_decref(transfer->plan);
	free(transfer->shown[SOURCE]);
	free(transfer->shown[TARGET]);
	free(transfer->members);
	free(transfer);
}

void transfer_release(struct transfer *transfer)
{
	list_remove(&transfer->link);
	transfer_put(transfer);
}

void transfer_drop_draft(struct transfer *transfer)
{
	const uint64_t id = transfer->id;

	transfer_release(transfer);
	history_forget(id);
}

/* Their stagectl has died on the way. */
static void drop_old_draft(void)
{
	list_for_each(transfer, &transfers, struct transfer, link) {
		if (transfer->state == STATE_DRAFT && awake_ns() > transfer->made_ns + DRAFT_NS) {
			transfer_drop_draft(transfer);
			return;
		}
	}
}

static int make(json_t *spec, struct transfer **made, struct reason *why)
{
	struct transfer *transfer = xcalloc(1, sizeof(*transfer));
	int err;

	transfer->refs = 1;
	transfer->made_ns = awake_ns();
	transfer->notes = json_array();
	transfer->told = json_object();
	transfer->more_lost = json_array();
	transfer->unreachable = json_array();
	transfer->plan = json_array();
	err = options_parse(spec, &transfer->options, why);
	if (err) {
		transfer_put(transfer);
		return err;
	}
	list_append(&transfers, &transfer->link);
	*made = transfer;
	return 0;
}

int transfer_new(json_t *spec, struct transfer **made, struct reason *why)
{
	int err;

	drop_old_draft();
	if (closed)
		return reason_set(why, -ESHUTDOWN, "the job is being taken down, and starts no more transfers");
	err = make(spec, made, why);
	if (err)
		return err;
	(*made)->options.conflict_mark = (uint32_t)(realtime_ns() / NS_PER_US);
	err = history_next_id(&(*made)->id);
	if (err) {
		transfer_release(*made);
		reason_set(why, err, "%s: cannot record the transfer in the store: %s", job.nodes[job.self].host,
			   strerror(-err));
	}
	return err;
}

/* Many trees are summed up as one that holds them all, which at worst makes a transfer wait without need. */
static void add_subtree(struct transfer *transfer, const char *path, bool in_mount, bool changes)
{
	for (size_t i = transfer->nr_subtrees; transfer->nr_subtrees >= MOST_SUBTREES && i-- > 0;) {
		if (transfer->subtrees[i].in_mount == in_mount && transfer->subtrees[i].changes == changes) {
			path_widen(transfer->subtrees[i].path, path);
			return;
		}
	}
	transfer->subtrees[transfer->nr_subtrees++] = (struct subtree){ xstrdup(path), in_mount, changes };
}

static void count_pairs(struct transfer *transfer, const struct pair *pairs, size_t count)
{
	for (const struct pair *pair = pairs; pair < pairs + count; pair++) {
		const bool out = pair->flags & PAIR_OUT;

		for (int end = SOURCE; end <= TARGET; end++) {
			const bool in_mount = out == (end == SOURCE);

			add_subtree(transfer, pair->path[end], in_mount,
				    end == TARGET || (in_mount && transfer->options.remove));
			if (!transfer->nr_pairs)
				transfer->shown[end] =
					xasprintf("%s%.4096s", in_mount ? transfer->options.mount : "",
						  in_mount && !pair->path[end][1] ? "" : pair->path[end]);
		}
		transfer->directions[out] = true;
		transfer->sources_digest += path_hash(pair->path[SOURCE]) + (pair->flags & PAIR_INTO);
		transfer->nr_pairs++;
	}
}

int transfer_add(struct transfer *transfer, const struct pair *pairs, size_t count)
{
	count_pairs(transfer, pairs, count);
	return history_put_pairs(KEY_PAIR, transfer->id, transfer->nr_pairs - count, pairs, count);
}

static bool clash(const struct transfer *one, const struct transfer *other)
{
	/* The sources of one --out may differ from pass to pass. */
	if (one->options.run_pair && one->options.run_pair == other->options.run_pair)
		return true;
	for (const struct subtree *a = one->subtrees; a < one->subtrees + one->nr_subtrees; a++)
		for (const struct subtree *b = other->subtrees; b < other->subtrees + other->nr_subtrees; b++)
			if (a->in_mount == b->in_mount && (a->changes || b->changes) &&
			    (path_within(a->path, b->path) || path_within(b->path, a->path)))
				return true;
	return false;
}

/* The last of the earlier transfers that this one has to wait for. */
static struct transfer *blocker(const struct transfer *transfer)
{
	for (struct list *link = transfer->link.prev; link != &transfers; link = link->prev) {
		struct transfer *earlier = container_of(link, struct transfer, link);

		if (earlier->state != STATE_DRAFT && !transfer_ended(earlier) && clash(transfer, earlier))
			return earlier;
	}
	return NULL;
}

/* It saves nothing for good, and leaves nothing to be repeated. */
static bool is_passing(const struct transfer *transfer)
{
	return transfer->options.dry_run || transfer->options.sweep || transfer->options.early;
}

static void await_write_back(const struct transfer *transfer)
{
	if (is_passing(transfer) || transfer->counts[COUNT_FAILED])
		return;
	for (size_t i = 0; i < transfer->nr_subtrees && !transfer->stop; i++)
		if (!transfer->subtrees[i].in_mount && transfer->subtrees[i].changes)
			backed_clear_way(transfer->subtrees[i].path);
}

static void run_when_ready(void *arg)
{
	struct transfer *transfer = arg;

	/* One that was refused touches nothing, so it need not wait. */
	while (!transfer->stop && !transfer->counts[COUNT_FAILED] &&
	       (blocker(transfer) || (!begun && transfer->options.resumed)))
		waitq_wait(&transfers_changed, NO_DEADLINE);
	await_write_back(transfer);
	transfer->members = xcalloc(job.nr_nodes, sizeof(*transfer->members));
	transfer->started_ns = monotonic_ns();
	set_state(transfer, STATE_RUNNING);
	if (!transfer->stop && !transfer->counts[COUNT_FAILED])
		transfer_run(transfer);
	while (json_array_size(transfer->plan) && !transfer->stop)
		waitq_wait(&transfer->changed, NO_DEADLINE);
	transfer_end(transfer);
}

/* A command that is repeated must not trip over what was done for it before, nor wait for that at its old pace. */
static void follow_resumed(struct transfer *transfer)
{
	if (is_passing(transfer) || !resume_is_repeated_by(transfer))
		return;
	transfer->options.again = true;
	list_for_each(earlier, &transfers, struct transfer, link) {
		if (!earlier->options.resumed || earlier->sources_digest != transfer->sources_digest ||
		    earlier->options.bytes_per_s == transfer->options.bytes_per_s)
			continue;
		earlier->options.bytes_per_s = transfer->options.bytes_per_s;
		earlier->bandwidth_free_ns = 0;
		if (earlier->state == STATE_RUNNING)
			transfer_stop(earlier, STOP_AGAIN);
	}
}

/* Nothing that was asked for waits for the copying of an early pass. */
static void interrupt_early(const struct transfer *transfer)
{
	list_for_each(earlier, &transfers, struct transfer, link) {
		if (!earlier->options.early || earlier->state == STATE_DRAFT || transfer->options.early ||
		    !clash(transfer, earlier))
			continue;
		earlier->superseded |= earlier->options.run_pair == transfer->options.run_pair;
		transfer_stop(earlier, STOP_INTERRUPTED);
	}
}

int transfer_start(struct transfer *transfer)
{
	int err;

	set_state(transfer, STATE_QUEUED);
	transfer->options.begun_ns = realtime_ns();
	err = closed ? -ESHUTDOWN : history_save(transfer, STATE_QUEUED, false);
	if (err)
		return err;
	crash_point("stage-queued");
	follow_resumed(transfer);
	interrupt_early(transfer);
	list_remove(&transfer->link);
	list_append(&transfers, &transfer->link);
	fiber_spawn(run_when_ready, transfer);
	return 0;
}

struct transfer *transfer_revive(uint64_t id, json_t *spec)
{
	struct transfer *transfer;
	struct reason why;
	struct pair pair;
	int err;

	if (make(spec, &transfer, &why))
		return NULL;
	transfer->id = id;
	transfer->options.again = transfer->options.resumed = true;
	recheck_view(&transfer->options);
	transfer->was_interrupted = true;
	for (uint64_t serial = 0; !(err = history_next_pair(KEY_PAIR, id, &serial, &pair)); serial++) {
		count_pairs(transfer, &pair, 1);
		pair_clear(&pair);
	}
	/* With only some of its pairs it would end as done, and drop the others. */
	if (unless_absent(err)) {
		transfer_release(transfer);
		return NULL;
	}
	set_state(transfer, STATE_QUEUED);
	fiber_spawn(run_when_ready, transfer);
	return transfer;
}

static bool patterns_chose_nothing(const struct transfer *transfer)
{
	const uint64_t *counts = transfer->counts;

	return counts[COUNT_LEFT_OUT] && !transfer->stop && !transfer->options.sweep &&
	       !(counts[COUNT_TOTAL_FILES] + counts[COUNT_UNCHANGED] + counts[COUNT_SKIPPED] + counts[COUNT_FAILED]);
}

/* It is not recorded as a failed stage-out: the files stay unsaved, and the next try will have other patterns. */
static void tell_of_no_choice(struct transfer *transfer)
{
	static const char words[] = "the patterns choose no file: the first that matches decides, and an excluded "
				    "directory is not entered (see --include '*/')";

	/* A first run has no checkpoint to stage in, and an earlier try of --remove may have taken all. */
	if (!transfer->directions[true] || (transfer->options.again && transfer->options.remove)) {
		transfer_warn(transfer, words);
		return;
	}
	transfer_fail(transfer, words);
	transfer->all_in_doubt = false;
}

static void settle_stage_out(const struct transfer *transfer)
{
	failed_outs_clear(transfer);
	unsaved_pass_links(transfer->options.links);
	if (transfer->counts[COUNT_LEFT_OUT] && !transfer->options.made_up_patterns)
		left_out_record(transfer);
}

/* The record comes before the pairs go: at any moment the store has either a transfer to resume, or its result. */
void transfer_end(struct transfer *transfer)
{
	const enum stop stop = transfer->stop;
	const bool passing = is_passing(transfer);
	const bool ran_through = passing || (!stop && !transfer->all_in_doubt);
	const bool chose_nothing = patterns_chose_nothing(transfer);
	enum state state;
	int err;

	if (chose_nothing)
		tell_of_no_choice(transfer);
	state = transfer->counts[COUNT_FAILED] ? STATE_FAILED : STATE_DONE;
	if (stop)
		state = stop == STOP_CANCELLED ? STATE_CANCELLED : STATE_INTERRUPTED;
	if (ran_through && !passing && !chose_nothing && transfer->directions[true])
		settle_stage_out(transfer);
	if (state != STATE_DONE && !passing && !chose_nothing)
		resume_expect_repeat(transfer->sources_digest);
	crash_point("stage-ending");
	transfer->ended_ns = monotonic_ns();
	err = history_save(transfer, state, ran_through);
	crash_point("stage-ended");
	history_drop_row(KEY_SPEC, transfer->id, 0);
	if (ran_through)
		history_drop_rows(KEY_PAIR, transfer->id);
	set_state(transfer, state);
	/* One that cannot be recorded, or not with all its lost files, stays in memory. So does an early pass, until it
	 * is told of. */
	if (transfer->options.early ? transfer->unwatched : !err && !json_array_size(transfer->more_lost))
		transfer_release(transfer);
}

static bool has_joined(void *transfer, uint32_t node)
{
	return ((const struct transfer *)transfer)->members[node].joined;
}

static void spread_stop(void *arg)
{
	struct transfer *transfer = arg;

	staging_call_all(OP_STOP_PASS, (struct rpc){ .req = &(struct stop_req){ transfer->pass, transfer->stop } },
			 (struct staging_round){ .is_chosen = has_joined, .arg = transfer });
	transfer_put(transfer);
}

void transfer_stop(struct transfer *transfer, enum stop stop)
{
	if (stop <= transfer->stop || transfer_ended(transfer))
		return;
	transfer->stop = stop;
	transfer->was_interrupted |= stop < STOP_CANCELLED;
	if (stop > STOP_AGAIN && !transfer->options.early) {
		history_drop_row(KEY_SPEC, transfer->id, 0);
		log_info("transfer %" PRIu64 ": stopping", transfer->id);
	}
	waitq_wake_all(&transfer->changed);
	waitq_wake_all(&transfers_changed);
	if (transfer->members) {
		transfer->refs++;
		fiber_spawn(spread_stop, transfer);
	}
}

void staging_init(void)
{
	engine_init();
	commands_init();
	serve_init();
	leader_init();
	failed_outs_init();
	early_init();
	resume_init();
}

void staging_begin(void)
{
	begun = true;
	waitq_wake_all(&transfers_changed);
}

int staging_wait_idle(int64_t deadline_ns)
{
	for (;;) {
		bool busy = false;

		list_for_each(transfer, &transfers, struct transfer, link) {
			if (transfer->options.early && transfer->state != STATE_DRAFT)
				transfer_stop(transfer, STOP_INTERRUPTED);
			busy |= transfer->state != STATE_DRAFT && !transfer_ended(transfer);
		}
		if (!busy)
			return 0;
		if (waitq_wait(&transfers_changed, deadline_ns))
			return -ETIMEDOUT;
	}
}

void staging_stop(void)
{
	const int64_t deadline_ns = awake_ns() + STOP_NS;

	closed = true;
	/* An `up` that fails leaves them for the next. */
	list_for_each(transfer, &transfers, struct transfer, link)
		if (begun || !transfer->options.resumed)
			transfer_stop(transfer, STOP_CANCELLED);
	if (begun && staging_wait_idle(deadline_ns))
		log_warning("a cancelled transfer has not ended; it may leave temporary files");
	movers_stop(deadline_ns);
	channels_stop();
}
