/*
 * Saves what a stage-out's walk could not reach. Wherever the walk met a lost directory, it has noted an
 * unreachable subtree: a source that could not be read, and its target. A disconnected inode whose path is known is
 * saved if that lies in such a subtree. One whose path is not known may have been in any, and is saved with the first.
 *
 * Of a split directory that has only lost shards, the walk has copied the rest. An inode that certainly has its name in
 * such a shard goes to its own target, as if it had been listed.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "staging/copy/engine.h"
#include "staging/transfer/disconnected.h"
#include "staging/transfer/transfer.h"

struct unreachable {
	char *path[2];
	size_t top_len; /* of the directory that gets lost+found, in the target's path */
	bool is_top, followed;
	bool is_split; /* only some of its names are lost */
};

struct salvage {
	struct transfer *transfer;
	struct mover *mover;
	struct disconnected *disconnected;
	struct tree_walk *walk;
	struct unreachable *unreachable; /* of directories, or of what may be one */
	size_t count;
	size_t nr_taken; /* of the transfer's notes */
};

static struct disconnected *disconnected_of(struct transfer *transfer, struct mover *mover)
{
	int err;

	if (transfer->disconnected)
		return transfer->disconnected;
	transfer->disconnected = xcalloc(1, sizeof(*transfer->disconnected));
	transfer->disconnected->mover = mover;
	err = disconnected_gather(transfer->disconnected);
	if (err && !mover->stop)
		transfer_fail(transfer, "not every node could be searched for files that have lost their directory: %s",
			      strerror(-err));
	return transfer->disconnected;
}

uint32_t salvage_mode_of(struct transfer *transfer, struct mover *mover, const char *path)
{
	return disconnected_trace(disconnected_of(transfer, mover), path).mode;
}

void salvage_end(struct transfer *transfer)
{
	if (transfer->disconnected)
		disconnected_clear(transfer->disconnected);
	free(transfer->disconnected);
	transfer->disconnected = NULL;
	json_array_clear(transfer->unreachable);
}

static struct batch *batch_at(const struct unreachable *subtree)
{
	const struct folder source = { path_parent(subtree->path[SOURCE]), 0, true };
	const struct folder target = { path_parent(subtree->path[TARGET]), 0, false };
	struct batch *batch = batch_new(&source, &target);

	batch->top_len = MIN(subtree->top_len, strlen(target.path));
	batch->flags = (subtree->is_top ? BATCH_TOP : 0) | (subtree->followed ? BATCH_FOLLOWED : 0);
	batch_add_named(batch, path_name(subtree->path[SOURCE]), path_name(subtree->path[TARGET]));
	free(source.path);
	free(target.path);
	return batch;
}

static void send_batch(struct salvage *salvage, struct batch *batch)
{
	struct mover *mover = salvage->mover;

	if (!mover->options.dry_run)
		batch_fail(batch, dispatch_op(mover, batch, TARGET, DO_MAKE_PARENTS, 0, NULL));
	drop_failed(mover, batch, "making the directory");
	walk_named(salvage->walk, batch);
}

/* Where `rest`, which is empty or starts with a slash, goes in the subtree's lost+found. The caller frees it. */
static char *found_path(const struct unreachable *subtree, const char *rest, size_t *top_len)
{
	const int len = subtree->top_len > 1 ? (int)subtree->top_len : 0;

	*top_len = len + strlen("/" LOST_AND_FOUND);
	return xasprintf("%.*s/" LOST_AND_FOUND "%s", len, subtree->path[TARGET], rest);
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
static void add_inode(struct batch *batch, struct disconnected_inode *const *inode, bool is_first)
{
	struct item *item = batch_add_named(batch, (*inode)->name, (*inode)->name);

	if (!is_first && !strcmp(inode[-1]->name, (*inode)->name))
		snprintf(item->name[TARGET], sizeof(item->name[TARGET]), "%.230s#%" PRIx64, (*inode)->name,
			 (*inode)->ino);
	item->flags = ITEM_BY_NUMBER;
	item->stamp[SOURCE].ino = (*inode)->ino;
}

/* Saves the disconnected inodes `first` to `end` - 1, which share the parent whose path is `source`. */
static void save_inodes(struct salvage *salvage, size_t first, size_t end, const char *source,
			const struct unreachable *subtree, const char *rest, uint32_t flags)
{
	struct disconnected_inode *const *inodes = salvage->disconnected->strays.inodes;
	size_t top_len;
	const struct folder from = { (char *)source, inodes[first]->parent, true };
	const struct folder to = { found_path(subtree, rest, &top_len), 0, false };
	struct batch *model = batch_new(&from, &to);

	model->top_len = top_len;
	model->flags = BATCH_SALVAGED | flags;
	if (!path_valid(to.path))
		transfer_fail(salvage->transfer, "%.800s: the path is too long for " LOST_AND_FOUND, source);
	else if ((flags & BATCH_UNFILTERED) || is_reached(&salvage->mover->options.filter, model))
		for (size_t i = first; i < end && !salvage->mover->stop;) {
			struct batch *batch = batch_like(model);

			for (; i < end && batch->count < BATCH_MOST_ITEMS; i++)
				add_inode(batch, &inodes[i], i == first);
			transfer_warn(salvage->transfer, "what survives of lost directories goes to %.*s", (int)top_len,
				      to.path);
			send_batch(salvage, batch);
		}
	batch_free(model);
	free(to.path);
}

/* lost+found goes in the target that was named, unless that is a file: then beside it. */
static void choose_top(struct salvage *salvage, struct unreachable *subtree, uint32_t mode)
{
	struct batch *batch = batch_at(subtree);
	const uint32_t *target_mode = &batch->items[0].stamp[TARGET].mode;

	dispatch_op(salvage->mover, batch, TARGET, DO_STAT, 0, NULL);
	if (*target_mode ? S_ISDIR(*target_mode) && (!mode || S_ISDIR(mode))
			 : S_ISDIR(mode) || (!mode && !salvage->transfer->options.manifest))
		subtree->top_len = strlen(subtree->path[TARGET]);
	batch_free(batch);
}

static void report_unreachable(struct salvage *salvage, const struct unreachable *subtree, int err)
{
	struct batch *batch = batch_at(subtree);

	batch->flags |= BATCH_SALVAGED;
	batch->items[0].err = err;
	drop_failed(salvage->mover, batch, "reading");
	batch_free(batch);
}

/* A lost node may have been at work there in an earlier pass. */
static void clear_up(struct mover *mover, const struct unreachable *subtree)
{
	if (mover->options.again && !mover->options.dry_run)
		remove_temps(mover, subtree->path[TARGET]);
}

static int cause_of(const struct trace *trace)
{
	if (trace->kind == TRACE_UNKNOWN || trace->kind == TRACE_DISCONNECTED)
		return -E_LOST_WAY;
	return trace->kind == TRACE_NOTHING ? -ENOENT : S_ISDIR(trace->mode) ? -E_LOST_DIR : -E_LOST;
}

/* Returns whether disconnected inodes may lie below it. */
static bool handle_unreachable(struct salvage *salvage, struct unreachable *subtree, const struct trace *trace)
{
	struct mover *mover = salvage->mover;
	const bool is_open = trace->kind == TRACE_UNKNOWN || S_ISDIR(trace->mode);

	report_unreachable(salvage, subtree, cause_of(trace));
	if (is_open)
		clear_up(mover, subtree);
	if (subtree->is_top)
		choose_top(salvage, subtree, trace->mode);
	if (trace->kind == TRACE_DISCONNECTED && !mover->options.atomic) {
		char *source = path_parent(subtree->path[SOURCE]), *target = path_parent(subtree->path[TARGET]);

		save_inodes(salvage, trace->first, trace->end, source, subtree,
			    strlen(target) > subtree->top_len ? target + subtree->top_len : "", 0);
		free(source);
		free(target);
	}
	return is_open;
}

/* Only the way to it is lost, so it goes to its own target. */
static void walk_on(struct salvage *salvage, const struct unreachable *subtree, const struct trace *trace)
{
	struct batch *batch = batch_at(subtree);

	batch->dir[SOURCE].ino = trace->parent;
	batch->items[0].flags = ITEM_BY_NUMBER;
	batch->items[0].stamp[SOURCE] = (struct stamp){ .ino = trace->ino, .mode = trace->mode };
	send_batch(salvage, batch);
}

/* Returns whether disconnected inodes may lie below it. */
static bool handle_traced(struct salvage *salvage, struct unreachable *subtree)
{
	struct trace trace = disconnected_trace(salvage->disconnected, subtree->path[SOURCE]);

	/* stagectl could not follow it, and its copy would pass for what it leads to. */
	if (trace.kind == TRACE_LIVING && S_ISLNK(trace.mode))
		trace = (struct trace){ .kind = TRACE_UNKNOWN };
	if (trace.kind != TRACE_LIVING)
		return handle_unreachable(salvage, subtree, &trace);
	walk_on(salvage, subtree, &trace);
	return false;
}

/* The same. One that is being copied into lost+found lies below another that counts. */
static bool handle_split(struct salvage *salvage, const struct unreachable *subtree, uint64_t dir, uint32_t flags)
{
	const struct inode_list *exact = &salvage->disconnected->exact;
	struct batch *model = batch_new(&(struct folder){ subtree->path[SOURCE], dir, true },
					&(struct folder){ subtree->path[TARGET], 0, false });
	size_t i = inode_list_seek(exact, dir, "");

	model->top_len = subtree->top_len;
	model->flags = flags;
	report_unreachable(salvage, subtree, -E_LOST_NAMES);
	while (i < exact->count && exact->inodes[i]->parent == dir && !salvage->mover->options.atomic &&
	       !salvage->mover->stop) {
		struct batch *batch = batch_like(model);

		for (; i < exact->count && exact->inodes[i]->parent == dir && batch->count < BATCH_MOST_ITEMS; i++)
			add_inode(batch, &exact->inodes[i], true);
		walk_named(salvage->walk, batch);
	}
	batch_free(model);
	return !(flags & BATCH_SALVAGED);
}

static void take_unreachable(struct salvage *salvage, const json_t *note)
{
	const uint64_t split_dir = json_get_int(note, "split_dir");
	struct unreachable subtree = { { json_get_bytes(note, "source"), json_get_bytes(note, "target") },
				       json_get_int(note, "top_len"),
				       json_get_bool(note, "is_top"),
				       json_get_bool(note, "followed"),
				       split_dir };
	const bool valid = subtree.path[SOURCE] && subtree.path[TARGET] && path_valid(subtree.path[SOURCE]) &&
			   path_valid(subtree.path[TARGET]) && subtree.top_len <= strlen(subtree.path[TARGET]);

	if (valid && (split_dir ? handle_split(salvage, &subtree, split_dir, json_get_int(note, "flags"))
				: handle_traced(salvage, &subtree))) {
		if (!(salvage->count & (salvage->count + 1)))
			salvage->unreachable =
				xrealloc(salvage->unreachable, 2 * (salvage->count + 1) * sizeof(subtree));
		salvage->unreachable[salvage->count++] = subtree;
		return;
	}
	free(subtree.path[SOURCE]);
	free(subtree.path[TARGET]);
}

static int by_source(const void *a, const void *b)
{
	return strcmp(((const struct unreachable *)a)->path[SOURCE], ((const struct unreachable *)b)->path[SOURCE]);
}

static int by_source_and_target(const void *a, const void *b)
{
	const int order = by_source(a, b);

	return order ? order
		     : strcmp(((const struct unreachable *)a)->path[TARGET],
			      ((const struct unreachable *)b)->path[TARGET]);
}

static const struct unreachable *unreachable_around(const struct salvage *salvage, const char *path)
{
	struct unreachable key = { .path = { xstrdup(path) } };
	const struct unreachable *subtree;

	while (!(subtree = bsearch(&key, salvage->unreachable, salvage->count, sizeof(key), by_source)) &&
	       key.path[SOURCE][1]) {
		char *slash = strrchr(key.path[SOURCE], '/');

		slash[slash == key.path[SOURCE]] = '\0';
	}
	free(key.path[SOURCE]);
	return subtree;
}

/* An --include that names a directory might have let in what has lost its path. */
static bool includes_by_path(const json_t *rules)
{
	const json_t *rule;
	size_t i;

	json_array_foreach(rules, i, rule) {
		const char *pattern = json_get_word(rule, "pattern");

		if (json_get_bool(rule, "include") && strchr(pattern, '/') && strcmp(pattern, "*/") != 0)
			return true;
	}
	return false;
}

static void save_directory(struct salvage *salvage, size_t first, size_t end)
{
	char *path = disconnected_path(salvage->disconnected, salvage->disconnected->strays.inodes[first]->parent),
	     *rest;
	const struct unreachable *subtree = unreachable_around(salvage, path);

	if (!strncmp(path, SOMEWHERE "/#", strlen(SOMEWHERE "/#"))) {
		save_inodes(salvage, first, end, path, &salvage->unreachable[0], path + strlen(SOMEWHERE),
			    includes_by_path(salvage->transfer->options.rules) ? BATCH_UNFILTERED : 0);
	} else if (subtree) {
		const char *below = path + (subtree->path[SOURCE][1] || !path[1] ? strlen(subtree->path[SOURCE]) : 0);
		const char *target = subtree->path[TARGET];

		rest = xasprintf("%s%s", target + (subtree->top_len > 1 || !target[1] ? subtree->top_len : 0), below);
		save_inodes(salvage, first, end, path, subtree, rest, 0);
		free(rest);
	}
	free(path);
}

static void save_all(struct salvage *salvage)
{
	const struct inode_list *strays = &salvage->disconnected->strays;

	qsort(salvage->unreachable, salvage->count, sizeof(*salvage->unreachable), by_source_and_target);
	for (size_t first = 0, end = 0; first < strays->count && !salvage->mover->stop; first = end) {
		while (end < strays->count && strays->inodes[end]->parent == strays->inodes[first]->parent)
			end++;
		save_directory(salvage, first, end);
	}
}

/* A directory that is walked for one note may bring further ones. */
static void take_notes(struct salvage *salvage, void (*settle)(void *arg), void *arg)
{
	const json_t *notes = salvage->transfer->unreachable;

	while (salvage->nr_taken < json_array_size(notes) && !salvage->mover->stop) {
		salvage->walk = walk_begin(salvage->mover);
		while (salvage->nr_taken < json_array_size(notes) && !salvage->mover->stop)
			take_unreachable(salvage, json_array_get(notes, salvage->nr_taken++));
		walk_end(salvage->walk);
		settle(arg);
	}
}

void salvage_run(struct transfer *transfer, struct mover *mover, void (*settle)(void *arg), void *arg)
{
	struct salvage salvage = { .transfer = transfer,
				   .mover = mover,
				   .disconnected = disconnected_of(transfer, mover) };

	take_notes(&salvage, settle, arg);
	salvage.walk = walk_begin(mover);
	if (salvage.count && !mover->options.atomic)
		save_all(&salvage);
	walk_end(salvage.walk);
	settle(arg);
	take_notes(&salvage, settle, arg);
	for (size_t i = 0; i < salvage.count; i++) {
		/* Only now is nothing being copied there. */
		if (salvage.unreachable[i].is_split)
			clear_up(mover, &salvage.unreachable[i]);
		free(salvage.unreachable[i].path[SOURCE]);
		free(salvage.unreachable[i].path[TARGET]);
	}
	free(salvage.unreachable);
}
