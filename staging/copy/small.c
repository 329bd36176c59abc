/* Copies a batch on this node. Small files go through one buffer together: one request reads them, one writes them. */
#include <sys/stat.h>

#include "fs/base/crash.h"
#include "staging/copy/engine.h"

/* Enough to hide a parallel file system's latency, and to leave lanes for listing and landing. */
static struct slots copiers = { .free = 8 };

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
static struct batch *relay(struct share *share, struct batch *batch, uint32_t read_flags, enum request_op op,
			   uint32_t flags)
{
	struct request read = { .op = DO_READ, .end = SOURCE, .flags = read_flags };
	struct request write = { .op = op, .end = TARGET, .flags = flags };
	struct batch *unread;
	struct lane *lane;
	int err = lane_get(share, false, &lane);

	if (err)
		batch_fail(batch, err);
	else
		side_run(share, batch, &read, lane);
	unread = batch_take(batch, has_error, NULL);
	if (err)
		return unread;
	write.data_in = read.data_out;
	side_run(share, batch, &write, lane);
	lane_put(lane);
	return unread;
}

void copy_attrs(struct share *share, struct batch *batch, uint32_t flags)
{
	struct batch *unread = relay(share, batch, WITH_ATTRS_ONLY, DO_SET_ATTRS, flags);
	struct batch *rest = unread ? batch_take_failed(unread, -E_NO_ROOM) : NULL;

	while (rest) {
		batch_merge(batch, unread);
		unread = relay(share, rest, WITH_ATTRS_ONLY, DO_SET_ATTRS, flags);
		batch->ticket = batch->ticket ? batch->ticket : rest->ticket;
		batch_merge(batch, rest);
		rest = unread ? batch_take_failed(unread, -E_NO_ROOM) : NULL;
	}
	batch_merge(batch, unread);
}

void copy_again(struct share *share, struct batch *batch, uint32_t flags)
{
	batch_for_each(item, batch)
		item->err = ++item->attempts < MOST_ATTEMPTS ? 0 : -E_CHANGED;
	side_do(share, batch, SOURCE, DO_STAT, flags, NULL);
	batch_for_each(item, batch)
		if (!item->err && !S_ISREG(item->stamp[SOURCE].mode) && !S_ISLNK(item->stamp[SOURCE].mode))
			item->err = -E_CHANGED;
}

static void copy_large(struct share *share, struct batch *batch)
{
	if (!batch)
		return;
	batch_for_each(item, batch) {
		struct batch *one = batch_of(batch, item);
		const char *step;

		slots_take(&share->drivers);
		step = large_copy(share, one);
		slots_give(&share->drivers);
		drop_failed(share, one, step);
		land(share, one);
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

static void skip_unkept_links(struct share *share, struct batch *batch)
{
	struct batch *links = batch_take_failed(batch, -E_CANNOT_KEEP);

	if (!links)
		return;
	note_lost(share, links, LOST_SYMLINKS);
	share->counts[COUNT_SKIPPED] += links->count;
	links_give_up(share, links);
	batch_free(links);
}

/* One pass through the buffer. Takes the batch over, and returns the items that need another. */
static struct batch *copy_some(struct share *share, struct batch *batch)
{
	struct batch *unread, *again, *changed;
	uint64_t bytes;

	slots_take(&copiers);
	if (share->stop)
		batch->count = 0;
	unread = relay(share, batch, share->options.verify ? WITH_SUMS : 0, DO_WRITE,
		       share_flush_policy(share, batch->count));
	slots_give(&copiers);
	crash_point("stage-written");
	skip_unkept_links(share, batch);
	drop_failed(share, batch, "writing");
	bytes = data_bytes(batch);
	share->counts[COUNT_BYTES] += bytes;
	share->counts[COUNT_DONE_BYTES] += bytes;
	land(share, batch);
	if (!unread)
		return NULL;

	again = batch_like(unread);
	batch_merge(again, batch_take_failed(unread, -E_NO_ROOM));
	changed = batch_take_failed(unread, -E_CHANGED);
	copy_large(share, batch_take_failed(unread, -E_LARGE));
	if (changed)
		copy_again(share, changed, 0);
	batch_merge(again, changed);
	batch_merge(again, unread);
	drop_failed(share, again, "reading");
	if (again->count)
		return again;
	batch_free(again);
	return NULL;
}

/* A current target may still have to be verified, or given new attributes. Returns those to copy after all. */
static struct batch *confirm(struct share *share, struct batch *batch)
{
	struct batch *refresh, *wrong;

	batch_for_each(item, batch) {
		struct batch *one;

		if (!(share->options.verify || (item->flags & ITEM_UNPROVEN)) || !S_ISREG(item->stamp[SOURCE].mode))
			continue;
		one = batch_of(batch, item);
		item->err = large_compare(share, one) ? 0 : -E_MISMATCH;
		batch_free(one);
		if (item->err) {
			item->flags &= ~ITEM_UNPROVEN;
		} else if ((item->flags & ITEM_UNPROVEN) && share->options.remove) {
			/* Its flush may have failed, which a second one would not tell: it is written again, in place
			 * of itself. */
			item->history = TARGET_EQUAL;
			item->err = -E_MISMATCH;
		}
	}
	wrong = batch_take_failed(batch, -E_MISMATCH);
	refresh = batch_take_flagged(batch, ITEM_REFRESH);
	land(share, batch);
	if (refresh) {
		copy_attrs(share, refresh, share_flush_policy(share, refresh->count));
		drop_failed(share, refresh, "setting attributes");
		land(share, refresh);
	}
	if (!wrong)
		return NULL;
	batch_for_each(item, wrong) {
		item->flags &= ~(ITEM_CURRENT | ITEM_FROM_IN | ITEM_REFRESH | ITEM_UNPROVEN);
		item->nonce = 0;
	}
	share->counts[COUNT_TOTAL_FILES] += wrong->count;
	share->counts[COUNT_TOTAL_BYTES] += data_bytes(wrong);
	return wrong;
}

void copy_here(struct share *share, struct batch *batch)
{
	struct batch *current = batch_take_flagged(batch, ITEM_CURRENT), *small = batch_like(batch);

	if (current)
		batch_merge(batch, confirm(share, current));
	copy_large(share, batch_take(batch, is_large, NULL));
	batch_for_each(item, batch)
		batch_add(small, item)->nonce = 0;
	batch->count = 0;
	if (!small->count || share_throttle(share, data_bytes(small))) {
		batch_free(small);
		return;
	}
	while (small)
		small = copy_some(share, small);
}
