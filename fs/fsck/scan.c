#include "fs/fsck/scan.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "fs/db/fallback.h"
#include "fs/db/journal.h"
#include "fs/fsck/replay.h"
#include "fs/fsck/seal.h"

_Static_assert((int)JOURNAL_LAST_TABLE == (int)TABLE_STAGING, "the journal numbers its tables as we do");

struct scan {
	struct btree_file db;
	const char *path;
	const struct superblock *superblock;
	const struct scan_sink *sink;
	struct reason *why;
	size_t nr_faults;
	bool all_doubtful;
	bool found[TABLE_OTHER + 1];

	/* Of the table that is being read. */
	enum store_table table;
	bool doubtful, in_gap;
	uint64_t last_sound;
};

int store_open_file(int dir_fd, const char *name, int more_flags)
{
	const int flags = O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC | more_flags;
	int fd = openat(dir_fd, name, flags | O_NOATIME);

	if (fd < 0 && errno == EPERM)
		fd = openat(dir_fd, name, flags);
	return fd < 0 ? -errno : fd;
}

__attribute__((format(printf, 2, 3))) static void damaged(struct scan *scan, const char *format, ...)
{
	char what[200];
	va_list args;

	if (scan->nr_faults++)
		return;
	va_start(args, format);
	vsnprintf(what, sizeof(what), format, args);
	va_end(args);
	reason_set(scan->why, 0, "the store %s is damaged: its %s %s", scan->path,
		   scan->superblock->is_second ? JOURNAL_FILE : "database " DATABASE_FILE, what);
}

static void tell_gap(const struct scan *scan, enum store_table table, uint64_t first, uint64_t last)
{
	if (scan->sink->gap)
		scan->sink->gap(scan->sink->arg, table, first, last);
}

static void on_fault(void *arg, size_t page, const char *what)
{
	struct scan *scan = arg;

	damaged(scan, "has a page that %s (%zu)", what, page);
	scan->in_gap = true;
}

static void on_record(void *arg, struct db_bytes key, struct db_bytes value, bool doubtful)
{
	struct scan *scan = arg;
	struct record record;

	if (!record_parse(scan->superblock, scan->table, key, value, &record)) {
		damaged(scan, "has a malformed record among its %s", table_name(scan->table));
		scan->in_gap = true;
		return;
	}
	record.doubtful = doubtful || scan->doubtful;
	if (!record.doubtful) {
		if (scan->in_gap)
			tell_gap(scan, scan->table, scan->last_sound, record.first);
		scan->in_gap = false;
		scan->last_sound = record.first;
	}
	if (scan->sink->record)
		scan->sink->record(scan->sink->arg, &record);
}

static void on_table(void *arg, struct db_bytes name, struct db_bytes value, bool doubtful)
{
	struct scan *scan = arg;
	const struct db_visitor visitor = { on_record, on_fault, scan };
	size_t nr_faults = scan->nr_faults;
	struct db_tree tree;

	scan->table = table_named(name);
	if (value.len != sizeof(tree) || (scan->table != TABLE_OTHER && scan->found[scan->table])) {
		damaged(scan, "has a malformed list of tables");
		return;
	}
	memcpy(&tree, value.data, sizeof(tree));
	scan->found[scan->table] = true;
	scan->in_gap = scan->doubtful = doubtful || scan->all_doubtful;
	scan->last_sound = 0;
	if ((btree_walk(&scan->db, &tree, &visitor) != tree.entries || tree.flags) && scan->nr_faults == nr_faults) {
		damaged(scan, "has not as many %s as it has recorded", table_name(scan->table));
		scan->in_gap = true;
		scan->last_sound = 0;
	}
	if (scan->in_gap)
		tell_gap(scan, scan->table, scan->last_sound, UINT64_MAX);
}

/* Without a seal, a head that is damaged may have been the later one, so all that the other leads to is in doubt. */
static bool choose_head(struct scan *scan, int dir_fd)
{
	const struct db_head *newest = btree_newest(&scan->db);
	bool sound = btree_heads_agree(&scan->db), usable = seal_apply(dir_fd, &scan->db, &sound);

	if (!usable && newest) {
		btree_use(&scan->db, newest);
		scan->all_doubtful = !sound;
		usable = true;
	}
	if (scan->db.file_bytes < MAX(scan->db.head.map_bytes, 1))
		damaged(scan, "is cut short, to %llu bytes", (unsigned long long)scan->db.file_bytes);
	if (!sound)
		damaged(scan, "has its first pages overwritten");
	return usable;
}

static void walk_all(struct scan *scan)
{
	const struct db_visitor visitor = { on_table, on_fault, scan };

	btree_walk_tables(&scan->db, &visitor);
	btree_walk_free(&scan->db, &visitor);
}

/* While its disk fails, a daemon keeps the database elsewhere. */
static int open_current(struct scan *scan, int dir_fd)
{
	int fd = fallback_open(dir_fd, scan->superblock->job_id, scan->superblock->node);

	if (fd == -ESTALE)
		damaged(scan, "is out of date: its disk failed, and the later changes are lost");
	return fd >= 0 ? fd : store_open_file(dir_fd, DATABASE_FILE, 0);
}

bool store_disk_failed(int dir_fd, const struct superblock *superblock)
{
	int fd = superblock->disk || superblock->is_second
			 ? -ENOENT
			 : fallback_open(dir_fd, superblock->job_id, superblock->node);

	if (fd >= 0)
		close(fd);
	return fd != -ENOENT;
}

static void on_replayed(void *arg, enum db_table table, struct db_bytes key, struct db_bytes value)
{
	struct scan *scan = arg;

	if (table > JOURNAL_LAST_TABLE)
		return;
	scan->table = (enum store_table)table;
	on_record(scan, key, value, false);
	if (scan->in_gap)
		tell_gap(scan, scan->table, 0, UINT64_MAX);
	scan->in_gap = false;
}

static void read_database(struct scan *scan, int dir_fd)
{
	int fd = open_current(scan, dir_fd), err = fd < 0 ? fd : btree_open(&scan->db, fd);

	if (err == -ENOENT)
		damaged(scan, "is missing");
	else if (err)
		damaged(scan, "cannot be read: %s", strerror(-err));
	else if (choose_head(scan, dir_fd))
		walk_all(scan);
	for (enum store_table table = 0; table < TABLE_OTHER; table++) {
		if (!scan->found[table]) {
			damaged(scan, "has lost its %s", table_name(table));
			tell_gap(scan, table, 0, UINT64_MAX);
		}
	}
	btree_close(&scan->db);
	if (fd >= 0)
		close(fd);
}

/* A database that was in use when the page cache was lost may be any mix of its old and new pages. */
static bool may_be_torn(struct scan *scan, int dir_fd)
{
	struct scan trial = {
		.path = scan->path, .superblock = scan->superblock, .sink = &(struct scan_sink){ 0 }, .why = scan->why
	};
	int fallback = fallback_open(dir_fd, scan->superblock->job_id, scan->superblock->node);

	if (fallback >= 0)
		close(fallback);
	if (fallback == -ENOENT && superblock_is_unclean(scan->superblock))
		return true;
	read_database(&trial, dir_fd);
	scan->nr_faults = trial.nr_faults;
	return trial.nr_faults;
}

static bool replay_if_torn(struct scan *scan, int dir_fd)
{
	int fd = scan->superblock->stopped || !scan->sink->record ? -1 : store_open_file(dir_fd, JOURNAL_FILE, 0);
	bool replayed = fd >= 0 && may_be_torn(scan, dir_fd) && journal_replay(fd, on_replayed, scan);

	if (fd >= 0)
		close(fd);
	return replayed;
}

static void read_second(struct scan *scan, int dir_fd)
{
	if (journal_replay_second(dir_fd, on_replayed, scan))
		return;
	damaged(scan, "is missing, cut short or changed");
	for (enum store_table table = 0; table < TABLE_OTHER; table++)
		tell_gap(scan, table, 0, UINT64_MAX);
}

int store_scan(int dir_fd, const char *path, const struct superblock *superblock, const struct scan_sink *sink,
	       struct reason *why)
{
	struct scan scan = { .path = path, .superblock = superblock, .sink = sink, .why = why };

	if (superblock->is_second)
		read_second(&scan, dir_fd);
	else if (!replay_if_torn(&scan, dir_fd))
		read_database(&scan, dir_fd);
	return scan.nr_faults ? -EUCLEAN : 0;
}

int store_seal(int dir_fd, const struct superblock *superblock)
{
	struct reason why;
	struct scan scan = { .path = "", .superblock = superblock, .sink = &(struct scan_sink){ 0 }, .why = &why };
	int fd = store_open_file(dir_fd, DATABASE_FILE, 0), err = fd < 0 ? fd : btree_open(&scan.db, fd);

	if (!err && !btree_heads_agree(&scan.db))
		err = -EUCLEAN;
	if (!err) {
		btree_use(&scan.db, btree_newest(&scan.db));
		scan.db.sums = xcalloc(scan.db.nr_pages, sizeof(*scan.db.sums));
		scan.db.fills_sums = true;
		walk_all(&scan);
		err = scan.nr_faults ? -EUCLEAN : seal_write(dir_fd, &scan.db);
	}
	btree_close(&scan.db);
	if (fd >= 0)
		close(fd);
	return err;
}
