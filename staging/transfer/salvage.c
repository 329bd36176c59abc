/*
 * Saves what a stage-out's walk could not reach. Wherever the walk met a lost directory it has left a wound: a source
 * that could not be read, and its target. An orphan whose path is known is saved if that lies in a wound; one whose
 * path is not known may have been below any, and is saved with the first.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "staging/copy/engine.h"
#include "staging/transfer/remains.h"
#include "staging/transfer/transfer.h"

#define LOST_AND_FOUND "lost+found"

struct wound {
	char *path[2];
	size_t top_len; /* of the directory that gets lost+found, in the target's path */
	bool is_top, followed;
};

struct salvage {
	struct transfer *transfer;
	struct share *share;
	struct remains *remains;
	struct walk *walk;
	struct wound *wounds; /* of directories, or of what may be one */
	size_t count;
};

static struct remains *remains_of(struct transfer *transfer, struct share *share)
{
	int err;

	if (transfer->remains)
		return transfer->remains;
	transfer->remains = xcalloc(1, sizeof(*transfer->remains));
	transfer->remains->share = share;
	err = remains_gather(transfer->remains);
	if (err && !share->stop)
		transfer_fail(transfer, "not every node could be searched for files that have lost their directory: %s",
			      strerror(-err));
	return transfer->remains;
}

uint32_t salvage_mode_of(struct transfer *transfer, struct share *share, const char *path)
{
	return remains_trace(remains_of(transfer, share), path).mode;
}

void salvage_end(struct transfer *transfer)
{
	if (transfer->remains)
		remains_clear(transfer->remains);
	free(transfer->remains);
	transfer->remains = NULL;
	json_array_clear(transfer->wounds);
}

static struct batch *batch_at(const struct wound *wound)
{
	const struct folder source = { path_parent(wound->path[SOURCE]), 0, true };
	const struct folder target = { path_parent(wound->path[TARGET]), 0, false };
	struct batch *batch = batch_new(&source, &target);

	batch->top_len = MIN(wound->top_len, strlen(target.path));
	batch->flags = (wound->is_top ? BATCH_TOP : 0) | (wound->followed ? BATCH_FOLLOWED : 0);
	batch_add_named(batch, path_name(wound->path[SOURCE]), path_name(wound->path[TARGET]));
	free(source.path);
	free(target.path);
	return batch;
}

static void send_batch(struct salvage *salvage, struct batch *batch)
{
	struct share *share = salvage->share;

	if (!share->options.dry_run)
		batch_fail(batch, side_do(share, batch, TARGET, DO_MAKE_PARENTS, 0, NULL));
	drop_failed(share, batch, "making the directory");
	walk_named(salvage->walk, batch);
}

/* Where `rest`, which is empty or starts with a slash, goes in the wound's lost+found. The caller frees it. */
static char *found_path(const struct wound *wound, const char *rest, size_t *top_len)
{
	const int len = wound->top_len > 1 ? (int)wound->top_len : 0;

	*top_len = len + strlen("/" LOST_AND_FOUND);
	return xasprintf("%.*s/" LOST_AND_FOUND "%s", len, wound->path[TARGET], rest);
}

/* Patterns judge the directories on the way too. */
static bool is_reached(const struct filter *filter, const struct batch *model)
{
	char *path = xasprintf("%s/", model->dir[TARGET].path + model->top_len);
	bool reached = true;

	for (char *slash = path; reached && (slash = strchr(slash + 1, '/')); *slash = '/') {
		*slash = '\0';
		reached = filter_admits(filter, path + 1, true);
	}
	free(path);
	return reached;
}

/* A hard link's inode may record a name that has since gone to another file. */
static void add_orphan(struct batch *batch, struct orphan *const *orphan, bool is_first)
{
	struct item *item = batch_add_named(batch, (*orphan)->name, (*orphan)->name);

	if (!is_first && !strcmp(orphan[-1]->name, (*orphan)->name))
		snprintf(item->name[TARGET], sizeof(item->name[TARGET]), "%.230s#%" PRIx64, (*orphan)->name,
			 (*orphan)->ino);
	item->flags = ITEM_BY_NUMBER;
	item->stamp[SOURCE].ino = (*orphan)->ino;
}

/* Saves the orphans `first` to `end` - 1, which share the parent whose path is `source`. */
static void save_orphans(struct salvage *salvage, size_t first, size_t end, const char *source,
			 const struct wound *wound, const char *rest, uint32_t flags)
{
	struct orphan *const *orphans = salvage->remains->orphans;
	size_t top_len;
	const struct folder from = { (char *)source, orphans[first]->parent, true };
	const struct folder to = { found_path(wound, rest, &top_len), 0, false };
	struct batch *model = batch_new(&from, &to);

	model->top_len = top_len;
	model->flags = BATCH_SALVAGED | flags;
	if (!path_valid(to.path))
		transfer_fail(salvage->transfer, "%.800s: the path is too long for " LOST_AND_FOUND, source);
	else if ((flags & BATCH_UNFILTERED) || is_reached(&salvage->share->options.filter, model))
		for (size_t i = first; i < end && !salvage->share->stop;) {
			struct batch *batch = batch_like(model);

			for (; i < end && batch->count < BATCH_MOST_ITEMS; i++)
				add_orphan(batch, &orphans[i], i == first);
			transfer_warn(salvage->transfer, "what survives of lost directories goes to %.*s", (int)top_len,
				      to.path);
			send_batch(salvage, batch);
		}
	batch_free(model);
	free(to.path);
}

/* lost+found goes in the target that was named, unless that is a file: then beside it. */
static void choose_top(struct salvage *salvage, struct wound *wound, uint32_t mode)
{
	struct batch *batch = batch_at(wound);
	const uint32_t *target_mode = &batch->items[0].stamp[TARGET].mode;

	side_do(salvage->share, batch, TARGET, DO_STAT, 0, NULL);
	if (*target_mode ? S_ISDIR(*target_mode) && (!mode || S_ISDIR(mode))
			 : S_ISDIR(mode) || (!mode && !json_get_bool(salvage->transfer->spec, "manifest")))
		wound->top_len = strlen(wound->path[TARGET]);
	batch_free(batch);
}

static void tell_wound(struct salvage *salvage, const struct wound *wound, const struct trace *trace)
{
	struct batch *batch = batch_at(wound);

	batch->flags |= BATCH_SALVAGED;
	batch->items[0].err = trace->kind == TRACE_NOTHING ? -ENOENT : S_ISDIR(trace->mode) ? -E_LOST_DIR : -E_LOST;
	if (trace->kind == TRACE_UNKNOWN || trace->kind == TRACE_ORPHANS)
		batch->items[0].err = -E_LOST_WAY;
	drop_failed(salvage->share, batch, "reading");
	batch_free(batch);
}

/* Returns whether orphans may lie below it. */
static bool dress(struct salvage *salvage, struct wound *wound, const struct trace *trace)
{
	struct share *share = salvage->share;
	const bool is_open = trace->kind == TRACE_UNKNOWN || S_ISDIR(trace->mode);

	tell_wound(salvage, wound, trace);
	if (is_open && share->options.again && !share->options.dry_run)
		scrub(share, wound->path[TARGET]);
	if (wound->is_top)
		choose_top(salvage, wound, trace->mode);
	if (trace->kind == TRACE_ORPHANS && !share->options.atomic) {
		char *source = path_parent(wound->path[SOURCE]), *target = path_parent(wound->path[TARGET]);

		save_orphans(salvage, trace->first, trace->end, source, wound,
			     strlen(target) > wound->top_len ? target + wound->top_len : "", 0);
		free(source);
		free(target);
	}
	return is_open;
}

/* Only the way to it is lost, so it goes to its own target. */
static void walk_on(struct salvage *salvage, const struct wound *wound, const struct trace *trace)
{
	struct batch *batch = batch_at(wound);

	batch->dir[SOURCE].ino = trace->parent;
	batch->items[0].flags = ITEM_BY_NUMBER;
	batch->items[0].stamp[SOURCE] = (struct stamp){ .ino = trace->ino, .mode = trace->mode };
	send_batch(salvage, batch);
}

static void take_wound(struct salvage *salvage, const json_t *note)
{
	struct wound wound = { { json_get_bytes(note, "source"), json_get_bytes(note, "target") },
			       json_get_int(note, "top_len"),
			       json_get_bool(note, "is_top"),
			       json_get_bool(note, "followed") };
	const bool valid = wound.path[SOURCE] && wound.path[TARGET] && path_valid(wound.path[SOURCE]) &&
			   path_valid(wound.path[TARGET]) && wound.top_len <= strlen(wound.path[TARGET]);
	const struct trace trace = valid ? remains_trace(salvage->remains, wound.path[SOURCE]) : (struct trace){ 0 };

	if (trace.kind == TRACE_LIVING) {
		walk_on(salvage, &wound, &trace);
	} else if (valid && dress(salvage, &wound, &trace)) {
		if (!(salvage->count & (salvage->count + 1)))
			salvage->wounds = xrealloc(salvage->wounds, 2 * (salvage->count + 1) * sizeof(wound));
		salvage->wounds[salvage->count++] = wound;
		return;
	}
	free(wound.path[SOURCE]);
	free(wound.path[TARGET]);
}

static int by_source(const void *a, const void *b)
{
	return strcmp(((const struct wound *)a)->path[SOURCE], ((const struct wound *)b)->path[SOURCE]);
}

static int by_source_and_target(const void *a, const void *b)
{
	const int order = by_source(a, b);

	return order ? order : strcmp(((const struct wound *)a)->path[TARGET], ((const struct wound *)b)->path[TARGET]);
}

static const struct wound *wound_around(const struct salvage *salvage, const char *path)
{
	struct wound key = { .path = { xstrdup(path) } };
	const struct wound *wound;

	while (!(wound = bsearch(&key, salvage->wounds, salvage->count, sizeof(key), by_source)) &&
	       key.path[SOURCE][1]) {
		char *slash = strrchr(key.path[SOURCE], '/');

		slash[slash == key.path[SOURCE]] = '\0';
	}
	free(key.path[SOURCE]);
	return wound;
}

/* An --include that names a directory might have let in what has lost its path. */
static bool includes_by_path(const json_t *spec)
{
	const json_t *rule;
	size_t i;

	json_array_foreach(json_object_get(spec, "rules"), i, rule) {
		const char *pattern = json_get_word(rule, "pattern");

		if (json_get_bool(rule, "include") && strchr(pattern, '/') && strcmp(pattern, "*/") != 0)
			return true;
	}
	return false;
}

static void save_directory(struct salvage *salvage, size_t first, size_t end)
{
	char *path = remains_path(salvage->remains, salvage->remains->orphans[first]->parent), *rest;
	const struct wound *wound = wound_around(salvage, path);

	if (!strncmp(path, SOMEWHERE "/#", strlen(SOMEWHERE "/#"))) {
		save_orphans(salvage, first, end, path, &salvage->wounds[0], path + strlen(SOMEWHERE),
			     includes_by_path(salvage->transfer->spec) ? BATCH_UNFILTERED : 0);
	} else if (wound) {
		const char *below = path + (wound->path[SOURCE][1] || !path[1] ? strlen(wound->path[SOURCE]) : 0);
		const char *target = wound->path[TARGET];

		rest = xasprintf("%s%s", target + (wound->top_len > 1 || !target[1] ? wound->top_len : 0), below);
		save_orphans(salvage, first, end, path, wound, rest, 0);
		free(rest);
	}
	free(path);
}

static void save_all(struct salvage *salvage)
{
	const struct remains *remains = salvage->remains;

	qsort(salvage->wounds, salvage->count, sizeof(*salvage->wounds), by_source_and_target);
	for (size_t first = 0, end = 0; first < remains->count && !salvage->share->stop; first = end) {
		while (end < remains->count && remains->orphans[end]->parent == remains->orphans[first]->parent)
			end++;
		save_directory(salvage, first, end);
	}
}

void salvage_run(struct transfer *transfer, struct share *share, void (*settle)(void *arg), void *arg)
{
	struct salvage salvage = { transfer, share, remains_of(transfer, share), NULL, NULL, 0 };
	size_t done = 0;

	/* A directory that was traced is walked, and may have wounds of its own. */
	while (done < json_array_size(transfer->wounds) && !share->stop) {
		salvage.walk = walk_begin(share);
		for (; done < json_array_size(transfer->wounds) && !share->stop; done++)
			take_wound(&salvage, json_array_get(transfer->wounds, done));
		walk_end(salvage.walk);
		settle(arg);
	}
	salvage.walk = walk_begin(share);
	if (salvage.count && !share->options.atomic)
		save_all(&salvage);
	walk_end(salvage.walk);
	for (size_t i = 0; i < salvage.count; i++) {
		free(salvage.wounds[i].path[SOURCE]);
		free(salvage.wounds[i].path[TARGET]);
	}
	free(salvage.wounds);
}
