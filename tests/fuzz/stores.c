/*
 * What is read from a kept store. The input's first byte says what the rest is: an identity file, one record, or damage
 * to a sound database. A database that passes the scan must be safe for LMDB, and show it the very same records.
 */
#include <fcntl.h>
#include <lmdb.h>
#include <sys/stat.h>

#include "fs/fsck/btree.h"
#include "fs/fsck/scan.h"
#include "tests/fuzz/fuzz.h"

#define NR_FILES 60
#define DB_PAGES 64
/* The pages that are in use lie within these. */
#define USED_PAGES 32

static const struct superblock label = { .nr_nodes = 3, .nr_disks = 1 };

static struct {
	char *folder, *path;
	int folder_fd, fd;
	uint8_t *sound, *damaged;
	size_t len, page_bytes;
} db;

static void check_label(const struct input *input)
{
	static char text[2][SUPERBLOCK_MAX_BYTES];
	static struct superblock first, second;
	struct reason why = { "" };
	size_t len;

	if (superblock_parse((const char *)input->data, input->size, "s", &first, &why) != 0) {
		MUST(*why.text);
		return;
	}
	MUST(first.node < first.nr_nodes && first.nr_nodes <= JOB_MAX_NODES);
	MUST(first.disk < first.nr_disks && first.nr_disks <= JOB_MAX_DISKS);
	len = superblock_print(&first, text[0]);
	MUST(superblock_parse(text[0], len, "s", &second, &why) == 0);
	MUST(superblock_print(&second, text[1]) == len && memcmp(text[0], text[1], len) == 0);
}

/* What rescue relies on: it makes files under these names, and indexes by these nodes. */
static void check_accepted(const struct record *record)
{
	if (record->table == TABLE_ENTRIES)
		MUST(*record->name && !strchr(record->name, '/') && strcmp(record->name, "..") != 0 &&
		     ino_home(record->entry.ino) < label.nr_nodes);
	if (record->table == TABLE_EXTENTS)
		MUST(record->extent.first < record->extent.end && record->extent.end <= FILE_MAX_CHUNKS &&
		     volume_node(record->extent.volume) < label.nr_nodes &&
		     volume_disk(record->extent.volume) < JOB_MAX_DISKS);
	if (record->table == TABLE_INODES)
		MUST(record->inode.attr.size <= FILE_MAX_BYTES && !strchr(record->name, '/'));
}

static void check_record(struct input *input)
{
	const enum store_table table = take_byte(input) % (TABLE_OTHER + 1);
	const size_t wanted = take_byte(input), key_len = MIN(wanted, input->size);
	char *key = xmalloc(key_len);
	struct record record;

	take(input, key, key_len);
	if (record_parse(&label, table, (struct db_bytes){ key, key_len },
			 (struct db_bytes){ input->data, input->size }, &record))
		check_accepted(&record);
	free(key);
}

static MDB_txn *begin(MDB_env **env, size_t nr_pages)
{
	MDB_txn *txn;

	MUST(mdb_env_create(env) == 0 && mdb_env_set_maxdbs(*env, 32) == 0 &&
	     mdb_env_set_mapsize(*env, nr_pages * db.page_bytes) == 0);
	MUST(mdb_env_open(*env, db.path, MDB_NOSUBDIR | MDB_WRITEMAP | MDB_NOLOCK | MDB_NOSYNC, 0600) == 0);
	MUST(mdb_txn_begin(*env, NULL, 0, &txn) == 0);
	return txn;
}

static void commit(MDB_env *env, MDB_txn *txn)
{
	MUST(mdb_txn_commit(txn) == 0);
	mdb_env_close(env);
}

static void put(MDB_txn *txn, enum store_table table, uint64_t first, uint64_t second, const void *value, size_t len)
{
	const uint64_t key[] = { htobe64(first), htobe64(second) };
	MDB_dbi dbi;

	MUST(mdb_dbi_open(txn, table_name(table), 0, &dbi) == 0);
	MUST(mdb_put(txn, dbi, &(MDB_val){ sizeof(key), (void *)key }, &(MDB_val){ len, (void *)value }, 0) == 0);
}

static void put_file(MDB_txn *txn, uint64_t ino)
{
	const struct inode inode = { .attr = { .ino = ino, .parent = ROOT_INO, .mode = S_IFREG, .nlink = 1 } };
	struct {
		struct entry entry;
		char name[8];
	} named = { .entry = { .ino = ino, .type = S_IFREG } };
	int len = snprintf(named.name, sizeof(named.name), "%d", (int)ino);

	put(txn, TABLE_INODES, ino, 0, &inode, offsetof(struct inode, name));
	put(txn, TABLE_ENTRIES, ROOT_INO, record_name_hash(label.job_id, named.name), &named,
	    sizeof(named.entry) + (size_t)len);
	put(txn, TABLE_EXTENTS, ino, 1, (uint64_t[2]){ 0 }, 16);
}

static void remove_database(void)
{
	unlink(db.path);
	rmdir(db.folder);
}

/* With branch, overflow and free pages. */
static void make_database(void)
{
	static const char large[5000];
	MDB_env *env;
	MDB_dbi dbi;

	db.folder = xasprintf("%s/stagefs-fuzz-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
	MUST(mkdtemp(db.folder) && atexit(remove_database) == 0);
	db.page_bytes = MIN((size_t)getpagesize(), 32 * KIB);
	db.path = xasprintf("%s/" DATABASE_FILE, db.folder);
	for (uint64_t round = 0; round < 2; round++) {
		MDB_txn *txn = begin(&env, DB_PAGES);

		for (enum store_table table = 0; table < TABLE_OTHER; table++)
			MUST(mdb_dbi_open(txn, table_name(table), MDB_CREATE, &dbi) == 0);
		for (uint64_t ino = 2 + round; ino < NR_FILES; ino += 1 + 30 * round)
			put_file(txn, ino);
		put(txn, TABLE_STAGING, round, 0, large, sizeof(large));
		commit(env, txn);
	}
	db.folder_fd = open(db.folder, O_RDONLY | O_DIRECTORY);
	db.fd = open(db.path, O_RDWR);
	db.len = DB_PAGES * db.page_bytes;
	db.sound = xmalloc(db.len);
	db.damaged = xmalloc(db.len);
	MUST(read(db.fd, db.sound, db.len) == (ssize_t)db.len);
}

/* Of the records of the known tables, in any order. */
static void add_to_sum(uint64_t *sum, enum store_table table, const uint8_t *bytes, size_t len)
{
	uint64_t hash = table + len;

	for (size_t i = 0; i < len; i++)
		hash = hash * 31 + bytes[i];
	*sum += table == TABLE_OTHER ? 0 : hash;
}

static void on_record(void *sum, const struct record *record)
{
	check_accepted(record);
	add_to_sum(sum, record->table, record->key.data, record->key.len);
	add_to_sum(sum, record->table, record->value.data, record->value.len);
}

static void check_with_lmdb(uint64_t scanned)
{
	MDB_env *env;
	/* The head may count every page as used, which loses nothing: a daemon grows the map. */
	MDB_txn *txn = begin(&env, 2 * DB_PAGES);
	uint64_t sum = 0;

	for (enum store_table table = 0; table < TABLE_OTHER; table++) {
		MDB_val key, value, found;
		MDB_cursor *cursor;
		MDB_dbi dbi;

		MUST(mdb_dbi_open(txn, table_name(table), 0, &dbi) == 0 && mdb_cursor_open(txn, dbi, &cursor) == 0);
		while (mdb_cursor_get(cursor, &key, &value, MDB_NEXT) == 0) {
			MUST(mdb_get(txn, dbi, &key, &found) == 0 && found.mv_data == value.mv_data);
			add_to_sum(&sum, table, key.mv_data, key.mv_size);
			add_to_sum(&sum, table, value.mv_data, value.mv_size);
		}
		mdb_cursor_close(cursor);
	}
	MUST(sum == scanned);
	put_file(txn, NR_FILES);
	commit(env, txn);
}

/* Each change is a page, a place in it that is often near its head, and a byte; or the file's end. */
static void check_database(struct input *input)
{
	uint8_t *bytes = db.damaged;
	const bool is_sound = !input->size;
	size_t len = db.len;
	struct reason why = { "" };
	uint64_t sum = 0;
	int err;

	memcpy(bytes, db.sound, len);
	while (input->size) {
		const size_t page = take_byte(input) % USED_PAGES, high = take_byte(input);
		const size_t at =
			page * db.page_bytes + ((high < 128 ? 0 : high << 8) + take_byte(input)) % db.page_bytes;

		bytes[at] = take_byte(input);
		len = high == 127 ? at : len;
	}
	MUST(pwrite(db.fd, bytes, len, 0) == (ssize_t)len && ftruncate(db.fd, (off_t)len) == 0);
	err = store_scan(db.folder_fd, "s", &label, &(struct scan_sink){ .record = on_record, .arg = &sum }, &why);
	MUST(!err || (err == -EUCLEAN && *why.text && !is_sound));
	if (!err)
		check_with_lmdb(sum);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct input input = { data, size };
	const uint8_t kind = take_byte(&input);

	if (!db.folder)
		make_database();
	if (kind == 'i')
		check_label(&input);
	else if (kind == 'r')
		check_record(&input);
	else
		check_database(&input);
	return 0;
}
