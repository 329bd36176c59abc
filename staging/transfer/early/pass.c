/*
 * Carries an early pass out. All nodes copy, but leave the files under their temporary names and hand them in. The
 * leader then renames them in the order in which they were closed. A new directory is filled under a temporary name.
 */
#include "staging/transfer/early/pass.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/crash.h"
#include "fs/client/vfs.h"
#include "fs/net/nodes.h"
#include "staging/copy/displaced.h"
#include "staging/copy/engine.h"
#include "staging/transfer/early/early.h"

#define ITEM_HEAD_BYTES offsetof(struct item, name)

typedef bool file_test(const struct early_pass *pass, const struct early_file *file);
/* For files of one directory. Each item's `link_key` is its file's place in the pass. */
typedef void batch_step(struct early_pass *pass, const struct scan_dir *dir, struct batch *batch);

static struct early_file *file_of(const struct early_pass *pass, const struct item *item)
{
	return &pass->files[item->link_key];
}

static int by_time(const void *one, const void *other)
{
	const struct early_file *a = *(struct early_file *const *)one, *b = *(struct early_file *const *)other;

	return (a->time_ns > b->time_ns) - (a->time_ns < b->time_ns);
}

static int by_dir(const void *one, const void *other)
{
	const struct early_file *a = *(struct early_file *const *)one, *b = *(struct early_file *const *)other;

	return a->dir == b->dir ? by_time(one, other) : a->dir->index > b->dir->index ? 1 : -1;
}

static struct batch *batch_between(const char *source, const char *target)
{
	struct batch *batch =
		batch_new(&(struct folder){ (char *)source, 0, true }, &(struct folder){ (char *)target, 0, false });

	batch->flags = BATCH_UNFILTERED | BATCH_EARLY;
	return batch;
}

static void add_item(const struct early_pass *pass, struct batch *batch, const struct early_file *file)
{
	struct item *item = batch_add_named(batch, file->name[SOURCE], file->name[TARGET]);

	if (file->copy)
		memcpy(item, file->copy, ITEM_HEAD_BYTES);
	item->link_key = (uint64_t)(file - pass->files);
}

/* Takes the files that pass the test, in that order, through a step. Their directories are ready. */
static void in_batches(struct early_pass *pass, file_test *test, int (*order)(const void *, const void *),
		       batch_step *step)
{
	struct early_file **files = xcalloc(pass->nr_files + 1, sizeof(struct early_file *));
	size_t count = 0;

	files_for_each(file, pass)
		if (test(pass, file))
			files[count++] = file;
	qsort(files, count, sizeof(struct early_file *), order);
	for (size_t i = 0; i < count;) {
		const struct scan_dir *dir = files[i]->dir;
		struct batch *batch = batch_like(pass_dir(pass, dir)->here);

		for (; i < count && files[i]->dir == dir && batch->count < BATCH_MOST_ITEMS; i++)
			add_item(pass, batch, files[i]);
		step(pass, dir, batch);
		batch_free(batch);
		fiber_yield();
	}
	free(files);
}

static bool note_lost_nodes(struct transfer *transfer)
{
	struct options *options = &transfer->options;

	for (uint32_t node = 0; node < job.nr_nodes; node++) {
		if (!node_is_lost(node))
			continue;
		options->lost = options->lost ? options->lost : xcalloc(job.nr_nodes, sizeof(*options->lost));
		options->lost[node] = transfer->members[node].lost = true;
	}
	if (transfer->members[options->origin].lost)
		transfer_stop(transfer, STOP_INTERRUPTED);
	return options->lost;
}

bool early_plan(struct transfer *transfer)
{
	struct entry_list stale = { 0 };
	struct early_pass *pass;
	bool has_work = false;

	if (job.self != LEADER || (note_lost_nodes(transfer) && !transfer->options.hurried))
		return false;
	pass = transfer->early = xcalloc(1, sizeof(*pass));
	pass->transfer = transfer;
	if (choose_files(pass))
		return false;
	files_for_each(file, pass)
		has_work |= file->state == FILE_CHOSEN;
	if (!has_work)
		choose_stale(pass, &stale);
	free(stale.entries);
	return has_work || stale.count;
}

/* An early copy of the other kind, file or directory, cannot wait for its turn to go. */
static void clear_way(struct early_pass *pass, const char *target, bool for_dir)
{
	const struct early_entry *there = ledger_find(&pass->ledger, target);
	struct entry_list list = { 0 };

	if (!there || !!(there->record.flags & EARLY_DIR) == for_dir)
		return;
	entries_for_each(entry, &pass->ledger.all)
		if (!entry->dropped && path_within(entry->path[TARGET], target))
			entry_list_add(&list, entry);
	take_back(pass->mover, &list);
	free(list.entries);
}

/* A batch in the directory above, whose item is this one. */
static struct batch *batch_for_dir(const struct early_pass *pass, const struct scan_dir *dir)
{
	struct batch *batch = batch_like(pass_dir(pass, dir->parent)->here);

	batch_add_named(batch, path_name(dir->path[SOURCE]), path_name(dir->path[TARGET]));
	return batch;
}

static int put_dir(struct early_pass *pass, const struct scan_dir *dir, uint64_t ino, uint32_t flags)
{
	const struct early_record row = { .run_pair = pass->transfer->options.run_pair,
					  .ino = ino,
					  .flags = EARLY_DIR | flags };

	return ledger_put(&pass->ledger, dir->path[SOURCE], dir->path[TARGET], &row);
}

/* Also one that an earlier pass has left. */
static void discard_new_root(struct early_pass *pass, const struct scan_dir *dir)
{
	const struct early_entry *entry = ledger_find(&pass->ledger, dir->path[TARGET]);
	struct batch *batch = batch_for_dir(pass, dir);

	batch->items[0].flags = ITEM_TEMP;
	batch->items[0].old.ino = entry ? entry->record.ino : 0;
	dispatch_op(pass->mover, batch, TARGET, DO_RETRACT, 0, NULL);
	batch_free(batch);
}

static void make_dir(struct early_pass *pass, const struct scan_dir *dir, struct batch *above)
{
	const struct scan_dir *root = pass_dir(pass, dir->parent)->new_root;
	struct item *item = &above->items[0];
	/* The stage-out at the end can go on with a large file only at the path where it was begun. */
	const bool hides = root || !dir->is_top || !pass->transfer->options.hurried;

	if (!root && hides) {
		const struct name temp = temp_name(transfer_tag(false), item->name[TARGET]);

		discard_new_root(pass, dir);
		item->err = put_dir(pass, dir, 0, 0);
		memcpy(item->name[TARGET], temp.text, sizeof(temp.text));
	}
	item->stamp[SOURCE].mode |= S_IRWXU;
	dispatch_op(pass->mover, above, TARGET, DO_MAKE_DIR, 0, NULL);
	if (!item->err && !(item->flags & ITEM_CREATED) && hides)
		item->err = -EEXIST;
	if (!item->err && !root && hides)
		put_dir(pass, dir, item->stamp[TARGET].ino, 0);
	if (!item->err && hides)
		pass_dir(pass, dir)->new_root = root ? root : dir;
}

static void enter_dir(struct early_pass *pass, const struct scan_dir *dir, const struct batch *above)
{
	const struct item *item = &above->items[0];
	struct early_dir *state = pass_dir(pass, dir);
	char *place = path_join(above->dir[TARGET].path, item->name[TARGET]);
	struct batch *here = batch_between(dir->path[SOURCE], place);

	free(place);
	here->flags |= (above->flags & BATCH_OWN_ACLS) | (dir->attr.marks & MARK_ACL ? BATCH_OWN_ACLS : 0) |
		       (item->flags & ITEM_CREATED ? BATCH_FRESH : 0);
	memcpy(batch_add_named(here, ".", ".")->stamp, item->stamp, sizeof(item->stamp));
	here->items[0].old = item->stamp[TARGET];
	state->here = here;
	/* To the stage-out at the end it will be no new directory, so it gets its permissions now. */
	if (here->flags & BATCH_FRESH)
		copy_attrs(pass->mover, here, 0);
	else
		begin_dir(pass->mover, here);
}

static void prepare_holder(struct early_pass *pass, const struct scan_dir *dir)
{
	struct batch *here = batch_between(dir->path[SOURCE], dir->path[TARGET]);

	here->flags |= dir->is_top ? BATCH_TOP : 0;
	batch_add_named(here, ".", ".");
	batch_fail(here, dispatch_op(pass->mover, here, TARGET, DO_MAKE_PARENTS, 0, NULL));
	drop_failed(pass->mover, here, "making the directory");
	if (here->count)
		pass_dir(pass, dir)->here = here;
	else
		batch_free(here);
}

static void prepare_dir(struct early_pass *pass, const struct scan_dir *dir)
{
	struct batch *above = batch_for_dir(pass, dir);
	struct item *item = &above->items[0];

	clear_way(pass, dir->path[TARGET], true);
	dispatch_op(pass->mover, above, SOURCE, DO_STAT, 0, NULL);
	if (!item->err && item->stamp[SOURCE].ino != dir->attr.ino)
		item->err = -E_CHANGED;
	if (!(above->flags & BATCH_FRESH))
		dispatch_op(pass->mover, above, TARGET, DO_STAT, 0, NULL);
	if (!item->err && !item->stamp[TARGET].mode)
		make_dir(pass, dir, above);
	if (!item->err && !S_ISDIR(item->stamp[TARGET].mode))
		item->err = -ENOTDIR;
	if (!item->err)
		enter_dir(pass, dir, above);
	drop_failed(pass->mover, above, "making the directory");
	batch_free(above);
}

static bool is_to_copy(const struct early_pass *pass, const struct early_file *file)
{
	return file->state == FILE_CHOSEN && pass_dir(pass, file->dir)->here;
}

static void start_copying(struct early_pass *pass, const struct scan_dir *dir, struct batch *batch)
{
	struct batch *own = batch_like(batch);

	batch_for_each(item, batch) {
		char *target = path_join(dir->path[TARGET], item->name[TARGET]);

		clear_way(pass, target, false);
		batch_add(own, item);
		free(target);
	}
	walk_named(pass->walk, own);
}

void early_copy(struct transfer *transfer, struct mover *mover)
{
	struct early_pass *pass = transfer->early;

	pass->mover = mover;
	for (size_t i = 0; i < pass->scan.nr_dirs && !mover->stop; i++) {
		const struct scan_dir *dir = pass->scan.dirs[i];

		if (pass->dirs[i].nr_chosen && !dir->parent)
			prepare_holder(pass, dir);
		else if (pass->dirs[i].nr_chosen && pass_dir(pass, dir->parent)->here)
			prepare_dir(pass, dir);
	}
	pass->walk = walk_begin(mover);
	in_batches(pass, is_to_copy, by_dir, start_copying);
	walk_end(pass->walk);
}

static int serve_hand_in(struct rpc *call)
{
	const uint64_t id = ((const struct pass_req *)call->req)->pass;
	const struct transfer *transfer = transfer_find(transfer_id_of(id));
	const struct early_pass *pass = transfer && transfer->pass == id ? transfer->early : NULL;
	struct batch *batch;

	if (!pass || !pass->mover || pass->is_closed)
		return -ECANCELED;
	batch = batch_unpack(call->in, call->in_len);
	if (!batch)
		return -EPROTO;
	batch_for_each(item, batch) {
		struct early_file *file = item->link_key < pass->nr_files ? file_of(pass, item) : NULL;

		if (file && is_to_copy(pass, file) && !file->copy)
			file->copy = memcpy(xmalloc(ITEM_HEAD_BYTES), item, ITEM_HEAD_BYTES);
	}
	batch_free(batch);
	return 0;
}

void early_init(void)
{
	staging_serve(OP_HAND_IN, serve_hand_in);
}

/* FILE_CHOSEN if it is still as it was chosen. */
static enum early_state state_now(const struct early_pass *pass, const struct early_file *file)
{
	char *path = path_join(file->dir->path[SOURCE], file->name[SOURCE]);
	struct found found;
	const int err = pass->mover->stop ? -ECANCELED : vfs_resolve(path, &found);

	free(path);
	if (err)
		return err == -ENOENT || err == -ESTALE || err == -ENOTDIR ? FILE_GONE : FILE_FAILED;
	return found.attr.ino == file->ino && found.attr.version == file->version && !found.attr.writers ? FILE_CHOSEN
													 : FILE_CHANGED;
}

static bool is_true_copy(const struct early_file *file)
{
	const struct item *copy = file->copy;

	return copy && copy->stamp[SOURCE].ino == file->ino && copy->stamp[SOURCE].version == file->version &&
	       !copy->stamp[SOURCE].writers && !copy->stamp[SOURCE].torn;
}

/* Some targets can have no links. And the stage-out at the end, if it is next, keeps no order anyway. */
static bool is_waited_for(const struct early_pass *pass, const struct early_file *file)
{
	const struct transfer *transfer = pass->transfer;
	const bool is_ending = transfer->superseded || (transfer->options.lost && job.copies < 2);

	return !file->is_link && (file->is_rewrite || !is_ending || transfer->options.atomic);
}

/* What is left of files that were being removed would be only a part of them. */
static void judge_copies(struct early_pass *pass)
{
	bool any_gone = false;

	files_for_each(file, pass) {
		if (file->state != FILE_CHOSEN || is_true_copy(file))
			continue;
		file->state = state_now(pass, file);
		any_gone |= file->state == FILE_GONE;
		if (file->state == FILE_CHOSEN || file->state == FILE_FAILED)
			file->state = is_waited_for(pass, file) ? FILE_FAILED : FILE_GONE;
	}
	files_for_each(file, pass)
		if (any_gone && file->state == FILE_CHOSEN && file->copy->flags & ITEM_TEMP &&
		    state_now(pass, file) == FILE_GONE)
			file->state = FILE_GONE;
}

static int put_file(struct early_pass *pass, const struct early_file *file, uint32_t flags)
{
	const struct scan_dir *dir = file->dir;
	char *source = path_join(dir->path[SOURCE], file->name[SOURCE]);
	char *target = path_join(dir->path[TARGET], file->name[TARGET]);
	const struct early_record row = { .run_pair = pass->transfer->options.run_pair,
					  .ino = flags ? file->ino : 0,
					  .version = file->version,
					  .size = file->size,
					  .ctime_ns = file->ctime_ns,
					  .born_ns = file->born_ns,
					  .flags = flags | (!dir->parent && dir->is_top ? EARLY_TOP : 0) };
	const int err = ledger_put(&pass->ledger, source, target, &row);

	free(source);
	free(target);
	return err;
}

/* The files have their names, and so has their directory. */
static void record(struct early_pass *pass, const struct scan_dir *dir, struct batch *batch)
{
	struct batch *copies = batch_between(dir->path[SOURCE], dir->path[TARGET]);

	batch_for_each(item, batch) {
		struct early_file *file = file_of(pass, item);
		const bool was_there = (item->flags & (ITEM_CURRENT | ITEM_EARLY)) == ITEM_CURRENT;

		file->state = FILE_ARRIVED;
		pass->newest_ns = MAX(pass->newest_ns, file->born_ns);
		put_file(pass, file, was_there ? EARLY_FOUND : EARLY_NAMED);
		if (was_there)
			continue;
		keep_tell(pass->mover, copies, item);
		if (item->flags & ITEM_SET_ASIDE && item->flags & ITEM_CONFLICT)
			item->kept = KEPT_CONFLICT;
		/* The sums of its pieces are under the directory's temporary name. */
		item->nonce = pass_dir(pass, dir)->new_root ? 0 : item->nonce;
		batch_add(copies, item);
	}
	displaced_after_commit(copies);
	sync_state_put_copies(copies);
	batch_free(copies);
}

static bool is_current(const struct early_pass *pass, const struct early_file *file)
{
	(void)pass;
	return file->state == FILE_CHOSEN && !(file->copy->flags & ITEM_TEMP);
}

/* The ledger knows of a file before it is set aside. */
static void plan_asides(struct early_pass *pass, struct batch *batch)
{
	struct copy_record *records = xcalloc(batch->count + 1, sizeof(*records)), *known = records;
	const int err = sync_state_get_copies(batch, records);

	batch_for_each(item, batch) {
		const struct original original = { item->old, *known++, item->history,
						   item->flags & ITEM_FOREIGN_PREV };
		char *target = path_join(batch->dir[TARGET].path, item->name[TARGET]);
		const struct early_entry *entry = ledger_find(&pass->ledger, target);

		if (item->old.mode && !(item->flags & ITEM_EARLY) && !(entry && entry->record.flags & EARLY_NAMED)) {
			item->flags |= ITEM_SET_ASIDE;
			item->err = err ? err : put_file(pass, file_of(pass, item), 0);
			item->err = item->err ? item->err : original_put(target, &original);
		}
		free(target);
	}
	free(records);
}

/* Leaves in the batch what has got its name. */
static void rename_files(struct early_pass *pass, struct batch *batch)
{
	if (!(batch->flags & BATCH_FRESH)) {
		plan_asides(pass, batch);
		keep_plan(pass->mover, batch);
	}
	dispatch_op(pass->mover, batch, TARGET, DO_COMMIT, WITH_ORDER | WITH_SPARING, NULL);
	crash_point("early-renamed");
	batch_for_each(item, batch) {
		struct early_file *file = file_of(pass, item);

		memcpy(file->copy, item, ITEM_HEAD_BYTES);
		file->copy->flags &= ~ITEM_TEMP;
		if (item->err) {
			file->state = FILE_FAILED;
			raise_barrier(pass, file);
		}
	}
	drop_failed(pass->mover, batch, "renaming");
}

static bool is_in_new_dir(const struct early_pass *pass, const struct early_file *file)
{
	return file->state == FILE_CHOSEN && pass_dir(pass, file->dir)->new_root;
}

static void fill_new_dir(struct early_pass *pass, const struct scan_dir *dir, struct batch *batch)
{
	const size_t count = batch->count;

	rename_files(pass, batch);
	if (batch->count < count)
		pass_dir(pass, pass_dir(pass, dir)->new_root)->is_filling = true;
}

static bool is_left_over(const struct early_pass *pass, const struct early_file *file)
{
	(void)pass;
	return file->state != FILE_CHOSEN && file->copy && file->copy->flags & ITEM_TEMP;
}

static void discard(struct early_pass *pass, const struct scan_dir *dir, struct batch *batch)
{
	(void)dir;
	dispatch_op(pass->mover, batch, TARGET, DO_DISCARD, 0, NULL);
	batch_for_each(item, batch)
		file_of(pass, item)->copy->flags &= ~ITEM_TEMP;
}

/* Within a new directory, one that has got no file would look like a checkpoint too. */
static void remove_unfilled(struct early_pass *pass)
{
	for (size_t i = pass->scan.nr_dirs; i-- > 0;) {
		const struct scan_dir *dir = pass->scan.dirs[i];
		struct early_dir *state = &pass->dirs[i];
		struct batch *batch;

		if (!state->new_root || state->new_root == dir || state->nr_chosen || !state->here)
			continue;
		batch = batch_for_dir(pass, dir);
		batch->items[0].old = state->here->items[0].old;
		dispatch_op(pass->mover, batch, TARGET, DO_RETRACT, 0, NULL);
		pass_dir(pass, state->new_root)->is_filling |= batch->items[0].err != 0;
		batch_free(batch);
	}
}

static void name_new_root(struct early_pass *pass, const struct scan_dir *root)
{
	struct early_dir *state = pass_dir(pass, root);
	struct batch *batch = batch_for_dir(pass, root);

	batch->items[0].flags = ITEM_TEMP;
	batch->items[0].stamp[SOURCE] = state->here->items[0].stamp[SOURCE];
	dispatch_op(pass->mover, batch, TARGET, DO_COMMIT, WITH_SPARING, NULL);
	state->is_named = !batch->items[0].err;
	state->is_filling = !state->is_named;
	/* Another job may have made it meanwhile, and the next pass will use that one. */
	if (batch->items[0].err == -EISDIR)
		batch->items[0].err = -E_DONE_WITH;
	drop_failed(pass->mover, batch, "renaming");
	batch_free(batch);
}

static bool is_chosen(const struct early_pass *pass, const struct early_file *file)
{
	(void)pass;
	return file->state == FILE_CHOSEN;
}

static bool has_to_wait(const struct item *item, const void *pass)
{
	return is_behind_barrier(pass, file_of(pass, item));
}

/* A new directory gets its name, with all that is in it, at the turn of its first file. */
static void take_turn(struct early_pass *pass, const struct scan_dir *dir, struct batch *batch)
{
	const struct scan_dir *root = pass_dir(pass, dir)->new_root;

	if (!root) {
		batch_free(batch_take(batch, has_to_wait, pass));
		rename_files(pass, batch);
		record(pass, dir, batch);
		return;
	}
	if (!pass_dir(pass, root)->is_named && !pass_dir(pass, root)->is_filling)
		name_new_root(pass, root);
	if (pass_dir(pass, root)->is_named)
		record(pass, dir, batch);
	else
		raise_barrier(pass, file_of(pass, batch->items));
}

static void finish_new_dir(struct early_pass *pass, const struct scan_dir *dir)
{
	const struct early_dir *state = pass_dir(pass, dir);
	struct early_entry *entry = ledger_find(&pass->ledger, dir->path[TARGET]);
	struct batch *named;

	if (!pass_dir(pass, state->new_root)->is_named && state->new_root == dir) {
		discard_new_root(pass, dir);
		if (entry)
			entry_drop(entry);
	}
	if (!pass_dir(pass, state->new_root)->is_named || !state->nr_chosen)
		return;
	put_dir(pass, dir, 0, EARLY_NAMED);
	named = batch_between(dir->path[SOURCE], dir->path[TARGET]);
	batch_add(named, state->here->items);
	sync_state_put_copies(named);
	batch_free(named);
}

/* This goes on even if the pass has been stopped: what was copied may be on a node that has just been lost. */
void early_commit(struct transfer *transfer, struct mover *mover)
{
	struct early_pass *pass = transfer->early;
	struct entry_list stale = { 0 };

	pass->is_closed = true;
	judge_copies(pass);
	in_batches(pass, is_current, by_dir, record);
	choose_again(pass);
	in_batches(pass, is_left_over, by_dir, discard);
	remove_unfilled(pass);
	in_batches(pass, is_in_new_dir, by_dir, fill_new_dir);
	in_batches(pass, is_chosen, by_time, take_turn);
	files_for_each(file, pass)
		file->state = file->state == FILE_CHOSEN ? FILE_FAILED : file->state;
	in_batches(pass, is_left_over, by_dir, discard);
	for (size_t i = 0; i < pass->scan.nr_dirs; i++)
		if (pass->dirs[i].new_root)
			finish_new_dir(pass, pass->scan.dirs[i]);
	if (!mover->stop)
		choose_stale(pass, &stale);
	take_back(mover, &stale);
	free(stale.entries);
}

void early_end(struct transfer *transfer)
{
	struct early_pass *pass = transfer->early;

	if (!pass)
		return;
	transfer->early = NULL;
	transfer->counts[COUNT_SKIPPED] = remember_waiting(pass);
	files_for_each(file, pass) {
		free(file->name[SOURCE]);
		free(file->name[TARGET]);
		free(file->copy);
	}
	for (size_t i = 0; i < pass->scan.nr_dirs; i++)
		batch_free(pass->dirs[i].here);
	free(pass->files);
	free(pass->dirs);
	scan_clear(&pass->scan);
	ledger_clear(&pass->ledger);
	free(pass);
}
