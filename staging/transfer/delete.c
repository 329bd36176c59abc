/*
 * --delete. The leader lists the target beside the mount. A name that the mount lacks goes only if the sync state has
 * it as the copy of that very path, just as it is now, and --remove has not taken the file.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "staging/copy/displaced.h"
#include "staging/copy/engine.h"
#include "staging/copy/sync_state.h"
#include "staging/transfer/scan.h"

struct deletion {
	struct mover *mover;
	/* Of the sources */
	uint64_t *unfinished; /* the shapes of their paths, sorted */
	size_t nr_unfinished;
	int64_t newest_unfinished_ns, newest_whole_ns; /* when they were born; the second is of the job's own work */
	uint64_t made_bytes;			       /* in the whole files of that work */
	uint64_t nr_spared;
	struct spool todo, gone_dirs; /* directories to look through, and to remove */
};

static int by_value(const void *a, const void *b)
{
	const uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;

	return (x > y) - (x < y);
}

static void note_source(void *arg, struct scan_dir *dir, const char *const name[2], const struct attr *attr)
{
	struct deletion *deletion = arg;
	const size_t count = deletion->nr_unfinished;

	if (!is_unfinished(attr)) {
		if (attr->marks & MARK_MADE) {
			deletion->newest_whole_ns = MAX(deletion->newest_whole_ns, born_ns(attr));
			deletion->made_bytes += attr->size;
		}
		return;
	}
	if (!(count & (count + 1)))
		deletion->unfinished = xrealloc(deletion->unfinished, 2 * (count + 1) * sizeof(uint64_t));
	deletion->unfinished[deletion->nr_unfinished++] = path_shape(dir->path[SOURCE], name[SOURCE]);
	deletion->newest_unfinished_ns = MAX(deletion->newest_unfinished_ns, born_ns(attr));
}

/*
 * A file that is not whole may have been meant to take this one's place: if it has such a name, or if the job has
 * finished nothing since it began that file. A log that was open all along is neither. A command that fails may
 * also have closed the new file too soon, or not have begun it.
 */
static bool may_be_last_whole(const struct deletion *deletion, const struct batch *batch, const struct item *item)
{
	const uint64_t shape = path_shape(batch->dir[SOURCE].path, item->name[SOURCE]);

	if (deletion->mover->options.after_failure &&
	    (!deletion->newest_whole_ns || item->stamp[TARGET].size > deletion->made_bytes))
		return true;
	if (!deletion->nr_unfinished)
		return false;
	return deletion->newest_unfinished_ns >= deletion->newest_whole_ns ||
	       bsearch(&shape, deletion->unfinished, deletion->nr_unfinished, sizeof(shape), by_value);
}

static struct batch *batch_inside(const struct batch *parent, const struct item *item)
{
	struct folder source = { path_join(parent->dir[SOURCE].path, item->name[SOURCE]), 0, true };
	struct folder target = { path_join(parent->dir[TARGET].path, item->name[TARGET]), 0, false };
	struct batch *here = path_valid(source.path) && path_valid(target.path) ? batch_new(&source, &target) : NULL;

	free(source.path);
	free(target.path);
	if (!here)
		return NULL;
	here->top_len = parent->top_len;
	batch_add_named(here, ".", ".");
	return here;
}

static bool is_admitted(const struct mover *mover, const struct batch *batch, const struct item *item)
{
	char *path = path_join(batch->dir[TARGET].path, item->name[TARGET]);
	const bool is = filter_admits(&mover->options.filter, path + batch->top_len + (path[batch->top_len] == '/'),
				      S_ISDIR(item->stamp[TARGET].mode));

	free(path);
	return is;
}

static void retract(struct mover *mover, struct batch *batch)
{
	if (mover->stop)
		return;
	if (!mover->options.dry_run)
		dispatch_op(mover, batch, TARGET, DO_RETRACT, 0, NULL);
	batch_for_each(item, batch) {
		if (!item->err && !S_ISDIR(item->old.mode)) {
			mover->counts[COUNT_DELETED]++;
			if (mover->options.dry_run)
				note_plan(mover, batch, item);
		}
		if (item->err == -E_NEWER || item->err == -ENOTEMPTY || item->err == -EEXIST)
			item->err = 0;
	}
	drop_failed(mover, batch, "deleting at the target");
}

static bool is_due(struct deletion *deletion, const struct batch *batch, const struct item *item,
		   const struct copy_record *record)
{
	if (!record->ino || !(record->traits & COPY_FOLLOWS) ||
	    record->path_hash_in_mount != sync_state_path_hash(batch, item))
		return false;
	if (!sync_state_describes(record, &item->stamp[TARGET])) {
		note_warning(deletion->mover, batch, item, "is gone, but its target has been changed: not deleted");
		return false;
	}
	deletion->nr_spared += may_be_last_whole(deletion, batch, item);
	return !may_be_last_whole(deletion, batch, item);
}

/* The batch's files are missing on the mount. */
static void delete_files(struct deletion *deletion, struct batch *batch)
{
	struct copy_record *records = xcalloc(batch->count + 1, sizeof(*records));
	struct batch *due = batch_like(batch);
	int err = sync_state_get_copies(batch, records);

	batch_fail(batch, err);
	for (size_t i = 0; !err && i < batch->count; i++)
		if (is_due(deletion, batch, &batch->items[i], &records[i]))
			batch_add(due, &batch->items[i])->old = batch->items[i].stamp[TARGET];
	/* A file that was renamed is unsaved from now on, unless it has another copy. */
	if (!deletion->mover->options.dry_run)
		batch_fail(due, displaced_after_commit(due));
	drop_failed(deletion->mover, batch, "deleting at the target");
	retract(deletion->mover, due);
	batch_free(due);
	free(records);
}

/* A directory that is missing on the mount goes last, if it was the job's too and nothing is left in it. */
static void enter(struct deletion *deletion, const struct batch *parent, const struct item *item)
{
	struct batch *here = batch_inside(parent, item), *itself;
	struct copy_record record;

	if (here && !item->stamp[SOURCE].mode && !sync_state_get_copies(here, &record) && record.ino &&
	    record.external_ino == item->stamp[TARGET].ino &&
	    record.path_hash_in_mount == sync_state_path_hash(here, here->items)) {
		itself = batch_of(parent, item);
		itself->items[0].old = item->stamp[TARGET];
		spool_put(&deletion->gone_dirs, itself);
	}
	spool_put(&deletion->todo, here);
}

/* Empties the batch, which has names of the target. */
static void judge_names(struct deletion *deletion, struct batch *names)
{
	struct batch *unsure = batch_like(names), *files = batch_like(names);

	dispatch_op(deletion->mover, names, SOURCE, DO_STAT, 0, NULL);
	batch_for_each(item, names)
		if (item->err == -ENOENT || (!item->err && S_ISDIR(item->stamp[SOURCE].mode)))
			batch_add(unsure, item)->err = 0;
	dispatch_op(deletion->mover, unsure, TARGET, DO_STAT, 0, NULL);
	batch_for_each(item, unsure) {
		if (item->err || !item->stamp[TARGET].mode || !is_admitted(deletion->mover, unsure, item))
			continue;
		if (S_ISDIR(item->stamp[TARGET].mode))
			enter(deletion, unsure, item);
		else if (!item->stamp[SOURCE].mode)
			batch_add(files, item);
	}
	delete_files(deletion, files);
	batch_free(files);
	batch_free(unsure);
	names->count = 0;
}

static void look_through(struct deletion *deletion, struct batch *here)
{
	struct request request = { .op = DO_LIST, .end = TARGET };
	struct batch *names = batch_like(here);
	struct list_entry entry;
	char *text;

	while ((text = list_target_page(deletion->mover, here, &request))) {
		for (const char *at = text; listed_next(&at, text + request.data_out, &entry);) {
			batch_add_named(names, entry.name, entry.name);
			if (names->count == BATCH_MOST_ITEMS)
				judge_names(deletion, names);
		}
		free(text);
		if (!request.next)
			break;
	}
	judge_names(deletion, names);
	batch_free(names);
}

/* A spool gives back the latest first, so a directory goes before the one that holds it. */
static void delete_below(struct deletion *deletion, const struct scan_dir *top)
{
	struct batch *batch = batch_new(&(struct folder){ top->path[SOURCE], 0, true },
					&(struct folder){ top->path[TARGET], 0, false });

	batch->top_len = top->top_len;
	batch_add_named(batch, ".", ".");
	for (; batch; batch = spool_take(&deletion->todo)) {
		look_through(deletion, batch);
		batch_free(batch);
	}
	for (; (batch = spool_take(&deletion->gone_dirs)); batch_free(batch))
		retract(deletion->mover, batch);
}

void delete_run(struct transfer *transfer, struct mover *mover)
{
	struct deletion deletion = { .mover = mover };
	struct scan scan = { .visit = note_source, .arg = &deletion, .transfer = transfer };
	bool is_safe;

	if (!transfer->options.delete)
		return;
	is_safe = !transfer->counts[COUNT_FAILED] && !transfer->options.lost && !scan_run(&scan);
	if (!is_safe)
		transfer_warn(transfer, "--delete: nothing was deleted, since not all may have been copied");
	if (deletion.nr_unfinished)
		qsort(deletion.unfinished, deletion.nr_unfinished, sizeof(uint64_t), by_value);
	for (size_t i = 0; is_safe && i < scan.nr_dirs; i++)
		if (scan.dirs[i]->parent && !scan.dirs[i]->parent->parent)
			delete_below(&deletion, scan.dirs[i]);
	if (deletion.nr_spared)
		transfer_warn(transfer,
			      "--delete: of the files that the job removed, %" PRIu64
			      " stay at the target, since what was to "
			      "follow them is not whole",
			      deletion.nr_spared);
	scan_clear(&scan);
	spool_clear(&deletion.todo);
	spool_clear(&deletion.gone_dirs);
	free(deletion.unfinished);
}
