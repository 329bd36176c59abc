/* Tables and transactions. The node lock does the work of LMDB's own locks. */
#include "fs/db/db.h"

#include <assert.h>
#include <endian.h>
#include <string.h>

#include "fs/base/log.h"
#include "fs/db/dbmap.h"

/* Work that began before a read failed may not know of it, and must record nothing. */
#define DOUBT_NS NS_PER_S
#define LEAST_PAGE_BYTES (4 * KIB)

static const char *const table_names[DB_NR_TABLES] = {
	[DB_SETTINGS] = "settings",   [DB_INODES] = "inodes", [DB_ENTRIES] = "entries", [DB_XATTRS] = "xattrs",
	[DB_EXTENTS] = "extents",     [DB_OWNERS] = "owners", [DB_ORPHANS] = "orphans", [DB_INTENTS] = "intents",
	[DB_DECISIONS] = "decisions", [DB_OBJECTS] = "parts", [DB_STAGING] = "staging", [DB_CHANGES] = "changes",
	[DB_BACKING] = "backing",
};

/* One call of LMDB's. */
struct lmdb_call {
	enum {
		BEGIN,
		PUT,
		DELETE,
		GET,
		MOVE,
		COUNT
	} verb;
	enum db_table table;
	MDB_cursor_op how;
	MDB_val key, value;
};

static struct {
	MDB_dbi tables[DB_NR_TABLES];
	MDB_txn *change; /* between db_begin() and its end, unless it has been abandoned */
	int change_err;	 /* why that change has failed; 0 outside one */
	MDB_txn *view;	 /* for reads outside a change */
	bool view_open;
	MDB_cursor *cursors[DB_NR_TABLES]; /* of whichever of the two is in use */
	bool closed;
	uint64_t misreads, refusals;
	int64_t doubt_until_ns;
	struct db_observer *observers;
} db;

void db_observe(struct db_observer *observer)
{
	observer->next = db.observers;
	db.observers = observer;
}

static void tell_change(enum db_table table, struct db_bytes key, const struct db_bytes *value)
{
	for (const struct db_observer *observer = db.observers; observer; observer = observer->next)
		observer->changed(table, key, value);
}

static void tell_end(bool committed)
{
	for (const struct db_observer *observer = db.observers; observer; observer = observer->next)
		observer->ended(committed);
}

struct db_key db_key(uint64_t first, uint64_t second)
{
	return (struct db_key){ htobe64(first), htobe64(second) };
}

static uint64_t key_number(struct db_bytes key, size_t offset)
{
	uint64_t number = 0;

	if (key.len >= offset + sizeof(number))
		memcpy(&number, (const char *)key.data + offset, sizeof(number));
	return be64toh(number);
}

uint64_t db_key_first(struct db_bytes key)
{
	return key_number(key, 0);
}

uint64_t db_key_second(struct db_bytes key)
{
	return key_number(key, sizeof(uint64_t));
}

static int to_errno(int code)
{
	if (code == MDB_MAP_FULL)
		return -ENOSPC;
	if (code < 0 && code != DBMAP_UNREADABLE)
		log_error("database: %s", mdb_strerror(code));
	return code < 0 ? -EIO : -code;
}

static MDB_val to_val(struct db_bytes bytes)
{
	return (MDB_val){ bytes.len, (void *)bytes.data };
}

static struct db_bytes to_bytes(MDB_val val)
{
	return (struct db_bytes){ val.mv_data, val.mv_size };
}

static void close_cursors(void)
{
	for (size_t i = 0; i < DB_NR_TABLES; i++) {
		if (db.cursors[i])
			mdb_cursor_close(db.cursors[i]);
		db.cursors[i] = NULL;
	}
}

static void close_view(void)
{
	close_cursors();
	if (db.view_open)
		mdb_txn_reset(db.view);
	db.view_open = false;
}

static int open_view(MDB_env *env)
{
	int code = db.view ? mdb_txn_renew(db.view) : mdb_txn_begin(env, NULL, MDB_RDONLY, &db.view);

	db.view_open = !code;
	return code;
}

static int find(MDB_txn *txn, struct lmdb_call *access)
{
	MDB_cursor **cursor = &db.cursors[access->table];
	int code = access->verb == MOVE && !*cursor ? mdb_cursor_open(txn, db.tables[access->table], cursor) : 0;

	if (!code && access->verb == MOVE)
		code = mdb_cursor_get(*cursor, &access->key, &access->value, access->how);
	else if (!code)
		code = mdb_get(txn, db.tables[access->table], &access->key, &access->value);
	/* A long value has pages of its own, and the caller reads it unguarded. */
	for (size_t left = code ? 0 : access->value.mv_size; left; left -= MIN(left, LEAST_PAGE_BYTES))
		(void)((volatile char *)access->value.mv_data)[left - 1];
	return code;
}

static int run_access(MDB_env *env, void *arg)
{
	struct lmdb_call *access = arg;
	MDB_stat stat = { 0 };
	MDB_txn *txn;
	int code;

	if (access->verb == BEGIN)
		return mdb_txn_begin(env, NULL, 0, &db.change);
	if (access->verb == PUT)
		return mdb_put(db.change, db.tables[access->table], &access->key, &access->value, 0);
	if (access->verb == DELETE)
		return mdb_del(db.change, db.tables[access->table], &access->key, NULL);
	if (!db.change && !db.view_open && (code = open_view(env)))
		return code;
	txn = db.change ? db.change : db.view;
	if (access->verb != COUNT)
		return find(txn, access);
	code = mdb_stat(txn, db.tables[access->table], &stat);
	access->value.mv_size = stat.ms_entries;
	return code;
}

static int try_access(struct lmdb_call *access)
{
	int code = dbmap_guard(run_access, access);

	/* LMDB may have left cursors of its own stack among the change's, so none of them can be closed. */
	if (code == DBMAP_UNREADABLE && db.change) {
		memset(db.cursors, 0, sizeof(db.cursors));
		db.change = NULL;
		db.change_err = -EIO;
	}
	return code;
}

static void misread(int code)
{
	int64_t now_ns = monotonic_ns();

	if (now_ns > db.doubt_until_ns && code != DBMAP_UNREADABLE)
		log_error("cannot read the database: %s", mdb_strerror(code));
	db.doubt_until_ns = now_ns + DOUBT_NS;
	db.misreads++;

	if (db.change)
		db.change_err = -EIO;
	else
		close_view();
}

static int try_read(struct lmdb_call *access)
{
	int code;

	/* A failed change deletes nothing more, so a loop that deletes what it finds would never end. */
	if (db.change_err)
		return -EIO;
	code = try_access(access);
	if (code && code != MDB_NOTFOUND)
		misread(code);
	if (code == MDB_NOTFOUND)
		return -ENOENT;
	return code ? -EIO : 0;
}

uint64_t db_misreads(void)
{
	return db.misreads;
}

uint64_t db_refusals(void)
{
	return db.refusals;
}

int db_begin(enum db_need need)
{
	int err;

	assert(!db.change);
	if (db.closed)
		return -EROFS;
	if (db.misreads && monotonic_ns() < db.doubt_until_ns)
		return -EIO;
	close_view();
	err = dbfile_prepare(need);
	db.refusals += err == -ENOSPC;
	if (err)
		return err;
	err = to_errno(try_access(&(struct lmdb_call){ .verb = BEGIN }));
	db.change_err = 0;
	return err;
}

void db_put(enum db_table table, struct db_bytes key, struct db_bytes value)
{
	struct lmdb_call access = { .verb = PUT, .table = table, .key = to_val(key), .value = to_val(value) };

	tell_change(table, key, &value);
	if (!db.change_err)
		db.change_err = to_errno(try_access(&access));
}

void db_delete(enum db_table table, struct db_bytes key)
{
	struct lmdb_call access = { .verb = DELETE, .table = table, .key = to_val(key) };
	int code;

	tell_change(table, key, NULL);
	code = db.change_err ? 0 : try_access(&access);
	if (code && code != MDB_NOTFOUND)
		db.change_err = to_errno(code);
}

void db_abort(void)
{
	close_cursors();
	mdb_txn_abort(db.change);
	db.change = NULL;
	db.change_err = 0;
	tell_end(false);
}

int db_commit(void)
{
	MDB_txn *change = db.change;
	int err = db.change_err;

	if (err) {
		db_abort();
		return err;
	}
	close_cursors();
	db.change = NULL;
	err = to_errno(dbmap_commit(change));
	tell_end(!err);
	return err;
}

int db_get(enum db_table table, struct db_bytes key, struct db_bytes *value)
{
	struct lmdb_call access = { .verb = GET, .table = table, .key = to_val(key) };
	const int err = try_read(&access);

	if (!err)
		*value = to_bytes(access.value);
	return err;
}

int db_read(enum db_table table, struct db_bytes key, void *value, size_t len)
{
	struct db_bytes stored;
	const int err = db_get(table, key, &stored);

	if (err)
		return err;
	if (stored.len != len) {
		misread(MDB_CORRUPTED);
		return -EIO;
	}
	memcpy(value, stored.data, len);
	return 0;
}

static int move_cursor(enum db_table table, MDB_cursor_op how, MDB_val at, struct db_bytes *key, struct db_bytes *value)
{
	struct lmdb_call access = { .verb = MOVE, .table = table, .how = how, .key = at };
	const int err = try_read(&access);

	if (err)
		return err;
	*key = to_bytes(access.key);
	*value = to_bytes(access.value);
	return 0;
}

int db_seek(enum db_table table, struct db_bytes from, struct db_bytes *key, struct db_bytes *value)
{
	return move_cursor(table, from.len ? MDB_SET_RANGE : MDB_FIRST, to_val(from), key, value);
}

int db_next(enum db_table table, struct db_bytes *key, struct db_bytes *value)
{
	return move_cursor(table, MDB_NEXT, (MDB_val){ 0 }, key, value);
}

int db_seek_back(enum db_table table, struct db_bytes from, struct db_bytes *key, struct db_bytes *value)
{
	const int err = db_seek(table, from, key, value);

	if (err)
		return err == -ENOENT ? move_cursor(table, MDB_LAST, (MDB_val){ 0 }, key, value) : err;
	if (key->len == from.len && !memcmp(key->data, from.data, from.len))
		return 0;
	return move_cursor(table, MDB_PREV, (MDB_val){ 0 }, key, value);
}

int db_seek_within(enum db_table table, uint64_t first, uint64_t from, uint64_t *second, struct db_bytes *value)
{
	struct db_key start = db_key(first, from);
	struct db_bytes key;
	const int err = db_seek(table, DB_BYTES(start), &key, value);

	if (err || db_key_first(key) != first)
		return err ? err : -ENOENT;
	*second = db_key_second(key);
	return 0;
}

uint64_t db_count(enum db_table table)
{
	struct lmdb_call access = { .verb = COUNT, .table = table };

	return try_access(&access) ? 0 : access.value.mv_size;
}

static int open_tables(MDB_env *env)
{
	MDB_txn *txn;
	int code = mdb_txn_begin(env, NULL, 0, &txn);

	if (code)
		return code;
	for (size_t i = 0; i < DB_NR_TABLES && !code; i++)
		code = mdb_dbi_open(txn, table_names[i], MDB_CREATE, &db.tables[i]);
	if (!code)
		return mdb_txn_commit(txn);
	mdb_txn_abort(txn);
	return code;
}

static void end_view(void)
{
	close_view();
	mdb_txn_abort(db.view);
	db.view = NULL;
}

int db_open(const char *path, const struct db_space *space, struct reason *why)
{
	static const struct dbmap_user user = { open_tables, end_view, DB_NR_TABLES };

	return dbfile_start(path, &user, space, why);
}

void db_close(void)
{
	db.closed = true;
}
