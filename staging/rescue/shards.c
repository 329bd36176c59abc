#include "staging/rescue/shards.h"

#include <stdlib.h>
#include <sys/stat.h>

/* Keyed as the entry that an inode would have. */
struct claim {
	struct row_key key;
	const struct catalog_inode *inode;
};

bool dir_was_split(const struct catalog *catalog, uint64_t dir)
{
	return rows_find(&catalog->split_dirs, dir, 0);
}

static uint32_t holder_of(const struct catalog *catalog, uint64_t dir, uint64_t hash)
{
	return dir_was_split(catalog, dir) ? shard_of(hash, catalog->superblock.nr_nodes) : ino_home(dir);
}

static bool covers(const struct entry_gap *gap, uint64_t dir)
{
	return gap->key.second <= dir && dir <= gap->last;
}

static bool node_has_gap(const struct catalog *catalog, uint32_t node, uint64_t dir)
{
	rows_for_each_of(gap, &catalog->entry_gaps, node, struct entry_gap)
		if (covers(gap, dir))
			return true;
	return false;
}

bool entry_is_in_gap(const struct catalog *catalog, uint64_t dir, uint64_t hash)
{
	return node_has_gap(catalog, holder_of(catalog, dir, hash), dir);
}

bool dir_has_gap(const struct catalog *catalog, uint64_t dir)
{
	if (!dir_was_split(catalog, dir))
		return node_has_gap(catalog, ino_home(dir), dir);
	for (size_t i = 0; i < catalog->entry_gaps.count; i++)
		if (covers(rows_at(&catalog->entry_gaps, i), dir))
			return true;
	return false;
}

int64_t entry_changed_ns(const struct catalog *catalog, const struct catalog_entry *entry)
{
	const uint64_t ino = entry->key.first;
	const struct catalog_inode *dir = catalog_inode(catalog, ino);
	const struct catalog_shard *shard =
		rows_find(&catalog->shards, ino, holder_of(catalog, ino, entry->key.second));
	const struct catalog_inode *inode = catalog_inode(catalog, entry->ino);

	if (!dir_was_split(catalog, ino))
		return dir ? dir->ctime_ns : 0;
	if (shard && shard->changed_ns)
		return shard->changed_ns;
	/* The home's time would count changes that this store has missed. */
	return inode && inode->parent == ino && inode->name && !strcmp(inode->name, entry->name) ? inode->ctime_ns : 0;
}

/* The home's flag decides. A shard that has heard of it speaks for a home that is lost, or was not flushed. */
static void find_split_dirs(struct catalog *catalog)
{
	uint64_t last = 0;

	for (size_t i = 0; i < catalog->inodes.count; i++) {
		const struct catalog_inode *inode = rows_at(&catalog->inodes, i);

		if (S_ISDIR(inode->mode) && inode->flags & INODE_SPLIT)
			rows_add(&catalog->split_dirs, inode->key.first, 0);
	}
	for (size_t i = 0; i < catalog->shards.count; i++) {
		const struct catalog_shard *shard = rows_at(&catalog->shards, i);

		if (shard->is_final && shard->key.first != last)
			rows_add(&catalog->split_dirs, last = shard->key.first, 0);
	}
	rows_sort(&catalog->split_dirs);
}

/* A home learns of its shards' changes only when it is asked for the directory's times. */
static void catch_up_times(const struct catalog *catalog)
{
	for (size_t i = 0; i < catalog->shards.count; i++) {
		const struct catalog_shard *shard = rows_at(&catalog->shards, i);
		struct catalog_inode *dir = catalog_inode(catalog, shard->key.first);

		if (dir && dir_was_split(catalog, shard->key.first) && shard->changed_ns > dir->mtime_set_ns)
			dir->mtime_ns = dir->mtime_set_ns = shard->changed_ns;
	}
}

/* The copies of a split that was not committed, and the originals of one that was. */
static void drop_leftovers(struct catalog *catalog)
{
	struct catalog_entry *all = (struct catalog_entry *)catalog->entries.data;
	size_t kept = 0;

	for (size_t i = 0; i < catalog->entries.count; i++) {
		if (all[i].node == holder_of(catalog, all[i].key.first, all[i].key.second))
			all[kept++] = all[i];
		else
			free(all[i].name);
	}
	catalog->entries.count = catalog->entries.nr_sorted = kept;
}

void shards_settle(struct catalog *catalog)
{
	find_split_dirs(catalog);
	catch_up_times(catalog);
	drop_leftovers(catalog);
}

static struct rows list_claims(const struct catalog *catalog)
{
	struct rows claims = ROWS_OF(struct claim);

	for (size_t i = 0; i < catalog->inodes.count; i++) {
		const struct catalog_inode *inode = rows_at(&catalog->inodes, i);
		uint64_t hash;

		if (inode->trust != TRUST_SOUND || !inode->nlink || !inode->name || !inode->has_its_name ||
		    !dir_was_split(catalog, inode->parent) || !catalog_inode(catalog, inode->parent))
			continue;
		hash = record_name_hash(catalog->superblock.job_id, inode->name);
		if (entry_is_in_gap(catalog, inode->parent, hash) && !rows_find(&catalog->entries, inode->parent, hash))
			((struct claim *)rows_add(&claims, inode->parent, hash))->inode = inode;
	}
	rows_sort(&claims);
	return claims;
}

static bool is_rival(const struct rows *claims, size_t i, size_t other)
{
	return other < claims->count && !memcmp(rows_at(claims, i), rows_at(claims, other), sizeof(struct row_key));
}

/* After a power cut two inodes may record one name. Then neither gets it. */
void shards_restore_names(struct catalog *catalog)
{
	struct rows claims = list_claims(catalog);

	for (size_t i = 0; i < claims.count; i++) {
		const struct claim *claim = rows_at(&claims, i);
		struct catalog_entry *entry;

		if ((i && is_rival(&claims, i, i - 1)) || is_rival(&claims, i, i + 1))
			continue;
		entry = rows_add(&catalog->entries, claim->key.first, claim->key.second);
		entry->ino = claim->inode->key.first;
		entry->type = claim->inode->mode & S_IFMT;
		entry->name = xstrdup(claim->inode->name);
	}
	rows_free(&claims);
	rows_sort(&catalog->entries);
}
