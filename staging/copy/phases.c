/* The end of a transfer on one node. The leader starts each phase on all nodes once all have ended the one before. */
#include <string.h>
#include <sys/stat.h>

#include "fs/node/store.h"
#include "staging/copy/displaced.h"
#include "staging/copy/engine.h"
#include "staging/copy/inode_scan.h"
#include "staging/copy/sync_state.h"

#define WIDTH 8
#define MOST_TICKETS 16

const struct replicator *replicator;

struct drain {
	struct mover *mover;
	struct spool *spool;
	void (*fn)(struct mover *mover, struct batch *batch);
};

static int drain_some(void *arg, size_t unused)
{
	struct drain *drain = arg;
	struct batch *batch;

	(void)unused;
	while ((batch = spool_take(drain->spool)))
		drain->fn(drain->mover, batch);
	return 0;
}

static int drain(struct mover *mover, struct spool *spool, void (*fn)(struct mover *mover, struct batch *batch))
{
	if (spool->nr_pages)
		fiber_each(WIDTH, WIDTH, drain_some, &(struct drain){ mover, spool, fn });
	return spool->err;
}

static void abandon(struct mover *mover, struct batch *batch)
{
	batch_fail(batch, mover->stop ? -ECANCELED : -E_DONE_WITH);
	drop_failed(mover, batch, "");
	batch_free(batch);
}

static void discard(struct mover *mover, struct batch *batch)
{
	dispatch_op(mover, batch, TARGET, DO_DISCARD, 0, NULL);
	batch_free(batch);
}

struct dirs_pass {
	struct mover *mover;
	uint64_t level, next_level;
	struct spool later;
	struct batch *to_flush[MOST_TICKETS]; /* one directory for each ticket */
	size_t nr_to_flush;
};

static void flush_dirs(struct mover *mover, struct batch *batch)
{
	batch_fail(batch, dispatch_op(mover, batch, TARGET, DO_FLUSH, 0, NULL));
	drop_failed(mover, batch, "flushing");
	batch_free(batch);
}

static void flush_later(struct dirs_pass *pass, struct batch *batch)
{
	bool needed = batch->ticket && batch->count && !batch->dir[TARGET].in_mount;

	for (size_t i = 0; i < pass->nr_to_flush; i++)
		needed &= pass->to_flush[i]->ticket != batch->ticket;
	if (!needed)
		batch_free(batch);
	else if (pass->nr_to_flush < MOST_TICKETS)
		pass->to_flush[pass->nr_to_flush++] = batch;
	else
		flush_dirs(pass->mover, batch);
}

static bool has_chosen_permissions(const struct batch *dir)
{
	return dir->dir[SOURCE].in_mount && dir->items[0].stamp[SOURCE].marks & MARKS_CHOSEN;
}

static bool takes_no_attrs(const struct mover *mover, const struct batch *dir)
{
	return mover->options.unsaved_only && !dir->dir[SOURCE].path[1];
}

/* What the job has chosen for a directory is passed on once, so that it does not undo a later choice at the target. */
static bool has_news_for_existing(struct batch *dir)
{
	struct item *item = &dir->items[0];
	struct copy_record record;

	if (sync_state_get_copies(dir, &record))
		return has_chosen_permissions(dir);
	if (sync_state_is_supplanted(dir, item, &record)) {
		item->flags |= ITEM_SUPPLANTS;
		return true;
	}
	if (!has_chosen_permissions(dir))
		return false;
	item->synced_permissions = sync_state_permissions(&record, &item->old);
	return item->synced_permissions != stamp_permissions(&item->stamp[SOURCE]);
}

static bool has_acls_for_new(const struct batch *dir)
{
	return dir->flags & BATCH_OWN_ACLS && !(dir->items[0].stamp[SOURCE].marks & MARK_MADE);
}

void begin_dir(struct mover *mover, struct batch *dir)
{
	struct item *item = &dir->items[0];
	struct batch *open;

	if (!dir->dir[SOURCE].in_mount || takes_no_attrs(mover, dir) ||
	    !(dir->flags & BATCH_FRESH ? has_acls_for_new(dir) : has_news_for_existing(dir)))
		return;
	open = batch_of(dir, item);
	open->items[0].stamp[SOURCE].mode |= S_IRWXU;
	open->items[0].old.mode |= S_IRWXU;
	open->items[0].synced_permissions = 0;
	/* finish_dir() does the same again, and reports a failure. */
	copy_attrs(mover, open, 0);
	batch_free(open);
}

static void finish_dir(struct mover *mover, struct batch *dir)
{
	if (takes_no_attrs(mover, dir))
		return;
	copy_attrs(mover, dir, mover_flush_policy(mover, 1));
	/* A stage-in passes on nothing that the job has chosen. */
	if (!dir->items[0].err && (dir->dir[SOURCE].in_mount ||
				   (dir->dir[TARGET].in_mount && !(dir->items[0].stamp[TARGET].marks & MARKS_CHOSEN))))
		sync_state_put_copies(dir);
}

static int finish_some_dirs(void *arg, size_t unused)
{
	struct dirs_pass *pass = arg;
	struct mover *mover = pass->mover;
	struct batch *batch;

	(void)unused;
	while (!mover->stop && (batch = spool_take(&mover->dirs))) {
		const bool closed = !(batch->items[0].stamp[SOURCE].mode & S_IXUSR);
		const uint64_t level = strlen(batch->dir[TARGET].path);

		if (closed && level != pass->level) {
			pass->next_level = MAX(pass->next_level, level);
			spool_put(&pass->later, batch);
			continue;
		}
		finish_dir(mover, batch);
		/* The source has gone since it was listed, and every file that this cost has been named. */
		if (batch->items[0].err == -ESTALE)
			batch->items[0].err = -E_DONE_WITH;
		drop_failed(mover, batch, "setting attributes");
		flush_later(pass, batch);
	}
	return 0;
}

/*
 * Sets directories' modes and times, now that nothing more changes in them. One that shuts its owner out must come
 * after all below it, on whichever node: of those, this does the ones whose path is `level` bytes long, and returns the
 * length of the longest that is left, or 0.
 */
static int finish_dirs(struct mover *mover, uint64_t level)
{
	struct dirs_pass pass = { .mover = mover, .level = level };
	struct batch *batch;
	int err = drain(mover, &mover->leftovers, discard);

	if (mover->dirs.nr_pages)
		fiber_each(WIDTH, WIDTH, finish_some_dirs, &pass);
	for (size_t i = 0; i < pass.nr_to_flush; i++)
		flush_dirs(mover, pass.to_flush[i]);
	while ((batch = spool_take(&pass.later)))
		spool_put(&mover->dirs, batch);
	err = err ? err : mover->dirs.err ? mover->dirs.err : pass.later.err;
	spool_clear(&pass.later);
	return err || mover->stop ? err : (int)pass.next_level;
}

static int run_phase(struct mover *mover, uint64_t phase, uint64_t level)
{
	switch (phase) {
	case PHASE_SETTLE:
		commit_wait(mover);
		return 0;
	case PHASE_COMMIT:
		commit_held(mover);
		return mover->held.err;
	case PHASE_ABANDON:
		return drain(mover, &mover->held, abandon);
	case PHASE_LINKS:
		/* Links come after the commit, on nodes that have joined since as well. */
		mover->commits.committed = true;
		return drain(mover, &mover->other_names, links_make);
	case PHASE_REMOVE:
		return drain(mover, &mover->removals, remove_sources);
	case PHASE_DIRS:
		return finish_dirs(mover, level);
	default:
		mover_end(mover);
		return 0;
	}
}

static int serve_phase(struct rpc *call)
{
	const struct phase_req *req = call->req;
	struct mover *mover = mover_find(req->pass);
	int result, err;

	/* The mover has left early, and what it had not reported is lost. */
	if (!mover)
		return -ECONNRESET;
	/* A call that comes again must neither repeat the work, nor return before its end. */
	mutex_lock(&mover->in_phase);
	if (req->serial > mover->phase_serial) {
		mover->phase_serial = req->serial;
		mover->phase_result = run_phase(mover, req->phase, req->level);
	}
	result = mover->phase_result;
	mutex_unlock(&mover->in_phase);
	err = mover_report(mover);
	mover_put(mover);
	return err ? err : result;
}

static int serve_sync(struct rpc *call)
{
	/* As a positive number, so that a failing disk is not taken for a silent node. */
	(void)call;
	return -store_sync();
}

void engine_init(void)
{
	staging_define_ops();
	movers_init();
	join_init();
	dispatch_init();
	sync_state_init();
	displaced_init();
	walk_init();
	place_init();
	piece_init();
	links_init();
	inode_scan_init();
	staging_serve(OP_PHASE, serve_phase);
	staging_serve(OP_SYNC_STORE, serve_sync);
}
