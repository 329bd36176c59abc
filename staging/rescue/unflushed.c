#include "staging/rescue/unflushed.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "staging/rescue/shards.h"

/* Keyed by the inode, and by a number that falls as its directory's change time rises. */
struct entry_age {
	struct row_key key;
	struct catalog_entry *entry;
};

static struct rows list_by_inode(const struct catalog *catalog)
{
	struct rows ages = ROWS_OF(struct entry_age);

	for (size_t i = 0; i < catalog->entries.count; i++) {
		struct catalog_entry *entry = rows_at(&catalog->entries, i);
		const uint64_t age = (uint64_t)INT64_MAX - (uint64_t)entry_changed_ns(catalog, entry);

		if (entry->ino && !entry->doubtful)
			((struct entry_age *)rows_add(&ages, entry->ino, age))->entry = entry;
	}
	rows_sort(&ages);
	return ages;
}

/* The directory that missed a move has not changed since before it. A file may keep both names. */
static void drop_former_names(const struct catalog *catalog, const struct rows *ages)
{
	for (size_t i = 1; i < ages->count; i++) {
		struct entry_age *entry = rows_at(ages, i);
		const struct catalog_inode *inode = catalog_inode(catalog, entry->key.first);

		if (entry[-1].key.first == entry->key.first && inode && S_ISDIR(inode->mode))
			entry->entry->ino = 0;
	}
}

static bool try_name(struct catalog *catalog, const struct catalog_inode *inode, uint64_t parent, const char *name)
{
	const struct catalog_inode *dir = catalog_inode(catalog, parent);
	const uint64_t hash = record_name_hash(catalog->superblock.job_id, name);
	struct catalog_entry *entry = rows_find(&catalog->entries, parent, hash);

	if (!dir || !S_ISDIR(dir->mode) || dir->trust != TRUST_SOUND || !dir->nlink || (entry && entry->ino) ||
	    entry_is_in_gap(catalog, parent, hash))
		return false;
	entry = entry ? entry : rows_add(&catalog->entries, parent, hash);
	free(entry->name);
	*entry = (struct catalog_entry){
		.key = entry->key, .ino = inode->key.first, .name = xstrdup(name), .type = inode->mode & S_IFMT
	};
	return true;
}

/* Its latest name, or else the one that it was flushed with. */
static void give_name(struct catalog *catalog, const struct catalog_inode *inode)
{
	struct sync_mark mark;

	if (!try_name(catalog, inode, inode->parent, inode->name) && catalog_mark(catalog, inode->key.first, &mark) &&
	    *mark.name)
		try_name(catalog, inode, mark.parent, mark.name);
}

void unflushed_end_renames(struct catalog *catalog)
{
	struct rows ages = list_by_inode(catalog);

	drop_former_names(catalog, &ages);
	for (size_t i = 0; i < catalog->inodes.count; i++) {
		const struct catalog_inode *inode = rows_at(&catalog->inodes, i);

		if (inode->trust == TRUST_SOUND && inode->nlink && inode->name &&
		    !rows_next(&ages, inode->key.first, NULL))
			give_name(catalog, inode);
	}
	rows_free(&ages);
	rows_sort(&catalog->entries);
	/* Two may have been given one name. */
	for (size_t i = 1; i < catalog->entries.count; i++) {
		struct catalog_entry *entry = rows_at(&catalog->entries, i);

		if (!memcmp(&entry[-1].key, &entry->key, sizeof(entry->key)) && !entry[-1].doubtful && !entry->doubtful)
			entry->ino = 0;
	}
}
