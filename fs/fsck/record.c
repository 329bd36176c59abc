#include "fs/fsck/record.h"

#include <endian.h>
#include <linux/limits.h>
#include <sodium.h>
#include <string.h>
#include <sys/stat.h>

#define COUNTERS_KEY "counters"
#define WRITE_ERROR_TAG "flaw"
#define GAPS_TAG "gaps"
#define COUNTERS_BYTES 16
#define EXTENT_BYTES 16

typedef bool parser(const struct superblock *superblock, struct record *record);

uint64_t record_name_hash(const uint8_t *job_id, const char *name)
{
	uint64_t hash;

	crypto_shorthash_siphash24((uint8_t *)&hash, (const uint8_t *)name, strlen(name), job_id);
	return MAX(le64toh(hash) >> 1, FIRST_COOKIE);
}

static bool copy_text(char *name, const void *bytes, size_t len)
{
	if (!len || len > NAME_BYTES || memchr(bytes, '\0', len))
		return false;
	memcpy(name, bytes, len);
	name[len] = '\0';
	return true;
}

static bool copy_name(char *name, const void *bytes, size_t len)
{
	return copy_text(name, bytes, len) && !strchr(name, '/') && strcmp(name, ".") != 0 && strcmp(name, "..") != 0;
}

static bool copy_value(const struct record *record, void *value, size_t len)
{
	return record->value.len == len && memcpy(value, record->value.data, len);
}

static bool is_inode(const struct superblock *superblock, uint64_t ino)
{
	return ino && ino_home(ino) < superblock->nr_nodes;
}

static bool is_at_home(const struct superblock *superblock, uint64_t ino)
{
	return ino && ino_home(ino) == superblock->node;
}

static bool is_volume(const struct superblock *superblock, uint32_t volume)
{
	return volume_node(volume) < superblock->nr_nodes && volume_disk(volume) < JOB_MAX_DISKS;
}

static bool is_type(uint32_t type)
{
	return !(type & ~(uint32_t)S_IFMT) && (S_ISREG(type) || S_ISDIR(type) || S_ISLNK(type) || S_ISFIFO(type) ||
					       S_ISSOCK(type) || S_ISCHR(type) || S_ISBLK(type));
}

/* See fs/storage/write_error.c. An object with gaps (fs/storage/gaps.c) counts as one that has lost writes. */
static bool parse_write_error(const struct superblock *superblock, struct record *record, bool is_of_gaps)
{
	uint64_t key[3];
	uint32_t value[2] = { 0, true };

	if (record->key.len != sizeof(key) || (!is_of_gaps && !copy_value(record, value, sizeof(value))))
		return false;
	memcpy(key, record->key.data, sizeof(key));
	record->setting.flawed_ino = value[1] ? key[1] : 0;
	record->setting.disk = (uint32_t)key[2];
	return is_inode(superblock, key[1]) && key[2] < JOB_MAX_DISKS;
}

static bool parse_shard(const struct superblock *superblock, struct record *record)
{
	record->setting.split_dir = record->second;
	return record->key.len == sizeof(struct shard_key) && is_inode(superblock, record->second) &&
	       copy_value(record, &record->setting.shard, sizeof(record->setting.shard));
}

static bool has_tag(const struct record *record, const char *tag)
{
	return record->key.len > strlen(tag) && !memcmp(record->key.data, tag, strlen(tag) + 1);
}

static bool parse_setting(const struct superblock *superblock, struct record *record)
{
	record->setting.flawed_ino = record->setting.split_dir = 0;
	if (has_tag(record, shard_key(0).tag))
		return parse_shard(superblock, record);
	if (has_tag(record, WRITE_ERROR_TAG) || has_tag(record, GAPS_TAG))
		return parse_write_error(superblock, record, has_tag(record, GAPS_TAG));
	return record->key.len != strlen(COUNTERS_KEY) ||
	       memcmp(record->key.data, COUNTERS_KEY, record->key.len) != 0 || record->value.len == COUNTERS_BYTES;
}

static bool parse_inode(const struct superblock *superblock, struct record *record)
{
	const size_t fixed = offsetof(struct inode, name);
	const struct attr *attr = &record->inode.attr;

	if (record->value.len < fixed)
		return false;
	memcpy(&record->inode, record->value.data, fixed);
	if (record->value.len > fixed &&
	    !copy_name(record->name, (const char *)record->value.data + fixed, record->value.len - fixed))
		return false;
	return attr->ino == record->first && !record->second && is_type(attr->mode & ~07777U) &&
	       (attr->ino != ROOT_INO || S_ISDIR(attr->mode)) && attr->size <= FILE_MAX_BYTES &&
	       ino_home(attr->parent) < superblock->nr_nodes && attr->layout <= LAYOUT_STRIPE &&
	       record->inode.disk < JOB_MAX_DISKS;
}

static bool parse_entry(const struct superblock *superblock, struct record *record)
{
	const size_t fixed = sizeof(record->entry);

	if (record->value.len < fixed)
		return false;
	memcpy(&record->entry, record->value.data, fixed);
	return copy_name(record->name, (const char *)record->value.data + fixed, record->value.len - fixed) &&
	       record->second == record_name_hash(superblock->job_id, record->name) &&
	       is_inode(superblock, record->first) &&
	       (is_at_home(superblock, record->first) ||
		shard_of(record->second, superblock->nr_nodes) == superblock->node) &&
	       is_inode(superblock, record->entry.ino) && record->entry.ino != ROOT_INO && is_type(record->entry.type);
}

static bool parse_xattr(const struct superblock *superblock, struct record *record)
{
	const size_t fixed = sizeof(record->first);

	return record->key.len > fixed && is_at_home(superblock, record->first) &&
	       record->value.len <= XATTR_SIZE_MAX &&
	       copy_text(record->name, (const char *)record->key.data + fixed, record->key.len - fixed);
}

static bool parse_extent(const struct superblock *superblock, struct record *record)
{
	struct extent *extent = &record->extent;

	if (record->value.len != EXTENT_BYTES)
		return false;
	*extent = (struct extent){ .end = record->second };
	memcpy(&extent->first, record->value.data, sizeof(extent->first));
	memcpy(&extent->volume, (const char *)record->value.data + sizeof(extent->first), sizeof(extent->volume));
	return extent->first < extent->end && extent->end <= FILE_MAX_CHUNKS &&
	       (is_volume(superblock, extent->volume) || (*superblock->backing && volume_is_backing(extent->volume)));
}

static bool parse_owner(const struct superblock *superblock, struct record *record)
{
	return copy_value(record, &record->owner, sizeof(record->owner)) && record->owner.volume == record->second &&
	       is_volume(superblock, record->owner.volume) && record->owner.length <= FILE_MAX_BYTES;
}

static bool step_is_sound(const struct superblock *superblock, const struct step *step)
{
	char name[NAME_BYTES + 1];

	if (step->kind < STEP_ENTRY || step->kind > STEP_MOVE_LOCK || step->name_len > NAME_BYTES ||
	    step->name[step->name_len] || ino_home(step->dir) >= superblock->nr_nodes ||
	    ino_home(step->ino) >= superblock->nr_nodes)
		return false;
	return step->kind == STEP_UNLINK || step->kind == STEP_MOVE_LOCK || copy_name(name, step->name, step->name_len);
}

static bool parse_intent(const struct superblock *superblock, struct record *record)
{
	const struct txn_req *req = &record->intent.req;
	size_t bytes = record->value.len - sizeof(*req);

	if (record->value.len <= sizeof(*req) || bytes > sizeof(record->intent.steps) || bytes % sizeof(struct step))
		return false;
	memcpy(&record->intent.req, record->value.data, sizeof(*req));
	memcpy(record->intent.steps, (const char *)record->value.data + sizeof(*req), bytes);
	record->intent.nr_steps = bytes / sizeof(struct step);
	for (size_t i = 0; i < record->intent.nr_steps; i++)
		if (!step_is_sound(superblock, &record->intent.steps[i]))
			return false;
	return record->first == ((uint64_t)req->part << 32 | req->coordinator) && record->second == req->id &&
	       req->coordinator < superblock->nr_nodes && req->decider < superblock->nr_nodes;
}

static bool parse_decision(const struct superblock *superblock, struct record *record)
{
	uint8_t committed;

	if (!copy_value(record, &committed, sizeof(committed)))
		return false;
	record->committed = committed;
	return committed <= 1 && record->first < superblock->nr_nodes;
}

static bool parse_generation(const struct superblock *superblock, struct record *record)
{
	return is_inode(superblock, record->first) && record->value.len == sizeof(uint32_t);
}

static const struct {
	const char *name;
	parser *parse; /* NULL if any value will do */
	bool two_numbers, of_own_inode;
} tables[] = {
	[TABLE_SETTINGS] = { "settings", parse_setting, false, false },
	[TABLE_INODES] = { "inodes", parse_inode, true, true },
	[TABLE_ENTRIES] = { "entries", parse_entry, true, false },
	[TABLE_XATTRS] = { "xattrs", parse_xattr, false, false },
	[TABLE_EXTENTS] = { "extents", parse_extent, true, true },
	[TABLE_OWNERS] = { "owners", parse_owner, true, true },
	[TABLE_ORPHANS] = { "orphans", NULL, true, true },
	[TABLE_INTENTS] = { "intents", parse_intent, true, false },
	[TABLE_DECISIONS] = { "decisions", parse_decision, true, false },
	[TABLE_OBJECTS] = { "parts", parse_generation, true, false },
	[TABLE_STAGING] = { "staging", NULL, false, false },
	[TABLE_OTHER] = { "other", NULL, false, false },
};

const char *table_name(enum store_table table)
{
	return tables[table].name;
}

enum store_table table_named(struct db_bytes name)
{
	enum store_table table = 0;

	while (table < TABLE_OTHER &&
	       (name.len != strlen(tables[table].name) || memcmp(name.data, tables[table].name, name.len) != 0))
		table++;
	return table;
}

bool record_parse(const struct superblock *superblock, enum store_table table, struct db_bytes key,
		  struct db_bytes value, struct record *record)
{
	struct db_key numbers = { 0 };

	if (table > TABLE_OTHER || (tables[table].two_numbers && key.len != sizeof(numbers)))
		return false;
	memcpy(&numbers, key.data, MIN(key.len, sizeof(numbers)));
	record->table = table;
	record->first = be64toh(numbers.first_be);
	record->second = be64toh(numbers.second_be);
	record->key = key;
	record->value = value;
	record->doubtful = false;
	*record->name = '\0';
	return (!tables[table].of_own_inode || is_at_home(superblock, record->first)) &&
	       (!tables[table].parse || tables[table].parse(superblock, record));
}
