#include "fs/db/journal.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "fs/cluster/job.h"
#include "fs/db/dbmap.h"
#include "fs/loop/loop.h"

/* Failed attempts to write a new file take at most 1 / RETRY_SHARE of the time. */
#define RETRY_SHARE 10

static struct {
	struct journal_file current, next; /* `next` is being filled, and gets the changes too */
	struct journal_buffer change;
	uint64_t most_bytes;
	int64_t retry_ns;
	bool is_begun, is_renewing, is_removed;
	struct mutex renewal;
	struct group_commit syncs;
} journal = { .current = NO_JOURNAL_FILE, .next = NO_JOURNAL_FILE };

static int fill_next(void)
{
	struct journal_copy copy = { .last_table = JOURNAL_LAST_TABLE };
	struct journal_buffer batch = { 0 };
	int more = 1;

	for (; more > 0 && !journal.next.err; fiber_yield()) {
		batch.len = 0;
		more = journal_add_records(&batch, &copy);
		journal_file_append(&journal.next, batch.data, batch.len);
	}
	free(batch.data);
	return more < 0 ? more : journal_file_flush(&journal.next);
}

static int install_next(int dir_fd)
{
	struct journal_file old = journal.current;
	const int fd = journal.next.fd;
	const uint64_t most_bytes = journal_most_bytes(journal.next.bytes);
	int err;

	if (renameat(dir_fd, JOURNAL_NEXT_FILE, dir_fd, JOURNAL_FILE))
		return dbmap_error();
	journal.current = journal.next;
	journal.next = (struct journal_file)NO_JOURNAL_FILE;
	journal.most_bytes = most_bytes;
	journal_file_close(&old);
	blocking_begin(BLOCKING_LONG);
	err = fsync(dir_fd) ? dbmap_error() : 0;
	/* So that fsync goes on working when someone fills the disk. */
	fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, (off_t)most_bytes);
	blocking_end();
	journal.current.err = journal.current.err ? journal.current.err : err;
	return err;
}

/* For the holder of the mutex. */
static int renew(void)
{
	const int64_t start_ns = monotonic_ns();
	int dir_fd = journal_open(AT_FDCWD, job.store_path, O_RDONLY | O_DIRECTORY), err = MIN(dir_fd, 0);

	err = err ? err : journal_file_create(&journal.next, dir_fd);
	err = err ? err : fill_next();
	err = err ? err : install_next(dir_fd);
	if (err) {
		unlinkat(dir_fd, JOURNAL_NEXT_FILE, 0);
		journal_file_close(&journal.next);
		journal.retry_ns = monotonic_ns() + MAX(NS_PER_S, RETRY_SHARE * (monotonic_ns() - start_ns));
	}
	if (dir_fd >= 0)
		close(dir_fd);
	return err;
}

static bool needs_renewal(void)
{
	return !journal.is_removed && (journal.current.err || journal.current.bytes > journal.most_bytes);
}

static void renew_in_background(void *arg)
{
	(void)arg;
	mutex_lock(&journal.renewal);
	if (needs_renewal())
		renew();
	mutex_unlock(&journal.renewal);
	journal.is_renewing = false;
}

static void on_change(enum db_table table, struct db_bytes key, const struct db_bytes *value)
{
	if (table <= JOURNAL_LAST_TABLE)
		journal_add_change(&journal.change, table, key, value);
}

static void on_end(bool committed)
{
	if (committed) {
		journal_file_append(&journal.current, journal.change.data, journal.change.len);
		journal_file_append(&journal.next, journal.change.data, journal.change.len);
	}
	journal.change.len = 0;
	if (journal.is_renewing || !needs_renewal() || monotonic_ns() < journal.retry_ns)
		return;
	journal.is_renewing = true;
	fiber_spawn(renew_in_background, NULL);
}

static int flush_or_renew(void)
{
	int err;

	mutex_lock(&journal.renewal);
	if (journal.is_removed)
		err = -EROFS;
	else if (!journal.current.err)
		err = journal_file_flush(&journal.current);
	else if ((err = renew()) == -ENOSPC && db_make_room(db_used_bytes()))
		err = renew();
	mutex_unlock(&journal.renewal);
	return err;
}

/* The database too, since a disk may lose its cache with nothing to show it, and since that finds a failing disk. */
static int flush_one(void *arg, size_t i)
{
	(void)arg;
	return i ? flush_or_renew() : db_sync();
}

static int sync_once(void *arg)
{
	static struct db_observer observer = { .changed = on_change, .ended = on_end };

	if (!journal.is_begun)
		db_observe(&observer);
	journal.is_begun = true;
	return fiber_each(2, 2, flush_one, arg);
}

int journal_sync(void)
{
	return group_commit_join(&journal.syncs, sync_once, NULL);
}

int journal_sync_if_begun(void)
{
	return journal.is_begun ? journal_sync() : 0;
}

bool journal_is_begun(void)
{
	return journal.is_begun;
}

void journal_remove(void)
{
	char *path = xasprintf("%s/" JOURNAL_FILE, job.store_path);

	mutex_lock(&journal.renewal);
	journal.is_removed = true;
	unlink(path);
	mutex_unlock(&journal.renewal);
	free(path);
}
