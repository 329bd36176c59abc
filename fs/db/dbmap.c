/*
 * LMDB is written through its mapping. That is never larger than what has been allocated, but a disk that fails, or is
 * full and copies on write, still answers a store with SIGBUS. The handler then maps a copy in memory in the file's
 * place, and the store is tried again.
 */
#include "fs/db/dbmap.h"

#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/base/memory.h"
#include "fs/db/fallback.h"

#define MAX_LOCKED_BYTES (256 * MIB)

struct dbmap dbmap;

static struct sigaction other_handler;
static void (*on_fault)(void);
/* Set while this thread is inside LMDB. */
static _Thread_local sigjmp_buf *volatile escape;

int dbmap_probe(void)
{
	return ftruncate(dbmap.fd, (off_t)dbmap.map_bytes) ? dbmap_error() : 0;
}

bool dbmap_has_room(int fd, size_t bytes)
{
	struct statfs fs;

	return fstatfs(fd, &fs) || (uint64_t)fs.f_bavail * (uint64_t)fs.f_bsize >= bytes;
}

void dbmap_take_fallback(int cause)
{
	int fd = fallback_make(dbmap.fd, dbmap.map, dbmap.used_bytes, dbmap.map_bytes, cause);

	dbmap.cause = cause;
	dbmap.place = STRANDED;
	if (fd < 0)
		return;
	dup3(fd, dbmap.fd, O_CLOEXEC);
	dbmap.fd_is_fallback = true;
	if (mmap(dbmap.map, dbmap.map_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) != MAP_FAILED &&
	    dup3(fd, dbmap.env_fd, O_CLOEXEC) >= 0)
		dbmap.place = IN_FALLBACK;
	close(fd);
}

static void on_bus_error(int number, siginfo_t *info, void *context)
{
	const char *address = info->si_addr;
	int saved_errno = errno, cause;

	(void)context;
	if (info->si_code <= 0 || (!escape && (address < dbmap.map || address >= dbmap.map + dbmap.map_bytes))) {
		sigaction(number, &other_handler, NULL);
		if (info->si_code <= 0)
			raise(number);
		return;
	}
	if (dbmap.place == ON_DISK && dbmap.map) {
		cause = dbmap_probe();
		dbmap_take_fallback(cause ? cause : dbmap_has_room(dbmap.fd, MIB) ? -EIO : -ENOSPC);
		errno = saved_errno;
		if (dbmap.place == IN_FALLBACK)
			return;
	}
	if (escape)
		siglongjmp(*escape, 1);
	sigaction(number, &other_handler, NULL);
}

static void on_broken_page(MDB_env *env, const char *message)
{
	(void)env;
	log_error("database: %s", message);
	if (escape)
		siglongjmp(*escape, 1);
}

void dbmap_start(void (*fault)(void))
{
	const struct sigaction action = { .sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_NODEFER };

	on_fault = fault;
	sigaction(SIGBUS, &action, &other_handler);
}

static void strand(int cause)
{
	dbmap.cause = dbmap.place == ON_DISK ? cause : dbmap.cause;
	dbmap.place = STRANDED;
	on_fault();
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

int dbmap_guard(int (*fn)(MDB_env *env, void *arg), void *arg)
{
	sigjmp_buf here;
	int code;

	if (!dbmap.env)
		return DBMAP_UNREADABLE;
	unblock_bus_error();
	if (sigsetjmp(here, 0)) {
		escape = NULL;
		strand(-EIO);
		return DBMAP_UNREADABLE;
	}
	escape = &here;
	code = fn(dbmap.env, arg);
	escape = NULL;
	if (dbmap.place != ON_DISK)
		on_fault();
	return code;
}

static void measure(MDB_env *env)
{
	MDB_envinfo info;

	mdb_env_info(env, &info);
	dbmap.used_bytes = (info.me_last_pgno + 1) * dbmap.page_bytes;
}

static int commit(MDB_env *env, void *txn)
{
	int code = mdb_txn_commit(txn);

	dbmap.commits++;
	measure(env);
	return code;
}

int dbmap_commit(MDB_txn *txn)
{
	return dbmap_guard(commit, txn);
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
		char *page = (char *)name.mv_data - (uintptr_t)name.mv_data % dbmap.page_bytes;

		dbmap.map = page - *(size_t *)(void *)page * dbmap.page_bytes;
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
	bytes = MIN(MIN(dbmap.map_bytes, MAX_LOCKED_BYTES), limit.rlim_cur);
	count = MIN(bytes, dbmap.used_bytes) / page_bytes;
	if (!count || mlock2(dbmap.map, bytes, MLOCK_ONFAULT))
		return;
	cached = xcalloc(count, 1);
	mincore(dbmap.map, count * page_bytes, cached);
	for (size_t i = 0; i < count; i++)
		if (cached[i] & 1)
			(void)*(volatile char *)(dbmap.map + i * page_bytes);
	free(cached);
}

static void detach(void)
{
	if (dbmap.env) {
		dbmap.user->closing();
		mdb_env_close(dbmap.env);
	}
	dbmap.env = NULL;
	dbmap.map = NULL;
}

static int open_tables(MDB_env *env, void *arg)
{
	MDB_stat stat;
	int code = mdb_env_stat(env, &stat);

	dbmap.page_bytes = stat.ms_psize;
	code = code ? code : dbmap.user->opened(env);
	return code ? code : find_map(env, arg);
}

int dbmap_attach(void)
{
	const unsigned int flags = MDB_NOSUBDIR | MDB_WRITEMAP | MDB_NOSYNC | MDB_NOLOCK | MDB_NORDAHEAD;
	char path[32];
	int code;

	detach();
	snprintf(path, sizeof(path), "/proc/self/fd/%d", dbmap.fd);
	code = mdb_env_create(&dbmap.env);
	code = code ? code : mdb_env_set_assert(dbmap.env, on_broken_page);
	code = code ? code : mdb_env_set_maxdbs(dbmap.env, dbmap.user->nr_tables);
	code = code ? code : mdb_env_set_mapsize(dbmap.env, dbmap.map_bytes);
	code = code ? code : mdb_env_open(dbmap.env, path, flags, 0600);
	code = code ? code : mdb_env_get_fd(dbmap.env, &dbmap.env_fd);
	if (!code)
		fcntl(dbmap.env_fd, F_SETFD, FD_CLOEXEC);
	code = code ? code : dbmap_guard(open_tables, NULL);
	if (code)
		detach();
	else
		lock_pages();
	return code;
}

static int resize(MDB_env *env, void *arg)
{
	int code;

	dbmap.map = NULL;
	code = mdb_env_set_mapsize(env, dbmap.map_bytes);
	return code ? code : find_map(env, arg);
}

int dbmap_grow(size_t step_bytes)
{
	int code;

	/* A mapping that fails to grow is lost. */
	if (!memory_has_room(step_bytes))
		return -ENOSPC;
	errno = posix_fallocate(dbmap.fd, (off_t)dbmap.map_bytes, (off_t)step_bytes);
	if (errno)
		return dbmap_error();
	dbmap.map_bytes += step_bytes;
	code = dbmap_guard(resize, NULL);
	if (code) {
		detach();
		strand(code > 0 ? -code : -EIO);
		return dbmap.cause;
	}
	lock_pages();
	return 0;
}
