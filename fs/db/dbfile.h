/* The file beneath db.c: its mapping, growth and flushes, and what becomes of it when its disk fails. */
#ifndef STAGEFS_DB_DBFILE_H
#define STAGEFS_DB_DBFILE_H

#include <lmdb.h>

#include "fs/db/db.h"

/* The environment is closed and opened again when the file moves, but never while a change is open. */
struct dbfile_user {
	/* Returns LMDB's code. */
	int (*opened)(MDB_env *env);
	/* Ends every transaction. */
	void (*closing)(void);
};

int dbfile_start(const char *path, const struct dbfile_user *user, struct reason *why);
/* Makes room for a change, or returns why there can be none. No transaction is open. */
int dbfile_prepare(enum db_need need);

#define DBFILE_UNREADABLE (MDB_KEYEXIST - 1)

/*
 * Whatever touches the mapping runs through this. Returns the result of `fn`, or DBFILE_UNREADABLE if it was cut short
 * at a page that cannot be read. A write transaction must then be left as it is: not even aborted.
 */
int dbfile_guard(int (*fn)(MDB_env *env, void *arg), void *arg);
int dbfile_commit(MDB_txn *txn);

#endif
