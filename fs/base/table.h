/* A hash table keyed by two numbers, whose links live in its items. An empty table is all zeros. It takes no lock. */
#ifndef STAGEFS_BASE_TABLE_H
#define STAGEFS_BASE_TABLE_H

#include "fs/base/util.h"

struct table_link {
	struct table_link *next;
	uint64_t key, subkey;
};

struct table {
	struct table_link **buckets;
	size_t nr_buckets, count;
};

uint64_t table_hash(uint64_t key, uint64_t subkey);
/* The key must not be in the table yet. */
void table_insert(struct table *table, struct table_link *link, uint64_t key, uint64_t subkey);
void table_remove(struct table *table, struct table_link *link);
void *table_find_item(const struct table *table, uint64_t key, uint64_t subkey, size_t link_offset);
/* Every item's first key, in an array that the caller frees. */
uint64_t *table_keys(const struct table *table, size_t *count);

/* The item with that key, or NULL. */
#define table_find(table, key, subkey, type, member) \
	((type *)table_find_item(table, key, subkey, offsetof(type, member)))

#endif
