/* For db.c and dbfile.c: LMDB's environment and its mapping, and the faults that the mapping can raise. */
#ifndef STAGEFS_DB_DBMAP_H
#define STAGEFS_DB_DBMAP_H

#include <lmdb.h>

#include "fs/base/util.h"

/* The environment is closed and opened again when the file moves, but never while a change is open. */
struct dbmap_user {
	/* Returns LMDB's code. */
	int (*opened)(MDB_env *env);
	/* Ends every transaction. */
	void (*closing)(void);
	unsigned int nr_tables;
};

#define DBMAP_UNREADABLE (MDB_KEYEXIST - 1)

/*
 * Whatever touches the mapping runs through this. Returns the result of `fn`, or DBMAP_UNREADABLE if it was cut short
 * at a page that cannot be read. A write transaction must then be left as it is: not even aborted.
 */
int dbmap_guard(int (*fn)(MDB_env *env, void *arg), void *arg);
int dbmap_commit(MDB_txn *txn);

enum place {
	ON_DISK,
	IN_FALLBACK,
	STRANDED, /* it could not be copied: what can be read is served, and nothing changes */
};

extern struct dbmap {
	const struct dbmap_user *user; /* NULL once the database is given up */
	MDB_env *env;		       /* NULL only when stranded */
	int fd, env_fd;
	char *map;
	size_t map_bytes, used_bytes, page_bytes;
	enum place place;
	bool fd_is_fallback;
	int cause; /* -errno, unless on the disk */
	uint64_t commits;
} dbmap;

/* `fault` is called, outside any signal handler, whenever the database is found not to be on the disk. */
void dbmap_start(void (*fault)(void));
/* Opens the environment anew, on dbmap.fd. Returns LMDB's code. */
int dbmap_attach(void);
int dbmap_grow(size_t step_bytes);
/* Keeps every address valid, so it may run in the middle of a change, and in a signal handler. */
void dbmap_take_fallback(int cause);
/* Changes nothing, but a disk that is read-only or shut down refuses. */
int dbmap_probe(void);
bool dbmap_has_room(int fd, size_t bytes);

static inline int dbmap_error(void)
{
	return errno == EDQUOT || errno == EFBIG ? -ENOSPC : -errno;
}

#endif
