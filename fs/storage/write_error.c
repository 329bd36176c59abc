#include "fs/storage/write_error.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/cluster/job.h"
#include "fs/db/db.h"
#include "fs/storage/disk.h"

/* No write fails and leaves the cache in less time. */
#define CHECK_NS NS_PER_MS
#define KEY_TAG "flaw"

enum harm {
	HARM_UNFLUSHED, /* every read is right, but a power cut may change that */
	HARM_CACHED,	/* only what has stayed in the page cache is right */
	HARM_LOST, /* nothing is: it was tampered with, or anyone may have filled the cache since the last daemon */
};

/* A record of DB_SETTINGS. */
struct write_error_key {
	char tag[8];
	uint64_t ino, disk;
};

struct write_error_value {
	int32_t err;
	uint32_t harm;
};

struct write_error {
	struct table_link by_ino;
	struct write_error_value what;
};

static struct {
	struct table table;
	int unreported;
} errors;

static struct write_error *find(uint64_t ino, uint32_t disk)
{
	return table_find(&errors.table, ino, disk, struct write_error, by_ino);
}

static struct write_error *add(uint64_t ino, uint32_t disk, struct write_error_value what)
{
	struct write_error *write_error = xcalloc(1, sizeof(*write_error));

	write_error->what = what;
	table_insert(&errors.table, &write_error->by_ino, ino, disk);
	return write_error;
}

size_t write_error_count(void)
{
	return errors.table.count;
}

int write_error_load(void)
{
	struct write_error_key at = { .tag = KEY_TAG };
	struct db_bytes key, value;
	struct write_error_value what;
	int err = db_seek(DB_SETTINGS, DB_BYTES(at), &key, &value);

	for (; !err && key.len == sizeof(at) && !memcmp(key.data, at.tag, sizeof(at.tag)) && value.len == sizeof(what);
	     err = db_next(DB_SETTINGS, &key, &value)) {
		memcpy(&at, key.data, sizeof(at));
		memcpy(&what, value.data, sizeof(what));
		what.err = what.err < 0 ? what.err : -EIO;
		what.harm = what.harm == HARM_UNFLUSHED ? HARM_UNFLUSHED : HARM_LOST;
		if (at.disk < job.nr_disks)
			add(at.ino, (uint32_t)at.disk, what);
	}
	return unless_absent(err);
}

/* Returns whether that is news. */
static bool remember(const struct object *object, int err, enum harm harm)
{
	const struct write_error_key key = { KEY_TAG, object->ino, object->disk };
	struct write_error *write_error = find(object->ino, object->disk);

	if (write_error && write_error->what.harm >= harm)
		return false;
	write_error =
		write_error ? write_error : add(object->ino, object->disk, (struct write_error_value){ .err = err });
	write_error->what.harm = harm;
	if (harm != HARM_UNFLUSHED)
		local_client->revoke_grants(object->ino);
	/* What a stand-in finds is about the second copy, and its records would reach the node's own store. */
	if (!job.stands_in && !db_begin(DB_FREES)) {
		db_put(DB_SETTINGS, DB_BYTES(key), DB_BYTES(write_error->what));
		db_commit();
	}
	return true;
}

static void record(const struct object *object, int err, enum harm harm)
{
	if (!remember(object, err, harm))
		return;
	log_error("the disk of %s failed to write the data of inode %" PRIx64 ": %s", job.disk_paths[object->disk],
		  object->ino, strerror(-err));
	/* Reading ahead would fill the cache with stale pages. */
	posix_fadvise(object->fd, 0, 0, POSIX_FADV_RANDOM);
	disk_failed(object->disk, err);
}

void write_error_tampered(struct object *object, const char *how)
{
	char path[PATH_MAX];

	if (remember(object, -EIO, HARM_LOST) && disk_path(object->disk, object->ino, path, sizeof(path)))
		log_error("%s has been %s by someone else, so reading its data fails with EIO", path, how);
}

bool write_error_is_lost(const struct object *object)
{
	const struct write_error *write_error = find(object->ino, object->disk);

	return write_error && write_error->what.harm == HARM_LOST;
}

void write_error_clear(uint64_t ino, uint32_t disk)
{
	const struct write_error_key key = { KEY_TAG, ino, disk };
	struct write_error *write_error = find(ino, disk);

	if (!write_error)
		return;
	table_remove(&errors.table, &write_error->by_ino);
	free(write_error);
	if (db_begin(DB_FREES))
		return;
	db_delete(DB_SETTINGS, DB_BYTES(key));
	db_commit();
}

static int flush_object(void *arg)
{
	const unsigned int all = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
	struct object *object = arg;
	const struct write_error *write_error;
	int fd = object->fd, err;
	bool lost;

	blocking_begin(BLOCKING_LONG);
	/* In two steps, to tell pages that were not written from a journal that was not. */
	lost = sync_file_range(fd, 0, 0, all) && (errno == EIO || errno == ENOSPC || errno == EDQUOT);
	err = lost || fdatasync(fd) ? disk_error() : 0;
	blocking_end();
	if (err)
		record(object, err, lost ? HARM_CACHED : HARM_UNFLUSHED);
	write_error = find(object->ino, object->disk);
	return write_error ? write_error->what.err : 0;
}

int write_error_flush(struct object *object)
{
	return object->fd < 0 ? 0 : group_commit_join(&object->flushes, flush_object, object);
}

void write_error_ask_kernel(struct object *object)
{
	int err = object->fd < 0 ? 0 : db_failed_writes(object->fd);

	if (!err)
		return;
	errors.unreported = err;
	record(object, err, HARM_CACHED);
}

bool write_error_lost_writes(struct object *object)
{
	int64_t now_ns = monotonic_ns();
	const struct write_error *write_error;

	if (now_ns >= object->next_check_ns) {
		object->next_check_ns = now_ns + CHECK_NS;
		write_error_ask_kernel(object);
	}
	write_error = find(object->ino, object->disk);
	return write_error && write_error->what.harm != HARM_UNFLUSHED;
}

static bool is_cached(int fd, uint64_t first, uint64_t end)
{
	const uint64_t page_bytes = (uint64_t)getpagesize(), start = first / page_bytes * page_bytes;
	size_t count, cached = 0;
	unsigned char *pages;
	void *map;

	if (first >= end)
		return true;
	count = howmany(end - start, page_bytes);
	map = mmap(NULL, end - start, PROT_READ, MAP_SHARED, fd, (off_t)start);
	if (map == MAP_FAILED)
		return false;
	pages = xcalloc(count, 1);
	mincore(map, end - start, pages);
	while (cached < count && pages[cached] & 1)
		cached++;
	free(pages);
	munmap(map, end - start);
	return cached == count;
}

int write_error_check(struct object *object, uint64_t offset, uint64_t len, bool writes)
{
	uint64_t end = offset + len, length;
	struct stat file;

	if (!write_error_lost_writes(object) || !len)
		return 0;
	if (write_error_is_lost(object) || fstat(object->fd, &file))
		return -EIO;
	length = (uint64_t)file.st_size;
	posix_fadvise(object->fd, 0, 0, POSIX_FADV_RANDOM);
	if (!writes)
		return is_cached(object->fd, offset, MIN(end, length)) ? 0 : -EIO;
	return is_cached(object->fd, offset, MIN(offset + 1, length)) &&
			       is_cached(object->fd, end - 1, MIN(end, length))
		       ? 0
		       : -EIO;
}

int write_error_take_unreported(void)
{
	const int err = errors.unreported;

	errors.unreported = 0;
	return err;
}
