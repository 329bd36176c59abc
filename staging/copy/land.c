/*
 * Lands finished files, many in a round, in the one order that is safe:
 *
 *   flush the data, verify it, rename, flush the names, record the copy, free the source.
 *
 * So a name never leads to a partial file, and nothing is counted as copied, or removed, before it would survive a
 * power cut. In the stores, which a power cut voids anyway, one flush at the end of the transfer does for all.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/crash.h"
#include "staging/copy/engine.h"
#include "staging/copy/ledger.h"

/* A round waits for this much, or this long, so that its two flushes serve many files. */
#define ROUND_ITEMS 8192
#define ROUND_BYTES (64 * MIB)
#define ROUND_NS (250 * NS_PER_MS)
#define QUEUE_MOST_ITEMS ((size_t)3 * ROUND_ITEMS)
#define ROUND_WIDTH 8

struct round {
	struct share *share;
	struct batch **batches;
	size_t count;
};

static bool has_error(const struct item *item, const void *unused)
{
	(void)unused;
	return item->err;
}

static bool is_worth_keeping(const struct item *item, const void *share)
{
	const enum stop stop = ((const struct share *)share)->stop;

	return item->err == -ECANCELED && (item->flags & ITEM_RESUMABLE) &&
	       (stop == STOP_INTERRUPTED || stop == STOP_AGAIN);
}

static void weigh_loss(const struct share *share, const struct batch *batch, struct item *item)
{
	if (item->err != -E_LOST && item->err != -EHOSTDOWN && item->err != -ECONNRESET)
		return;
	if (share->stop)
		item->err = -ECANCELED;
	/* The lost node may have been at work on it. */
	else if (share->options.again && !share->options.dry_run && !batch->dir[TARGET].inside)
		item->flags |= ITEM_TEMP;
}

void drop_failed(struct share *share, struct batch *batch, const char *step)
{
	struct batch *failed = batch_take(batch, has_error, NULL), *temps;
	bool cancelled = false;

	if (!failed)
		return;
	/* Work is dropped in silence only if the whole transfer has stopped, which another node may have heard first.
	 */
	batch_for_each(item, failed)
		cancelled |= item->err == -ECANCELED;
	if (cancelled && !share->stop)
		share_catch_up(share);
	if (cancelled)
		share_meet_loss(share);
	batch_for_each(item, failed)
		weigh_loss(share, failed, item);
	batch_free(batch_take(failed, is_worth_keeping, share));
	batch_for_each(item, failed) {
		if (item->err != -E_DONE_WITH && !(item->err == -ECANCELED && share->stop) && !share->options.sweep)
			note_failure(share, failed, item, step);
		item->err = 0;
	}
	links_give_up(share, failed);
	temps = batch_take_flagged(failed, ITEM_TEMP);
	if (temps)
		side_do(share, temps, TARGET, DO_DISCARD, 0, NULL);
	batch_free(temps);
	batch_free(failed);
}

/* One flush for each ticket, whichever batches hold it. */
static void flush(struct round *round, bool stores_too)
{
	for (size_t i = 0; i < round->count; i++) {
		struct batch *first = round->batches[i];
		const uint64_t ticket = first->ticket;
		int err = 0;

		if (ticket && (stores_too || !first->dir[TARGET].inside))
			err = side_do(round->share, first, TARGET, DO_FLUSH, 0, NULL);
		for (size_t j = i; ticket && j < round->count; j++) {
			if (round->batches[j]->ticket == ticket) {
				round->batches[j]->ticket = 0;
				batch_fail(round->batches[j], err);
			}
		}
	}
	for (size_t i = 0; i < round->count; i++)
		drop_failed(round->share, round->batches[i], "flushing");
}

static bool has_any(const struct batch *batch, uint32_t flags)
{
	batch_for_each(item, batch)
		if (item->flags & flags)
			return true;
	return false;
}

static int verify(void *arg, size_t i)
{
	struct round *round = arg;
	struct batch *batch = round->batches[i];
	struct lane *lane;
	int err;

	if (!has_any(batch, ITEM_TEMP))
		return 0;
	err = lane_get(round->share, false, &lane);
	batch_fail(batch, err);
	if (!err) {
		side_do(round->share, batch, TARGET, DO_VERIFY, 0, lane);
		lane_put(lane);
	}
	drop_failed(round->share, batch, "verifying");
	return 0;
}

/* Nobody waits for a resumed stage-in, so the application may have written a target since it was looked at. */
static void spare_targets(struct share *share, struct batch *batch)
{
	struct batch *now = batch_like(batch);

	batch_for_each(item, batch)
		batch_add_named(now, item->name[SOURCE], item->name[TARGET]);
	side_do(share, now, TARGET, DO_STAT, 0, NULL);
	for (size_t i = 0; i < batch->count; i++) {
		struct item *item = &batch->items[i];

		if (item->flags & ITEM_TEMP)
			item->err = now->items[i].err;
		if ((item->flags & ITEM_TEMP) && !item->err)
			spare_if_newer(share, batch, item, &now->items[i].stamp[TARGET]);
	}
	batch_free(now);
}

static int rename_batch(void *arg, size_t i)
{
	struct round *round = arg;
	struct batch *batch = round->batches[i];

	if (round->share->options.resumed && batch->dir[TARGET].inside)
		spare_targets(round->share, batch);
	fence_check(round->share, batch);
	drop_failed(round->share, batch, "renaming");
	keep_plan(round->share, batch);
	/* A copy that no record tells of may have a name that was never flushed. */
	if (has_any(batch, ITEM_TEMP | ITEM_UNPROVEN))
		fence_land(round->share, batch);
	crash_point("stage-renamed");
	drop_failed(round->share, batch, "renaming");
	return 0;
}

static uint32_t what_was_lost(const struct stamp *source, const struct stamp *target)
{
	uint32_t lost = 0;

	if (!S_ISREG(source->mode))
		return 0;
	if (source->mtime_ns != target->mtime_ns)
		lost |= LOST_TIMES;
	if (source->size > 4 * MIB && source->used_bytes < source->size / 16 && target->used_bytes >= source->size)
		lost |= LOST_HOLES;
	return lost;
}

static void tell(struct share *share, const struct batch *batch, const struct item *item)
{
	share->counts[item->flags & ITEM_CURRENT ? COUNT_UNCHANGED : COUNT_FILES]++;
	if (item->flags & ITEM_CURRENT)
		return;
	share->counts[COUNT_LANDED_BYTES] += S_ISREG(item->stamp[SOURCE].mode) ? item->stamp[SOURCE].size : 0;
	share->counts[COUNT_SALVAGED] += !!(batch->flags & BATCH_SALVAGED);
	if (!batch->dir[TARGET].inside)
		note_lost(share, batch, what_was_lost(&item->stamp[SOURCE], &item->stamp[TARGET]));
	if (batch->dir[SOURCE].inside && S_ISLNK(item->stamp[SOURCE].mode) && inside_leads_in(share, item))
		note_warning(share, batch, item,
			     "is a link into the mount, so its copy leads nowhere after the job; make it relative, or "
			     "give --dereference");
	if (item->stamp[SOURCE].writers)
		note_warning(share, batch, item, "is still open for writing: its copy may be incomplete%s",
			     share->options.remove ? ", so it was not removed" : "");
	else if (item->stamp[SOURCE].torn)
		note_warning(share, batch, item, "was not closed in good order: it may be incomplete");
	keep_tell(share, batch, item);
}

static bool must_stay(const struct item *item, const void *batch)
{
	return item->stamp[SOURCE].writers || (item->flags & (ITEM_FOLLOWED | ITEM_BACKED)) ||
	       (((const struct batch *)batch)->flags & BATCH_SALVAGED);
}

void remove_sources(struct share *share, struct batch *batch)
{
	side_do(share, batch, SOURCE, DO_REMOVE, 0, NULL);
	crash_point("stage-removed");
	batch_for_each(item, batch) {
		if (item->err == -EBUSY)
			note_warning(share, batch, item,
				     "is open for writing, or has changed since its copy: not removed");
		share->counts[COUNT_REMOVED] += !item->err;
		if (item->err == -EBUSY || item->err == -ENOENT || item->err == -ESTALE)
			item->err = 0;
		item->flags = 0;
	}
	drop_failed(share, batch, "removing the source");
	batch_free(batch);
}

/* The walk may yet come upon these through another name or a link, or look for them before it makes a backup. */
static bool is_still_needed(const struct item *item, const void *share)
{
	const struct options *options = &((const struct share *)share)->options;
	const char *suffix = strrchr(item->name[SOURCE], '.');

	return item->stamp[SOURCE].nlink > 1 || options->remove_late || (suffix && !strcmp(suffix, BACKUP_SUFFIX));
}

static int conclude(void *arg, size_t i)
{
	struct round *round = arg;
	struct share *share = round->share;
	struct batch *batch = round->batches[i];

	if (batch->dir[batch_inner_end(batch)].inside)
		ledger_put_copies(batch);
	crash_point("stage-recorded");
	batch_for_each(item, batch)
		tell(share, batch, item);
	if (share->options.replicate && batch->dir[TARGET].inside)
		replicator->landed(share, batch);
	/* What is in lost+found is not where it was asked for. */
	if (batch->dir[SOURCE].inside && !(batch->flags & BATCH_SALVAGED))
		side_do(share, batch, SOURCE, DO_MARK_SAVED, 0, NULL);
	if (!batch->dir[SOURCE].inside || !share->options.remove) {
		batch_free(batch);
		return 0;
	}
	batch_free(batch_take(batch, must_stay, batch));
	spool_put(&share->removals, batch_take(batch, is_still_needed, share));
	remove_sources(share, batch);
	return 0;
}

static void name_round(struct round *round)
{
	fiber_each(round->count, ROUND_WIDTH, rename_batch, round);
	flush(round, false);
	crash_point("stage-named");
	fiber_each(round->count, ROUND_WIDTH, conclude, round);
}

static void run_round(struct round *round)
{
	struct share *share = round->share;
	const struct options *options = &share->options;

	for (size_t i = 0; i < round->count && share->stop == STOP_CANCELLED; i++) {
		batch_fail(round->batches[i], -ECANCELED);
		round->batches[i]->ticket = 0;
	}
	flush(round, options->atomic || options->verify);
	crash_point("stage-flushed");
	if (options->verify)
		fiber_each(round->count, ROUND_WIDTH, verify, round);
	if (!options->atomic || share->landing.committed) {
		name_round(round);
		return;
	}
	for (size_t i = 0; i < round->count; i++)
		spool_put(&share->held, round->batches[i]);
}

static void round_add(struct round *round, struct batch *batch)
{
	if (!(round->count & (round->count + 1)))
		round->batches = xrealloc(round->batches, 2 * (round->count + 1) * sizeof(struct batch *));
	round->batches[round->count++] = batch;
}

static bool worth_waiting(const struct share *share)
{
	const struct landing *landing = &share->landing;

	return list_first(&landing->queue, struct batch, link)->ticket && !landing->hurry && !share->stop &&
	       landing->nr_items < ROUND_ITEMS && landing->bytes < ROUND_BYTES;
}

static void run_rounds(void *arg)
{
	struct share *share = arg;
	struct landing *landing = &share->landing;

	while (!list_empty(&landing->queue)) {
		const int64_t deadline_ns = monotonic_ns() + ROUND_NS;
		struct round round = { .share = share };

		while (worth_waiting(share) && !waitq_wait(&landing->changed, deadline_ns))
			;
		list_for_each(batch, &landing->queue, struct batch, link) {
			list_remove(&batch->link);
			round_add(&round, batch);
		}
		landing->nr_items = landing->bytes = 0;
		waitq_wake_all(&landing->changed);
		run_round(&round);
		free(round.batches);
	}
	landing->running = false;
	waitq_wake_all(&landing->changed);
	share_put(share);
}

void land(struct share *share, struct batch *batch)
{
	struct landing *landing = &share->landing;

	if (!batch || !batch->count) {
		batch_free(batch);
		return;
	}
	list_append(&landing->queue, &batch->link);
	/* Long paths take the memory of several items. */
	landing->nr_items += batch->count + batch_packed_len(batch) / (BATCH_MOST_ITEMS * sizeof(struct item) / 64);
	batch_for_each(item, batch)
		landing->bytes += item->stamp[SOURCE].size;
	if (!landing->running) {
		landing->running = true;
		share->users++;
		fiber_spawn(run_rounds, share);
	}
	if (!worth_waiting(share))
		waitq_wake_all(&landing->changed);
	while (landing->nr_items > QUEUE_MOST_ITEMS)
		waitq_wait(&landing->changed, NO_DEADLINE);
}

void land_settle(struct share *share)
{
	share->landing.hurry = true;
	waitq_wake_all(&share->landing.changed);
	while (share->landing.running)
		waitq_wait(&share->landing.changed, NO_DEADLINE);
	share->landing.hurry = false;
}

/* Once begun, this goes on to the end even if the transfer is stopped. */
void land_commit(struct share *share)
{
	crash_point("stage-commit");
	share->landing.committed = true;
	for (bool more = true; more;) {
		struct round round = { .share = share };
		struct batch *batch = NULL;

		for (size_t items = 0; items < ROUND_ITEMS && (batch = spool_take(&share->held)); items += batch->count)
			round_add(&round, batch);
		more = batch;
		name_round(&round);
		free(round.batches);
	}
}
