#include "staging/rescue/catalog.h"

#include <stdlib.h>
#include <sys/stat.h>

_Static_assert(JOB_MAX_NODES - 1 <= UINT16_MAX, "an entry's node fits");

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
	*catalog = (struct catalog){ .stores = ROWS_OF(struct catalog_volume),
				     .inodes = ROWS_OF(struct catalog_inode),
				     .entries = ROWS_OF(struct catalog_entry),
				     .extents = ROWS_OF(struct catalog_extent),
				     .owners = ROWS_OF(struct object_length),
				     .objects = ROWS_OF(struct object_length),
				     .attributes = ROWS_OF(struct attribute),
				     .write_errors = ROWS_OF(struct row_key),
				     .orphans = ROWS_OF(struct row_key),
				     .shards = ROWS_OF(struct catalog_shard),
				     .split_dirs = ROWS_OF(struct row_key),
				     .entry_gaps = ROWS_OF(struct entry_gap),
				     .intents = ROWS_OF(struct prepared),
				     .decisions = ROWS_OF(struct decision) };
	for (size_t table = 0; table < TABLE_OTHER; table++)
		catalog->gaps[table] = ROWS_OF(struct row_key);
}

int store_superblock(const struct catalog_volume *store, struct superblock *superblock)
{
	char *text = json_get_bytes(store->about, "superblock");
	struct reason why;
	int err = superblock_parse(text ? text : "", text ? strlen(text) : 0, "", superblock, &why);

	free(text);
	return err;
}

static void add_inode(struct catalog *catalog, const struct record *record)
{
	const struct inode *stored = &record->inode;
	struct catalog_inode *inode = rows_add(&catalog->inodes, record->first, 0);

	*inode = (struct catalog_inode){ .key = inode->key,
					 .parent = stored->attr.parent,
					 .size = stored->attr.size,
					 .rdev = stored->attr.rdev,
					 .atime_ns = stored->attr.atime_ns,
					 .mtime_ns = stored->attr.mtime_ns,
					 .ctime_ns = stored->attr.ctime_ns,
					 .mtime_set_ns = stored->mtime_set_ns,
					 .name = *record->name ? xstrdup(record->name) : NULL,
					 .mode = stored->attr.mode,
					 .nlink = stored->attr.nlink,
					 .uid = stored->attr.uid,
					 .gid = stored->attr.gid,
					 .marks = stored->attr.marks,
					 .flags = stored->flags,
					 .disk = stored->disk,
					 .is_saved = attr_is_saved(&stored->attr),
					 .has_its_name = inode_has_its_name(stored),
					 .was_renamed = attr_was_renamed(&stored->attr),
					 .trust = record->doubtful ? TRUST_DOUBTFUL : TRUST_SOUND };
}

static void add_entry(struct catalog *catalog, const struct record *record, uint32_t node)
{
	struct catalog_entry *entry = rows_add(&catalog->entries, record->first, record->second);

	entry->ino = record->entry.ino;
	entry->type = record->entry.type;
	entry->name = xstrdup(record->name);
	entry->doubtful = record->doubtful;
	entry->node = (uint16_t)node;
}

static void add_shard(struct catalog *catalog, const struct record *record, uint32_t node)
{
	struct catalog_shard *shard = rows_add(&catalog->shards, record->setting.split_dir, node);

	shard->changed_ns = record->setting.shard.changed_ns;
	shard->is_final = record->setting.shard.is_final;
}

static void add_attribute(struct catalog *catalog, const struct record *record)
{
	struct attribute *attribute = rows_add(&catalog->attributes, record->first, catalog->attributes.count);

	attribute->name = xcalloc(strlen(record->name) + record->value.len + 2, 1);
	attribute->value_len = record->value.len;
	memcpy(stpcpy(attribute->name, record->name) + 1, record->value.data, record->value.len);
}

static void add_extent(struct catalog *catalog, const struct record *record)
{
	struct catalog_extent *extent = rows_add(&catalog->extents, record->first, record->extent.first);

	extent->end = record->extent.end;
	extent->volume = record->extent.volume;
}

static struct object_length *add_holding(struct rows *rows, uint64_t ino, uint32_t volume, uint64_t length,
					 int64_t written_ns)
{
	struct object_length *holding = rows_add(rows, ino, volume);

	holding->length = length;
	holding->written_ns = written_ns;
	return holding;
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
		[TABLE_INODES] = add_inode,   [TABLE_XATTRS] = add_attribute,	[TABLE_EXTENTS] = add_extent,
		[TABLE_INTENTS] = add_intent, [TABLE_DECISIONS] = add_decision,
	};
	const struct intake *intake = arg;
	const uint32_t node = volume_node(intake->volume);
	struct catalog *catalog = intake->catalog;

	/* A doubtful name is better than none. Other doubtful records are left to their gap. */
	if (record->doubtful && record->table != TABLE_INODES && record->table != TABLE_ENTRIES)
		return;
	if (adders[record->table])
		adders[record->table](catalog, record);
	else if (record->table == TABLE_ENTRIES)
		add_entry(catalog, record, node);
	else if (record->table == TABLE_SETTINGS && record->setting.split_dir)
		add_shard(catalog, record, node);
	else if (record->table == TABLE_OWNERS && !record->owner.vacant)
		add_holding(&catalog->owners, record->first, record->owner.volume, record->owner.length, 0);
	else if (record->table == TABLE_ORPHANS)
		rows_add(&catalog->orphans, record->first, 0);
	else if (record->table == TABLE_SETTINGS && record->setting.flawed_ino)
		rows_add(&catalog->write_errors, record->setting.flawed_ino, volume_of(node, record->setting.disk));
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
	else if (table == TABLE_ENTRIES)
		((struct entry_gap *)rows_add(&catalog->entry_gaps, node, first))->last = last;
	else if (table < TABLE_OTHER)
		rows_add(&catalog->gaps[table], MIN(last, high), MAX(first, low));
}

static void take_gap(void *arg, enum store_table table, uint64_t first, uint64_t last)
{
	const struct intake *intake = arg;

	add_gap(intake->catalog, volume_node(intake->volume), table, first, last);
}

static void take_object(void *arg, uint64_t ino, uint64_t length, int64_t written_ns, bool is_open)
{
	const struct intake *intake = arg;

	add_holding(&intake->catalog->objects, ino, intake->volume, length, written_ns)->is_open = is_open;
}

struct store_sink catalog_sink(struct intake *intake)
{
	return (struct store_sink){ take_record, take_gap, take_object, intake };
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
	uint64_t hash = record_name_hash(catalog->superblock.job_id, step->name);
	struct catalog_entry *entry = rows_find(&catalog->entries, step->dir, hash);
	struct catalog_inode *dir = catalog_inode(catalog, step->dir);

	if (!entry)
		entry = rows_add(&catalog->entries, step->dir, hash);
	entry->ino = step->ino;
	entry->type = step->type;
	rename_to(&entry->name, step);
	if (dir)
		dir->mtime_ns = time_ns;
}

/* As step_apply() and step_undo(). */
static void end_step(struct catalog *catalog, const struct prepared *prepared, bool committed)
{
	const struct step *step = &prepared->step;
	struct catalog_inode *inode = catalog_inode(catalog, step->ino);

	if (committed && step->kind == STEP_ENTRY)
		apply_entry(catalog, step, prepared->time_ns);
	if (!inode)
		return;
	if (!committed && step->kind == STEP_NEW)
		inode->nlink = 0;
	if (committed && step->kind == STEP_UNLINK && inode->nlink) {
		inode->nlink = S_ISDIR(inode->mode) ? 0 : inode->nlink - 1;
		inode->has_its_name = false;
	}
	if (committed && (step->kind == STEP_LINK || step->kind == STEP_MOVE)) {
		inode->nlink += step->kind == STEP_LINK;
		inode->has_its_name = true;
		inode->parent = step->dir;
		rename_to(&inode->name, step);
	}
	if (!inode->nlink)
		rows_add(&catalog->orphans, step->ino, 0);
}

/* A change whose outcome is lost is neither taken nor undone, which removes nothing. */
static void end_intents(struct catalog *catalog)
{
	for (size_t i = 0; i < catalog->intents.count; i++) {
		const struct prepared *prepared = rows_at(&catalog->intents, i);
		const struct decision *decision =
			rows_find(&catalog->decisions, prepared->key.first, prepared->key.second);
		struct catalog_inode *inode = catalog_inode(catalog, prepared->step.ino);

		if (decision || !catalog_has_gap(catalog, TABLE_DECISIONS, first_inode_of(prepared->decider)))
			end_step(catalog, prepared, decision && decision->committed);
		else if (inode && prepared->step.kind != STEP_ENTRY)
			inode->has_its_name = false;
	}
}

static void add_unrecorded_inode(struct catalog *catalog, uint64_t ino, uint32_t type)
{
	struct catalog_inode *inode;

	if (!ino || catalog_inode(catalog, ino))
		return;
	inode = rows_add(&catalog->inodes, ino, 0);
	inode->mode = type;
	inode->nlink = 1;
	inode->trust = TRUST_NONE;
}

/* Keeps the first of the rows that one inode has. */
static void sort_inodes(struct rows *inodes)
{
	struct catalog_inode *all = (struct catalog_inode *)inodes->data;
	size_t kept = 0;

	rows_sort(inodes);
	for (size_t i = 0; i < inodes->count; i++) {
		if (kept && all[kept - 1].key.first == all[i].key.first) {
			all[kept - 1].trust = MAX(all[kept - 1].trust, TRUST_DOUBTFUL);
			free(all[i].name);
		} else {
			all[kept++] = all[i];
		}
	}
	inodes->count = inodes->nr_sorted = kept;
}

static void add_unrecorded_inodes(struct catalog *catalog)
{
	for (size_t i = 0; i < catalog->entries.count; i++) {
		const struct catalog_entry *entry = rows_at(&catalog->entries, i);

		if (!i || entry[-1].key.first != entry->key.first)
			add_unrecorded_inode(catalog, entry->key.first, S_IFDIR);
	}
	sort_inodes(&catalog->inodes);
	for (size_t i = 0; i < catalog->entries.count; i++) {
		const struct catalog_entry *entry = rows_at(&catalog->entries, i);

		if (!entry->doubtful || catalog_has_gap(catalog, TABLE_INODES, entry->ino))
			add_unrecorded_inode(catalog, entry->ino, entry->type);
	}
	sort_inodes(&catalog->inodes);
	/* Where the home is whole, an object without an inode is what a removal has left. */
	for (size_t i = 0; i < catalog->objects.count; i++) {
		const struct object_length *object = rows_at(&catalog->objects, i);
		uint64_t ino = object->key.first;

		if (object->length && catalog_has_gap(catalog, TABLE_INODES, ino) &&
		    !rows_find(&catalog->orphans, ino, 0))
			add_unrecorded_inode(catalog, ino, S_IFREG);
	}
	sort_inodes(&catalog->inodes);
}

void catalog_close(struct catalog *catalog)
{
	struct rows *others[] = { &catalog->entries,	  &catalog->extents,	&catalog->owners,
				  &catalog->objects,	  &catalog->attributes, &catalog->decisions,
				  &catalog->write_errors, &catalog->shards,	&catalog->entry_gaps };

	for (size_t table = 0; table < TABLE_OTHER; table++) {
		for (uint32_t node = 0; node < catalog->superblock.nr_nodes; node++)
			if (!catalog_store(catalog, volume_of(node, 0)))
				add_gap(catalog, node, table, 0, UINT64_MAX);
		rows_sort(&catalog->gaps[table]);
	}
	for (size_t i = 0; i < ARRAY_SIZE(others); i++)
		rows_sort(others[i]);
	sort_inodes(&catalog->inodes);
}

void catalog_settle(struct catalog *catalog)
{
	end_intents(catalog);
	rows_sort(&catalog->entries);
	rows_sort(&catalog->orphans);
	add_unrecorded_inodes(catalog);
	for (size_t i = 0; i < catalog->stores.count; i++)
		catalog->is_unclean |=
			json_get_bool(((struct catalog_volume *)rows_at(&catalog->stores, i))->about, "unclean");
}

void catalog_free(struct catalog *catalog)
{
	struct rows *all[] = { &catalog->stores,     &catalog->inodes,	  &catalog->entries,	  &catalog->extents,
			       &catalog->owners,     &catalog->objects,	  &catalog->orphans,	  &catalog->intents,
			       &catalog->attributes, &catalog->decisions, &catalog->write_errors, &catalog->shards,
			       &catalog->split_dirs, &catalog->entry_gaps };

	for (size_t i = 0; i < catalog->inodes.count; i++)
		free(((struct catalog_inode *)rows_at(&catalog->inodes, i))->name);
	for (size_t i = 0; i < catalog->entries.count; i++)
		free(((struct catalog_entry *)rows_at(&catalog->entries, i))->name);
	for (size_t i = 0; i < catalog->attributes.count; i++)
		free(((struct attribute *)rows_at(&catalog->attributes, i))->name);
	for (size_t i = 0; i < ARRAY_SIZE(all); i++)
		rows_free(all[i]);
	for (size_t table = 0; table < TABLE_OTHER; table++)
		rows_free(&catalog->gaps[table]);
}
