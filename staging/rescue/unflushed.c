#include "staging/rescue/unflushed.h"

#include <stdlib.h>
#include <sys/stat.h>

/* Keyed by the inode, and by a number that falls as its directory's change time rises. */
struct entry_age {
	struct row_key key;
	struct naming *naming;
};

static struct rows list_by_inode(const struct catalog *catalog)
{
	struct rows ages = ROWS_OF(struct entry_age);

	for (size_t i = 0; i < catalog->namings.count; i++) {
		struct naming *naming = rows_at(&catalog->namings, i);
		const struct object *dir = catalog_object(catalog, naming->key.first);
		const uint64_t age = (uint64_t)INT64_MAX - (uint64_t)(dir ? dir->ctime_ns : 0);

		if (naming->ino && !naming->doubtful)
			((struct entry_age *)rows_add(&ages, naming->ino, age))->naming = naming;
	}
	rows_sort(&ages);
	return ages;
}

/* The directory that missed a move has not changed since before it. A file may keep both names. */
static void drop_former_names(const struct catalog *catalog, const struct rows *ages)
{
	for (size_t i = 1; i < ages->count; i++) {
		struct entry_age *entry = rows_at(ages, i);
		const struct object *object = catalog_object(catalog, entry->key.first);

		if (entry[-1].key.first == entry->key.first && object && S_ISDIR(object->mode))
			entry->naming->ino = 0;
	}
}

static bool try_name(struct catalog *catalog, const struct object *object, uint64_t parent, const char *name)
{
	const struct object *dir = catalog_object(catalog, parent);
	const uint64_t hash = record_name_hash(catalog->label.job_id, name);
	struct naming *naming = rows_find(&catalog->namings, parent, hash);

	if (!dir || !S_ISDIR(dir->mode) || dir->trust != TRUST_SOUND || !dir->nlink || (naming && naming->ino) ||
	    catalog_has_gap(catalog, TABLE_ENTRIES, parent))
		return false;
	naming = naming ? naming : rows_add(&catalog->namings, parent, hash);
	free(naming->name);
	*naming = (struct naming){ naming->key, object->key.first, xstrdup(name), object->mode & S_IFMT, false };
	return true;
}

/* Its latest name, or else the one that it was flushed with. */
static void give_name(struct catalog *catalog, const struct object *object)
{
	struct sync_mark mark;

	if (!try_name(catalog, object, object->parent, object->name) &&
	    catalog_mark(catalog, object->key.first, &mark) && *mark.name)
		try_name(catalog, object, mark.parent, mark.name);
}

void unflushed_end_renames(struct catalog *catalog)
{
	struct rows ages = list_by_inode(catalog);

	drop_former_names(catalog, &ages);
	for (size_t i = 0; i < catalog->objects.count; i++) {
		const struct object *object = rows_at(&catalog->objects, i);

		if (object->trust == TRUST_SOUND && object->nlink && object->name &&
		    !rows_next(&ages, object->key.first, NULL))
			give_name(catalog, object);
	}
	rows_free(&ages);
	rows_sort(&catalog->namings);
	/* Two may have been given one name. */
	for (size_t i = 1; i < catalog->namings.count; i++) {
		struct naming *naming = rows_at(&catalog->namings, i);

		if (!memcmp(&naming[-1].key, &naming->key, sizeof(naming->key)) && !naming[-1].doubtful &&
		    !naming->doubtful)
			naming->ino = 0;
	}
}
