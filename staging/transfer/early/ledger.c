#include "staging/transfer/early/ledger.h"

#include <stdlib.h>

#include "fs/loop/loop.h"

#define ROWS_PER_TURN 1024

void entry_list_add(struct entry_list *list, struct early_entry *entry)
{
	if (!(list->count & (list->count + 1)))
		list->entries = xrealloc(list->entries, 2 * (list->count + 1) * sizeof(struct early_entry *));
	list->entries[list->count++] = entry;
}

static struct early_entry *enter(struct ledger *ledger, const char *source, const char *target,
				 const struct early_record *record)
{
	struct early_entry *entry = table_find(&ledger->by_target, path_hash(target), 0, struct early_entry, by_target);
	char *own_source = xstrdup(source);

	if (!entry) {
		entry = xcalloc(1, sizeof(*entry));
		entry->path[TARGET] = xstrdup(target);
		table_insert(&ledger->by_target, &entry->by_target, path_hash(target), 0);
		entry_list_add(&ledger->all, entry);
	}
	free(entry->path[SOURCE]);
	entry->path[SOURCE] = own_source;
	entry->record = *record;
	entry->dropped = false;
	return entry;
}

static void take_row(struct ledger *ledger, struct db_bytes row)
{
	const char *source = (const char *)row.data + sizeof(struct early_record), *target;
	const char *end = (const char *)row.data + row.len;
	struct early_record record;

	if (row.len <= sizeof(record) || end[-1])
		return;
	memcpy(&record, row.data, sizeof(record));
	target = source + strlen(source) + 1;
	if (target < end && path_valid(source) && path_valid(target))
		enter(ledger, source, target, &record);
}

int ledger_load(struct ledger *ledger)
{
	struct key key = key_of(KEY_EARLY, 0, 0, 0);
	struct db_bytes row;
	int err;

	*ledger = (struct ledger){ 0 };
	while (!(err = key_seek(&key, offsetof(struct key, first), &row))) {
		take_row(ledger, row);
		key.second = htobe64(be64toh(key.second) + 1);
		if (ledger->all.count % ROWS_PER_TURN == 0)
			fiber_yield();
	}
	return unless_absent(err);
}

void ledger_clear(struct ledger *ledger)
{
	entries_for_each(entry, &ledger->all) {
		table_remove(&ledger->by_target, &entry->by_target);
		free(entry->path[SOURCE]);
		free(entry->path[TARGET]);
		free(entry);
	}
	free(ledger->all.entries);
}

struct early_entry *ledger_find(const struct ledger *ledger, const char *target)
{
	struct early_entry *entry = table_find(&ledger->by_target, path_hash(target), 0, struct early_entry, by_target);

	return entry && !entry->dropped ? entry : NULL;
}

int entry_save(const struct early_entry *entry)
{
	const struct key key = key_of(KEY_EARLY, path_hash(entry->path[TARGET]), 0, 0);
	const size_t len = sizeof(entry->record) + strlen(entry->path[SOURCE]) + strlen(entry->path[TARGET]) + 2;
	char *row = xmalloc(len);
	int err;

	stpcpy(stpcpy(mempcpy(row, &entry->record, sizeof(entry->record)), entry->path[SOURCE]) + 1,
	       entry->path[TARGET]);
	err = key_put(&key, (struct db_bytes){ row, len });
	free(row);
	return err;
}

int ledger_put(struct ledger *ledger, const char *source, const char *target, const struct early_record *record)
{
	struct early_entry *entry = enter(ledger, source, target, record);

	entry->seen = true;
	return entry_save(entry);
}

void entry_drop(struct early_entry *entry)
{
	const uint64_t hash = path_hash(entry->path[TARGET]);
	const struct key key = key_of(KEY_EARLY, hash, 0, 0), original = key_of(KEY_ORIGINAL, hash, 0, 0);

	entry->dropped = true;
	if (db_begin(DB_FREES))
		return;
	db_delete(DB_STAGING, DB_BYTES(key));
	db_delete(DB_STAGING, DB_BYTES(original));
	db_commit();
}

int original_put(const char *target, const struct original *original)
{
	const struct key key = key_of(KEY_ORIGINAL, path_hash(target), 0, 0);

	return key_put(&key, DB_BYTES(*original));
}

int original_get(const char *target, struct original *original)
{
	const struct key key = key_of(KEY_ORIGINAL, path_hash(target), 0, 0);

	return db_read(DB_STAGING, DB_BYTES(key), original, sizeof(*original));
}
