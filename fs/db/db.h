/*
 * The node's database: one LMDB file with the tables below. Only fibers use it.
 *
 * A change is db_begin(), puts and deletes, then db_commit(), with no wait between them. It is all or nothing, and
 * survives the death of the daemon. A failed put or delete makes the commit fail, so callers check only that.
 * What a read returns is borrowed until the next change or wait, and is not aligned: copy it out.
 *
 * A read returns 0, -ENOENT if there is no such record, or -EIO. If one fails within a change, so do all later reads
 * in it, and its commit. After any failed read, db_begin() fails for a second.
 */
#ifndef STAGEFS_DB_DB_H
#define STAGEFS_DB_DB_H

#include "fs/base/util.h"
#include "fs/db/dbfile.h"

/* Stored. docs/internals/store-format.md describes each. Numbers in keys are big-endian, so that they sort. */
enum db_table {
	DB_SETTINGS,
	DB_INODES,
	DB_ENTRIES,
	DB_XATTRS,
	DB_EXTENTS,
	DB_OWNERS,
	DB_ORPHANS,
	DB_INTENTS,
	DB_DECISIONS,
	DB_OBJECTS,
	DB_STAGING, /* keys (up to 511 bytes) and values are staging's own */
	DB_CHANGES, /* these two are staging/writeback's own */
	DB_BACKING,
	DB_NR_TABLES,
};

struct db_bytes {
	const void *data;
	size_t len;
};

/* A key of two numbers. */
struct db_key {
	uint64_t first_be, second_be;
};

struct db_key db_key(uint64_t first, uint64_t second);
uint64_t db_key_first(struct db_bytes key);
uint64_t db_key_second(struct db_bytes key);

#define DB_BYTES(object) ((struct db_bytes){ &(object), sizeof(object) })

/* `space` stays in use. */
int db_open(const char *path, const struct db_space *space, struct reason *why);
/* Refuses changes from here on, with -EROFS. Requests that are under way may still read. */
void db_close(void);

/* How many reads have failed. */
uint64_t db_misreads(void);

/* One change may add up to 256 KiB. */
int db_begin(enum db_need need);
void db_put(enum db_table table, struct db_bytes key, struct db_bytes value);
/* A missing key is no error. */
void db_delete(enum db_table table, struct db_bytes key);
int db_commit(void);
void db_abort(void);

int db_get(enum db_table table, struct db_bytes key, struct db_bytes *value);
/* Copies a value of exactly `len` bytes. */
int db_read(enum db_table table, struct db_bytes key, void *value, size_t len);
/* Finds the first record at or after `from`; db_next() finds the one after that, if nothing else was sought since. */
int db_seek(enum db_table table, struct db_bytes from, struct db_bytes *key, struct db_bytes *value);
int db_next(enum db_table table, struct db_bytes *key, struct db_bytes *value);
/* Finds the last record at or before `from`. */
int db_seek_back(enum db_table table, struct db_bytes from, struct db_bytes *key, struct db_bytes *value);
/* In a table of struct db_key: finds the first record of `first` whose second number is at least `from`. */
int db_seek_within(enum db_table table, uint64_t first, uint64_t from, uint64_t *second, struct db_bytes *value);
/* 0 if it cannot be read. */
uint64_t db_count(enum db_table table);

/* For a read that need not find anything, such as the last of a loop. */
static inline int unless_absent(int err)
{
	return err == -ENOENT ? 0 : err;
}

/* Hears of each put, of each delete (with NULL), and of the change's end. Must not wait, nor use the database. */
struct db_observer {
	void (*changed)(enum db_table table, struct db_bytes key, const struct db_bytes *value);
	void (*ended)(bool committed);
	struct db_observer *next;
};

/* `observer` stays in use for good. */
void db_observe(struct db_observer *observer);

/* How many changes a full disk has refused. */
uint64_t db_refusals(void);

#endif
