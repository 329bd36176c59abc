/*
 * Decides what becomes of each file. Sizes and times alone never prove that a target is current: only the sync state
 * does, by saying that neither file has changed since one was copied from the other.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/client/vfs.h"
#include "fs/meta/inode.h"
#include "staging/copy/backed.h"
#include "staging/copy/engine.h"
#include "staging/copy/sync_state.h"

static bool is_dir(const struct item *item, const void *unused)
{
	(void)unused;
	return S_ISDIR(item->stamp[SOURCE].mode);
}

static bool is_link(const struct item *item, const void *unused)
{
	(void)unused;
	return !item->err && S_ISLNK(item->stamp[SOURCE].mode) && !(item->flags & ITEM_LEFT);
}

/* What could not be looked at, or is a link to follow, may be a file or a directory: either pattern excludes it. */
static bool admitted(const struct mover *mover, const struct batch *batch, const struct item *item)
{
	const struct filter *filter = &mover->options.filter;
	const uint32_t mode = item->stamp[SOURCE].mode;
	char *path;
	const char *below;
	bool admits;

	if (!filter->count || (batch->flags & BATCH_UNFILTERED) ||
	    ((batch->flags & BATCH_TOP) && (S_ISDIR(mode) || item->err)))
		return true;
	path = path_join(batch->dir[TARGET].path, item->name[TARGET]);
	below = path + batch->top_len;
	below += *below == '/';
	admits = filter_admits(filter, below, S_ISDIR(mode));
	if (!mode && admits)
		admits = filter_admits(filter, below, true);
	free(path);
	return admits;
}

static bool is_missing(const struct item *item, const void *unused)
{
	(void)unused;
	return item->err == -ENOENT;
}

/* A source that --remove has taken before the work was cut short is not missing, if its copy is still there. */
static void forgive_moved(struct mover *mover, struct batch *batch)
{
	struct batch *gone = batch_take(batch, is_missing, NULL);
	struct copy_record *records;

	if (!gone)
		return;
	records = xcalloc(gone->count, sizeof(*records));
	batch_for_each(item, gone)
		item->err = 0;
	dispatch_op(mover, gone, TARGET, DO_STAT, 0, NULL);
	sync_state_get_copies(gone, records);
	for (size_t i = 0; i < gone->count; i++) {
		const struct stamp *target = &gone->items[i].stamp[TARGET];

		if (records[i].ino && records[i].external_ino == target->ino &&
		    records[i].external_size == target->size && records[i].external_mtime_ns == target->mtime_ns)
			mover->counts[COUNT_UNCHANGED]++;
		else
			batch_add(batch, &gone->items[i])->err = -ENOENT;
	}
	free(records);
	batch_free(gone);
}

/* An early pass names each file that it wants, and a directory may have taken the name since. */
static bool is_unwanted(const struct options *options, const struct stamp *source)
{
	if (options->early)
		return S_ISDIR(source->mode) || source->writers;
	return options->unsaved_only && !source->unsaved && !source->writers;
}

/* No lease is recalled when a file is marked as saved, so its stamp may have the mark that it had before. */
static void refresh_marks(struct batch *batch)
{
	uint64_t *inos = xcalloc(batch->count, sizeof(*inos));
	struct found *found = xcalloc(batch->count, sizeof(*found)), *now = found;
	size_t count = 0;

	batch_for_each(item, batch)
		if (!item->err)
			inos[count++] = item->stamp[SOURCE].ino;
	vfs_getattr_many(inos, count, found);
	batch_for_each(item, batch) {
		if (!item->err && now->attr.ino && !S_ISDIR(now->attr.mode))
			item->stamp[SOURCE].unsaved = !attr_is_saved(&now->attr);
		now += !item->err;
	}
	free(found);
	free(inos);
}

static void sift(struct mover *mover, struct batch *batch)
{
	if (mover->options.unsaved_only && batch->count)
		refresh_marks(batch);
	if (mover->options.again && mover->options.remove && batch->dir[SOURCE].in_mount)
		forgive_moved(mover, batch);
	batch_for_each(item, batch) {
		const uint32_t mode = item->stamp[SOURCE].mode;

		if (batch->flags & BATCH_FOLLOWED)
			item->flags |= ITEM_FOLLOWED;
		if (!item->err && is_unwanted(&mover->options, &item->stamp[SOURCE])) {
			item->err = -E_DONE_WITH;
		} else if (!admitted(mover, batch, item)) {
			mover->counts[COUNT_LEFT_OUT]++;
			item->err = -E_DONE_WITH;
		} else if (item->err == -E_OURS || (!item->err && !S_ISREG(mode) && !S_ISDIR(mode) && !S_ISLNK(mode))) {
			note_warning(mover, batch, item, "is %s: skipped",
				     item->err ? "a StageFS mount" : "a device, a socket or a FIFO");
			mover->counts[COUNT_SKIPPED]++;
			item->err = -E_DONE_WITH;
		}
	}
	drop_failed(mover, batch, "reading");
}

static bool mount_same(const struct copy_record *record, const struct stamp *mount)
{
	return record->ino == mount->ino && record->version == mount->version && !mount->writers;
}

static bool external_same(const struct copy_record *record, const struct stamp *external, const struct stamp *mount)
{
	/* Each further hard link that a stage-out makes moves the change time. */
	const bool linked_since = !record->from_in && external->nlink > 1 && mount->nlink > 1;

	return record->external_ino == external->ino && record->external_size == external->size &&
	       record->external_mtime_ns == external->mtime_ns &&
	       (record->external_ctime_ns == external->ctime_ns || linked_since);
}

/* What a file on the mount records of its copy, or 0 if staging has made none of this version. */
static uint64_t copy_of(const struct stamp *file)
{
	struct found found;

	if (file->unsaved || file->writers || vfs_getattr(file->ino, &found) || found.attr.version != file->version)
		return 0;
	return found.attr.saved_version & ~SAVED_VERSION;
}

bool target_has_copy(const struct stamp *target)
{
	/* Write-back may take the copy away with the file. */
	return !job.backing_path && copy_of(target);
}

static void leave_alone(struct mover *mover, const struct batch *batch, struct item *item, const char *why)
{
	note_warning(mover, batch, item, "%s: left alone", why);
	mover->counts[COUNT_SKIPPED]++;
	item->err = -E_DONE_WITH;
}

static enum history history_of_copy(const struct batch *batch, const struct item *item,
				    const struct copy_record *record)
{
	if (batch->dir[TARGET].in_mount)
		return TARGET_OURS;
	if (record->ino != item->stamp[SOURCE].ino && record->path_hash_in_mount != sync_state_path_hash(batch, item))
		return TARGET_OTHERS_COPY;
	return record->from_in || record->torn || record->version == NO_VERSION ? TARGET_OURS : TARGET_SAVED_WHOLE;
}

static void judge(struct mover *mover, const struct batch *batch, struct item *item, const struct copy_record *record)
{
	const enum end mount = batch_mount_end(batch), external = mount == SOURCE ? TARGET : SOURCE;
	bool same[2];

	same[mount] = mount_same(record, &item->stamp[mount]);
	same[external] = external_same(record, &item->stamp[external], &item->stamp[mount]);
	if (same[TARGET])
		item->nonce = record->nonce;
	item->flags |= record->foreign_prev ? ITEM_FOREIGN_PREV : 0;
	if (same[TARGET] && mount == SOURCE && record->traits & COPY_EARLY) {
		item->flags |= ITEM_EARLY;
		/* Its successor starts from the permissions of what was there before. */
		item->synced_permissions = same[SOURCE] ? item->synced_permissions : 0;
	}
	if (same[TARGET] && mount == SOURCE && record->ino != item->stamp[SOURCE].ino)
		item->old_source = record->ino;
	if (same[SOURCE] && same[TARGET]) {
		item->flags |= ITEM_CURRENT | (record->from_in ? ITEM_FROM_IN : ITEM_FROM_OUT);
		item->flags |= record->ctime_ns == item->stamp[mount].ctime_ns ? 0 : ITEM_REFRESH;
		if (!record->from_in && mount == SOURCE && record->external_ctime_ns == item->stamp[external].ctime_ns)
			item->flags |= ITEM_ALL_OURS;
	}
	if (same[TARGET])
		item->history = history_of_copy(batch, item, record);
	else
		item->history = same[SOURCE] ? TARGET_CHANGED : TARGET_BOTH_CHANGED;
	if (item->history == TARGET_CHANGED && mount == SOURCE && record->from_in && !mover->options.overwrite)
		leave_alone(mover, batch, item, "is as it was staged in, and its original has changed since");
}

bool looks_alike(const struct stamp *source, const struct stamp *target)
{
	return !((source->mode ^ target->mode) & S_IFMT) && source->size == target->size && !source->writers &&
	       (source->mtime_ns == target->mtime_ns ||
		source->mtime_ns - source->mtime_ns % NS_PER_S == target->mtime_ns);
}

/*
 * To copy again what has arrived without a record would also replace its backup; and a large file is compared by all
 * nodes here, but by one before its rename. Holes are not compared.
 */
static bool is_worth_comparing(const struct options *options, const struct item *item)
{
	const struct stamp *source = &item->stamp[SOURCE];

	/* What it finds in place would count as the job's from then on. */
	if (options->early)
		return false;
	if (item->history == TARGET_UNCHECKED || (options->again && (options->backup || target_is_foreign(item))))
		return true;
	return target_is_foreign(item) && !options->overwrite &&
	       (S_ISLNK(source->mode) || source->used_bytes >= source->size) &&
	       (options->backup || source->size > SMALL_BYTES);
}

static void give_benefit_of_doubt(struct item *item)
{
	if (item->err || (item->flags & ITEM_CURRENT) || !looks_alike(&item->stamp[SOURCE], &item->stamp[TARGET]))
		return;
	item->flags |= ITEM_UNPROVEN | (S_ISREG(item->stamp[SOURCE].mode) ? ITEM_CURRENT | ITEM_REFRESH : 0);
}

/* A job that is resumed repeats its stage-in, and is to go on from where it had got. */
static void weigh_work(struct mover *mover, const struct batch *batch, struct item *item)
{
	const struct stamp *target = &item->stamp[TARGET];
	const bool is_from_before = target->ctime_ns < inode_reopened_ns() && !mover->options.resumed;

	if (is_from_before && !mover->options.overwrite && !looks_alike(&item->stamp[SOURCE], target) &&
	    !(copy_of(target) & SAVED_FROM_IN))
		leave_alone(mover, batch, item, "has a target that the job had changed before it was resumed");
	else if (item->history != TARGET_UNCHECKED && target_has_copy(target))
		item->history = TARGET_OURS;
}

void spare_if_newer(struct mover *mover, const struct batch *batch, struct item *item, const struct stamp *target)
{
	const int64_t since_ns = mover->options.begun_ns;
	/* It may have been saved since it was written. A copy has its source's time. */
	const bool written =
		target->unsaved || (target->mtime_ns >= since_ns && !looks_alike(&item->stamp[SOURCE], target));

	if (!target->mode || (!target->writers && (!written || target->ctime_ns < since_ns)))
		return;
	if (S_ISLNK(target->mode) && looks_alike(&item->stamp[SOURCE], target))
		return;
	leave_alone(mover, batch, item, "has a target that was changed on the mount after the command");
}

/*
 * A copy has its source's time, so what this transfer or an earlier one has put there does not count. That of a later
 * transfer is told by when it arrived.
 */
static bool is_later_work(const struct item *item, const struct options *options)
{
	const struct stamp *source = &item->stamp[SOURCE], *target = &item->stamp[TARGET];

	if ((!options->again && !options->overtaken) || target->ctime_ns <= options->begun_ns)
		return false;
	if (target->mtime_ns > MAX(options->begun_ns, source->mtime_ns))
		return true;
	return target->ctime_ns >= options->overtaken_since_ns && target->ctime_ns <= options->overtaken_until_ns &&
	       !looks_alike(source, target);
}

/* A file that was staged out while it was open stays the job's unsaved work, and does not become an input. */
static bool is_own_copy_of_open_file(const struct item *item, const struct copy_record *record)
{
	return item->history == TARGET_CHANGED && !record->from_in && record->ino == item->stamp[TARGET].ino &&
	       (record->torn || record->version == NO_VERSION) &&
	       looks_alike(&item->stamp[SOURCE], &item->stamp[TARGET]);
}

static void compare_item(struct mover *mover, const struct batch *batch, struct item *item,
			 const struct copy_record *record)
{
	const bool in_mount = batch->dir[TARGET].in_mount;

	if (item->flags & ITEM_LEFT)
		return;
	if (in_mount && mover->options.resumed)
		spare_if_newer(mover, batch, item, &item->stamp[TARGET]);
	else if (!in_mount && is_later_work(item, &mover->options))
		item->err = -E_NEWER;
	if (item->err)
		return;
	/* With the sync state out of reach, or among what another job has salvaged, keeping both is safe. */
	if (!record || (!record->ino && (batch->flags & BATCH_SALVAGED || item->flags & ITEM_BACKED)))
		item->history = TARGET_UNCHECKED;
	else if (record->ino)
		judge(mover, batch, item, record);
	else
		item->history = TARGET_UNSEEN;
	/* A later command may have found the target in place, or may have had a leader that cannot be asked. */
	if (!in_mount && mover->options.overtaken && (target_is_foreign(item) || item->history == TARGET_OTHERS_COPY))
		item->history = TARGET_UNCHECKED;
	if (in_mount && record && !mover->options.overwrite && is_own_copy_of_open_file(item, record)) {
		mover->counts[COUNT_UNCHANGED]++;
		item->err = -E_DONE_WITH;
		return;
	}
	if (in_mount && target_is_foreign(item))
		weigh_work(mover, batch, item);
	if (is_worth_comparing(&mover->options, item))
		give_benefit_of_doubt(item);
	if (in_mount && (item->flags & ITEM_CURRENT) && S_ISREG(item->stamp[TARGET].mode) &&
	    mover_misses_data(mover, item->stamp[TARGET].ino)) {
		item->flags &= ~(ITEM_CURRENT | ITEM_FROM_IN | ITEM_REFRESH | ITEM_UNPROVEN);
		item->history = TARGET_EQUAL;
	}
}

/* A rewritten target may be a new file with the old one's number, so a mode that only closes it is given again. */
static bool needs_closing_again(const struct item *item, const struct copy_record *record)
{
	const struct stamp *source = &item->stamp[SOURCE], *old = &item->old;

	return source->marks & MARK_MODE_CHOSEN && source->gid == old->gid && !(source->mode & ~old->mode) &&
	       (record->external_size != old->size || record->external_mtime_ns != old->mtime_ns);
}

static void compare(struct mover *mover, struct batch *batch)
{
	struct copy_record *records = xcalloc(batch->count + 1, sizeof(*records)), *record = records;
	const bool is_recorded = batch->dir[batch_mount_end(batch)].in_mount;
	const int err = is_recorded ? sync_state_get_copies(batch, records) : 0;

	batch_for_each(item, batch) {
		const uint32_t mode = item->stamp[TARGET].mode;

		item->old = item->stamp[TARGET];
		item->synced_permissions =
			err || needs_closing_again(item, record) ? 0 : sync_state_permissions(record, &item->old);
		if (!err && sync_state_is_supplanted(batch, item, record))
			item->flags |= ITEM_SUPPLANTS;
		if (S_ISDIR(mode))
			item->err = -EISDIR;
		else if (mode && !S_ISREG(mode) && !S_ISLNK(mode))
			item->err = -E_SPECIAL;
		else if (mode)
			compare_item(mover, batch, item, err ? NULL : record);
		record++;
	}
	free(records);
}

static void look_at_targets(struct mover *mover, struct batch *batch)
{
	if ((batch->flags & BATCH_FRESH) || !batch->count)
		return;
	if (dispatch_op(mover, batch, TARGET, DO_STAT, 0, NULL) == -ENOENT && mover->options.dry_run)
		batch_for_each(item, batch)
			item->err = 0;
	drop_failed(mover, batch, "looking at the target");
	compare(mover, batch);
	drop_failed(mover, batch, "looking at the target");
}

static void tally(struct mover *mover, struct batch *batch)
{
	const struct options *options = &mover->options;

	batch_for_each(item, batch) {
		const struct stamp *source = &item->stamp[SOURCE];
		const bool more_to_do = options->verify || options->remove || options->replicate || source->nlink > 1 ||
					options->early || (item->flags & (ITEM_REFRESH | ITEM_EARLY)) ||
					(batch->dir[SOURCE].in_mount && source->unsaved);

		if (options->early && !(item->flags & ITEM_EARLY))
			item->flags &= ~ITEM_REFRESH;
		if (!(item->flags & ITEM_CURRENT)) {
			mover->counts[COUNT_TOTAL_FILES]++;
			mover->counts[COUNT_TOTAL_BYTES] += S_ISREG(source->mode) ? source->size : 0;
			if (options->dry_run)
				note_plan(mover, batch, item);
		} else if (!more_to_do || options->dry_run) {
			mover->counts[COUNT_UNCHANGED]++;
			item->err = -E_DONE_WITH;
		}
		if (options->dry_run)
			item->err = -E_DONE_WITH;
	}
	drop_failed(mover, batch, "");
}

/* The files of a directory are cleared with it; a named file has only its own temporary name. */
static void sweep(struct mover *mover, struct batch *batch)
{
	batch_for_each(item, batch)
		item->flags |= ITEM_TEMP;
	if (batch->top_len == strlen(batch->dir[TARGET].path))
		dispatch_op(mover, batch, TARGET, DO_DISCARD, 0, NULL);
	batch_free(batch);
}

static void examine_stamped(struct mover *mover, struct tree_walk *walk, struct batch *batch)
{
	struct batch *dirs;

	sift(mover, batch);
	dirs = batch_take(batch, is_dir, NULL);
	if (dirs) {
		/* An existing directory on the mount is best walked at its home. */
		if (dirs->dir[TARGET].in_mount && !(dirs->flags & BATCH_FRESH) && job.nr_nodes > 1)
			dispatch_op(mover, dirs, TARGET, DO_STAT, 0, NULL);
		batch_for_each(item, dirs) {
			item->err = 0;
			walk_into(walk, dirs, item);
		}
		batch_free(dirs);
	}
	if (mover->options.sweep) {
		sweep(mover, batch);
		return;
	}
	look_at_targets(mover, batch);
	backed_judge(mover, batch);
	tally(mover, batch);
	/* The stage-out at the end joins the names again. */
	if (!mover->options.early)
		links_claim(mover, batch);
	place_and_copy(mover, batch);
}

/* What a link leads to may be anywhere, so it goes on in a batch of its own. */
static void follow(struct mover *mover, struct tree_walk *walk, const struct batch *links, const struct item *link)
{
	struct folder found, dir;
	struct batch *batch;
	int err = mount_follow(mover, links, link, &found);

	if (err) {
		batch = batch_of(links, link);
		batch->items[0].stamp[SOURCE].mode = 0;
		batch_fail(batch, err);
	} else {
		dir = (struct folder){ path_parent(found.path), 0, found.in_mount };
		batch = batch_new(&dir, &links->dir[TARGET]);
		batch->top_len = links->top_len;
		batch->flags = links->flags | BATCH_FOLLOWED;
		batch_add_named(batch, path_name(found.path), link->name[TARGET]);
		free(dir.path);
		dispatch_op(mover, batch, SOURCE, DO_STAT, 0, NULL);
	}
	free(found.path);
	examine_stamped(mover, walk, batch);
}

void examine(struct mover *mover, struct tree_walk *walk, struct batch *batch)
{
	struct batch *links = NULL;

	if (mover->stop)
		batch->count = 0;
	dispatch_op(mover, batch, SOURCE, DO_STAT, 0, NULL);
	backed_mark(mover, batch);
	if (mover->options.dereference && !mover->options.early && batch->dir[SOURCE].in_mount)
		links = batch_take(batch, is_link, NULL);
	examine_stamped(mover, walk, batch);
	if (links)
		batch_for_each(link, links)
			follow(mover, walk, links, link);
	/* The links count as saved. If what they lead to fails, that is recorded as a failed stage-out. */
	if (links && !mover->options.dry_run && !mover->options.sweep)
		dispatch_op(mover, links, SOURCE, DO_MARK_SAVED, 0, NULL);
	batch_free(links);
}
