/*
 * Commits finished files, many in a group, in the one order that is safe:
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
#include "fs/cluster/inputs.h"
#include "staging/copy/displaced.h"
#include "staging/copy/engine.h"
#include "staging/copy/sync_state.h"

/* A group waits for this much, or this long, so that its two flushes serve many files. */
#define GROUP_ITEMS 8192
#define GROUP_BYTES (64 * MIB)
#define GROUP_NS (250 * NS_PER_MS)
#define QUEUE_MOST_ITEMS ((size_t)3 * GROUP_ITEMS)
#define GROUP_WIDTH 8

struct batch_group {
	struct mover *mover;
	struct batch **batches;
	size_t count;
};

static bool has_error(const struct item *item, const void *unused)
{
	(void)unused;
	return item->err;
}

static bool is_worth_keeping(const struct item *item, const void *mover)
{
	const enum stop stop = ((const struct mover *)mover)->stop;

	return item->err == -ECANCELED && (item->flags & ITEM_RESUMABLE) &&
	       (stop == STOP_INTERRUPTED || stop == STOP_AGAIN);
}

static void weigh_loss(const struct mover *mover, const struct batch *batch, struct item *item)
{
	if (item->err != -E_LOST && item->err != -EHOSTDOWN && item->err != -ECONNRESET)
		return;
	if (mover->stop)
		item->err = -ECANCELED;
	/* The lost node may have been at work on it. */
	else if (mover->options.again && !mover->options.dry_run && !batch->dir[TARGET].in_mount)
		item->flags |= ITEM_TEMP;
}

/* The command goes on during an early pass, and may do what it likes with its files. */
static bool is_no_failure(const struct mover *mover, const struct item *item)
{
	if (item->err == -E_DONE_WITH || (item->err == -ECANCELED && mover->stop) || mover->options.sweep)
		return true;
	return mover->options.early &&
	       (item->err == -E_CHANGED || item->err == -E_LOST || item->err == -EHOSTDOWN || item->err == -ENOENT ||
		item->err == -ESTALE || item->err == -E_NEWER || item->err == -EAGAIN);
}

void drop_failed(struct mover *mover, struct batch *batch, const char *step)
{
	struct batch *failed = batch_take(batch, has_error, NULL), *temps;
	bool cancelled = false;

	if (!failed)
		return;
	/* Work is dropped in silence only if the whole transfer has stopped, which another node may have heard first.
	 */
	batch_for_each(item, failed)
		cancelled |= item->err == -ECANCELED;
	if (cancelled && !mover->stop)
		mover_catch_up(mover);
	if (cancelled)
		mover_meet_loss(mover);
	batch_for_each(item, failed)
		weigh_loss(mover, failed, item);
	batch_free(batch_take(failed, is_worth_keeping, mover));
	batch_for_each(item, failed) {
		if (!is_no_failure(mover, item))
			note_failure(mover, failed, item, step);
		item->err = 0;
	}
	links_give_up(mover, failed);
	temps = batch_take_flagged(failed, ITEM_TEMP);
	if (temps)
		dispatch_op(mover, temps, TARGET, DO_DISCARD, 0, NULL);
	batch_free(temps);
	batch_free(failed);
}

/* One flush for each ticket, whichever batches hold it. */
static void flush(struct batch_group *group, bool stores_too)
{
	for (size_t i = 0; i < group->count; i++) {
		struct batch *first = group->batches[i];
		const uint64_t ticket = first->ticket;
		int err = 0;

		if (ticket && (stores_too || !first->dir[TARGET].in_mount))
			err = dispatch_op(group->mover, first, TARGET, DO_FLUSH, 0, NULL);
		for (size_t j = i; ticket && j < group->count; j++) {
			if (group->batches[j]->ticket == ticket) {
				group->batches[j]->ticket = 0;
				batch_fail(group->batches[j], err);
			}
		}
	}
	for (size_t i = 0; i < group->count; i++)
		drop_failed(group->mover, group->batches[i], "flushing");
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
	struct batch_group *group = arg;
	struct batch *batch = group->batches[i];
	struct worker_channel *channel;
	int err;

	if (!has_any(batch, ITEM_TEMP))
		return 0;
	err = channel_get(group->mover, false, &channel);
	batch_fail(batch, err);
	if (!err) {
		dispatch_op(group->mover, batch, TARGET, DO_VERIFY, 0, channel);
		channel_put(channel);
	}
	drop_failed(group->mover, batch, "verifying");
	return 0;
}

/* Nobody waits for a resumed stage-in, so the application may have written a target since it was looked at. */
static void spare_targets(struct mover *mover, struct batch *batch)
{
	struct batch *now = batch_like(batch);

	batch_for_each(item, batch)
		batch_add_named(now, item->name[SOURCE], item->name[TARGET]);
	dispatch_op(mover, now, TARGET, DO_STAT, 0, NULL);
	for (size_t i = 0; i < batch->count; i++) {
		struct item *item = &batch->items[i];

		if (item->flags & ITEM_TEMP)
			item->err = now->items[i].err;
		if ((item->flags & ITEM_TEMP) && !item->err)
			spare_if_newer(mover, batch, item, &now->items[i].stamp[TARGET]);
	}
	batch_free(now);
}

static int rename_batch(void *arg, size_t i)
{
	struct batch_group *group = arg;
	struct batch *batch = group->batches[i];

	if (group->mover->options.resumed && batch->dir[TARGET].in_mount)
		spare_targets(group->mover, batch);
	fence_check(group->mover, batch);
	drop_failed(group->mover, batch, "renaming");
	keep_plan(group->mover, batch);
	displaced_before_commit(batch);
	/* A copy that no record tells of may have a name that was never flushed. */
	if (has_any(batch, ITEM_TEMP | ITEM_UNPROVEN))
		fence_commit(group->mover, batch);
	crash_point("stage-renamed");
	drop_failed(group->mover, batch, "renaming");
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

static void tell(struct mover *mover, const struct batch *batch, const struct item *item)
{
	const uint64_t bytes = S_ISREG(item->stamp[SOURCE].mode) ? item->stamp[SOURCE].size : 0;

	if ((item->flags & (ITEM_CURRENT | ITEM_EARLY)) == ITEM_CURRENT) {
		mover->counts[COUNT_UNCHANGED]++;
		return;
	}
	if (item->flags & ITEM_CURRENT) {
		mover->counts[COUNT_TOTAL_FILES]++;
		mover->counts[COUNT_TOTAL_BYTES] += bytes;
		mover->counts[COUNT_DONE_BYTES] += bytes;
		mover->counts[COUNT_REUSED_BYTES] += bytes;
	}
	mover->counts[COUNT_FILES]++;
	mover->counts[COUNT_COMMITTED_BYTES] += bytes;
	mover->counts[COUNT_SALVAGED] += !!(batch->flags & BATCH_SALVAGED);
	if (!batch->dir[TARGET].in_mount)
		note_lost(mover, batch, what_was_lost(&item->stamp[SOURCE], &item->stamp[TARGET]));
	else if (bytes && !(item->flags & ITEM_OTHER_NAME))
		inputs_note_staged(item->stamp[TARGET].ino, bytes, batch->dir[TARGET].path, item->name[TARGET]);
	if (batch->dir[SOURCE].in_mount && S_ISLNK(item->stamp[SOURCE].mode) && mount_leads_in(mover, item))
		note_warning(mover, batch, item,
			     "is a link into the mount, so its copy leads nowhere after the job; make it relative, or "
			     "give --dereference");
	if (item->flags & ITEM_REMAINS)
		note_warning(mover, batch, item, "is incomplete: what is left of it is saved as %s/%s",
			     batch->dir[TARGET].path, item->name[TARGET]);
	else if (item->stamp[SOURCE].writers)
		note_warning(mover, batch, item, "is still open for writing: its copy may be incomplete%s",
			     mover->options.remove ? ", so it was not removed" : "");
	else if (item->stamp[SOURCE].torn)
		note_warning(mover, batch, item, "was not closed in good order: it may be incomplete");
	keep_tell(mover, batch, item);
}

static bool must_stay(const struct item *item, const void *batch)
{
	return item->stamp[SOURCE].writers || (item->flags & (ITEM_FOLLOWED | ITEM_BACKED | ITEM_BY_NUMBER)) ||
	       (((const struct batch *)batch)->flags & BATCH_SALVAGED);
}

static bool keeps_its_record(const struct item *item, const void *unused)
{
	(void)unused;
	return item->flags & ITEM_CURRENT && !(item->flags & ITEM_UNPROVEN);
}

void remove_sources(struct mover *mover, struct batch *batch)
{
	dispatch_op(mover, batch, SOURCE, DO_REMOVE, 0, NULL);
	crash_point("stage-removed");
	batch_for_each(item, batch) {
		if (item->err == -EBUSY)
			note_warning(mover, batch, item,
				     "is open for writing, or has changed since its copy: not removed");
		mover->counts[COUNT_REMOVED] += !item->err;
		if (item->err == -EBUSY || item->err == -ENOENT || item->err == -ESTALE)
			item->err = 0;
		item->flags = 0;
	}
	drop_failed(mover, batch, "removing the source");
	batch_free(batch);
}

/* The walk may yet come upon these through another name or a link, or look for them before it makes a backup. */
static bool is_still_needed(const struct item *item, const void *mover)
{
	const struct options *options = &((const struct mover *)mover)->options;
	const char *suffix = strrchr(item->name[SOURCE], '.');

	return item->stamp[SOURCE].nlink > 1 || options->remove_late || item->flags & ITEM_EARLY ||
	       (suffix && !strcmp(suffix, BACKUP_SUFFIX));
}

static int conclude(void *arg, size_t i)
{
	struct batch_group *group = arg;
	struct mover *mover = group->mover;
	struct batch *batch = group->batches[i];
	bool recorded;

	displaced_after_commit(batch);
	batch->flags |= mover->options.remove ? BATCH_MOVED : 0;
	recorded = !batch->dir[batch_mount_end(batch)].in_mount || !sync_state_put_copies(batch);
	crash_point("stage-recorded");
	batch_for_each(item, batch)
		tell(mover, batch, item);
	if (mover->options.replicate && batch->dir[TARGET].in_mount)
		replicator->committed(mover, batch);
	/* What is in lost+found is not where it was asked for. */
	if (batch->dir[SOURCE].in_mount && !(batch->flags & BATCH_SALVAGED))
		dispatch_op(mover, batch, SOURCE, DO_MARK_SAVED, 0, NULL);
	if (!batch->dir[SOURCE].in_mount || !mover->options.remove) {
		batch_free(batch);
		return 0;
	}
	batch_free(batch_take(batch, must_stay, batch));
	/* By the record that they still have, their copies would be removed after them. */
	if (!recorded)
		batch_free(batch_take(batch, keeps_its_record, NULL));
	spool_put(&mover->removals, batch_take(batch, is_still_needed, mover));
	remove_sources(mover, batch);
	return 0;
}

static void name_group(struct batch_group *group)
{
	fiber_each(group->count, GROUP_WIDTH, rename_batch, group);
	flush(group, false);
	crash_point("stage-named");
	fiber_each(group->count, GROUP_WIDTH, conclude, group);
}

/* Only the leader knows the order in which they may get their names. */
static int hand_in(void *arg, size_t i)
{
	struct batch_group *group = arg;
	struct mover *mover = group->mover;
	struct batch *batch = group->batches[i];
	struct rpc call = { .req = &(struct pass_req){ mover->id } };

	if (batch->count && mover_call_with_batch(mover, leader_of(mover->id), OP_HAND_IN, &call, batch))
		batch_fail(batch, -E_DONE_WITH);
	drop_failed(mover, batch, "");
	batch_free(batch);
	return 0;
}

static void run_group(struct batch_group *group)
{
	struct mover *mover = group->mover;
	const struct options *options = &mover->options;

	for (size_t i = 0; i < group->count && mover->stop == STOP_CANCELLED; i++) {
		batch_fail(group->batches[i], -ECANCELED);
		group->batches[i]->ticket = 0;
	}
	flush(group, options->atomic || options->verify);
	crash_point("stage-flushed");
	if (options->verify)
		fiber_each(group->count, GROUP_WIDTH, verify, group);
	if (options->early) {
		fiber_each(group->count, GROUP_WIDTH, hand_in, group);
		return;
	}
	if (!options->atomic || mover->commits.committed) {
		name_group(group);
		return;
	}
	for (size_t i = 0; i < group->count; i++)
		spool_put(&mover->held, group->batches[i]);
}

static void group_add(struct batch_group *group, struct batch *batch)
{
	if (!(group->count & (group->count + 1)))
		group->batches = xrealloc(group->batches, 2 * (group->count + 1) * sizeof(struct batch *));
	group->batches[group->count++] = batch;
}

static bool worth_waiting(const struct mover *mover)
{
	const struct batch_queue *commits = &mover->commits;

	return list_first(&commits->queue, struct batch, link)->ticket && !commits->hurry && !mover->stop &&
	       commits->nr_items < GROUP_ITEMS && commits->bytes < GROUP_BYTES;
}

static void run_groups(void *arg)
{
	struct mover *mover = arg;
	struct batch_queue *commits = &mover->commits;

	while (!list_empty(&commits->queue)) {
		const int64_t deadline_ns = monotonic_ns() + GROUP_NS;
		struct batch_group group = { .mover = mover };

		while (worth_waiting(mover) && !waitq_wait(&commits->changed, deadline_ns))
			;
		list_for_each(batch, &commits->queue, struct batch, link) {
			list_remove(&batch->link);
			group_add(&group, batch);
		}
		commits->nr_items = commits->bytes = 0;
		waitq_wake_all(&commits->changed);
		run_group(&group);
		free(group.batches);
	}
	commits->running = false;
	waitq_wake_all(&commits->changed);
	mover_put(mover);
}

void commit_add(struct mover *mover, struct batch *batch)
{
	struct batch_queue *commits = &mover->commits;

	if (!batch || !batch->count) {
		batch_free(batch);
		return;
	}
	list_append(&commits->queue, &batch->link);
	/* Long paths take the memory of several items. */
	commits->nr_items += batch->count + batch_packed_len(batch) / (BATCH_MOST_ITEMS * sizeof(struct item) / 64);
	batch_for_each(item, batch)
		commits->bytes += item->stamp[SOURCE].size;
	if (!commits->running) {
		commits->running = true;
		mover->users++;
		fiber_spawn(run_groups, mover);
	}
	if (!worth_waiting(mover))
		waitq_wake_all(&commits->changed);
	while (commits->nr_items > QUEUE_MOST_ITEMS)
		waitq_wait(&commits->changed, NO_DEADLINE);
}

void commit_wait(struct mover *mover)
{
	mover->commits.hurry = true;
	waitq_wake_all(&mover->commits.changed);
	while (mover->commits.running)
		waitq_wait(&mover->commits.changed, NO_DEADLINE);
	mover->commits.hurry = false;
}

/* Once begun, this goes on to the end even if the transfer is stopped. */
void commit_held(struct mover *mover)
{
	crash_point("stage-commit");
	mover->commits.committed = true;
	for (bool more = true; more;) {
		struct batch_group group = { .mover = mover };
		struct batch *batch = NULL;

		for (size_t items = 0; items < GROUP_ITEMS && (batch = spool_take(&mover->held)); items += batch->count)
			group_add(&group, batch);
		more = batch;
		name_group(&group);
		free(group.batches);
	}
}
