/*
 * LMDB, written through its mapping and without flushes: the page cache outlives the daemon. The map is never larger
 * than what has been allocated, but a disk that fails, or is full and copies on write, still answers a store with
 * SIGBUS. The handler then maps a copy in memory in the file's place, and the store is tried again. From there the
 * database returns to a new file on the disk, as soon as one can be written and flushed.
 */
#include "fs/meta/dbfile.h"

#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/base/loop.h"
#include "fs/job/job.h"
#include "fs/meta/refuge.h"

/* DB_GROWS leaves this much of the map unused: room for the change itself, and the reserve. */
#define HEADROOM_BYTES MIB
#define LEAST_HEADROOM_BYTES (HEADROOM_BYTES / 2)
#define FIRST_BYTES (2 * MIB)
#define MAX_STEP_BYTES (64 * MIB)
#define MAX_LOCKED_BYTES (256 * MIB)
#define CHECK_NS (100 * NS_PER_MS)
#define RETRY_NS (200 * NS_PER_MS)
/* Tries at a return take no more than one part in so many of the time. */
#define RETRY_SHARE 10

enum place {
	ON_DISK,
	IN_REFUGE,
	STRANDED, /* it could not be copied: what can be read is served, and nothing changes */
};

static struct {
	const struct dbfile_user *user;
	char *path, *new_path;
	MDB_env *env; /* NULL only when stranded */
	int fd, env_fd;
	char *map;
	size_t map_bytes, used_bytes, page_bytes;
	enum place place;
	bool fd_is_refuge, healing;
	int cause; /* -errno, unless on the disk */
	uint64_t commits, synced_commits;
	int64_t next_check_ns;
	struct rounds syncs;
	struct sigaction other_handler;
} file;

/* Set while this thread is inside LMDB. */
static _Thread_local sigjmp_buf *volatile escape;

static int last_error(void)
{
	return errno == EDQUOT || errno == EFBIG ? -ENOSPC : -errno;
}

/* Changes nothing, but a disk that is read-only or shut down refuses. */
static int probe(void)
{
	return ftruncate(file.fd, (off_t)file.map_bytes) ? last_error() : 0;
}

static bool disk_has_room(int fd, size_t bytes)
{
	struct statfs fs;

	return fstatfs(fd, &fs) || (uint64_t)fs.f_bavail * (uint64_t)fs.f_bsize >= bytes;
}

/* Keeps every address valid, so it may run in the middle of a change, and in a signal handler. */
static void take_refuge(int cause)
{
	int fd = refuge_make(file.fd, file.map, file.used_bytes, file.map_bytes, cause);

	file.cause = cause;
	file.place = STRANDED;
	if (fd < 0)
		return;
	dup3(fd, file.fd, O_CLOEXEC);
	file.fd_is_refuge = true;
	if (mmap(file.map, file.map_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) != MAP_FAILED &&
	    dup3(fd, file.env_fd, O_CLOEXEC) >= 0)
		file.place = IN_REFUGE;
	close(fd);
}

static void on_bus_error(int number, siginfo_t *info, void *context)
{
	const char *address = info->si_addr;
	int saved_errno = errno, cause;

	(void)context;
	if (info->si_code <= 0 || (!escape && (address < file.map || address >= file.map + file.map_bytes))) {
		sigaction(number, &file.other_handler, NULL);
		if (info->si_code <= 0)
			raise(number);
		return;
	}
	if (file.place == ON_DISK && file.map) {
		cause = probe();
		take_refuge(cause ? cause : disk_has_room(file.fd, HEADROOM_BYTES) ? -EIO : -ENOSPC);
		errno = saved_errno;
		if (file.place == IN_REFUGE)
			return;
	}
	if (escape)
		siglongjmp(*escape, 1);
	sigaction(number, &file.other_handler, NULL);
}

static void on_broken_page(MDB_env *env, const char *message)
{
	(void)env;
	log_error("database: %s", message);
	if (escape)
		siglongjmp(*escape, 1);
}

static void heal(void *arg)
{
	int64_t took_ns = 0;

	(void)arg;
	log_error("the disk of %s fails (%s): %s", file.path, strerror(-file.cause),
		  file.place == IN_REFUGE ? "names are kept in memory, and only removals and stage-out change them"
					  : "some names cannot be read, and none can change");
	while (file.place != ON_DISK && file.user) {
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
	if (file.place == ON_DISK || file.healing)
		return;
	file.healing = true;
	fiber_spawn(heal, NULL);
}

static void fail(int cause)
{
	if (file.place == ON_DISK)
		take_refuge(cause);
	start_healing();
}

static void strand(int cause)
{
	file.cause = file.place == ON_DISK ? cause : file.cause;
	file.place = STRANDED;
	start_healing();
}

/* The loop's threads block all signals, and a fault that is blocked kills. */
static void unblock_bus_error(void)
{
	static _Thread_local bool done;
	sigset_t bus;

	if (done)
		return;
	done = true;
	sigemptyset(&bus);
	sigaddset(&bus, SIGBUS);
	pthread_sigmask(SIG_UNBLOCK, &bus, NULL);
}

int dbfile_guard(int (*fn)(MDB_env *env, void *arg), void *arg)
{
	sigjmp_buf here;
	int code;

	if (!file.env)
		return DBFILE_UNREADABLE;
	unblock_bus_error();
	if (sigsetjmp(here, 0)) {
		escape = NULL;
		strand(-EIO);
		return DBFILE_UNREADABLE;
	}
	escape = &here;
	code = fn(file.env, arg);
	escape = NULL;
	start_healing();
	return code;
}

static void measure(MDB_env *env)
{
	MDB_envinfo info;

	mdb_env_info(env, &info);
	file.used_bytes = (info.me_last_pgno + 1) * file.page_bytes;
}

static int commit(MDB_env *env, void *txn)
{
	int code = mdb_txn_commit(txn);

	file.commits++;
	measure(env);
	return code;
}

int dbfile_commit(MDB_txn *txn)
{
	return dbfile_guard(commit, txn);
}

/* LMDB does not tell where its mapping is. But a record lies in it, on a page that starts with its own number. */
static int find_map(MDB_env *env, void *arg)
{
	MDB_val name, record;
	MDB_cursor *cursor;
	MDB_txn *txn;
	MDB_dbi names;
	int code = mdb_txn_begin(env, NULL, MDB_RDONLY, &txn);

	(void)arg;
	if (code)
		return code;
	code = mdb_dbi_open(txn, NULL, 0, &names);
	if (!code && !(code = mdb_cursor_open(txn, names, &cursor))) {
		code = mdb_cursor_get(cursor, &name, &record, MDB_FIRST);
		mdb_cursor_close(cursor);
	}
	if (!code) {
		char *page = (char *)name.mv_data - (uintptr_t)name.mv_data % file.page_bytes;

		file.map = page - *(size_t *)(void *)page * file.page_bytes;
	}
	mdb_txn_abort(txn);
	measure(env);
	return code;
}

/* A page that stays in memory needs no disk to be read, and is not forgotten when its write has failed. */
static void lock_pages(void)
{
	const size_t page_bytes = (size_t)getpagesize();
	struct rlimit limit = { 0 };
	size_t bytes, count;
	unsigned char *cached;

	getrlimit(RLIMIT_MEMLOCK, &limit);
	bytes = MIN(MIN(file.map_bytes, MAX_LOCKED_BYTES), limit.rlim_cur);
	count = MIN(bytes, file.used_bytes) / page_bytes;
	if (!count || mlock2(file.map, bytes, MLOCK_ONFAULT))
		return;
	cached = xcalloc(count, 1);
	mincore(file.map, count * page_bytes, cached);
	for (size_t i = 0; i < count; i++)
		if (cached[i] & 1)
			(void)*(volatile char *)(file.map + i * page_bytes);
	free(cached);
}

static void detach(void)
{
	if (file.env) {
		file.user->closing();
		mdb_env_close(file.env);
	}
	file.env = NULL;
	file.map = NULL;
}

static int open_tables(MDB_env *env, void *arg)
{
	MDB_stat stat;
	int code = mdb_env_stat(env, &stat);

	file.page_bytes = stat.ms_psize;
	code = code ? code : file.user->opened(env);
	return code ? code : find_map(env, arg);
}

/* Opens the environment on file.fd. Returns LMDB's code. */
static int attach(void)
{
	const unsigned int flags = MDB_NOSUBDIR | MDB_WRITEMAP | MDB_NOSYNC | MDB_NOLOCK | MDB_NORDAHEAD;
	char path[32];
	int code;

	detach();
	snprintf(path, sizeof(path), "/proc/self/fd/%d", file.fd);
	code = mdb_env_create(&file.env);
	code = code ? code : mdb_env_set_assert(file.env, on_broken_page);
	code = code ? code : mdb_env_set_maxdbs(file.env, DB_NR_TABLES);
	code = code ? code : mdb_env_set_mapsize(file.env, file.map_bytes);
	code = code ? code : mdb_env_open(file.env, path, flags, 0600);
	code = code ? code : mdb_env_get_fd(file.env, &file.env_fd);
	if (!code)
		fcntl(file.env_fd, F_SETFD, FD_CLOEXEC);
	code = code ? code : dbfile_guard(open_tables, NULL);
	if (code)
		detach();
	else
		lock_pages();
	return code;
}

static int resize(MDB_env *env, void *arg)
{
	int code;

	file.map = NULL;
	code = mdb_env_set_mapsize(env, file.map_bytes);
	return code ? code : find_map(env, arg);
}

static int grow(size_t step_bytes)
{
	int code;

	errno = posix_fallocate(file.fd, (off_t)file.map_bytes, (off_t)step_bytes);
	if (errno)
		return last_error();
	file.map_bytes += step_bytes;
	code = dbfile_guard(resize, NULL);
	if (code) {
		detach();
		strand(code > 0 ? -code : -EIO);
		return file.cause;
	}
	lock_pages();
	return 0;
}

bool (*db_make_room)(uint64_t bytes);

static int keep_headroom(void)
{
	int err = 0;

	if (file.used_bytes + HEADROOM_BYTES > file.map_bytes)
		err = grow(MIN(file.map_bytes, MAX_STEP_BYTES));
	if (err != -ENOSPC)
		return err;
	while ((err = grow(HEADROOM_BYTES)) == -ENOSPC && !file.fd_is_refuge && db_make_room &&
	       db_make_room(HEADROOM_BYTES))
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
	err = db_failed_writes(file.fd);
	if (err)
		fail(err);
}

int dbfile_prepare(enum db_need need)
{
	int err;

	if (file.place == ON_DISK)
		check_writes();
	if (file.place == ON_DISK && (err = keep_headroom())) {
		if (err == -ENOSPC && need == DB_GROWS)
			return err;
		if (err != -ENOSPC || file.used_bytes + LEAST_HEADROOM_BYTES > file.map_bytes)
			fail(err);
	}
	if (file.place == IN_REFUGE && need == DB_FREES)
		keep_headroom();
	return file.place == ON_DISK || (file.place == IN_REFUGE && need == DB_FREES) ? 0 : file.cause;
}

int db_failed_writes(int fd)
{
	/* No page lies there, so this waits for nothing. */
	if (!sync_file_range(fd, INT64_MAX / 2, 1, SYNC_FILE_RANGE_WAIT_BEFORE))
		return 0;
	return errno == ENOSYS || errno == EINVAL || errno == EPERM ? 0 : last_error();
}

void db_check_disk(void)
{
	int err = file.place == ON_DISK ? probe() : 0;

	if (err && err != -ENOSPC)
		fail(err);
}

int db_fault(void)
{
	return file.place == ON_DISK ? 0 : file.cause;
}

bool db_is_readable(void)
{
	return file.place != STRANDED;
}

static int copy_file(int from, int to, size_t bytes)
{
	off_t at = 0;

	errno = posix_fallocate(to, 0, (off_t)bytes);
	if (errno || lseek(to, 0, SEEK_SET))
		return last_error();
	while ((size_t)at < bytes) {
		ssize_t sent = sendfile(to, from, &at, bytes - (size_t)at);

		if (sent <= 0)
			return sent ? last_error() : -EIO;
	}
	return 0;
}

/* Returns the descriptor of a flushed copy, which is torn if the database has changed meanwhile. */
static int draft(void)
{
	size_t bytes = file.map_bytes;
	int fd, err;

	loop_leave(LEAVE_LONG);
	unlink(file.new_path);
	fd = open(file.new_path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	err = fd < 0 ? last_error() : disk_has_room(fd, bytes) ? copy_file(file.fd, fd, bytes) : -ENOSPC;
	if (!err && fdatasync(fd))
		err = last_error();
	if (err && fd >= 0) {
		unlink(file.new_path);
		close(fd);
	}
	loop_enter();
	return err ? err : fd;
}

static int flush_folder(void)
{
	int fd, err;

	loop_leave(LEAVE_LONG);
	fd = open(job.store_path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	err = fd < 0 || fsync(fd) ? last_error() : 0;
	if (fd >= 0)
		close(fd);
	loop_enter();
	return err;
}

static int return_to_disk(void)
{
	uint64_t commits = file.commits;
	size_t bytes = file.map_bytes;
	int refuge = file.fd, fd = draft(), err = file.place == IN_REFUGE && file.user ? MIN(fd, 0) : file.cause;

	if (!err && (commits != file.commits || bytes != file.map_bytes))
		err = copy_file(refuge, fd, file.map_bytes);
	if (!err && rename(file.new_path, file.path))
		err = last_error();
	if (!err) {
		file.fd = fd;
		err = attach() ? -EIO : 0;
		file.fd = err ? refuge : fd;
		if (err && attach())
			file.place = STRANDED;
	}
	if (err) {
		if (fd >= 0)
			close(fd);
		return err;
	}
	file.place = ON_DISK;
	file.fd_is_refuge = false;
	file.synced_commits = commits;
	refuge_drop(job.id, job.self);
	close(refuge);
	log_info("the disk of %s works again, and the names are back on it", file.path);
	return flush_folder();
}

/* Brings the whole file into memory without the node lock, since a failing disk is slow. */
static bool can_be_read(void)
{
	size_t bytes = file.used_bytes, done = 0;
	char *buffer = xmalloc(MIB);
	ssize_t got;

	loop_leave(LEAVE_LONG);
	while (done < bytes && (got = pread(file.fd, buffer, MIN(MIB, bytes - done), (off_t)done)) > 0)
		done += (size_t)got;
	loop_enter();
	free(buffer);
	return done == bytes;
}

static void leave_strand(void)
{
	if (!file.fd_is_refuge && can_be_read() && file.user) {
		char *map = mmap(NULL, file.map_bytes, PROT_READ, MAP_SHARED, file.fd, 0);
		int fd =
			map == MAP_FAILED ? -1 : refuge_make(file.fd, map, file.used_bytes, file.map_bytes, file.cause);

		if (map != MAP_FAILED)
			munmap(map, file.map_bytes);
		if (fd >= 0) {
			close(file.fd);
			file.fd = fd;
			file.fd_is_refuge = true;
		}
	}
	if (file.fd_is_refuge && file.user && !attach())
		file.place = IN_REFUGE;
}

static int flush(void)
{
	uint64_t commits = file.commits;
	int err;

	if (commits == file.synced_commits)
		return 0;
	loop_leave(LEAVE_LONG);
	err = fdatasync(file.fd) ? last_error() : 0;
	loop_enter();
	file.synced_commits = commits;
	return err;
}

/* After a failed flush the kernel takes the pages for clean, so only a new file can be flushed in earnest. */
static int sync_file(void *arg)
{
	int err = 0;

	(void)arg;
	if (!file.user)
		return -EROFS;
	if (file.place == STRANDED)
		leave_strand();
	if (file.place == IN_REFUGE)
		err = return_to_disk();
	if (!err && file.place == ON_DISK)
		err = flush();
	if (err && file.user)
		fail(err);
	return err ? err : db_fault();
}

int db_sync(void)
{
	return rounds_join(&file.syncs, sync_file, NULL);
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

int dbfile_start(const char *path, const struct dbfile_user *user, struct reason *why)
{
	const struct sigaction action = { .sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_NODEFER };
	struct stat info;
	int code;

	file.fd = refuge_find(path, &file.cause, why);
	if (file.fd < 0 && file.fd != -ENOENT)
		return file.fd;
	file.fd_is_refuge = file.fd >= 0;
	file.place = file.fd_is_refuge ? IN_REFUGE : ON_DISK;
	file.fd = file.fd_is_refuge ? file.fd : open_file(path);
	file.path = xstrdup(path);
	file.new_path = xasprintf("%s.new", path);
	file.user = user;
	file.commits = 1;
	sigaction(SIGBUS, &action, &file.other_handler);
	code = file.fd < 0 ? -file.fd : fstat(file.fd, &info) ? errno : 0;
	if (!code) {
		file.map_bytes = MAX((size_t)info.st_size, FIRST_BYTES);
		code = attach();
	}
	code = code ? code : posix_fallocate(file.fd, 0, (off_t)file.map_bytes);
	if (!code)
		return 0;
	file.user = NULL;
	return reason_set(why, code < 0 ? -EIO : -code, "cannot open %s: %s", path,
			  code == DBFILE_UNREADABLE ? "a page of it cannot be read" : mdb_strerror(code));
}

void db_discard(void)
{
	file.user = NULL;
	if (file.fd_is_refuge)
		refuge_drop(job.id, job.self);
}
