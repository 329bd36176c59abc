#include "staging/rescue/places.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>

#define FOUND_NAME "lost+found"

/* Keyed by the lost directory and the name's hash. */
struct stray {
	struct row_key key;
	struct object *object;
};

struct pending {
	struct row_key key;
	struct place *dir;
};

char *name_with_number(const char *name, uint64_t number, const char *ending)
{
	int room = NAME_BYTES - (int)strlen(ending) - (int)strlen(".0123456789abcdef");

	return xasprintf("%.*s.%" PRIx64 "%s", room, name, number, ending);
}

char *place_path(const struct place *place)
{
	size_t len = 0;
	char *path;

	if (!place->parent)
		return xstrdup(".");
	for (const struct place *at = place; at->parent; at = at->parent)
		len += strlen(at->name) + 1;
	path = xmalloc(len);
	for (const struct place *at = place; at->parent; at = at->parent) {
		path[--len] = at == place ? '\0' : '/';
		len -= strlen(at->name);
		memcpy(path + len, at->name, strlen(at->name));
	}
	return path;
}

/* Takes over `name`. */
static struct place *add_place(struct places *places, struct place *parent, struct object *object, char *name)
{
	struct place *place = xmalloc(sizeof(*place));

	*place = (struct place){ .parent = parent,
				 .object = object,
				 .name = name,
				 .depth = parent ? parent->depth + 1 : 0,
				 .is_found = parent && parent->is_found };
	if (places->count == places->room) {
		places->room += places->room / 2 + 16;
		places->all = xrealloc(places->all, places->room * sizeof(struct place *));
	}
	places->all[places->count++] = place;
	if (object)
		object->nr_places++;
	return place;
}

/* NULL if the entry is not to be followed. A damaged one counts only if the inode does not contradict it. */
static struct object *named_by(const struct catalog *catalog, const struct naming *naming)
{
	struct object *object = naming->name ? catalog_object(catalog, naming->ino) : NULL;

	if (!object || !naming->doubtful || !object->name)
		return object;
	return object->parent == naming->key.first && !strcmp(object->name, naming->name) ? object : NULL;
}

/* A directory gets one place, however many entries name it, so this ends on any records. */
static void add_below(struct catalog *catalog, struct places *places, struct place *top)
{
	struct rows stack = ROWS_OF(struct pending);

	((struct pending *)rows_add(&stack, 0, 0))->dir = top;
	while (stack.count) {
		struct place *dir = ((struct pending *)rows_at(&stack, --stack.count))->dir;

		rows_for_each_of(naming, &catalog->namings, dir->object->key.first, struct naming) {
			struct object *object = named_by(catalog, naming);
			struct place *place;

			if (!object || (S_ISDIR(object->mode) && object->nr_places))
				continue;
			place = add_place(places, dir, object, naming->name);
			naming->name = NULL;
			if (S_ISDIR(object->mode))
				((struct pending *)rows_add(&stack, 0, 0))->dir = place;
		}
	}
	rows_free(&stack);
}

static bool is_removed(const struct catalog *catalog, const struct object *object)
{
	return !object->nlink && !object->is_named && rows_find(&catalog->orphans, object->key.first, 0);
}

/* Of those that share a latest name. A directory has no other, so it must still have had that one. */
static void put_latest_first(struct rows *strays)
{
	for (size_t i = 0; i < strays->count; i++) {
		struct stray *stray = rows_at(strays, i),
			     *first = rows_find(strays, stray->key.first, stray->key.second);
		struct object *object = stray->object;

		if (S_ISDIR(first->object->mode) ||
		    (!S_ISDIR(object->mode) && object->mtime_ns <= first->object->mtime_ns))
			continue;
		stray->object = first->object;
		first->object = object;
	}
}

static struct rows list_strays(const struct catalog *catalog, bool named_too)
{
	struct rows strays = ROWS_OF(struct stray);

	for (size_t i = 0; i < catalog->objects.count; i++) {
		struct object *object = rows_at(&catalog->objects, i);
		uint64_t hash;

		if (object->nr_places || (object->is_named && !named_too) || is_removed(catalog, object))
			continue;
		hash = object->name ? record_name_hash(catalog->label.job_id, object->name) : 0;
		((struct stray *)rows_add(&strays, object->name ? object->parent : 0, hash))->object = object;
	}
	rows_sort(&strays);
	put_latest_first(&strays);
	return strays;
}

/* Inodes may share a latest name, if one of them has other links. */
static char *name_stray(const struct catalog *catalog, const struct rows *strays, const struct stray *stray)
{
	const struct object *object = stray->object;
	char *name = xstrdup(object->name);

	if (stray == rows_find(strays, stray->key.first, stray->key.second))
		return name;
	for (int tries = 0; tries < NAME_BYTES / 2; tries++) {
		char *ending = xasprintf("%0*d", tries + 1, 0);

		ending[0] = tries ? '-' : '\0';
		free(name);
		name = name_with_number(object->name, object->key.first, ending);
		free(ending);
		if (!rows_find(strays, stray->key.first, record_name_hash(catalog->label.job_id, name)))
			break;
	}
	return name;
}

static void add_strays(struct catalog *catalog, struct places *places, bool in_loops)
{
	struct rows strays = list_strays(catalog, in_loops);
	struct place *found = places->incomplete->parent, *folder = NULL, *place;
	uint64_t folder_ino = 0;

	for (size_t i = 0; i < strays.count; i++) {
		const struct stray *stray = rows_at(&strays, i);
		struct object *object = stray->object;

		if (object->nr_places)
			continue;
		if (object->name && (!folder || folder_ino != object->parent)) {
			folder_ino = object->parent;
			folder = add_place(places, found, NULL,
					   xasprintf("%" PRIx64 "%s", folder_ino, in_loops ? ".loop" : ""));
		}
		if (object->name)
			place = add_place(places, folder, object, name_stray(catalog, &strays, stray));
		else
			place = add_place(places, found, object, name_with_number("inode", object->key.first, ""));
		if (S_ISDIR(object->mode))
			add_below(catalog, places, place);
	}
	rows_free(&strays);
}

/* The job may have a lost+found of its own. */
static char *name_found_folder(const struct catalog *catalog)
{
	char *name = xstrdup(FOUND_NAME);

	for (size_t n = 1; rows_find(&catalog->namings, ROOT_INO, record_name_hash(catalog->label.job_id, name)); n++) {
		free(name);
		name = xasprintf(FOUND_NAME ".%zu", n);
	}
	return name;
}

void places_plan(struct catalog *catalog, struct places *places)
{
	struct object *root = catalog_object(catalog, ROOT_INO);
	struct place *found;

	for (size_t i = 0; i < catalog->namings.count; i++) {
		const struct naming *naming = rows_at(&catalog->namings, i);
		struct object *object = named_by(catalog, naming);

		if (object)
			object->is_named = true;
	}
	*places = (struct places){ 0 };
	places->top = add_place(places, NULL, root && S_ISDIR(root->mode) ? root : NULL, NULL);
	if (places->top->object)
		add_below(catalog, places, places->top);
	found = add_place(places, places->top, NULL, name_found_folder(catalog));
	found->is_found = true;
	places->incomplete = add_place(places, found, NULL, xstrdup("incomplete"));
	add_strays(catalog, places, false);
	add_strays(catalog, places, true);
}

void places_free(struct places *places)
{
	for (size_t i = 0; i < places->count; i++) {
		free(places->all[i]->name);
		free(places->all[i]);
	}
	free(places->all);
}
