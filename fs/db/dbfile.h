/* The file beneath db.c: its mapping, growth and flushes, and what becomes of it when its disk fails. */
#ifndef STAGEFS_DB_DBFILE_H
#define STAGEFS_DB_DBFILE_H

#include "fs/base/util.h"

/* What the database asks of the storage server, whose disk it shares. Neither may wait, nor use the database. */
struct db_space {
	bool (*make_room)(uint64_t bytes); /* frees some of a full disk, and returns whether it has */
	void (*on_growth)(void);	   /* the database needs more of its disk */
};

enum db_need {
	DB_GROWS, /* refused with the disk's error when that is full or failing */
	DB_FREES, /* may use the reserve, or memory: for removals, stage-out, and finishing what was promised */
};

/* Brings every committed change to the disk, where it stays only until the next one: see journal.h. Waits. */
int db_sync(void);
/* After db_close(), for a store that is not kept: removes what the database has outside its folder. */
void db_discard(void);

/* 0, or the error of the disk for which the database is in memory or cannot be read. */
int db_fault(void);
bool db_is_readable(void);
/* The database's disk has failed another file: looks whether it fails this one too. No change is open. */
void db_check_disk(void);
/* For any file: the error of a write-back that has failed since this descriptor was last asked or flushed, or 0. */
int db_failed_writes(int fd);

uint64_t db_used_bytes(void);
/* 0 unless a full disk keeps the database from growing; else how much of the disk it needs. No change is open. */
uint64_t db_lacking_bytes(void);
bool db_make_room(uint64_t bytes);

/* The rest is for db.c. */
struct dbmap_user;
int dbfile_start(const char *path, const struct dbmap_user *user, const struct db_space *space, struct reason *why);
/* Makes room for a change, or returns why there can be none. No transaction is open. */
int dbfile_prepare(enum db_need need);

#endif
