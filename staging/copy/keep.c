/*
 * Decides which replaced files are kept, and under what name. A file goes without a copy only if this job has read or
 * written that version, nobody has changed it since, and the new one is whole. This comes just before the rename,
 * since only then is it known what was copied. Whoever renames looks at the target again, and keeps no copy of
 * what the new file has too.
 */
#include <sys/stat.h>

#include "fs/cluster/job.h"
#include "staging/copy/engine.h"

/* A file system may take the times of a rename's two files from clocks that far apart. */
#define RENAME_SLACK_NS NS_PER_S

bool target_is_foreign(const struct item *item)
{
	return item->history >= TARGET_UNSEEN;
}

static bool is_torn(const struct item *item)
{
	return item->stamp[SOURCE].torn || item->stamp[SOURCE].writers;
}

/* A command that fails may have closed what it had not finished, and the early copy may be the last good one. */
static bool keeps_early_copy(const struct options *options, const struct item *item)
{
	return item->flags & ITEM_EARLY &&
	       (options->keeps_early || (options->after_failure && item->stamp[SOURCE].size < item->old.size));
}

/* A backup is of what was there before any early copy, and is made when that is settled. */
static uint32_t keeping_flags(const struct options *options, const struct item *item)
{
	const bool backs_up = options->backup && !options->early && item->history != TARGET_EQUAL &&
			      !(item->flags & (ITEM_UNPROVEN | ITEM_CURRENT | ITEM_EARLY));
	const uint32_t backup = backs_up ? ITEM_BACKUP : 0;

	if (options->overwrite && !options->early)
		return ITEM_OVERWRITE | backup;
	if (item->history >= TARGET_BOTH_CHANGED || (target_is_foreign(item) && !backup))
		return ITEM_CONFLICT;
	return backup | (is_torn(item) || keeps_early_copy(options, item) ? ITEM_TORN : 0);
}

static bool may_be_renamed(const struct stamp *file)
{
	return file->ctime_ns != file->mtime_ns || file->ctime_ns % NS_PER_S == 0;
}

/*
 * Whether it got its name by a rename, and has not been touched since the target arrived. After a failure the user has
 * not asked for backups, and an earlier job may have kept it for another reason. So in those cases it must also look
 * like the work of the very rename that brought the target.
 */
static bool is_backup_of(const struct options *options, const struct stamp *prev, const struct item *item)
{
	const struct stamp *old = &item->old;

	if (options->after_failure && !may_be_renamed(old))
		return false;
	if ((options->after_failure || item->history != TARGET_SAVED_WHOLE) &&
	    prev->ctime_ns < old->ctime_ns - RENAME_SLACK_NS)
		return false;
	return may_be_renamed(prev) && prev->ctime_ns <= old->ctime_ns + RENAME_SLACK_NS;
}

/*
 * A command that fails may have closed what it had not finished, or have changed a part of what an earlier one left
 * half written. A small file costs little to keep.
 */
static bool looks_finished(const struct stamp *new, const struct stamp *prev)
{
	return new->marks &(MARK_MADE | MARK_REWRITTEN) && new->size >= MAX(prev->size, SMALL_BYTES) &&
	       new->used_bytes >= MIN(prev->size, prev->used_bytes);
}

/*
 * What becomes of an existing NAME.prev, which may be the last whole version. It makes way only if the target or the
 * new file is known to be whole.
 */
static uint32_t fate_of_prev(const struct options *options, const struct batch *batch, const struct item *item,
			     const struct stamp *prev)
{
	const bool new_is_whole =
		!is_torn(item) && (!options->after_failure || looks_finished(&item->stamp[SOURCE], prev));
	bool is_spare;

	if (options->overwrite)
		return ITEM_DROP_PREV;
	if (!new_is_whole && item->history != TARGET_SAVED_WHOLE)
		return 0;
	if (batch->dir[TARGET].in_mount)
		is_spare = target_has_copy(prev);
	else
		is_spare = options->backup && !target_is_foreign(item) &&
			   !(item->flags & (ITEM_FOREIGN_PREV | ITEM_EARLY)) && is_backup_of(options, prev, item);
	return is_spare ? ITEM_DROP_PREV : ITEM_SHIFT_PREV;
}

/* Looks at NAME.prev at both ends, for the items that want it. The batch's items go with theirs by position. */
static struct batch *look_at_prevs(struct mover *mover, const struct batch *batch, enum end end)
{
	struct batch *prevs = batch_like(batch);

	batch_for_each(item, batch) {
		struct name prev = { "" };
		const bool wanted = !item->err && item->flags & (ITEM_BACKUP | ITEM_TORN) && item->old.mode &&
				    backup_name(item->name[end], &prev);

		batch_add_named(prevs, wanted ? prev.text : ".", wanted ? prev.text : ".")->err = wanted ? 0 : -ENOENT;
	}
	dispatch_op(mover, prevs, end, DO_STAT, 0, NULL);
	return prevs;
}

static void plan_prevs(struct mover *mover, struct batch *batch)
{
	struct batch *rivals = look_at_prevs(mover, batch, SOURCE), *prevs = look_at_prevs(mover, batch, TARGET);

	for (size_t i = 0; i < batch->count; i++) {
		struct item *item = &batch->items[i];
		const struct stamp *prev = &prevs->items[i].stamp[TARGET];
		/* NAME.prev may be a source too, and then is not the place for a backup. */
		bool is_taken = !rivals->items[i].err && !(batch->flags & BATCH_TOP);

		if (!is_taken && !prevs->items[i].err && prev->mode && prev->ino != item->old.ino) {
			item->flags |= S_ISDIR(prev->mode) ? 0 : fate_of_prev(&mover->options, batch, item, prev);
			is_taken = !(item->flags & (ITEM_DROP_PREV | ITEM_SHIFT_PREV));
		}
		if (is_taken)
			item->flags = (item->flags & ~(ITEM_BACKUP | ITEM_OVERWRITE)) | ITEM_CONFLICT;
	}
	batch_free(rivals);
	batch_free(prevs);
}

void keep_plan(struct mover *mover, struct batch *batch)
{
	bool wants_prev = false;

	batch_for_each(item, batch) {
		item->flags |= item->flags & ITEM_TEMP ? keeping_flags(&mover->options, item) : 0;
		wants_prev |= item->old.mode && item->flags & (ITEM_BACKUP | ITEM_TORN);
	}
	if (wants_prev)
		plan_prevs(mover, batch);
}

uint32_t keep_flags_for_dir(const struct options *options)
{
	const uint32_t backup = options->backup ? ITEM_BACKUP : 0;

	return options->overwrite ? ITEM_OVERWRITE | backup : backup ? backup : ITEM_CONFLICT;
}

static const char *why_kept(const struct options *options, const struct item *item)
{
	static const char *const reasons[] = {
		[TARGET_UNSEEN] = "replaces a file that this job has neither read nor written",
		[TARGET_CHANGED] = "replaces a file that was changed since the last copy",
		[TARGET_BOTH_CHANGED] = "and its target have both changed",
		[TARGET_UNCHECKED] = "differs from its target, whose history is out of reach",
	};

	if (S_ISDIR(item->stamp[SOURCE].mode))
		return "replaces a symbolic link";
	if (target_is_foreign(item))
		return reasons[item->history];
	if (item->flags & ITEM_TORN)
		return item->flags & ITEM_EARLY && !is_torn(item) ? "may belong to an incomplete checkpoint"
								  : "may be incomplete";
	if (options->backup && item->old.mode)
		return "cannot have a backup called .prev";
	return "has a target that was changed during the copy";
}

void keep_tell(struct mover *mover, const struct batch *batch, const struct item *item)
{
	const char *why = why_kept(&mover->options, item);
	struct name kept = conflict_name(item->name[TARGET], item->kept_mark);

	if (item->kept == KEPT_PREV)
		backup_name(item->name[TARGET], &kept);
	if (item->kept == KEPT_CONFLICT ||
	    (item->kept == KEPT_PREV && (!mover->options.backup || item->flags & ITEM_EARLY)))
		note_warning(mover, batch, item, "%s: the target's version is kept beside the copy, as %s", why,
			     kept.text);
	if (item->kept == KEPT_PREV && item->flags & ITEM_SHIFT_PREV)
		note_warning(mover, batch, item, "needs the name %s: the file that had it is kept as %s", kept.text,
			     conflict_name(kept.text, item->kept_mark).text);
	mover->counts[COUNT_CONFLICTS] +=
		item->kept == KEPT_CONFLICT || (item->kept == KEPT_PREV && item->flags & ITEM_SHIFT_PREV);
}
