#include "staging/engine/backed.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/control/server.h"
#include "fs/job/paths.h"
#include "staging/engine/engine.h"

static bool is_own_place(const struct batch *batch, const struct item *item)
{
	const enum end inner = batch_inner_end(batch), outer = inner == SOURCE ? TARGET : SOURCE;
	char *inside = path_join(batch->dir[inner].path, item->name[inner]);
	char *outside = path_join(batch->dir[outer].path, item->name[outer]);
	const char *below = path_below(outside, job.backing_path);
	const bool is_own = below && !strcmp(*below ? below : "/", inside);

	free(inside);
	free(outside);
	return is_own;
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
		item->flags |= !item->err && is_own_place(batch, item) ? ITEM_BACKED : 0;
		any |= item->flags & ITEM_BACKED;
	}
	if (!any || !is_named || !batch->dir[SOURCE].inside || share->options.dry_run || share->options.sweep)
		return;
	err = write_back(batch);
	side_do(share, batch, SOURCE, DO_STAT, 0, NULL);
	batch_for_each(item, batch)
		if (item->flags & ITEM_BACKED && !item->err)
			item->err = err;
}

bool backed_judge(struct share *share, const struct batch *batch, struct item *item)
{
	const struct stamp *inner = &item->stamp[batch_inner_end(batch)];
	const bool alike = looks_alike(&item->stamp[SOURCE], &item->stamp[TARGET]);

	if (batch->dir[TARGET].inside) {
		item->flags |= ITEM_CURRENT;
		return true;
	}
	if (!inner->writers && (S_ISREG(inner->mode) ? inner->unsaved : !alike))
		return false;
	if (!alike)
		note_warning(share, batch, item,
			     inner->writers ? "is open for writing, and gets there when it is closed"
					    : "has been changed in the backing directory: left alone");
	share->counts[alike ? COUNT_UNCHANGED : COUNT_SKIPPED]++;
	item->err = -E_DONE_WITH;
	return true;
}
