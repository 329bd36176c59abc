#include "fs/storage/gaps.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/table.h"
#include "fs/db/db.h"
#include "fs/db/journal.h"

#define KEY_TAG "gaps"
#define HANDED_FILE "gaps"
/* Beyond this many in one object, the nearest two become one. */
#define MAX_RUNS 4096

/* A record of DB_SETTINGS, whose value is a row of struct span. */
struct gaps_key {
	char tag[8];
	uint64_t ino, disk;
};

struct handed_gap {
	uint64_t ino;
	struct span bytes;
};

struct gaps {
	struct table_link by_ino;
	struct spans bytes; /* never empty */
};

static struct table all;

static struct gaps *find(uint64_t ino, uint32_t disk)
{
	return table_find(&all, ino, disk, struct gaps, by_ino);
}

static void bound(struct spans *bytes)
{
	const struct span *runs = bytes->runs;
	size_t nearest = 1;

	if (bytes->count <= MAX_RUNS)
		return;
	for (size_t i = 2; i < bytes->count; i++)
		if (runs[i].first - runs[i - 1].end < runs[nearest].first - runs[nearest - 1].end)
			nearest = i;
	spans_add(bytes, (struct span){ runs[nearest - 1].end, runs[nearest].first });
}

static void assume(uint64_t ino, uint32_t disk, struct span lost)
{
	struct gaps *gaps = find(ino, disk);

	lost.end = MIN(lost.end, FILE_MAX_BYTES);
	if (lost.first >= lost.end)
		return;
	if (!gaps) {
		gaps = xcalloc(1, sizeof(*gaps));
		table_insert(&all, &gaps->by_ino, ino, disk);
	}
	spans_add(&gaps->bytes, lost);
	bound(&gaps->bytes);
}

static int record(uint64_t ino, uint32_t disk, const struct spans *bytes)
{
	const struct gaps_key key = { KEY_TAG, ino, disk };
	const int err = db_begin(DB_FREES);

	if (err)
		return err;
	if (bytes->count)
		db_put(DB_SETTINGS, DB_BYTES(key),
		       (struct db_bytes){ bytes->runs, bytes->count * sizeof(struct span) });
	else
		db_delete(DB_SETTINGS, DB_BYTES(key));
	return db_commit();
}

int gaps_add(uint64_t ino, uint32_t disk, struct span lost)
{
	assume(ino, disk, lost);
	return job.stands_in || !find(ino, disk) ? 0 : record(ino, disk, &find(ino, disk)->bytes);
}

struct span gaps_find(uint64_t ino, uint32_t disk, struct span range)
{
	const struct gaps *gaps = find(ino, disk);

	return spans_find(gaps ? &gaps->bytes : &(struct spans){ 0 }, range);
}

bool gaps_exist(uint64_t ino, uint32_t disk)
{
	return find(ino, disk);
}

bool gaps_hide_end(uint64_t ino, uint32_t disk)
{
	const struct gaps *gaps = find(ino, disk);

	return gaps && gaps->bytes.runs[gaps->bytes.count - 1].end == FILE_MAX_BYTES;
}

void gaps_describe(uint64_t ino, uint32_t disk, struct object_rep *rep)
{
	const struct gaps *gaps = find(ino, disk);

	if (!gaps)
		return;
	rep->has_gaps = true;
	rep->has_lost_end = gaps_hide_end(ino, disk);
	rep->lost_from = gaps->bytes.runs[gaps->bytes.count - 1].first;
}

int gaps_fill(uint64_t ino, uint32_t disk, struct span range)
{
	struct gaps *gaps = find(ino, disk);
	struct spans left = { 0 };
	int err;

	if (!gaps || spans_find(&gaps->bytes, range).first >= range.end)
		return 0;
	spans_add_all(&left, &gaps->bytes);
	spans_remove(&left, range);
	bound(&left);
	err = record(ino, disk, &left);
	spans_clear(err ? &left : &gaps->bytes);
	if (err)
		return err;
	gaps->bytes = left;
	if (!left.count) {
		spans_clear(&gaps->bytes);
		table_remove(&all, &gaps->by_ino);
		free(gaps);
	}
	return 0;
}

int gaps_hand_over(int store_dir_fd, uint64_t ino, uint64_t first, uint64_t end)
{
	const struct handed_gap row = { ino, { first, end } };
	const int fd = openat(store_dir_fd, HANDED_FILE, O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
	const ssize_t written = fd < 0 ? -1 : write(fd, &row, sizeof(row));
	const int err = written == sizeof(row) ? 0 : written < 0 ? -errno : -ENOSPC;

	if (fd >= 0)
		close(fd);
	return err;
}

static int take_rows(int fd, uint32_t disk)
{
	struct handed_gap row;
	ssize_t got;
	int err = 0;

	while (!err && (got = read(fd, &row, sizeof(row))) == sizeof(row))
		err = gaps_add(row.ino, disk, row.bytes);
	return err ? err : got ? -EIO : journal_sync();
}

static int take_over(uint32_t disk)
{
	char *path = xasprintf("%s/" HANDED_FILE, job.disk_paths[disk]);
	const int fd = open(path, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
	int err = fd >= 0 ? take_rows(fd, disk) : unless_absent(-errno);

	if (fd >= 0) {
		close(fd);
		if (!err && unlink(path))
			err = -errno;
	}
	free(path);
	return err;
}

int gaps_load(void)
{
	struct gaps_key at = { .tag = KEY_TAG };
	struct db_bytes key, value;
	int err;

	if (!job_is_mirrored())
		return 0;
	for (err = db_seek(DB_SETTINGS, DB_BYTES(at), &key, &value);
	     !err && key.len == sizeof(at) && !memcmp(key.data, at.tag, sizeof(at.tag));
	     err = db_next(DB_SETTINGS, &key, &value)) {
		memcpy(&at, key.data, sizeof(at));
		for (size_t i = 0; i < value.len / sizeof(struct span); i++) {
			struct span lost;

			memcpy(&lost, (const char *)value.data + i * sizeof(lost), sizeof(lost));
			assume(at.ino, (uint32_t)at.disk, lost);
		}
	}
	err = unless_absent(err);
	for (uint32_t disk = 0; disk < job.nr_disks && !err; disk++)
		err = take_over(disk);
	return err;
}
