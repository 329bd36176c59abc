#include "staging/rescue/catalog.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "staging/rescue/unflushed.h"

/* Both are keyed by the change's coordinator and id. */
struct prepared {
	struct row_key key;
	int64_t time_ns;
	uint32_t decider;
	struct step step;
};

struct decision {
	struct row_key key;
	bool committed;
};

void catalog_init(struct catalog *catalog)
{
	*catalog = (struct catalog){ .stores = ROWS_OF(struct store),
				     .objects = ROWS_OF(struct object),
				     .namings = ROWS_OF(struct naming),
				     .runs = ROWS_OF(struct run),
				     .owners = ROWS_OF(struct object_length),
				     .parts = ROWS_OF(struct object_length),
				     .attributes = ROWS_OF(struct attribute),
				     .write_errors = ROWS_OF(struct row_key),
				     .orphans = ROWS_OF(struct row_key),
				     .intents = ROWS_OF(struct prepared),
				     .decisions = ROWS_OF(struct decision) };
	for (size_t table = 0; table < TABLE_OTHER; table++)
		catalog->gaps[table] = ROWS_OF(struct row_key);
}

int store_label(const struct store *store, struct superblock *label)
{
	char *text = json_get_bytes(store->about, "label");
	struct reason why;
	int err = superblock_parse(text ? text : "", text ? strlen(text) : 0, "", label, &why);

	free(text);
	return err;
}

static void add_object(struct catalog *catalog, const struct record *record)
{
	const struct inode *inode = &record->inode;
	struct object *object = rows_add(&catalog->objects, record->first, 0);

	*object = (struct object){ .key = object->key,
				   .parent = inode->attr.parent,
				   .size = inode->attr.size,
				   .rdev = inode->attr.rdev,
				   .atime_ns = inode->attr.atime_ns,
				   .mtime_ns = inode->attr.mtime_ns,
				   .ctime_ns = inode->attr.ctime_ns,
				   .mtime_set_ns = inode->mtime_set_ns,
				   .name = *record->name ? xstrdup(record->name) : NULL,
				   .mode = inode->attr.mode,
				   .nlink = inode->attr.nlink,
				   .uid = inode->attr.uid,
				   .gid = inode->attr.gid,
				   .marks = inode->attr.marks,
				   .flags = inode->flags,
				   .disk = inode->disk,
				   .trust = record->doubtful ? TRUST_DOUBTFUL : TRUST_SOUND };
}

static void add_naming(struct catalog *catalog, const struct record *record)
{
	struct naming *naming = rows_add(&catalog->namings, record->first, record->second);

	naming->ino = record->entry.ino;
	naming->type = record->entry.type;
	naming->name = xstrdup(record->name);
	naming->doubtful = record->doubtful;
}

static void add_attribute(struct catalog *catalog, const struct record *record)
{
	struct attribute *attribute = rows_add(&catalog->attributes, record->first, catalog->attributes.count);

	attribute->name = xcalloc(strlen(record->name) + record->value.len + 2, 1);
	attribute->value_len = record->value.len;
	memcpy(stpcpy(attribute->name, record->name) + 1, record->value.data, record->value.len);
}

static void add_run(struct catalog *catalog, const struct record *record)
{
	struct run *run = rows_add(&catalog->runs, record->first, record->extent.first);

	run->end = record->extent.end;
	run->volume = record->extent.volume;
}

static void add_holding(struct rows *rows, uint64_t ino, uint32_t volume, uint64_t length, int64_t written_ns)
{
	struct object_length *holding = rows_add(rows, ino, volume);

	holding->length = length;
	holding->written_ns = written_ns;
}

static void add_intent(struct catalog *catalog, const struct record *record)
{
	const struct txn_req *req = &record->intent.req;

	for (size_t i = 0; i < record->intent.nr_steps; i++) {
		struct prepared *prepared = rows_add(&catalog->intents, req->coordinator, req->id);

		prepared->time_ns = req->time_ns;
		prepared->decider = req->decider;
		prepared->step = record->intent.steps[i];
	}
}

static void add_decision(struct catalog *catalog, const struct record *record)
{
	struct decision *decision = rows_add(&catalog->decisions, record->first, record->second);

	decision->committed = record->committed;
}

static void take_record(void *arg, const struct record *record)
{
	static void (*const adders[TABLE_OTHER + 1])(struct catalog *, const struct record *) = {
		[TABLE_INODES] = add_object, [TABLE_ENTRIES] = add_naming, [TABLE_XATTRS] = add_attribute,
		[TABLE_EXTENTS] = add_run,   [TABLE_INTENTS] = add_intent, [TABLE_DECISIONS] = add_decision,
	};
	const struct intake *intake = arg;
	struct catalog *catalog = intake->catalog;

	/* A doubtful name is better than none. Other doubtful records are left to their gap. */
	if (record->doubtful && record->table != TABLE_INODES && record->table != TABLE_ENTRIES)
		return;
	if (adders[record->table])
		adders[record->table](catalog, record);
	else if (record->table == TABLE_OWNERS && !record->owner.vacant)
		add_holding(&catalog->owners, record->first, record->owner.volume, record->owner.length, 0);
	else if (record->table == TABLE_ORPHANS)
		rows_add(&catalog->orphans, record->first, 0);
	else if (record->table == TABLE_SETTINGS && record->write_error.ino)
		rows_add(&catalog->write_errors, record->write_error.ino,
			 volume_of(volume_node(intake->volume), record->write_error.disk));
}

static uint64_t first_inode_of(uint64_t node)
{
	return node << INO_SERIAL_BITS;
}

static void add_gap(struct catalog *catalog, uint32_t node, enum store_table table, uint64_t first, uint64_t last)
{
	uint64_t low = first_inode_of(node), high = first_inode_of(node + 1ULL) - 1;

	/* The keys of decisions are no inodes, so any gap among them stands for the whole node. */
	if (table == TABLE_DECISIONS)
		rows_add(&catalog->gaps[table], high, low);
	else if (table < TABLE_OTHER)
		rows_add(&catalog->gaps[table], MIN(last, high), MAX(first, low));
}

static void take_gap(void *arg, enum store_table table, uint64_t first, uint64_t last)
{
	const struct intake *intake = arg;

	add_gap(intake->catalog, volume_node(intake->volume), table, first, last);
}

static void take_part(void *arg, uint64_t ino, uint64_t length, int64_t written_ns)
{
	const struct intake *intake = arg;

	add_holding(&intake->catalog->parts, ino, intake->volume, length, written_ns);
}

struct source_sink catalog_sink(struct intake *intake)
{
	return (struct source_sink){ take_record, take_gap, take_part, intake };
}

bool catalog_has_gap(const struct catalog *catalog, enum store_table table, uint64_t ino)
{
	const struct row_key *gap = rows_seek(&catalog->gaps[table], ino, 0);

	return gap && gap->second <= ino;
}

bool catalog_mark(const struct catalog *catalog, uint64_t ino, struct sync_mark *mark)
{
	rows_for_each_of(attribute, &catalog->attributes, ino, struct attribute) {
		if (strcmp(attribute->name, XATTR_SYNCED) != 0)
			continue;
		*mark = (struct sync_mark){ 0 };
		memcpy(mark, attribute_value(attribute),
		       MIN(attribute->value_len, offsetof(struct sync_mark, name) + NAME_BYTES));
		if (strchr(mark->name, '/') || !strcmp(mark->name, ".") || !strcmp(mark->name, ".."))
			*mark->name = '\0';
		return true;
	}
	return false;
}

static void rename_to(char **name, const struct step *step)
{
	free(*name);
	*name = xasprintf("%.*s", (int)step->name_len, step->name);
}

static void apply_entry(struct catalog *catalog, const struct step *step, int64_t time_ns)
{
	uint64_t hash = record_name_hash(catalog->label.job_id, step->name);
	struct naming *naming = rows_find(&catalog->namings, step->dir, hash);
	struct object *dir = catalog_object(catalog, step->dir);

	if (!naming)
		naming = rows_add(&catalog->namings, step->dir, hash);
	naming->ino = step->ino;
	naming->type = step->type;
	rename_to(&naming->name, step);
	if (dir)
		dir->mtime_ns = time_ns;
}

/* As step_apply() and step_undo(). */
static void end_step(struct catalog *catalog, const struct prepared *prepared, bool committed)
{
	const struct step *step = &prepared->step;
	struct object *object = catalog_object(catalog, step->ino);

	if (committed && step->kind == STEP_ENTRY)
		apply_entry(catalog, step, prepared->time_ns);
	if (!object)
		return;
	if (!committed && step->kind == STEP_NEW)
		object->nlink = 0;
	if (committed && step->kind == STEP_UNLINK && object->nlink)
		object->nlink = S_ISDIR(object->mode) ? 0 : object->nlink - 1;
	if (committed && (step->kind == STEP_LINK || step->kind == STEP_MOVE)) {
		object->nlink += step->kind == STEP_LINK;
		object->parent = step->dir;
		rename_to(&object->name, step);
	}
	if (!object->nlink)
		rows_add(&catalog->orphans, step->ino, 0);
}

/* A change whose outcome is lost is neither taken nor undone, which removes nothing. */
static void end_intents(struct catalog *catalog)
{
	for (size_t i = 0; i < catalog->intents.count; i++) {
		const struct prepared *prepared = rows_at(&catalog->intents, i);
		const struct decision *decision =
			rows_find(&catalog->decisions, prepared->key.first, prepared->key.second);

		if (decision || !catalog_has_gap(catalog, TABLE_DECISIONS, first_inode_of(prepared->decider)))
			end_step(catalog, prepared, decision && decision->committed);
	}
}

static void add_ghost(struct catalog *catalog, uint64_t ino, uint32_t type)
{
	struct object *object;

	if (!ino || catalog_object(catalog, ino))
		return;
	object = rows_add(&catalog->objects, ino, 0);
	object->mode = type;
	object->nlink = 1;
	object->trust = TRUST_NONE;
}

/* Keeps the first of the rows that one inode has. */
static void sort_objects(struct rows *objects)
{
	struct object *all = (struct object *)objects->data;
	size_t kept = 0;

	rows_sort(objects);
	for (size_t i = 0; i < objects->count; i++) {
		if (kept && all[kept - 1].key.first == all[i].key.first) {
			all[kept - 1].trust = MAX(all[kept - 1].trust, TRUST_DOUBTFUL);
			free(all[i].name);
		} else {
			all[kept++] = all[i];
		}
	}
	objects->count = objects->nr_sorted = kept;
}

static void add_ghosts(struct catalog *catalog)
{
	for (size_t i = 0; i < catalog->namings.count; i++) {
		const struct naming *naming = rows_at(&catalog->namings, i);

		if (!i || naming[-1].key.first != naming->key.first)
			add_ghost(catalog, naming->key.first, S_IFDIR);
	}
	sort_objects(&catalog->objects);
	for (size_t i = 0; i < catalog->namings.count; i++) {
		const struct naming *naming = rows_at(&catalog->namings, i);

		if (!naming->doubtful || catalog_has_gap(catalog, TABLE_INODES, naming->ino))
			add_ghost(catalog, naming->ino, naming->type);
	}
	sort_objects(&catalog->objects);
	/* Where the home is whole, a part without an inode is what a removal has left. */
	for (size_t i = 0; i < catalog->parts.count; i++) {
		const struct object_length *part = rows_at(&catalog->parts, i);
		uint64_t ino = part->key.first;

		if (part->length && catalog_has_gap(catalog, TABLE_INODES, ino) &&
		    !rows_find(&catalog->orphans, ino, 0))
			add_ghost(catalog, ino, S_IFREG);
	}
	sort_objects(&catalog->objects);
}

void catalog_settle(struct catalog *catalog)
{
	struct rows *others[] = { &catalog->namings,	&catalog->runs,	     &catalog->owners,	    &catalog->parts,
				  &catalog->attributes, &catalog->decisions, &catalog->write_errors };

	for (size_t table = 0; table < TABLE_OTHER; table++) {
		for (uint32_t node = 0; node < catalog->label.nr_nodes; node++)
			if (!catalog_store(catalog, volume_of(node, 0)))
				add_gap(catalog, node, table, 0, UINT64_MAX);
		rows_sort(&catalog->gaps[table]);
	}
	for (size_t i = 0; i < ARRAY_SIZE(others); i++)
		rows_sort(others[i]);
	sort_objects(&catalog->objects);
	end_intents(catalog);
	rows_sort(&catalog->namings);
	rows_sort(&catalog->orphans);
	add_ghosts(catalog);
	for (size_t i = 0; i < catalog->stores.count; i++)
		catalog->is_unclean |= json_get_bool(((struct store *)rows_at(&catalog->stores, i))->about, "unclean");
	if (catalog->is_unclean)
		unflushed_end_renames(catalog);
}

void catalog_free(struct catalog *catalog)
{
	struct rows *all[] = { &catalog->stores,     &catalog->objects,	  &catalog->namings,	 &catalog->runs,
			       &catalog->owners,     &catalog->parts,	  &catalog->orphans,	 &catalog->intents,
			       &catalog->attributes, &catalog->decisions, &catalog->write_errors };

	for (size_t i = 0; i < catalog->objects.count; i++)
		free(((struct object *)rows_at(&catalog->objects, i))->name);
	for (size_t i = 0; i < catalog->namings.count; i++)
		free(((struct naming *)rows_at(&catalog->namings, i))->name);
	for (size_t i = 0; i < catalog->attributes.count; i++)
		free(((struct attribute *)rows_at(&catalog->attributes, i))->name);
	for (size_t i = 0; i < ARRAY_SIZE(all); i++)
		rows_free(all[i]);
	for (size_t table = 0; table < TABLE_OTHER; table++)
		rows_free(&catalog->gaps[table]);
}
