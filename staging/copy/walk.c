/*
 * Walks trees. Each directory is a task that any node can take, and that ends when all below it has been copied. When
 * a node has enough tasks it goes on depth first, so memory depends on a tree's depth, and not on its size.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/table.h"
#include "fs/proto/names.h"
#include "staging/copy/engine.h"

struct leftover {
	uint64_t name_hash;
	char name[48];
};

struct tree_walk {
	struct mover *mover;
	struct wait_group group;
	uint64_t depth;
	uint64_t *above; /* with --dereference: the directories that led here */
	size_t nr_above;
	/* Temporary files that other jobs left in the target directory, sorted */
	struct leftover *foreign;
	size_t nr_foreign;
	char *named_dir; /* the target directory that those are from, in a walk of named paths */
};

struct walk_task {
	struct tree_walk *walk;
	struct batch *batch;
	uint32_t node; /* that is to do it */
	bool examines;
};

/* One answer to DO_LIST. */
struct listing_page {
	char *text;
	struct list_entry *entries;
	size_t count;
	uint64_t next;
	int gap_err; /* why this page or an earlier one lacks the names of a shard; or 0 */
};

static int by_ino(const void *a, const void *b)
{
	const uint64_t x = ((const struct list_entry *)a)->ino, y = ((const struct list_entry *)b)->ino;

	return (x > y) - (x < y);
}

static int by_name_hash(const void *a, const void *b)
{
	const uint64_t x = ((const struct leftover *)a)->name_hash, y = ((const struct leftover *)b)->name_hash;

	return (x > y) - (x < y);
}

static void page_clear(struct listing_page *page)
{
	free(page->text);
	free(page->entries);
	*page = (struct listing_page){ .next = page->next, .gap_err = page->gap_err };
}

/* Replaces a page with the next. Inodes are visited in their own order, which is the order on the disk. */
static int page_turn(struct mover *mover, struct batch *here, enum end end, struct listing_page *page)
{
	struct request request = {
		.op = DO_LIST, .end = end, .flags = end == TARGET ? WITH_TEMPS_ONLY : 0, .offset = page->next
	};
	struct list_entry entry;
	struct worker_channel *channel;
	int err = channel_get(mover, false, &channel);

	page_clear(page);
	if (err)
		return err;
	err = dispatch(mover, here, &request, channel);
	if (!err)
		page->text = memcpy(xmalloc(request.data_out + 1), channel_memory(channel)->buffer, request.data_out);
	channel_put(channel);
	if (err)
		return err;
	if (request.has_gaps)
		page->gap_err = mover_blames_loss(mover) ? -E_LOST : -EIO;
	page->next = request.next;
	page->entries = xmalloc((request.data_out / sizeof(entry.ino) + 1) * sizeof(entry));
	for (const char *at = page->text; listed_next(&at, page->text + request.data_out, &entry);)
		page->entries[page->count++] = entry;
	qsort(page->entries, page->count, sizeof(entry), by_ino);
	return 0;
}

static void note_leftover(struct tree_walk *walk, const struct batch *here, const char *name)
{
	struct leftover found = { 0 };
	struct batch *own;
	uint32_t tag;

	if (!temp_name_parse(name, &tag, &found.name_hash))
		return;
	if (tag != transfer_tag(here->dir[TARGET].in_mount)) {
		if (!(walk->nr_foreign & (walk->nr_foreign + 1)))
			walk->foreign = xrealloc(walk->foreign, 2 * (walk->nr_foreign + 1) * sizeof(found));
		memcpy(found.name, name, strlen(name));
		walk->foreign[walk->nr_foreign++] = found;
	} else if (!walk->named_dir) {
		/* No other transfer of this job is at work here. What this one does not resume goes at its end. */
		own = batch_like(here);
		batch_add_named(own, name, name);
		spool_put(&walk->mover->leftovers, own);
	}
}

/* The directory of a named file may be huge, and busy with other transfers; only its start is looked at. */
static void find_leftovers(struct tree_walk *walk, struct batch *here)
{
	struct listing_page page = { 0 };

	walk->nr_foreign = 0;
	if (walk->mover->options.dry_run || (here->flags & BATCH_FRESH))
		return;
	while (!page_turn(walk->mover, here, TARGET, &page)) {
		for (size_t i = 0; i < page.count; i++)
			note_leftover(walk, here, page.entries[i].name);
		if (!page.next || walk->named_dir || walk->mover->stop)
			break;
	}
	page_clear(&page);
	if (walk->nr_foreign)
		qsort(walk->foreign, walk->nr_foreign, sizeof(*walk->foreign), by_name_hash);
}

/* Another job may be at work in the directory, so its files go only if they stand for names that this one writes. */
static void clear_foreign(struct tree_walk *walk, const struct batch *batch)
{
	struct batch *doomed = batch_like(batch);

	batch_for_each(item, batch) {
		const struct leftover key = { .name_hash = path_hash(item->name[TARGET]) };
		const struct leftover *found =
			bsearch(&key, walk->foreign, walk->nr_foreign, sizeof(key), by_name_hash);

		if (found)
			batch_add_named(doomed, found->name, found->name);
	}
	dispatch_op(walk->mover, doomed, TARGET, DO_DISCARD, 0, NULL);
	batch_free(doomed);
}

static void send_task(struct walk_task *task)
{
	const struct tree_walk *walk = task->walk;
	const struct walk_req req = { walk->mover->id, walk->depth + !task->examines, walk->nr_above, task->examines };
	struct rpc call = { .req = &req, .in = walk->above, .in_len = walk->nr_above * sizeof(*walk->above) };

	batch_fail(task->batch, mover_call_with_batch(walk->mover, task->node, OP_WALK, &call, task->batch));
	drop_failed(walk->mover, task->batch, "reading");
	batch_free(task->batch);
}

static void run_task(void *arg)
{
	struct walk_task *task = arg;

	if (task->examines && task->node == job.self)
		examine(task->walk->mover, task->walk, task->batch);
	else
		send_task(task);
	free(task);
}

static void start_task(struct tree_walk *walk, struct batch *batch, uint32_t node, bool examines)
{
	struct mover *mover = walk->mover;
	struct walk_task *task = xmalloc(sizeof(*task));

	*task = (struct walk_task){ walk, batch, mover_living(mover, node), examines };
	wait_group_start_or_run(&walk->group, examines ? &mover->examiners : &mover->walkers, run_task, task);
}

static void start_examining(struct tree_walk *walk, struct batch *batch, uint32_t node)
{
	if (walk->nr_foreign)
		clear_foreign(walk, batch);
	start_task(walk, batch, node, true);
}

/* It is for the user to judge. On the mount it would be in the program's way, and --delete might take it. */
static bool is_left_aside(struct mover *mover, const struct batch *here, const char *name)
{
	struct batch *aside;

	if (here->dir[SOURCE].in_mount || !aside_name_is_hidden(name))
		return false;
	aside = batch_like(here);
	note_warning(mover, aside, batch_add_named(aside, name, name),
		     "is not staged in: it is the version that another job replaced while its command ran, and that "
		     "job has not finished its stage-out; if it has ended, rename this file or remove it");
	batch_free(aside);
	return true;
}

static uint32_t next_in_turn(void)
{
	static uint32_t turn;

	return (job.self + turn++) % job.nr_nodes;
}

static bool is_split(const struct folder *dir)
{
	return dir->in_mount && dir_is_split(dir->ino);
}

/* No node holds all names of a split directory, so none looks at all. A file on the mount is copied at its home. */
static uint32_t examiner_for(const struct batch *here, const struct list_entry *first)
{
	if (is_split(&here->dir[SOURCE]))
		return ino_node(first->ino);
	return is_split(&here->dir[TARGET]) ? next_in_turn() : job.self;
}

static void examine_page(struct tree_walk *walk, const struct batch *here, struct listing_page *page)
{
	const struct folder *source = &here->dir[SOURCE];
	const bool by_home = is_split(source);

	for (size_t i = 0; i < page->count && !walk->mover->stop;) {
		const struct list_entry *first = &page->entries[i];
		struct batch *batch = batch_like(here);

		for (; i < page->count && batch->count < BATCH_MOST_ITEMS; i++) {
			const char *name = page->entries[i].name;

			if (by_home && ino_node(page->entries[i].ino) != ino_node(first->ino))
				break;
			/* A lost shard's listing may still have been under its lease. */
			if (by_home && mover_knows_lost(walk->mover, entry_node(source->ino, entry_hash(name))))
				page->gap_err = -E_LOST;
			else if (!is_left_aside(walk->mover, here, name))
				batch_add_named(batch, name, name);
		}
		if (batch->count)
			start_examining(walk, batch, examiner_for(here, first));
		else
			batch_free(batch);
	}
}

/* A number that all nodes which meet the directory agree on. */
static uint64_t dir_identity(const struct batch *batch, const struct stamp *stamp)
{
	if (batch->dir[SOURCE].in_mount)
		return stamp->ino;
	if (!batch->dir[TARGET].in_mount)
		return table_hash(stamp->dev, stamp->ino);
	return table_hash(stamp->ino, table_hash(stamp->mtime_ns, stamp->ctime_ns));
}

static int check_depth(const struct tree_walk *walk, const struct batch *batch)
{
	const struct item *item = &batch->items[0];

	for (size_t i = 0; i < walk->nr_above; i++)
		if (walk->above[i] == dir_identity(batch, &item->stamp[SOURCE]))
			return -ELOOP;
	for (int end = SOURCE; end <= TARGET; end++)
		if (strlen(batch->dir[end].path) + 1 + strlen(item->name[end]) > PATH_MOST_BYTES)
			return -E_TOO_DEEP;
	return walk->depth > PATH_MOST_DEPTH ? -E_TOO_DEEP : 0;
}

/* A batch in the directory that the parent's only item is. Its own item is that directory. */
static struct batch *batch_below(const struct batch *parent)
{
	const struct item *item = &parent->items[0];
	struct folder dir[2];
	struct batch *here;

	for (int end = SOURCE; end <= TARGET; end++)
		dir[end] = (struct folder){ path_join(parent->dir[end].path, item->name[end]),
					    parent->dir[end].in_mount && S_ISDIR(item->stamp[end].mode)
						    ? item->stamp[end].ino
						    : 0,
					    parent->dir[end].in_mount };
	here = batch_new(&dir[SOURCE], &dir[TARGET]);
	free(dir[SOURCE].path);
	free(dir[TARGET].path);
	here->top_len = parent->flags & BATCH_TOP ? strlen(here->dir[TARGET].path) : parent->top_len;
	here->flags = parent->flags & (BATCH_FOLLOWED | BATCH_SALVAGED | BATCH_UNFILTERED | BATCH_OWN_ACLS);
	if (here->dir[SOURCE].in_mount && item->stamp[SOURCE].marks & MARK_ACL)
		here->flags |= BATCH_OWN_ACLS;
	memcpy(batch_add_named(here, ".", ".")->stamp, item->stamp, sizeof(item->stamp));
	here->items[0].old = item->stamp[TARGET];
	return here;
}

static void make_target(struct mover *mover, struct batch *parent)
{
	struct item *item = &parent->items[0];

	if (!mover->options.dry_run && !mover->options.sweep) {
		item->flags |= keep_flags_for_dir(&mover->options);
		dispatch_op(mover, parent, TARGET, DO_MAKE_DIR, 0, NULL);
		keep_tell(mover, parent, item);
		return;
	}
	if (!(parent->flags & BATCH_FRESH) && dispatch_op(mover, parent, TARGET, DO_STAT, 0, NULL) == -ENOENT)
		item->err = 0;
	if (!item->stamp[TARGET].mode || S_ISLNK(item->stamp[TARGET].mode))
		item->flags |= ITEM_CREATED;
	else if (!item->err && !S_ISDIR(item->stamp[TARGET].mode))
		item->err = -ENOTDIR;
}

static void remember_above(struct tree_walk *walk, const struct batch *here)
{
	if (!walk->mover->options.dereference)
		return;
	walk->above[walk->nr_above++] = dir_identity(here, &here->items[0].stamp[SOURCE]);
	/* A link may have led to a tree that holds the target. */
	if (!here->dir[SOURCE].in_mount && !here->dir[TARGET].in_mount)
		walk->above[walk->nr_above++] = dir_identity(here, &here->items[0].stamp[TARGET]);
}

static int walk_pages(struct tree_walk *walk, struct batch *here, struct listing_page *page)
{
	int err = 0;

	remember_above(walk, here);
	find_leftovers(walk, here);
	do
		examine_page(walk, here, page);
	while (page->next && !walk->mover->stop && !(err = page_turn(walk->mover, here, SOURCE, page)));
	if (err || page->gap_err != -E_LOST || here->dir[TARGET].in_mount)
		return err ? err : page->gap_err;
	if (!walk->mover->stop && !walk->mover->options.sweep)
		note_lost_names(walk->mover, here);
	return 0;
}

/* The source is listed first, so that one which cannot be read leaves no empty directory behind. */
static const char *walk_dir(struct tree_walk *walk, struct batch *parent)
{
	struct mover *mover = walk->mover;
	struct item *item = &parent->items[0];
	struct batch *here = batch_below(parent);
	struct listing_page page = { 0 };
	const char *step = "reading";

	item->err = page_turn(mover, here, SOURCE, &page);
	batch_free(here);
	if (!item->err) {
		step = "making the directory";
		make_target(mover, parent);
	} else if (item->err == -E_OURS) {
		note_warning(mover, parent, item, "is one of this job's stores: skipped");
		mover->counts[COUNT_SKIPPED]++;
		item->err = -E_DONE_WITH;
	}
	if (!item->err && !(mover->options.sweep && (item->flags & ITEM_CREATED))) {
		here = batch_below(parent);
		here->flags |= item->flags & ITEM_CREATED ? BATCH_FRESH : 0;
		if (!mover->options.dry_run && !mover->options.sweep)
			begin_dir(mover, here);
		step = "reading";
		item->err = walk_pages(walk, here, &page);
		mover->counts[COUNT_DIRECTORIES]++;
		if (mover->options.dry_run || mover->options.sweep)
			here->count = 0;
		spool_put(&mover->dirs, here);
	}
	page_clear(&page);
	return step;
}

static void walk_first(struct tree_walk *walk, struct batch *parent)
{
	parent->count = 1;
	parent->items[0].err = walk->mover->stop ? -ECANCELED : check_depth(walk, parent);
	drop_failed(walk->mover, parent, parent->items[0].err ? "reading" : walk_dir(walk, parent));
	batch_free(parent);
}

static int run_walk(struct mover *mover, struct batch *batch, struct rpc *call)
{
	const struct walk_req *req = call->req;
	struct tree_walk *walk = walk_begin(mover);

	walk->depth = req->depth;
	walk->nr_above = req->nr_above;
	walk->above = xcalloc(walk->nr_above + 2, sizeof(*walk->above));
	memcpy(walk->above, call->in, walk->nr_above * sizeof(*walk->above));
	if (req->examines)
		examine(mover, walk, batch);
	else
		walk_first(walk, batch);
	walk_end(walk);
	return 0;
}

static int serve_walk(struct rpc *call)
{
	const struct walk_req *req = call->req;

	return mover_serve_batch(call, req->pass, MIN(req->nr_above, call->in_len) * sizeof(uint64_t), run_walk);
}

/* A directory on the mount is walked at its home; a new one gets the next node for its home. */
static uint32_t walker_for(const struct mover *mover, const struct batch *batch)
{
	const struct stamp *mount = &batch->items[0].stamp[batch_mount_end(batch)];

	if (!batch->dir[batch_mount_end(batch)].in_mount)
		return job.self;
	if (S_ISDIR(mount->mode))
		return MIN(ino_node(mount->ino), job.nr_nodes - 1);
	if (mover->options.place == PLACE_NODE)
		return mover->options.place_number;
	return next_in_turn();
}

void walk_into(struct tree_walk *walk, const struct batch *batch, const struct item *item)
{
	struct batch *parent = batch_of(batch, item);

	start_task(walk, parent, walker_for(walk->mover, parent), false);
}

struct tree_walk *walk_begin(struct mover *mover)
{
	struct tree_walk *walk = xcalloc(1, sizeof(*walk));

	walk->mover = mover;
	return walk;
}

void walk_named(struct tree_walk *walk, struct batch *batch)
{
	/* A directory has no temporary name. Its stamp is there if the caller has looked. */
	if (batch->count == 1 && S_ISDIR(batch->items[0].stamp[SOURCE].mode)) {
		start_task(walk, batch, job.self, true);
		return;
	}
	if (!walk->named_dir || strcmp(walk->named_dir, batch->dir[TARGET].path) != 0) {
		free(walk->named_dir);
		walk->named_dir = xstrdup(batch->dir[TARGET].path);
		find_leftovers(walk, batch);
	}
	start_examining(walk, batch, job.self);
}

void walk_end(struct tree_walk *walk)
{
	wait_group_wait(&walk->group);
	free(walk->above);
	free(walk->foreign);
	free(walk->named_dir);
	free(walk);
}

void walk_init(void)
{
	staging_serve(OP_WALK, serve_walk);
}
