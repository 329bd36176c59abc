/* Copies a batch on this node. Small files go through one buffer together: one request reads them, one writes them. */
#include <sys/stat.h>

#include "fs/base/crash.h"
#include "staging/copy/engine.h"

/* Enough to hide a parallel file system's latency, and to leave channels for listing and committing. */
static struct semaphore batch_copies = { .free = 8 };

static bool has_error(const struct item *item, const void *unused)
{
	(void)unused;
	return item->err;
}

static bool is_large(const struct item *item, const void *unused)
{
	(void)unused;
	return S_ISREG(item->stamp[SOURCE].mode) && item->stamp[SOURCE].size > SMALL_BYTES;
}

/* Frees `from`. */
static void batch_merge(struct batch *into, struct batch *from)
{
	if (from)
		batch_for_each(item, from)
			batch_add(into, item);
	batch_free(from);
}

/* Reads what fits the buffer, and hands it to `op` at the target. Returns the items that were not read. */
static struct batch *relay(struct mover *mover, struct batch *batch, uint32_t read_flags, enum request_op op,
			   uint32_t flags)
{
	struct request read = { .op = DO_READ, .end = SOURCE, .flags = read_flags };
	struct request write = { .op = op, .end = TARGET, .flags = flags };
	struct batch *unread;
	struct worker_channel *channel;
	int err = channel_get(mover, false, &channel);

	if (err)
		batch_fail(batch, err);
	else
		dispatch(mover, batch, &read, channel);
	unread = batch_take(batch, has_error, NULL);
	if (err)
		return unread;
	write.data_in = read.data_out;
	dispatch(mover, batch, &write, channel);
	channel_put(channel);
	return unread;
}

void copy_attrs(struct mover *mover, struct batch *batch, uint32_t flags)
{
	struct batch *unread = relay(mover, batch, WITH_ATTRS_ONLY, DO_SET_ATTRS, flags);
	struct batch *rest = unread ? batch_take_failed(unread, -E_NO_ROOM) : NULL;

	while (rest) {
		batch_merge(batch, unread);
		unread = relay(mover, rest, WITH_ATTRS_ONLY, DO_SET_ATTRS, flags);
		batch->ticket = batch->ticket ? batch->ticket : rest->ticket;
		batch_merge(batch, rest);
		rest = unread ? batch_take_failed(unread, -E_NO_ROOM) : NULL;
	}
	batch_merge(batch, unread);
}

void copy_again(struct mover *mover, struct batch *batch, uint32_t flags)
{
	batch_for_each(item, batch)
		item->err = ++item->attempts < MOST_ATTEMPTS && !mover->options.early ? 0 : -E_CHANGED;
	dispatch_op(mover, batch, SOURCE, DO_STAT, flags, NULL);
	batch_for_each(item, batch)
		if (!item->err && !S_ISREG(item->stamp[SOURCE].mode) && !S_ISLNK(item->stamp[SOURCE].mode))
			item->err = -E_CHANGED;
}

static void copy_large(struct mover *mover, struct batch *batch)
{
	if (!batch)
		return;
	batch_for_each(item, batch) {
		struct batch *one = batch_of(batch, item);
		const char *step;

		semaphore_down(&mover->drivers);
		step = large_copy(mover, one);
		semaphore_up(&mover->drivers);
		remains_save(mover, one);
		drop_failed(mover, one, step);
		commit_add(mover, one);
	}
	batch_free(batch);
}

static uint64_t data_bytes(const struct batch *batch)
{
	uint64_t bytes = 0;

	batch_for_each(item, batch)
		bytes += S_ISREG(item->stamp[SOURCE].mode) ? item->stamp[SOURCE].size : 0;
	return bytes;
}

static void skip_unkept_links(struct mover *mover, struct batch *batch)
{
	struct batch *links = batch_take_failed(batch, -E_CANNOT_KEEP);

	if (!links)
		return;
	note_lost(mover, links, LOST_SYMLINKS);
	mover->counts[COUNT_SKIPPED] += links->count;
	links_give_up(mover, links);
	batch_free(links);
}

/* One pass through the buffer. Takes the batch over, and returns the items that need another. */
static struct batch *copy_some(struct mover *mover, struct batch *batch)
{
	struct batch *unread, *again, *changed;
	uint64_t bytes;

	semaphore_down(&batch_copies);
	if (mover->stop)
		batch->count = 0;
	unread = relay(mover, batch, mover->options.verify ? WITH_SUMS : 0, DO_WRITE,
		       mover_flush_policy(mover, batch->count));
	semaphore_up(&batch_copies);
	crash_point("stage-written");
	skip_unkept_links(mover, batch);
	drop_failed(mover, batch, "writing");
	bytes = data_bytes(batch);
	mover->counts[COUNT_BYTES] += bytes;
	mover->counts[COUNT_DONE_BYTES] += bytes;
	commit_add(mover, batch);
	if (!unread)
		return NULL;

	again = batch_like(unread);
	batch_merge(again, batch_take_failed(unread, -E_NO_ROOM));
	changed = batch_take_failed(unread, -E_CHANGED);
	copy_large(mover, batch_take_failed(unread, -E_LARGE));
	if (changed)
		copy_again(mover, changed, 0);
	batch_merge(again, changed);
	batch_merge(again, unread);
	remains_save(mover, again);
	drop_failed(mover, again, "reading");
	if (again->count)
		return again;
	batch_free(again);
	return NULL;
}

/* A current target may still have to be verified, or given new attributes. Returns those to copy after all. */
static struct batch *confirm(struct mover *mover, struct batch *batch)
{
	struct batch *refresh, *wrong;

	batch_for_each(item, batch) {
		struct batch *one;

		if (!(mover->options.verify || (item->flags & ITEM_UNPROVEN)) || !S_ISREG(item->stamp[SOURCE].mode))
			continue;
		one = batch_of(batch, item);
		item->err = large_compare(mover, one) ? 0 : -E_MISMATCH;
		batch_free(one);
		if (item->err) {
			item->flags &= ~ITEM_UNPROVEN;
		} else if ((item->flags & ITEM_UNPROVEN) && mover->options.remove) {
			/* Its flush may have failed, which a second one would not tell: it is written again, in place
			 * of itself. */
			item->history = TARGET_EQUAL;
			item->err = -E_MISMATCH;
		}
	}
	wrong = batch_take_failed(batch, -E_MISMATCH);
	refresh = batch_take_flagged(batch, ITEM_REFRESH);
	commit_add(mover, batch);
	if (refresh) {
		copy_attrs(mover, refresh, mover_flush_policy(mover, refresh->count));
		drop_failed(mover, refresh, "setting attributes");
		commit_add(mover, refresh);
	}
	if (!wrong)
		return NULL;
	batch_for_each(item, wrong) {
		item->flags &= ~(ITEM_CURRENT | ITEM_FROM_IN | ITEM_REFRESH | ITEM_UNPROVEN);
		item->nonce = 0;
	}
	mover->counts[COUNT_TOTAL_FILES] += wrong->count;
	mover->counts[COUNT_TOTAL_BYTES] += data_bytes(wrong);
	return wrong;
}

void copy_here(struct mover *mover, struct batch *batch)
{
	struct batch *current = batch_take_flagged(batch, ITEM_CURRENT), *small = batch_like(batch);

	if (current)
		batch_merge(batch, confirm(mover, current));
	copy_large(mover, batch_take(batch, is_large, NULL));
	batch_for_each(item, batch)
		batch_add(small, item)->nonce = 0;
	batch->count = 0;
	if (!small->count || mover_throttle(mover, data_bytes(small))) {
		batch_free(small);
		return;
	}
	while (small)
		small = copy_some(mover, small);
}
