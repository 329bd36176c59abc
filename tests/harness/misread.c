/* Preloaded into daemons: reads of a database table fail while the file $STAGEFS_TEST_MISREAD/PID-TABLE exists. */
#include <dlfcn.h>
#include <limits.h>
#include <lmdb.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_TABLES 64
#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

static char switches[MAX_TABLES][PATH_MAX];

static bool fails(MDB_dbi table)
{
	return table < MAX_TABLES && !access(switches[table], F_OK);
}

int mdb_dbi_open(MDB_txn *txn, const char *name, unsigned int flags, MDB_dbi *dbi)
{
	const int code = REAL(mdb_dbi_open)(txn, name, flags, dbi);

	if (!code && name && *dbi < MAX_TABLES)
		snprintf(switches[*dbi], PATH_MAX, "%s/%d-%s", getenv("STAGEFS_TEST_MISREAD"), (int)getpid(), name);
	return code;
}

int mdb_get(MDB_txn *txn, MDB_dbi dbi, MDB_val *key, MDB_val *data)
{
	return fails(dbi) ? MDB_CORRUPTED : REAL(mdb_get)(txn, dbi, key, data);
}

int mdb_cursor_get(MDB_cursor *cursor, MDB_val *key, MDB_val *data, MDB_cursor_op op)
{
	return fails(mdb_cursor_dbi(cursor)) ? MDB_CORRUPTED : REAL(mdb_cursor_get)(cursor, key, data, op);
}
