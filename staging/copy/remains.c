/*
 * A file that has gaps (fs/storage/gaps.h) cannot be saved under its name. What is left of it goes where a rescue
 * would put it, with holes for the gaps, since a close or an fsync may have acknowledged all of that.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "staging/copy/engine.h"

/* In the lost+found of the target that was named, or beside it if that is a file. */
static struct batch *batch_for(const struct batch *batch, const struct item *item)
{
	char *top = xasprintf("%.*s%s", batch->top_len > 1 ? (int)batch->top_len : 0, batch->dir[TARGET].path,
			      batch->flags & BATCH_SALVAGED ? "" : "/" LOST_AND_FOUND);
	char *name = name_with_number(item->name[SOURCE], item->stamp[SOURCE].ino, INCOMPLETE_ENDING);
	const struct folder target = { xasprintf("%s/" INCOMPLETE_FOLDER, top), 0, false };
	struct batch *one = batch_new(&batch->dir[SOURCE], &target);
	struct item *remains = batch_add_named(one, item->name[SOURCE], name);

	one->top_len = strlen(top);
	one->flags = BATCH_SALVAGED;
	remains->flags = ITEM_REMAINS | ITEM_BY_NUMBER;
	remains->stamp[SOURCE].ino = item->stamp[SOURCE].ino;
	free(target.path);
	free(name);
	free(top);
	return one;
}

static const char *copy(struct mover *mover, struct batch *one)
{
	struct item *remains = &one->items[0];
	const char *step;

	remains->err = dispatch_op(mover, one, TARGET, DO_MAKE_PARENTS, 0, NULL);
	dispatch_op(mover, one, TARGET, DO_STAT, 0, NULL);
	if (remains->err)
		return "making the directory";
	remains->old = remains->stamp[TARGET];
	remains->history = remains->old.mode ? TARGET_UNCHECKED : TARGET_OURS;
	mover->counts[COUNT_TOTAL_FILES]++;
	mover->counts[COUNT_TOTAL_BYTES] += remains->stamp[SOURCE].size;
	semaphore_down(&mover->drivers);
	step = large_copy(mover, one);
	semaphore_up(&mover->drivers);
	/* Reading may have shown further gaps. */
	if (!remains->err && !remains->stamp[SOURCE].size)
		remains->err = -E_DONE_WITH;
	return step;
}

/* One name of a file is enough. An early pass leaves it to the last, and --atomic saves all or nothing. */
static bool is_wanted(const struct options *options, const struct item *item)
{
	return !options->early && !options->atomic && (item->stamp[SOURCE].nlink < 2 || item->flags & ITEM_FIRST_NAME);
}

void remains_save(struct mover *mover, struct batch *batch)
{
	if (!job_is_mirrored() || !batch->dir[SOURCE].in_mount || batch->dir[TARGET].in_mount)
		return;
	batch_for_each(item, batch) {
		struct batch *one;

		if ((item->err != -EIO && item->err != -E_LOST) || !S_ISREG(item->stamp[SOURCE].mode))
			continue;
		one = batch_for(batch, item);
		dispatch_op(mover, one, SOURCE, DO_STAT, 0, NULL);
		if (!one->items[0].err)
			item->err = -E_INCOMPLETE;
		if (one->items[0].err || !one->items[0].stamp[SOURCE].size || !is_wanted(&mover->options, item)) {
			batch_free(one);
			continue;
		}
		drop_failed(mover, one, copy(mover, one));
		commit_add(mover, one);
	}
}
