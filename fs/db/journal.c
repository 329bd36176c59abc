#include "fs/db/journal.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/cluster/job.h"
#include "fs/loop/loop.h"
#include "fs/loop/shortage.h"

#define LEAST_GROWTH_BYTES (2 * MIB)
/* So much is copied between two yields. */
#define COPY_BYTES (128 * KIB)
#define MAX_KEY_BYTES 511
/* Failed attempts to write a new file take at most 1 / RETRY_SHARE of the time. */
#define RETRY_SHARE 10

struct journal_file {
	int fd;
	int err; /* a batch is missing, so no more can follow */
	uint64_t bytes, flushed_bytes, last_sum;
};

/* A struct journal_batch and its entries. */
struct journal_buffer {
	char *data;
	size_t len, room;
};

static struct {
	struct journal_file current, next; /* `next` is being filled, and gets the changes too */
	struct journal_buffer change;
	uint64_t most_bytes;
	int64_t retry_ns;
	bool is_renewing, is_removed;
	struct mutex renewal;
	struct group_commit syncs;
} journal = { .current = { .fd = -1, .err = -ENOENT }, .next = { .fd = -1, .err = -ENOENT } };

static int last_error(void)
{
	return errno == EDQUOT || errno == EFBIG ? -ENOSPC : -errno;
}

static void add_bytes(struct journal_buffer *batch, const void *data, size_t len)
{
	if (batch->len + len > batch->room) {
		batch->room = 2 * (batch->len + len);
		batch->data = xrealloc(batch->data, batch->room);
	}
	if (len)
		memcpy(batch->data + batch->len, data, len);
	batch->len += len;
}

static void add_entry(struct journal_buffer *batch, enum journal_verb verb, enum db_table table, struct db_bytes key,
		      struct db_bytes value)
{
	const struct journal_entry entry = { verb, table, (uint16_t)key.len, (uint32_t)value.len };

	if (!batch->len)
		add_bytes(batch, &(struct journal_batch){ 0 }, sizeof(struct journal_batch));
	add_bytes(batch, &entry, sizeof(entry));
	add_bytes(batch, key.data, key.len);
	add_bytes(batch, value.data, value.len);
}

/* Under the node lock, like the commit itself: both only go to the page cache. */
static void append(struct journal_file *file, const struct journal_buffer *batch)
{
	struct journal_batch head = { .bytes = batch->len - sizeof(head) };

	if (file->err || !batch->len)
		return;
	file->last_sum = head.sum = journal_sum(file->last_sum, batch->data + sizeof(head), head.bytes);
	memcpy(batch->data, &head, sizeof(head));
	errno = ENOSPC;
	if (pwrite(file->fd, batch->data, batch->len, (off_t)file->bytes) == (ssize_t)batch->len)
		file->bytes += batch->len;
	else
		file->err = last_error();
}

/* After a failed flush the kernel takes the pages for clean, so the file is of no more use. */
static int flush(struct journal_file *file)
{
	const uint64_t bytes = file->bytes;
	int fd = file->fd, err;

	if (file->err || file->flushed_bytes == bytes)
		return file->err;
	blocking_begin(BLOCKING_LONG);
	err = fdatasync(fd) ? last_error() : 0;
	blocking_end();
	file->flushed_bytes = bytes;
	file->err = file->err ? file->err : err;
	return err;
}

/* A record that changes meanwhile is appended again, so the copy need not be of one moment. */
static int copy_table(enum db_table table, struct journal_buffer *batch)
{
	char last[MAX_KEY_BYTES];
	struct db_bytes from = { last, 0 }, key, value;
	int err = 0;

	for (; !err && !journal.next.err; fiber_yield()) {
		for (err = db_seek(table, from, &key, &value); !err && batch->len < COPY_BYTES;
		     err = db_next(table, &key, &value))
			add_entry(batch, JOURNAL_PUT, table, key, value);
		if (!err)
			memcpy(last, key.data, from.len = MIN(key.len, sizeof(last)));
		append(&journal.next, batch);
		batch->len = 0;
	}
	return unless_absent(err);
}

static int fill_next(void)
{
	struct journal_buffer batch = { 0 };
	int err = 0;

	for (enum db_table table = 0; table <= JOURNAL_LAST_TABLE && !err; table++)
		err = copy_table(table, &batch);
	add_entry(&batch, JOURNAL_COPIED, 0, (struct db_bytes){ 0 }, (struct db_bytes){ 0 });
	append(&journal.next, &batch);
	free(batch.data);
	return err ? err : flush(&journal.next);
}

/* Returns a descriptor, or -errno. */
static int open_with_room(int dir_fd, const char *name, int flags)
{
	int fd;

	do {
		blocking_begin(BLOCKING_LONG);
		fd = openat(dir_fd, name, flags | O_CLOEXEC, 0600);
		fd = fd < 0 ? last_error() : fd;
		blocking_end();
	} while (descriptors_make_room(fd));
	return descriptors_ran_out(fd) ? -EIO : fd;
}

static int create_next(int dir_fd)
{
	int fd;

	blocking_begin(BLOCKING_LONG);
	unlinkat(dir_fd, JOURNAL_FILE ".new", 0);
	blocking_end();
	fd = open_with_room(dir_fd, JOURNAL_FILE ".new", O_WRONLY | O_CREAT | O_EXCL);
	journal.next = (struct journal_file){ .fd = MAX(fd, -1), .err = MIN(fd, 0) };
	return journal.next.err;
}

static void close_file(struct journal_file file)
{
	blocking_begin(BLOCKING_LONG);
	if (file.fd >= 0)
		close(file.fd);
	blocking_end();
}

static int install_next(int dir_fd)
{
	const struct journal_file old = journal.current;
	const int fd = journal.next.fd;
	const uint64_t most_bytes = journal.next.bytes + MAX(journal.next.bytes, LEAST_GROWTH_BYTES);
	int err;

	if (renameat(dir_fd, JOURNAL_FILE ".new", dir_fd, JOURNAL_FILE))
		return last_error();
	journal.current = journal.next;
	journal.next = (struct journal_file){ .fd = -1, .err = -ENOENT };
	journal.most_bytes = most_bytes;
	close_file(old);
	blocking_begin(BLOCKING_LONG);
	err = fsync(dir_fd) ? last_error() : 0;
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
	int dir_fd = open_with_room(AT_FDCWD, job.store_path, O_RDONLY | O_DIRECTORY), err = MIN(dir_fd, 0);

	err = err ? err : create_next(dir_fd);
	err = err ? err : fill_next();
	err = err ? err : install_next(dir_fd);
	if (err) {
		journal.next.err = err;
		unlinkat(dir_fd, JOURNAL_FILE ".new", 0);
		close_file(journal.next);
		journal.next.fd = -1;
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
		add_entry(&journal.change, value ? JOURNAL_PUT : JOURNAL_DELETE, table, key,
			  value ? *value : (struct db_bytes){ 0 });
}

static void on_end(bool committed)
{
	if (committed) {
		append(&journal.current, &journal.change);
		append(&journal.next, &journal.change);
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
		err = flush(&journal.current);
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
	static const struct db_observer observer = { on_change, on_end };

	db_observer = &observer;
	return fiber_each(2, 2, flush_one, arg);
}

int journal_sync(void)
{
	return group_commit_join(&journal.syncs, sync_once, NULL);
}

int journal_sync_if_begun(void)
{
	return db_observer ? journal_sync() : 0;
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
