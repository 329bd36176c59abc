#include "fs/base/table.h"

#include <stdlib.h>

#define MIN_BUCKETS 16

uint64_t table_hash(uint64_t key, uint64_t subkey)
{
	uint64_t hash = (key ^ (key >> 32)) * 0x9e3779b97f4a7c15ULL + subkey;

	hash = (hash ^ (hash >> 29)) * 0xbf58476d1ce4e5b9ULL;
	return hash ^ (hash >> 32);
}

static struct table_link **bucket_of(const struct table *table, uint64_t key, uint64_t subkey)
{
	return &table->buckets[table_hash(key, subkey) & (table->nr_buckets - 1)];
}

static void push(struct table *table, struct table_link *link)
{
	struct table_link **bucket = bucket_of(table, link->key, link->subkey);

	link->next = *bucket;
	*bucket = link;
}

static void resize(struct table *table, size_t nr_buckets)
{
	struct table old = *table;

	table->buckets = xcalloc(nr_buckets, sizeof(void *));
	table->nr_buckets = nr_buckets;
	for (size_t i = 0; i < old.nr_buckets; i++) {
		for (struct table_link *link = old.buckets[i], *next; link; link = next) {
			next = link->next;
			push(table, link);
		}
	}
	free(old.buckets);
}

void table_insert(struct table *table, struct table_link *link, uint64_t key, uint64_t subkey)
{
	if (table->count >= table->nr_buckets)
		resize(table, MAX(table->nr_buckets * 2, MIN_BUCKETS));
	link->key = key;
	link->subkey = subkey;
	push(table, link);
	table->count++;
}

void table_remove(struct table *table, struct table_link *link)
{
	struct table_link **at = bucket_of(table, link->key, link->subkey);

	while (*at != link)
		at = &(*at)->next;
	*at = link->next;
	table->count--;
	if (!table->count) {
		free(table->buckets);
		*table = (struct table){ 0 };
	} else if (table->nr_buckets > MIN_BUCKETS && table->count < table->nr_buckets / 8) {
		resize(table, table->nr_buckets / 2);
	}
}

void *table_find_item(const struct table *table, uint64_t key, uint64_t subkey, size_t link_offset)
{
	if (!table->count)
		return NULL;
	for (struct table_link *link = *bucket_of(table, key, subkey); link; link = link->next)
		if (link->key == key && link->subkey == subkey)
			return (char *)link - link_offset;
	return NULL;
}

uint64_t *table_keys(const struct table *table, size_t *count)
{
	uint64_t *keys = xcalloc(table->count + 1, sizeof(*keys));

	*count = 0;
	for (size_t i = 0; i < table->nr_buckets; i++)
		for (const struct table_link *link = table->buckets[i]; link; link = link->next)
			keys[(*count)++] = link->key;
	return keys;
}
