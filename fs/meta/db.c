/*
 * LMDB, written through its mapping and without flushes: the page cache outlives the daemon. The node lock does the
 * work of LMDB's own locks. A store to a mapped page that has no disk block would be a SIGBUS, so the map is never
 * larger than what has been allocated.
 */
#include "fs/meta/db.h"

#include <assert.h>
#include <endian.h>
#include <fcntl.h>
#include <lmdb.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/base/loop.h"

/* DB_GROWS leaves this much of the map unused: room for the change itself, and the reserve. */
#define HEADROOM_BYTES MIB
#define FIRST_BYTES (2 * MIB)
#define MAX_STEP_BYTES (64 * MIB)

static const char *const table_names[DB_NR_TABLES] = {
	[DB_SETTINGS] = "settings",   [DB_INODES] = "inodes", [DB_ENTRIES] = "entries", [DB_XATTRS] = "xattrs",
	[DB_EXTENTS] = "extents",     [DB_OWNERS] = "owners", [DB_ORPHANS] = "orphans", [DB_INTENTS] = "intents",
	[DB_DECISIONS] = "decisions", [DB_PARTS] = "parts",   [DB_STAGING] = "staging", [DB_CHANGES] = "changes",
	[DB_BACKING] = "backing",
};

static struct {
	MDB_env *env;
	int fd;
	MDB_dbi tables[DB_NR_TABLES];
	size_t map_bytes, page_bytes;
	MDB_txn *change; /* between db_begin() and its end */
	int change_err;
	MDB_txn *view; /* for reads outside a change */
	bool view_open;
	MDB_cursor *cursors[DB_NR_TABLES]; /* of whichever of the two is in use */
	bool unsynced, closed;
	struct rounds syncs;
} db;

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
	if (code < 0)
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

/* A read that fails could only be taken for "no such record", and that must never be said wrongly. */
static void must(int code)
{
	if (!code)
		return;
	log_error("cannot read the database: %s", mdb_strerror(code));
	_exit(1);
}

static MDB_txn *reader(void)
{
	if (db.change)
		return db.change;
	if (!db.view_open)
		must(db.view ? mdb_txn_renew(db.view) : mdb_txn_begin(db.env, NULL, MDB_RDONLY, &db.view));
	db.view_open = true;
	return db.view;
}

static bool was_found(int code)
{
	/* After a failed put the change is lost anyway, and its commit will say so. */
	if (code != MDB_NOTFOUND && !(db.change && db.change_err))
		must(code);
	return !code;
}

static int grow(size_t step_bytes)
{
	int err = posix_fallocate(db.fd, (off_t)db.map_bytes, (off_t)step_bytes);

	if (err)
		return err == EDQUOT || err == EFBIG ? -ENOSPC : -err;
	must(mdb_env_set_mapsize(db.env, db.map_bytes + step_bytes));
	db.map_bytes += step_bytes;
	return 0;
}

bool (*db_make_room)(uint64_t bytes);

static int keep_headroom(void)
{
	MDB_envinfo info;
	int err;

	mdb_env_info(db.env, &info);
	if ((info.me_last_pgno + 1) * db.page_bytes + HEADROOM_BYTES <= db.map_bytes)
		return 0;
	if (!grow(MIN(db.map_bytes, MAX_STEP_BYTES)))
		return 0;
	while ((err = grow(HEADROOM_BYTES)) == -ENOSPC && db_make_room && db_make_room(HEADROOM_BYTES))
		;
	return err;
}

int db_begin(enum db_need need)
{
	int err;

	assert(!db.change);
	if (db.closed)
		return -EROFS;
	close_view();
	err = keep_headroom();
	if (err && need == DB_GROWS)
		return err;
	db.change_err = 0;
	return to_errno(mdb_txn_begin(db.env, NULL, 0, &db.change));
}

void db_put(enum db_table table, struct db_bytes key, struct db_bytes value)
{
	MDB_val key_val = to_val(key), value_val = to_val(value);

	if (!db.change_err)
		db.change_err = to_errno(mdb_put(db.change, db.tables[table], &key_val, &value_val, 0));
}

void db_delete(enum db_table table, struct db_bytes key)
{
	MDB_val key_val = to_val(key);
	int code = db.change_err ? 0 : mdb_del(db.change, db.tables[table], &key_val, NULL);

	if (code && code != MDB_NOTFOUND)
		db.change_err = to_errno(code);
}

void db_abort(void)
{
	close_cursors();
	mdb_txn_abort(db.change);
	db.change = NULL;
}

int db_commit(void)
{
	MDB_txn *change = db.change;

	if (db.change_err) {
		db_abort();
		return db.change_err;
	}
	close_cursors();
	db.change = NULL;
	db.unsynced = true;
	return to_errno(mdb_txn_commit(change));
}

bool db_get(enum db_table table, struct db_bytes key, struct db_bytes *value)
{
	MDB_val key_val = to_val(key), value_val;

	if (!was_found(mdb_get(reader(), db.tables[table], &key_val, &value_val)))
		return false;
	*value = to_bytes(value_val);
	return true;
}

bool db_read(enum db_table table, struct db_bytes key, void *value, size_t len)
{
	struct db_bytes stored;

	if (!db_get(table, key, &stored))
		return false;
	if (stored.len != len)
		must(MDB_CORRUPTED);
	memcpy(value, stored.data, len);
	return true;
}

static bool move_cursor(enum db_table table, MDB_cursor_op how, MDB_val at, struct db_bytes *key,
			struct db_bytes *value)
{
	MDB_txn *txn = reader();
	MDB_val found;

	if (!db.cursors[table] && !was_found(mdb_cursor_open(txn, db.tables[table], &db.cursors[table])))
		return false;
	if (!was_found(mdb_cursor_get(db.cursors[table], &at, &found, how)))
		return false;
	*key = to_bytes(at);
	*value = to_bytes(found);
	return true;
}

bool db_seek(enum db_table table, struct db_bytes from, struct db_bytes *key, struct db_bytes *value)
{
	return move_cursor(table, from.len ? MDB_SET_RANGE : MDB_FIRST, to_val(from), key, value);
}

bool db_next(enum db_table table, struct db_bytes *key, struct db_bytes *value)
{
	return move_cursor(table, MDB_NEXT, (MDB_val){ 0 }, key, value);
}

bool db_seek_back(enum db_table table, struct db_bytes from, struct db_bytes *key, struct db_bytes *value)
{
	if (!db_seek(table, from, key, value))
		return move_cursor(table, MDB_LAST, (MDB_val){ 0 }, key, value);
	if (key->len == from.len && !memcmp(key->data, from.data, from.len))
		return true;
	return move_cursor(table, MDB_PREV, (MDB_val){ 0 }, key, value);
}

bool db_seek_within(enum db_table table, uint64_t first, uint64_t from, uint64_t *second, struct db_bytes *value)
{
	struct db_key start = db_key(first, from);
	struct db_bytes key;

	if (!db_seek(table, DB_BYTES(start), &key, value) || db_key_first(key) != first)
		return false;
	*second = db_key_second(key);
	return true;
}

uint64_t db_count(enum db_table table)
{
	MDB_stat stat;

	return mdb_stat(reader(), db.tables[table], &stat) ? 0 : stat.ms_entries;
}

static int sync_file(void *arg)
{
	int err;

	(void)arg;
	if (!db.unsynced)
		return 0;
	db.unsynced = false;
	loop_leave(LEAVE_LONG);
	err = fdatasync(db.fd) ? -errno : 0;
	loop_enter();
	if (err)
		db.unsynced = true;
	return err;
}

int db_sync(void)
{
	return rounds_join(&db.syncs, sync_file, NULL);
}

static int open_tables(void)
{
	int err = db_begin(DB_FREES);

	if (err)
		return err;
	for (size_t i = 0; i < DB_NR_TABLES && !db.change_err; i++)
		db.change_err = to_errno(mdb_dbi_open(db.change, table_names[i], MDB_CREATE, &db.tables[i]));
	return db_commit();
}

static int open_env(const char *path)
{
	const unsigned int flags = MDB_NOSUBDIR | MDB_WRITEMAP | MDB_NOSYNC | MDB_NOLOCK | MDB_NORDAHEAD;
	struct stat file;
	MDB_stat stat;
	int code;

	db.map_bytes = lstat(path, &file) ? FIRST_BYTES : MAX((size_t)file.st_size, FIRST_BYTES);
	code = mdb_env_create(&db.env);
	if (!code)
		code = mdb_env_set_maxdbs(db.env, DB_NR_TABLES);
	if (!code)
		code = mdb_env_set_mapsize(db.env, db.map_bytes);
	if (!code)
		code = mdb_env_open(db.env, path, flags, 0600);
	if (!code)
		code = mdb_env_get_fd(db.env, &db.fd);
	if (!code)
		code = mdb_env_stat(db.env, &stat);
	if (code)
		return code;
	db.page_bytes = stat.ms_psize;
	fcntl(db.fd, F_SETFD, FD_CLOEXEC);
	return posix_fallocate(db.fd, 0, (off_t)db.map_bytes);
}

/* LMDB writes a new file's first pages through the mapping, so make sure beforehand that the disk has room. */
static int check_room(const char *path)
{
	int err, fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

	if (fd < 0)
		return errno == EEXIST ? 0 : errno;
	err = posix_fallocate(fd, 0, FIRST_BYTES);
	close(fd);
	unlink(path);
	return err;
}

int db_open(const char *path, struct reason *why)
{
	int code = check_room(path);

	if (!code)
		code = open_env(path);
	if (!code)
		code = -open_tables();
	if (code)
		return reason_set(why, code < 0 ? -EIO : -code, "cannot open %s: %s", path, mdb_strerror(code));
	return 0;
}

void db_close(void)
{
	db.closed = true;
}
