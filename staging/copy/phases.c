/* The end of a transfer on one node. The leader starts each phase on all nodes once all have ended the one before. */
#include <string.h>
#include <sys/stat.h>

#include "fs/node/store.h"
#include "staging/copy/census.h"
#include "staging/copy/engine.h"
#include "staging/copy/ledger.h"

#define WIDTH 8
#define MOST_TICKETS 16

const struct replicator *replicator;

struct drain {
	struct share *share;
	struct spool *spool;
	void (*fn)(struct share *share, struct batch *batch);
};

static int drain_some(void *arg, size_t unused)
{
	struct drain *drain = arg;
	struct batch *batch;

	(void)unused;
	while ((batch = spool_take(drain->spool)))
		drain->fn(drain->share, batch);
	return 0;
}

static int drain(struct share *share, struct spool *spool, void (*fn)(struct share *share, struct batch *batch))
{
	if (spool->nr_pages)
		fiber_each(WIDTH, WIDTH, drain_some, &(struct drain){ share, spool, fn });
	return spool->err;
}

static void abandon(struct share *share, struct batch *batch)
{
	batch_fail(batch, share->stop ? -ECANCELED : -E_DONE_WITH);
	drop_failed(share, batch, "");
	batch_free(batch);
}

static void discard(struct share *share, struct batch *batch)
{
	side_do(share, batch, TARGET, DO_DISCARD, 0, NULL);
	batch_free(batch);
}

struct dirs_pass {
	struct share *share;
	uint64_t level, next_level;
	struct spool later;
	struct batch *to_flush[MOST_TICKETS]; /* one directory for each ticket */
	size_t nr_to_flush;
};

static void flush_dirs(struct share *share, struct batch *batch)
{
	batch_fail(batch, side_do(share, batch, TARGET, DO_FLUSH, 0, NULL));
	drop_failed(share, batch, "flushing");
	batch_free(batch);
}

static void flush_later(struct dirs_pass *pass, struct batch *batch)
{
	bool needed = batch->ticket && batch->count && !batch->dir[TARGET].inside;

	for (size_t i = 0; i < pass->nr_to_flush; i++)
		needed &= pass->to_flush[i]->ticket != batch->ticket;
	if (!needed)
		batch_free(batch);
	else if (pass->nr_to_flush < MOST_TICKETS)
		pass->to_flush[pass->nr_to_flush++] = batch;
	else
		flush_dirs(pass->share, batch);
}

static bool has_chosen_permissions(const struct batch *dir)
{
	return dir->dir[SOURCE].inside && dir->items[0].stamp[SOURCE].marks & MARKS_CHOSEN;
}

static bool takes_no_attrs(const struct share *share, const struct batch *dir)
{
	return share->options.unsaved_only && !dir->dir[SOURCE].path[1];
}

/* What the job has chosen for a directory is passed on once, so that it does not undo a later choice at the target. */
void begin_dir(struct share *share, struct batch *dir)
{
	struct item *item = &dir->items[0];
	struct copy_record record;
	struct batch *open;

	if (!has_chosen_permissions(dir) || dir->flags & BATCH_FRESH || takes_no_attrs(share, dir))
		return;
	if (!ledger_get_copies(dir, &record))
		item->synced_permissions = ledger_synced_permissions(&record, &item->old);
	if (item->synced_permissions == stamp_permissions(&item->stamp[SOURCE]))
		return;
	open = batch_of(dir, item);
	open->items[0].stamp[SOURCE].mode |= S_IRWXU;
	open->items[0].old.mode |= S_IRWXU;
	open->items[0].synced_permissions = 0;
	/* finish_dir() does the same again, and reports a failure. */
	copy_attrs(share, open, 0);
	batch_free(open);
}

static void finish_dir(struct share *share, struct batch *dir)
{
	if (takes_no_attrs(share, dir))
		return;
	copy_attrs(share, dir, share_flush_policy(share, 1));
	if (has_chosen_permissions(dir) && !dir->items[0].err)
		ledger_put_copies(dir);
}

static int finish_some_dirs(void *arg, size_t unused)
{
	struct dirs_pass *pass = arg;
	struct share *share = pass->share;
	struct batch *batch;

	(void)unused;
	while (!share->stop && (batch = spool_take(&share->dirs))) {
		const bool closed = !(batch->items[0].stamp[SOURCE].mode & S_IXUSR);
		const uint64_t level = strlen(batch->dir[TARGET].path);

		if (closed && level != pass->level) {
			pass->next_level = MAX(pass->next_level, level);
			spool_put(&pass->later, batch);
			continue;
		}
		finish_dir(share, batch);
		/* The source has gone since it was listed, and every file that this cost has been named. */
		if (batch->items[0].err == -ESTALE)
			batch->items[0].err = -E_DONE_WITH;
		drop_failed(share, batch, "setting attributes");
		flush_later(pass, batch);
	}
	return 0;
}

/*
 * Sets directories' modes and times, now that nothing more changes in them. One that shuts its owner out must come
 * after all below it, on whichever node: of those, this does the ones whose path is `level` bytes long, and returns the
 * length of the longest that is left, or 0.
 */
static int finish_dirs(struct share *share, uint64_t level)
{
	struct dirs_pass pass = { .share = share, .level = level };
	struct batch *batch;
	int err = drain(share, &share->leftovers, discard);

	if (share->dirs.nr_pages)
		fiber_each(WIDTH, WIDTH, finish_some_dirs, &pass);
	for (size_t i = 0; i < pass.nr_to_flush; i++)
		flush_dirs(share, pass.to_flush[i]);
	while ((batch = spool_take(&pass.later)))
		spool_put(&share->dirs, batch);
	err = err ? err : share->dirs.err ? share->dirs.err : pass.later.err;
	spool_clear(&pass.later);
	return err || share->stop ? err : (int)pass.next_level;
}

static int run_phase(struct share *share, uint64_t phase, uint64_t argument)
{
	switch (phase) {
	case PHASE_SETTLE:
		land_settle(share);
		return 0;
	case PHASE_COMMIT:
		land_commit(share);
		return share->held.err;
	case PHASE_ABANDON:
		return drain(share, &share->held, abandon);
	case PHASE_LINKS:
		/* Links come after the commit, on nodes that have joined since as well. */
		share->landing.committed = true;
		return drain(share, &share->other_names, links_make);
	case PHASE_REMOVE:
		return drain(share, &share->removals, remove_sources);
	case PHASE_DIRS:
		return finish_dirs(share, argument);
	default:
		share_end(share);
		return 0;
	}
}

static int serve_phase(struct message *message)
{
	struct share *share = share_find(message->transfer);
	int result, err;

	/* The share has left early, and what it had not reported is lost. */
	if (!share)
		return -ECONNRESET;
	result = run_phase(share, message->args[0], message->args[1]);
	err = share_report(share);
	share_put(share);
	return err ? err : result;
}

static int serve_sync(struct message *message)
{
	/* As a positive number, so that a failing disk is not taken for a silent node. */
	(void)message;
	return -store_sync();
}

void engine_init(void)
{
	shares_init();
	sides_init();
	ledger_init();
	walk_init();
	place_init();
	piece_init();
	links_init();
	census_init();
	message_serve(MSG_PHASE, serve_phase);
	message_serve(MSG_SYNC, serve_sync);
}
