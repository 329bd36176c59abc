/*
 * The database is not flushed at each change: the page cache outlives the daemon. When its disk fails it takes fallback
 * in memory, and returns from there to a new file, as soon as one can be written and flushed.
 */
#include "fs/db/dbfile.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/cluster/job.h"
#include "fs/db/dbmap.h"
#include "fs/db/fallback.h"
#include "fs/loop/loop.h"

/* DB_GROWS leaves this much of the map unused: room for the change itself, and the reserve. */
#define HEADROOM_BYTES MIB
#define LEAST_HEADROOM_BYTES (HEADROOM_BYTES / 2)
#define FIRST_BYTES (2 * MIB)
#define MAX_STEP_BYTES (64 * MIB)
#define CHECK_NS (100 * NS_PER_MS)
#define RETRY_NS (200 * NS_PER_MS)
/* Attempts to go back to the disk take at most 1 / RETRY_SHARE of the time. */
#define RETRY_SHARE 10

static struct {
	const struct db_space *space;
	char *path, *new_path;
	bool healing;
	uint64_t synced_commits;
	int64_t next_check_ns;
	struct group_commit syncs;
} file;

static void heal(void *arg)
{
	int64_t took_ns = 0;

	(void)arg;
	log_error("the disk of %s fails (%s): %s", file.path, strerror(-dbmap.cause),
		  dbmap.place == IN_FALLBACK ? "metadata is kept in memory, and only removals and stage-out change it"
					     : "some metadata cannot be read, and none can be changed");
	while (dbmap.place != ON_DISK && dbmap.user) {
		int64_t start_ns;

		fiber_sleep(MAX(RETRY_NS, RETRY_SHARE * took_ns));
		start_ns = monotonic_ns();
		db_sync();
		took_ns = monotonic_ns() - start_ns;
	}
	file.healing = false;
}

static void start_healing(void)
{
	if (dbmap.place == ON_DISK || file.healing)
		return;
	file.healing = true;
	fiber_spawn(heal, NULL);
}

static void fail(int cause)
{
	if (dbmap.place == ON_DISK)
		dbmap_take_fallback(cause);
	start_healing();
}

bool db_make_room(uint64_t bytes)
{
	return file.space->make_room(bytes);
}

static int keep_headroom(void)
{
	int err;

	if (dbmap.used_bytes + HEADROOM_BYTES <= dbmap.map_bytes)
		return 0;
	file.space->on_growth();
	err = dbmap_grow(MIN(dbmap.map_bytes, MAX_STEP_BYTES));
	if (err != -ENOSPC)
		return err;
	while ((err = dbmap_grow(HEADROOM_BYTES)) == -ENOSPC && !dbmap.fd_is_fallback && db_make_room(HEADROOM_BYTES))
		;
	return err;
}

/* The kernel forgets a page whose write has failed as soon as it needs the memory, and tells only those who ask. */
static void check_writes(void)
{
	int64_t now_ns = monotonic_ns();
	int err;

	if (now_ns < file.next_check_ns)
		return;
	file.next_check_ns = now_ns + CHECK_NS;
	err = db_failed_writes(dbmap.fd);
	if (err)
		fail(err);
}

int dbfile_prepare(enum db_need need)
{
	int err;

	if (dbmap.place == ON_DISK)
		check_writes();
	if (dbmap.place == ON_DISK && (err = keep_headroom())) {
		if (err == -ENOSPC && need == DB_GROWS)
			return err;
		if (err != -ENOSPC || dbmap.used_bytes + LEAST_HEADROOM_BYTES > dbmap.map_bytes)
			fail(err);
	}
	if (dbmap.place == IN_FALLBACK && need == DB_FREES)
		keep_headroom();
	return dbmap.place == ON_DISK || (dbmap.place == IN_FALLBACK && need == DB_FREES) ? 0 : dbmap.cause;
}

uint64_t db_used_bytes(void)
{
	return dbmap.used_bytes;
}

uint64_t db_lacking_bytes(void)
{
	if (dbmap.place == ON_DISK)
		return keep_headroom() == -ENOSPC ? HEADROOM_BYTES : 0;
	return dbmap.place == IN_FALLBACK && dbmap.cause == -ENOSPC ? dbmap.map_bytes : 0;
}

int db_failed_writes(int fd)
{
	/* No page lies there, so this waits for nothing. */
	if (!sync_file_range(fd, INT64_MAX / 2, 1, SYNC_FILE_RANGE_WAIT_BEFORE))
		return 0;
	return errno == ENOSYS || errno == EINVAL || errno == EPERM ? 0 : dbmap_error();
}

void db_check_disk(void)
{
	int err = dbmap.place == ON_DISK ? dbmap_probe() : 0;

	if (err && err != -ENOSPC)
		fail(err);
}

int db_fault(void)
{
	return dbmap.place == ON_DISK ? 0 : dbmap.cause;
}

bool db_is_readable(void)
{
	return dbmap.place != STRANDED;
}

static int copy_file(int from, int to, size_t bytes)
{
	off_t at = 0;

	errno = posix_fallocate(to, 0, (off_t)bytes);
	if (errno || lseek(to, 0, SEEK_SET))
		return dbmap_error();
	while ((size_t)at < bytes) {
		ssize_t sent = sendfile(to, from, &at, bytes - (size_t)at);

		if (sent <= 0)
			return sent ? dbmap_error() : -EIO;
	}
	return 0;
}

/* Returns the descriptor of a flushed copy, which is torn if the database has changed meanwhile. */
static int draft(void)
{
	size_t bytes = dbmap.map_bytes;
	int fd, err;

	blocking_begin(BLOCKING_LONG);
	unlink(file.new_path);
	fd = open(file.new_path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	err = fd < 0 ? dbmap_error() : dbmap_has_room(fd, bytes) ? copy_file(dbmap.fd, fd, bytes) : -ENOSPC;
	if (!err && fdatasync(fd))
		err = dbmap_error();
	if (err && fd >= 0) {
		unlink(file.new_path);
		close(fd);
	}
	blocking_end();
	return err ? err : fd;
}

static int flush_folder(void)
{
	int fd, err;

	blocking_begin(BLOCKING_LONG);
	fd = open(job.store_path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	err = fd < 0 || fsync(fd) ? dbmap_error() : 0;
	if (fd >= 0)
		close(fd);
	blocking_end();
	return err;
}

static int return_to_disk(void)
{
	uint64_t commits = dbmap.commits;
	size_t bytes = dbmap.map_bytes;
	int fallback = dbmap.fd, fd = draft(),
	    err = dbmap.place == IN_FALLBACK && dbmap.user ? MIN(fd, 0) : dbmap.cause;

	if (!err && (commits != dbmap.commits || bytes != dbmap.map_bytes))
		err = copy_file(fallback, fd, dbmap.map_bytes);
	if (!err && rename(file.new_path, file.path))
		err = dbmap_error();
	if (!err) {
		dbmap.fd = fd;
		err = dbmap_attach() ? -EIO : 0;
		dbmap.fd = err ? fallback : fd;
		if (err && dbmap_attach())
			dbmap.place = STRANDED;
	}
	if (err) {
		if (fd >= 0)
			close(fd);
		return err;
	}
	dbmap.place = ON_DISK;
	dbmap.fd_is_fallback = false;
	file.synced_commits = commits;
	fallback_drop(job.id, job.self);
	close(fallback);
	log_info("the disk of %s works again, and the metadata is back on it", file.path);
	return flush_folder();
}

/* Brings the whole file into memory without the node lock, since a failing disk is slow. */
static bool can_be_read(void)
{
	size_t bytes = dbmap.used_bytes, done = 0;
	char *buffer = xmalloc(MIB);
	ssize_t got;

	blocking_begin(BLOCKING_LONG);
	while (done < bytes && (got = pread(dbmap.fd, buffer, MIN(MIB, bytes - done), (off_t)done)) > 0)
		done += (size_t)got;
	blocking_end();
	free(buffer);
	return done == bytes;
}

static void leave_strand(void)
{
	if (!dbmap.fd_is_fallback && can_be_read() && dbmap.user) {
		char *map = mmap(NULL, dbmap.map_bytes, PROT_READ, MAP_SHARED, dbmap.fd, 0);
		int fd = map == MAP_FAILED
				 ? -1
				 : fallback_make(dbmap.fd, map, dbmap.used_bytes, dbmap.map_bytes, dbmap.cause);

		if (map != MAP_FAILED)
			munmap(map, dbmap.map_bytes);
		if (fd >= 0) {
			close(dbmap.fd);
			dbmap.fd = fd;
			dbmap.fd_is_fallback = true;
		}
	}
	if (dbmap.fd_is_fallback && dbmap.user && !dbmap_attach())
		dbmap.place = IN_FALLBACK;
}

static int flush(void)
{
	uint64_t commits = dbmap.commits;
	int err;

	if (commits == file.synced_commits)
		return 0;
	blocking_begin(BLOCKING_LONG);
	err = fdatasync(dbmap.fd) ? dbmap_error() : 0;
	blocking_end();
	file.synced_commits = commits;
	return err;
}

/* After a failed flush the kernel takes the pages for clean, so only a new file can be flushed in earnest. */
static int sync_file(void *arg)
{
	int err = 0;

	(void)arg;
	if (!dbmap.user)
		return -EROFS;
	if (dbmap.place == STRANDED)
		leave_strand();
	if (dbmap.place == IN_FALLBACK)
		err = return_to_disk();
	if (!err && dbmap.place == ON_DISK)
		err = flush();
	if (err && dbmap.user)
		fail(err);
	return err ? err : db_fault();
}

int db_sync(void)
{
	return group_commit_join(&file.syncs, sync_file, NULL);
}

/* LMDB takes a file that is not empty for an old one, so a new one gets its room beyond its end. */
static int open_file(const char *path)
{
	int fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
	struct stat info;

	if (fd < 0 || fstat(fd, &info))
		return -errno;
	if (info.st_size)
		return fd;
	errno = posix_fallocate(fd, 0, FIRST_BYTES);
	if (!errno && !ftruncate(fd, 0))
		return fd;
	close(fd);
	return -errno;
}

int dbfile_start(const char *path, const struct dbmap_user *user, const struct db_space *space, struct reason *why)
{
	struct stat info = { 0 };
	int code;

	dbmap.fd = fallback_find(path, &dbmap.cause, why);
	if (dbmap.fd < 0 && dbmap.fd != -ENOENT)
		return dbmap.fd;
	dbmap.fd_is_fallback = dbmap.fd >= 0;
	dbmap.place = dbmap.fd_is_fallback ? IN_FALLBACK : ON_DISK;
	dbmap.fd = dbmap.fd_is_fallback ? dbmap.fd : open_file(path);
	file.space = space;
	file.path = xstrdup(path);
	file.new_path = xasprintf("%s.new", path);
	dbmap.user = user;
	dbmap.commits = 1;
	dbmap_start(start_healing);
	code = dbmap.fd < 0 ? -dbmap.fd : fstat(dbmap.fd, &info) ? errno : 0;
	if (!code) {
		dbmap.map_bytes = MAX((size_t)info.st_size, FIRST_BYTES);
		code = dbmap_attach();
	}
	code = code ? code : posix_fallocate(dbmap.fd, 0, (off_t)dbmap.map_bytes);
	if (!code)
		return 0;
	dbmap.user = NULL;
	return reason_set(why, code < 0 ? -EIO : -code, "cannot open %s: %s", path,
			  code == DBMAP_UNREADABLE ? "a page of it cannot be read" : mdb_strerror(code));
}

void db_discard(void)
{
	dbmap.user = NULL;
	if (dbmap.fd_is_fallback)
		fallback_drop(job.id, job.self);
}
