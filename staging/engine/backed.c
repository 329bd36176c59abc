#include "staging/engine/backed.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/control/server.h"
#include "fs/job/paths.h"
#include "fs/meta/backing.h"
#include "staging/engine/engine.h"

static void mark(const struct batch *batch, struct item *item)
{
	const enum end inner = batch_inner_end(batch), outer = inner == SOURCE ? TARGET : SOURCE;
	char *inside = path_join(batch->dir[inner].path, item->name[inner]);
	char *outside = path_join(batch->dir[outer].path, item->name[outer]);
	const char *below = path_below(outside, job.backing_path);

	if (below && !strcmp(*below ? below : "/", inside)) {
		const bool excluded =
			inner == SOURCE && backing_hooks->is_excluded(inside, S_ISDIR(item->stamp[SOURCE].mode));

		item->flags |= ITEM_BACKED | (excluded ? 0 : ITEM_LEFT);
	}
	free(inside);
	free(outside);
}

static int write_back(const struct batch *batch)
{
	json_t *paths = json_array(), *args = json_pack("{s:o}", "paths", paths), *reply = NULL;
	int err = 0;

	batch_for_each(item, batch) {
		char *path = path_join(batch->dir[SOURCE].path, item->name[SOURCE]);

		if (item->flags & ITEM_BACKED)
			json_array_append_new(paths, json_bytes(path));
		free(path);
	}
	if (control_ask(job.self, "flush", args, &reply, NULL) || json_array_size(json_object_get(reply, "failures")))
		err = -E_UNDRAINED;
	json_decref(args);
	json_decref(reply);
	return err;
}

void backed_mark(struct share *share, struct batch *batch)
{
	const bool is_named = batch->top_len == strlen(batch->dir[TARGET].path);
	bool any = false;
	int err;

	if (!job.backing_path || !batch->dir[batch_inner_end(batch)].inside)
		return;
	batch_for_each(item, batch) {
		if (!item->err)
			mark(batch, item);
		any |= item->flags & ITEM_BACKED;
	}
	if (!any || !is_named || !batch->dir[SOURCE].inside || share->options.dry_run || share->options.sweep)
		return;
	err = write_back(batch);
	side_do(share, batch, SOURCE, DO_STAT, 0, NULL);
	/* What is excluded can be saved all the same. */
	batch_for_each(item, batch) {
		if (!err || item->err || !(item->flags & ITEM_LEFT))
			continue;
		item->err = err;
		note_failure(share, batch, item, "waiting for write-back");
		item->err = 0;
	}
}

static void pass_over(struct share *share, const struct batch *batch, struct item *item)
{
	const bool alike = looks_alike(&item->stamp[SOURCE], &item->stamp[TARGET]);

	if (!alike && !share->options.dry_run)
		note_warning(share, batch, item,
			     item->stamp[SOURCE].writers
				     ? "is open for writing, and gets there when it is closed"
				     : "differs in the backing directory, and is left to write-back");
	share->counts[alike ? COUNT_UNCHANGED : COUNT_SKIPPED]++;
	item->err = -E_DONE_WITH;
}

void backed_judge(struct share *share, struct batch *batch)
{
	batch_for_each(item, batch) {
		if (!(item->flags & ITEM_LEFT))
			continue;
		if (batch->dir[SOURCE].inside)
			pass_over(share, batch, item);
		else if (item->stamp[TARGET].mode)
			item->flags |= ITEM_CURRENT;
	}
	drop_failed(share, batch, "");
}
