/*
 * Reads an LMDB file without LMDB, which trusts every byte of it. Each page is checked before it is used, and none is
 * visited twice, so any file at all is read in bounded time and memory. Nothing is mapped: a bad sector is an error.
 */
#ifndef STAGEFS_FSCK_BTREE_H
#define STAGEFS_FSCK_BTREE_H

#include "fs/db/db.h"

#define DATABASE_FILE "meta.db"

/* These two are LMDB's MDB_db and MDB_meta. */
struct db_tree {
	uint32_t page_bytes; /* only in the tree of free pages */
	uint16_t flags, depth;
	size_t branch_pages, leaf_pages, overflow_pages, entries, root;
};

struct db_head {
	uint32_t magic, version;
	size_t address, map_bytes;
	struct db_tree free, main;
	size_t last_page, txn;
};

struct btree_file {
	int fd;
	uint64_t file_bytes;
	struct db_head heads[2]; /* zeroed if one is not valid */
	struct db_head head;	 /* the one in use */
	size_t nr_pages;	 /* that are both in use and in the file */
	uint8_t *seen;
	uint64_t *sums; /* if not NULL: one for each page, to compare or, with `fills_sums`, to fill in */
	bool fills_sums;
};

struct db_visitor {
	/* A `doubtful` record lies on or below a page that has been reported. */
	void (*record)(void *arg, struct db_bytes key, struct db_bytes value, bool doubtful);
	/* Records may be missing between the last sound one and the next. */
	void (*fault)(void *arg, size_t page, const char *what);
	void *arg;
};

/* Reads the two heads. `fd` is borrowed. */
int btree_open(struct btree_file *db, int fd);
/* The later of the valid heads, or NULL. */
const struct db_head *btree_newest(const struct btree_file *db);
/* Whether both are valid, and one follows the other. */
bool btree_heads_agree(const struct btree_file *db);
bool btree_head_is_valid(const struct db_head *head);
/* Before any walk. */
void btree_use(struct btree_file *db, const struct db_head *head);
void btree_close(struct btree_file *db);

/* Visits the names of the tables, each with its struct db_tree. */
void btree_walk_tables(struct btree_file *db, const struct db_visitor *visitor);
/* Returns how many records it has found. */
size_t btree_walk(struct btree_file *db, const struct db_tree *tree, const struct db_visitor *visitor);
/* Last of all: checks that no page is both in use and free. Visits only faults. */
void btree_walk_free(struct btree_file *db, const struct db_visitor *visitor);

#endif
