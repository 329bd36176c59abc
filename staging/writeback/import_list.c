/* Imports whole directories, and decides when that is better than a stat for each name. */
#include <stdlib.h>
#include <string.h>

#include "fs/meta/coherence/lease.h"
#include "staging/writeback/backing_io.h"
#include "staging/writeback/content.h"
#include "staging/writeback/import.h"
#include "staging/writeback/import_internal.h"
#include "staging/writeback/leftovers.h"
#include "staging/writeback/oplog.h"
#include "staging/writeback/watch.h"

#define GROUP_WIDTH 8
/*
 * A directory that has been changed so often is listed if it has few names for each change. That spares later creates a
 * stat each, and lets it split.
 */
#define BUSY_CHANGES 16
#define SMALL_NAMES_PER_CHANGE 4
/* So is one in which all nodes miss a name, which spares each of them a call. */
#define SMALL_NAMES 4096
#define LARGE_SLOTS 256

/* Some of a directory's names. */
struct name_page {
	uint64_t dir, next;
	char *text;
	const char **names;
	size_t count;
};

struct import_listing {
	struct table_link by_dir;
	unsigned int refs;
	struct mutex mutex;
};

static struct table listings;

static void page_free(struct name_page *page)
{
	free(page->text);
	free(page->names);
}

static void page_fill(struct name_page *page, const char *buffer, size_t len)
{
	const char *at = page->text = memcpy(xmalloc(len + 1), buffer, len);
	struct list_entry entry;

	page->names = xcalloc(len / (sizeof(entry.ino) + 1) + 1, sizeof(*page->names));
	while (listed_next(&at, page->text + len, &entry))
		page->names[page->count++] = entry.name;
}

static int list_path(struct name_page *page, const char *path, uint64_t cookie)
{
	struct request request = { .op = DO_LIST, .end = TARGET, .flags = WITH_TEMPS_TOO, .offset = cookie };
	struct batch *batch = backing_io_batch(path);
	struct worker_channel *channel;
	int err = backing_io_begin(&channel);

	if (!err) {
		err = backing_io_run(channel, batch, &request);
		if (!err)
			page_fill(page, backing_io_buffer(channel), request.data_out);
		for (size_t i = 0; i < page->count; i++)
			leftovers_note(path, page->names[i]);
		page->next = err ? 0 : request.next;
		backing_io_end(channel);
	}
	batch_free(batch);
	if (err == -ENOENT || err == -ENOTDIR)
		return flusher_root_is_there() ? 0 : -EIO;
	return err == -E_WORKER ? -EIO : err;
}

/* A directory that someone else has removed is empty. */
static int page_read(uint64_t dir, uint64_t cookie, struct name_page *page)
{
	for (;;) {
		uint64_t clock;
		char *path;
		int err = import_settled_path(dir, &path, &clock);

		*page = (struct name_page){ .dir = dir };
		if (!path)
			return err;
		err = list_path(page, path, cookie);
		free(path);
		if (clock == oplog_move_clock())
			return err;
		page_free(page);
	}
}

int import_each_name(uint64_t dir, void (*take)(void *arg, const char *name), void *arg)
{
	uint64_t cookie = 0;
	int err;

	do {
		struct name_page page;

		err = page_read(dir, cookie, &page);
		for (size_t i = 0; !err && i < page.count; i++)
			take(arg, page.names[i]);
		cookie = page.next;
		page_free(&page);
	} while (!err && cookie);
	return err;
}

static int import_part(void *arg, size_t i)
{
	const struct name_page *page = arg;

	return import_group(page->dir, page->names + i * GROUP_MOST, MIN(GROUP_MOST, page->count - i * GROUP_MOST));
}

static int mark_listed(uint64_t dir)
{
	struct revision revision = { 0 };
	struct inode inode;
	int err = inode_begin(dir, &inode, DB_FREES);

	if (err)
		return err == -ESTALE ? 0 : err;
	revision_get(dir, 0, &revision);
	inode.flags &= ~INODE_UNLISTED;
	if (inode.attr.nlink)
		inode.attr.nlink -= revision.unseen_subdirs;
	inode_put(&inode);
	err = db_commit();
	if (revision.unseen_subdirs)
		lease_unbar(lease_bar_attr(dir, NO_NODE));
	return err;
}

/* Leaves a directory unlisted that has more than `most` names, unless that is 0. */
static int list_locked(uint64_t dir, uint64_t most)
{
	const uint64_t misreads = db_misreads();
	uint64_t cookie = 0, nr_names = 0;
	int err;

	do {
		struct name_page page;

		err = page_read(dir, cookie, &page);
		nr_names += page.count;
		if (!err && most && nr_names > most)
			err = -E2BIG;
		if (!err)
			err = fiber_each(howmany(page.count, GROUP_MOST), GROUP_WIDTH, import_part, &page);
		cookie = page.next;
		page_free(&page);
	} while (!err && cookie);
	err = unless_misread(misreads, err);
	if (!err)
		watch_note_listed(dir);
	return err ? err : mark_listed(dir);
}

static int list(uint64_t dir, uint64_t most)
{
	struct import_listing *listing = table_find(&listings, dir, 0, struct import_listing, by_dir);
	int err;

	if (!listing) {
		listing = xcalloc(1, sizeof(*listing));
		table_insert(&listings, &listing->by_dir, dir, 0);
	}
	listing->refs++;
	mutex_lock(&listing->mutex);
	err = import_is_unlisted(dir) ? list_locked(dir, most) : 0;
	mutex_unlock(&listing->mutex);
	if (!--listing->refs) {
		table_remove(&listings, &listing->by_dir);
		free(listing);
	}
	return err;
}

/* Returns whether it is listed now. Each try takes four times as many changes as the last. */
static bool list_if_busy(uint64_t dir)
{
	struct revision revision;
	struct inode inode;

	if (inode_get(dir, &inode) || !revision_get(dir, 0, &revision) ||
	    inode.attr.version >> 2 * revision.listing_tries <= BUSY_CHANGES || db_begin(DB_FREES))
		return false;
	revision.listing_tries++;
	revision_put(&revision);
	return !db_commit() && !table_find(&listings, dir, 0, struct import_listing, by_dir) &&
	       !list(dir, inode.attr.version * SMALL_NAMES_PER_CHANGE);
}

bool import_if_small(uint64_t dir)
{
	static uint64_t unlistable[LARGE_SLOTS];
	uint64_t *slot = &unlistable[table_hash(dir, 0) % LARGE_SLOTS];

	if (*slot == dir || !import_is_unlisted(dir))
		return false;
	if (list(dir, SMALL_NAMES))
		*slot = dir;
	return *slot != dir;
}

int import_names(uint64_t dir, const char *name)
{
	const uint64_t misreads = db_misreads();
	int err;

	adoptions_settle(dir);
	if (!name)
		return unless_misread(misreads, list(dir, 0));
	if (watch_is_polled(dir, name))
		return 0;
	err = unless_misread(misreads, list_if_busy(dir) ? 0 : import_group(dir, &name, 1));
	if (!err)
		watch_note_missed(dir, name);
	return err;
}
