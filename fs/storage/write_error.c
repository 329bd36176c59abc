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
#include "fs/client/grant.h"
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
struct flaw_key {
	char tag[8];
	uint64_t ino, disk;
};

struct flaw_value {
	int32_t err;
	uint32_t harm;
};

struct flaw {
	struct table_link by_ino;
	struct flaw_value what;
};

static struct table flaws;
static struct rounds node_flushes;
static int untold_err;

static struct flaw *find(uint64_t ino, uint32_t disk)
{
	return table_find(&flaws, ino, disk, struct flaw, by_ino);
}

static struct flaw *add(uint64_t ino, uint32_t disk, struct flaw_value what)
{
	struct flaw *flaw = xcalloc(1, sizeof(*flaw));

	flaw->what = what;
	table_insert(&flaws, &flaw->by_ino, ino, disk);
	return flaw;
}

size_t flaw_count(void)
{
	return flaws.count;
}

void flaw_load(void)
{
	struct flaw_key at = { .tag = KEY_TAG };
	struct db_bytes key, value;
	struct flaw_value what;

	for (bool more = db_seek(DB_SETTINGS, DB_BYTES(at), &key, &value);
	     more && key.len == sizeof(at) && !memcmp(key.data, at.tag, sizeof(at.tag)) && value.len == sizeof(what);
	     more = db_next(DB_SETTINGS, &key, &value)) {
		memcpy(&at, key.data, sizeof(at));
		memcpy(&what, value.data, sizeof(what));
		what.err = what.err < 0 ? what.err : -EIO;
		what.harm = what.harm == HARM_UNFLUSHED ? HARM_UNFLUSHED : HARM_LOST;
		if (at.disk < job.nr_disks)
			add(at.ino, (uint32_t)at.disk, what);
	}
}

/* Returns whether that is news. */
static bool remember(const struct part *part, int err, enum harm harm)
{
	const struct flaw_key key = { KEY_TAG, part->ino, part->disk };
	struct flaw *flaw = find(part->ino, part->disk);

	if (flaw && flaw->what.harm >= harm)
		return false;
	flaw = flaw ? flaw : add(part->ino, part->disk, (struct flaw_value){ .err = err });
	flaw->what.harm = harm;
	if (harm != HARM_UNFLUSHED)
		grant_revoke(part->ino);
	if (!db_begin(DB_FREES)) {
		db_put(DB_SETTINGS, DB_BYTES(key), DB_BYTES(flaw->what));
		db_commit();
	}
	return true;
}

static void record(const struct part *part, int err, enum harm harm)
{
	if (!remember(part, err, harm))
		return;
	log_error("the disk of %s has not taken the data of inode %" PRIx64 ": %s", job.disk_paths[part->disk],
		  part->ino, strerror(-err));
	/* Reading ahead would fill the cache with stale pages. */
	posix_fadvise(part->fd, 0, 0, POSIX_FADV_RANDOM);
	disk_failed(part->disk, err);
}

void flaw_tampered(struct part *part, const char *how)
{
	char path[PATH_MAX];

	if (remember(part, -EIO, HARM_LOST) && disk_path(part->disk, part->ino, path, sizeof(path)))
		log_error("%s has been %s by someone else, and its data gives EIO", path, how);
}

bool flaw_is_lost(const struct part *part)
{
	const struct flaw *flaw = find(part->ino, part->disk);

	return flaw && flaw->what.harm == HARM_LOST;
}

void flaw_clear(uint64_t ino, uint32_t disk)
{
	const struct flaw_key key = { KEY_TAG, ino, disk };
	struct flaw *flaw = find(ino, disk);

	if (!flaw)
		return;
	table_remove(&flaws, &flaw->by_ino);
	free(flaw);
	if (db_begin(DB_FREES))
		return;
	db_delete(DB_SETTINGS, DB_BYTES(key));
	db_commit();
}

static int flush_part(void *arg)
{
	const unsigned int all = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
	struct part *part = arg;
	const struct flaw *flaw;
	int fd = part->fd, err;
	bool lost;

	loop_leave(LEAVE_LONG);
	/* In two steps, to tell pages that were not written from a journal that was not. */
	lost = sync_file_range(fd, 0, 0, all) && (errno == EIO || errno == ENOSPC || errno == EDQUOT);
	err = lost || fdatasync(fd) ? disk_error() : 0;
	loop_enter();
	if (err)
		record(part, err, lost ? HARM_CACHED : HARM_UNFLUSHED);
	flaw = find(part->ino, part->disk);
	return flaw ? flaw->what.err : 0;
}

int flaw_flush(struct part *part)
{
	return part->fd < 0 ? 0 : rounds_join(&part->flushes, flush_part, part);
}

static void ask_kernel(struct part *part)
{
	int err = part->fd < 0 ? 0 : db_failed_writes(part->fd);

	if (!err)
		return;
	untold_err = err;
	record(part, err, HARM_CACHED);
}

bool flaw_lost_writes(struct part *part)
{
	int64_t now_ns = monotonic_ns();
	const struct flaw *flaw;

	if (now_ns >= part->next_check_ns) {
		part->next_check_ns = now_ns + CHECK_NS;
		ask_kernel(part);
	}
	flaw = find(part->ino, part->disk);
	return flaw && flaw->what.harm != HARM_UNFLUSHED;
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

int flaw_check(struct part *part, uint64_t offset, uint64_t len, bool writes)
{
	uint64_t end = offset + len, length;
	struct stat file;

	if (!flaw_lost_writes(part) || !len)
		return 0;
	if (flaw_is_lost(part) || fstat(part->fd, &file))
		return -EIO;
	length = (uint64_t)file.st_size;
	posix_fadvise(part->fd, 0, 0, POSIX_FADV_RANDOM);
	if (!writes)
		return is_cached(part->fd, offset, MIN(end, length)) ? 0 : -EIO;
	return is_cached(part->fd, offset, MIN(offset + 1, length)) && is_cached(part->fd, end - 1, MIN(end, length))
		       ? 0
		       : -EIO;
}

static void examine(uint32_t disk, uint64_t ino)
{
	struct part *part;

	if (part_get(ino, disk, false, &part))
		return;
	ask_kernel(part);
	part_put(part);
	fiber_yield();
}

static int flush_disk(void *arg, size_t disk)
{
	int err = disk_sync((uint32_t)disk);

	(void)arg;
	if (err)
		disk_each_file((uint32_t)disk, examine);
	return err;
}

static int flush_disks(void *arg)
{
	int err = fiber_each(job.nr_disks, job.nr_disks, flush_disk, arg);

	err = err ? err : untold_err;
	untold_err = 0;
	return err;
}

int flaw_flush_all(void)
{
	return rounds_join(&node_flushes, flush_disks, NULL);
}
