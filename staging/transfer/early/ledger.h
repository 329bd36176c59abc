/* The early copies, by the paths of their targets. */
#ifndef STAGEFS_STAGING_TRANSFER_EARLY_LEDGER_H
#define STAGEFS_STAGING_TRANSFER_EARLY_LEDGER_H

#include "fs/base/table.h"
#include "staging/copy/sync_state.h"

/* Stored. */
enum {
	EARLY_DIR = 1 << 0,
	EARLY_NAMED = 1 << 1, /* the copy has got its name; else it was only about to */
	EARLY_FOUND = 1 << 2, /* no early copy: the target had this version already */
	EARLY_TOP = 1 << 3,   /* as BATCH_TOP */
};

/* Stored under KEY_EARLY, and followed by both paths with their NULs. */
struct early_record {
	uint64_t run_pair;
	uint64_t ino; /* on the mount; of a directory, at the target, while it has its temporary name */
	uint64_t version, size;
	int64_t ctime_ns, born_ns;
	int64_t gone_ns; /* when a pass first missed the file, or 0 */
	uint32_t flags, unused;
};

/* Stored under KEY_ORIGINAL: what an early copy has set aside, as it was examined then. */
struct original {
	struct stamp stamp;
	struct copy_record record;
	uint32_t history, item_flags;
};

struct early_entry {
	struct table_link by_target;
	struct early_record record;
	char *path[2];
	bool seen, dropped;
	bool is_needed; /* a directory, by an early copy in it that has to stay */
};

/* It owns no entry, but for a ledger's. */
struct entry_list {
	struct early_entry **entries;
	size_t count;
};

#define entries_for_each(each, list)                                    \
	for (struct early_entry **each##_at = (list)->entries, *(each); \
	     each##_at && each##_at < (list)->entries + (list)->count && ((each) = *each##_at); each##_at++)

/* What the store had when it was loaded, and what has been added. Transfers that share targets run one at a time. */
struct ledger {
	struct entry_list all;
	struct table by_target;
};

void entry_list_add(struct entry_list *list, struct early_entry *entry);

/* Whatever it returns, ledger_clear() follows. */
int ledger_load(struct ledger *ledger);
void ledger_clear(struct ledger *ledger);
/* NULL if there is none. */
struct early_entry *ledger_find(const struct ledger *ledger, const char *target);
/* Adds or replaces the entry for these paths. */
int ledger_put(struct ledger *ledger, const char *source, const char *target, const struct early_record *record);
int entry_save(const struct early_entry *entry);
/* With its original's record. */
void entry_drop(struct early_entry *entry);

int original_put(const char *target, const struct original *original);
/* -ENOENT if nothing has been set aside. */
int original_get(const char *target, struct original *original);

#endif
