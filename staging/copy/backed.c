#include "staging/copy/backed.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/paths.h"
#include "fs/control/server.h"
#include "fs/proto/backing.h"
#include "staging/copy/engine.h"
#include "staging/copy/real_place.h"

/* Cuts `path` down to the nearest directory that exists, and stamps that. */
static int probe(struct mover *mover, enum end end, char *path, struct stamp *stamp)
{
	const struct folder dir = { .path = path };
	struct batch *batch = batch_new(&dir, &dir);
	int err;

	batch_add_named(batch, ".", ".");
	err = dispatch_op(mover, batch, end, DO_PROBE, 0, NULL);
	if (!err)
		path[MIN(strlen(path), strlen(batch->dir[end].path))] = '\0';
	*stamp = batch->items[0].stamp[end];
	batch_free(batch);
	return err;
}

/* Two mounts of one network file system have different device numbers. */
static bool is_same_dir(const struct stamp *a, const struct stamp *b)
{
	return a->ino == b->ino && (a->dev == b->dev || (a->ctime_ns == b->ctime_ns && a->mtime_ns == b->mtime_ns));
}

/* Whether the batch's external directory is, or will be, the mount directory's own place, by whatever path: a bind
 * mount's.
 */
static bool is_at_own_place(struct mover *mover, const struct batch *batch)
{
	const enum end mount = batch_mount_end(batch), external = mount == SOURCE ? TARGET : SOURCE;
	const char *mount_path = batch->dir[mount].path, *external_path = batch->dir[external].path;
	char *own = path_join(job.backing_path, mount_path[1] ? mount_path + 1 : "."), *there = xstrdup(external_path);
	struct stamp own_stamp, stamp;
	bool same = !strcmp(own, external_path);

	if (!same && !probe(mover, external, there, &stamp)) {
		const char *missing = external_path + (there[1] || !external_path[1] ? strlen(there) : 0);
		const size_t len = strlen(own) - MIN(strlen(own), strlen(missing));

		same = len && !strcmp(own + len, missing);
		own[len] = '\0';
		same = same && !probe(mover, external, own, &own_stamp) && strlen(own) == len &&
		       is_same_dir(&own_stamp, &stamp);
	}
	free(there);
	free(own);
	return same;
}

static void mark(const struct batch *batch, struct item *item, bool at_own_place)
{
	const enum end mount = batch_mount_end(batch), external = mount == SOURCE ? TARGET : SOURCE;
	char *mount_path = path_join(batch->dir[mount].path, item->name[mount]);
	char *external_path = path_join(batch->dir[external].path, item->name[external]);
	const char *below = path_below(external_path, job.backing_path);

	if ((at_own_place && !strcmp(item->name[SOURCE], item->name[TARGET])) ||
	    (below && !strcmp(*below ? below : "/", mount_path))) {
		const bool excluded =
			mount == SOURCE && backing_hooks->is_excluded(mount_path, S_ISDIR(item->stamp[SOURCE].mode));

		item->flags |= ITEM_BACKED | (excluded ? 0 : ITEM_LEFT);
	}
	free(mount_path);
	free(external_path);
}

/* Takes `paths`. */
static int flush(json_t *paths, bool audit)
{
	json_t *args = json_pack("{s:o, s:b}", "paths", paths, "audit", audit), *reply = NULL;
	const bool failed = control_ask(job.self, "flush", args, &reply, NULL) ||
			    json_array_size(json_object_get(reply, "failures"));

	json_decref(args);
	json_decref(reply);
	return failed ? -E_UNDRAINED : 0;
}

/* Returns whether the target is in the backing directory, or holds it. */
static bool flush_overlap(const char *target, const char *backing)
{
	const char *below = path_within(backing, target) ? "" : path_below(target, backing);

	if (below)
		flush(json_pack("[o]", json_bytes(*below ? below : "/")), false);
	return below;
}

void backed_clear_way(const char *target)
{
	char *real_target, *real_backing;

	if (!job.backing_path || flush_overlap(target, job.backing_path))
		return;
	real_target = real_place_of(target);
	real_backing = real_place_of(job.backing_path);
	flush_overlap(real_target, real_backing);
	free(real_backing);
	free(real_target);
}

static int write_back(const struct batch *batch)
{
	json_t *paths = json_array();

	batch_for_each(item, batch) {
		char *path = path_join(batch->dir[SOURCE].path, item->name[SOURCE]);

		if (item->flags & ITEM_BACKED)
			json_array_append_new(paths, json_bytes(path));
		free(path);
	}
	return flush(paths, true);
}

void backed_mark(struct mover *mover, struct batch *batch)
{
	const bool is_named = batch->top_len == strlen(batch->dir[TARGET].path);
	bool at_own_place, any = false;
	int err;

	if (!job.backing_path || !batch->dir[batch_mount_end(batch)].in_mount || !batch->count)
		return;
	at_own_place = is_at_own_place(mover, batch);
	batch_for_each(item, batch) {
		if (!item->err)
			mark(batch, item, at_own_place);
		any |= item->flags & ITEM_BACKED;
	}
	/* Write-back fills a directory that this transfer has made, too. */
	if (any)
		batch->flags &= ~BATCH_FRESH;
	if (!any || !is_named || !batch->dir[SOURCE].in_mount || mover->options.dry_run || mover->options.sweep)
		return;
	err = write_back(batch);
	dispatch_op(mover, batch, SOURCE, DO_STAT, 0, NULL);
	/* What is excluded can be saved all the same. */
	batch_for_each(item, batch) {
		if (!err || item->err || !(item->flags & ITEM_LEFT))
			continue;
		item->err = err;
		note_failure(mover, batch, item, "waiting for write-back");
		item->err = 0;
	}
}

static void pass_over(struct mover *mover, const struct batch *batch, struct item *item)
{
	const bool alike = looks_alike(&item->stamp[SOURCE], &item->stamp[TARGET]);

	/* Write-back has had it there, and could not write it again. */
	if (!item->stamp[TARGET].mode && !item->stamp[SOURCE].writers && !item->stamp[SOURCE].unsaved &&
	    S_ISREG(item->stamp[SOURCE].mode) && !mover->options.dry_run) {
		item->err = -ENOENT;
		return;
	}
	if (!alike && !mover->options.dry_run)
		note_warning(mover, batch, item,
			     item->stamp[SOURCE].writers
				     ? "is open for writing, and gets there when it is closed"
				     : "differs in the backing directory, and is left to write-back");
	mover->counts[alike ? COUNT_UNCHANGED : COUNT_SKIPPED]++;
	item->err = -E_DONE_WITH;
}

void backed_judge(struct mover *mover, struct batch *batch)
{
	batch_for_each(item, batch) {
		if (!(item->flags & ITEM_LEFT))
			continue;
		if (batch->dir[SOURCE].in_mount)
			pass_over(mover, batch, item);
		else if (item->stamp[TARGET].mode)
			item->flags |= ITEM_CURRENT;
	}
	drop_failed(mover, batch, "looking for it in the backing directory");
}
