/*
 * The node's database: one LMDB file with the tables below. Only fibers use it.
 *
 * A change is db_begin(), puts and deletes, then db_commit(), with no wait between them. It is all or nothing, and
 * survives the death of the daemon. A failed put or delete makes the commit fail, so callers check only that.
 * What a read returns is borrowed until the next change or wait, and is not aligned: copy it out.
 *
 * A read that fails finds nothing. The calls that this node is serving then fail with -EIO, and so do changes for a
 * while. Code outside a handler that would draw a conclusion from an absence compares db_misreads() before and after.
 */
#ifndef STAGEFS_DB_DB_H
#define STAGEFS_DB_DB_H

#include "fs/base/util.h"

/* Stored. docs/store-format.md describes each. Numbers in keys are big-endian, so that they sort. */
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

int db_open(const char *path, struct reason *why);
/* Refuses changes from here on, with -EROFS. Requests that are under way may still read. */
void db_close(void);
/* Brings every committed change to the disk, where it stays only until the next one: see journal.h. Waits. */
int db_sync(void);
/* After db_close(), for a store that is not kept: removes what the database has outside its folder. */
void db_discard(void);

/* 0, or the error of the disk for which the database is in memory or cannot be read. */
int db_fault(void);
bool db_is_readable(void);
/* The database's disk has failed another file: looks whether it fails this one too. No change is open. */
void db_check_disk(void);
uint64_t db_misreads(void);
/* For any file: the error of a write-back that has failed since this descriptor was last asked or flushed, or 0. */
int db_failed_writes(int fd);

enum db_need {
	DB_GROWS, /* refused with the disk's error when that is full or failing */
	DB_FREES, /* may use the reserve, or memory: for removals, stage-out, and finishing what was promised */
};

/* One change may add up to 256 KiB. */
int db_begin(enum db_need need);
void db_put(enum db_table table, struct db_bytes key, struct db_bytes value);
/* A missing key is no error. */
void db_delete(enum db_table table, struct db_bytes key);
int db_commit(void);
void db_abort(void);

bool db_get(enum db_table table, struct db_bytes key, struct db_bytes *value);
/* Copies a value of exactly `len` bytes. */
bool db_read(enum db_table table, struct db_bytes key, void *value, size_t len);
/* Finds the first record at or after `from`; db_next() finds the one after that, if nothing else was sought since. */
bool db_seek(enum db_table table, struct db_bytes from, struct db_bytes *key, struct db_bytes *value);
bool db_next(enum db_table table, struct db_bytes *key, struct db_bytes *value);
/* Finds the last record at or before `from`. */
bool db_seek_back(enum db_table table, struct db_bytes from, struct db_bytes *key, struct db_bytes *value);
/* In a table of struct db_key: finds the first record of `first` whose second number is at least `from`. */
bool db_seek_within(enum db_table table, uint64_t first, uint64_t from, uint64_t *second, struct db_bytes *value);
uint64_t db_count(enum db_table table);

/* If set, hears of each put, of each delete (with NULL), and of the change's end. Must not wait, nor use the database.
 */
extern const struct db_observer {
	void (*changed)(enum db_table table, struct db_bytes key, const struct db_bytes *value);
	void (*ended)(bool committed);
} * db_observer;

uint64_t db_used_bytes(void);
/* 0 unless a full disk keeps the database from growing; else how much of the disk it needs. No change is open. */
uint64_t db_lacking_bytes(void);
/* How many changes a full disk has refused. */
uint64_t db_refusals(void);
/* If set, is asked to free some of a full disk, and returns whether it has. Must not wait, nor use the database. */
extern bool (*db_make_room)(uint64_t bytes);
/* If set, is told each time that the database needs more of its disk. The same rules hold. */
extern void (*db_on_growth)(void);

#endif
