#include "staging/writeback/backing_index.h"

#include <endian.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fs/proto/names.h"

#define KEPT_PREFIX ".stagefs-%08" PRIx32 "-"

_Static_assert(offsetof(struct backing_dentry, name) == 32 && sizeof(struct revision) == 152, "store format");

static const struct db_bytes no_value = { "", 0 };
static uint64_t known_misreads;

void index_trust(void)
{
	known_misreads = db_misreads();
}

int index_check(void)
{
	return unless_misread(known_misreads, 0);
}

int index_begin(void)
{
	return index_check() ? -EIO : db_begin(DB_FREES);
}

struct index_key index_key(enum index_kind kind, uint64_t first, uint64_t second, uint64_t third)
{
	const uint64_t numbers[3] = { htobe64(first), htobe64(second), htobe64(third) };
	struct index_key key = { { kind } };

	memcpy(key.bytes + 1, numbers, sizeof(numbers));
	return key;
}

bool index_seek(enum index_kind kind, uint64_t numbers[3], struct db_bytes *value)
{
	const struct index_key from = index_key(kind, numbers[0], numbers[1], numbers[2]);
	struct db_bytes key;

	if (db_seek(DB_BACKING, DB_BYTES(from), &key, value) || key.len != sizeof(from) ||
	    *(const uint8_t *)key.data != kind)
		return false;
	memcpy(numbers, (const char *)key.data + 1, sizeof(from) - 1);
	for (size_t i = 0; i < 3; i++)
		numbers[i] = be64toh(numbers[i]);
	return true;
}

struct backing_dentry dentry_make(uint64_t dir, const char *name, uint64_t ino, uint32_t revision, uint32_t type)
{
	struct backing_dentry dentry = { .dir = dir, .hash = entry_hash(name), .ino = ino, .revision = revision };

	dentry.type = type & S_IFMT;
	snprintf(dentry.name.text, sizeof(dentry.name.text), "%s", name);
	return dentry;
}

static bool parse(struct db_bytes value, struct backing_dentry *dentry)
{
	if (value.len <= offsetof(struct backing_dentry, name) ||
	    value.len > offsetof(struct backing_dentry, name) + NAME_BYTES)
		return false;
	memcpy(dentry, value.data, value.len);
	dentry->name.text[value.len - offsetof(struct backing_dentry, name)] = '\0';
	return true;
}

static bool get(uint64_t dir, uint64_t hash, struct backing_dentry *dentry)
{
	const struct index_key key = index_key(KEY_NAME, dir, hash, 0);
	struct db_bytes value;

	return !db_get(DB_BACKING, DB_BYTES(key), &value) && parse(value, dentry);
}

bool index_lookup(uint64_t dir, const char *name, struct backing_dentry *dentry)
{
	return get(dir, entry_hash(name), dentry);
}

bool index_next_in(uint64_t dir, struct backing_dentry *at)
{
	uint64_t numbers[3] = { dir, at->hash + 1, 0 };
	struct db_bytes value;

	return index_seek(KEY_NAME, numbers, &value) && numbers[0] == dir && parse(value, at);
}

bool index_next_name_of(uint64_t ino, struct backing_dentry *at)
{
	uint64_t numbers[3] = { ino, at->dir, at->hash + 1 };
	struct db_bytes value;

	return index_seek(KEY_NAME_OF, numbers, &value) && numbers[0] == ino && get(numbers[1], numbers[2], at);
}

bool index_next_hidden(struct backing_dentry *at)
{
	uint64_t numbers[3] = { at->dir, at->hash + 1, 0 };
	struct db_bytes value;

	return index_seek(KEY_HIDDEN, numbers, &value) && get(numbers[0], numbers[1], at);
}

bool index_dir_name(uint64_t ino, struct backing_dentry *dentry)
{
	dentry->dir = dentry->hash = 0;
	return index_next_name_of(ino, dentry);
}

int index_revision_name(uint64_t ino, uint32_t revision, struct backing_dentry *dentry)
{
	int count = 0;

	for (struct backing_dentry at = { 0 }; count < 2 && index_next_name_of(ino, &at);)
		if (at.revision == revision && (!count++ || name_is_hidden(dentry->name.text)))
			*dentry = at;
	return count;
}

struct name name_for_keeping(uint64_t ino, uint32_t revision)
{
	struct name name;

	snprintf(name.text, sizeof(name.text), KEPT_PREFIX "%" PRIx64 "-%" PRIx32 ".kept", job_tag(job.id), ino,
		 revision);
	return name;
}

bool name_is_hidden(const char *name)
{
	char prefix[32];
	uint64_t hash;
	uint32_t tag;

	if (*name != '.')
		return false;
	if (temp_name_parse(name, &tag, &hash))
		return tag == job_tag(job.id);
	snprintf(prefix, sizeof(prefix), KEPT_PREFIX, job_tag(job.id));
	return !strncmp(name, prefix, strlen(prefix));
}

void index_drop(const struct backing_dentry *dentry)
{
	const struct index_key keys[] = {
		index_key(KEY_NAME, dentry->dir, dentry->hash, 0),
		index_key(KEY_NAME_OF, dentry->ino, dentry->dir, dentry->hash),
		index_key(KEY_HIDDEN, dentry->dir, dentry->hash, 0),
	};

	index_forget_path(dentry->ino);
	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		db_delete(DB_BACKING, DB_BYTES(keys[i]));
}

void index_put(const struct backing_dentry *dentry)
{
	const struct index_key key = index_key(KEY_NAME, dentry->dir, dentry->hash, 0);
	const struct index_key of_key = index_key(KEY_NAME_OF, dentry->ino, dentry->dir, dentry->hash);
	const struct index_key hidden_key = index_key(KEY_HIDDEN, dentry->dir, dentry->hash, 0);
	struct backing_dentry old;

	if (get(dentry->dir, dentry->hash, &old))
		index_drop(&old);
	index_forget_path(dentry->ino);
	db_put(DB_BACKING, DB_BYTES(key),
	       (struct db_bytes){ dentry, offsetof(struct backing_dentry, name) + strlen(dentry->name.text) });
	db_put(DB_BACKING, DB_BYTES(of_key), no_value);
	if (name_is_hidden(dentry->name.text))
		db_put(DB_BACKING, DB_BYTES(hidden_key), no_value);
}

int index_rename(const struct backing_dentry *dentry, const char *name)
{
	const struct backing_dentry renamed =
		dentry_make(dentry->dir, name, dentry->ino, dentry->revision, dentry->type);
	int err = index_begin();

	if (err)
		return err;
	index_drop(dentry);
	index_put(&renamed);
	return db_commit();
}

bool index_has_dir(uint64_t dir)
{
	struct backing_dentry dentry;

	return dir == ROOT_INO || index_dir_name(dir, &dentry);
}

bool index_within(uint64_t dir, uint64_t above)
{
	struct backing_dentry dentry;

	while (dir != above && index_dir_name(dir, &dentry))
		dir = dentry.dir;
	return dir == above;
}

struct applied_attrs applied_of(const struct attr *attr, uint64_t xattr_sum)
{
	return (struct applied_attrs){ attr->mtime_ns, xattr_sum, attr->mode, attr->uid, attr->gid, attr->marks };
}

struct stamp revision_expects(const struct revision *revision)
{
	struct stamp stamp = revision->stamp;

	if (revision->flags & REVISION_TWIN)
		stamp.nlink = UINT32_MAX;
	return stamp;
}

int revision_read(uint64_t ino, uint32_t number, struct revision *revision)
{
	const struct index_key key = index_key(KEY_REVISION, ino, number, 0);

	return db_read(DB_BACKING, DB_BYTES(key), revision, sizeof(*revision));
}

bool revision_get(uint64_t ino, uint32_t number, struct revision *revision)
{
	return !revision_read(ino, number, revision);
}

bool revision_next(uint64_t ino, struct revision *at)
{
	uint64_t numbers[3] = { ino, at->ino ? at->number + 1ULL : 0, 0 };
	struct db_bytes value;

	return index_seek(KEY_REVISION, numbers, &value) && numbers[0] == ino &&
	       revision_get(ino, (uint32_t)numbers[1], at);
}

bool revision_latest(uint64_t ino, struct revision *revision)
{
	*revision = (struct revision){ 0 };
	for (struct revision at = { 0 }; revision_next(ino, &at);)
		if (!(at.flags & (REVISION_TEMP | REVISION_GAPS)))
			*revision = at;
	return revision->ino;
}

uint32_t revision_new_number(uint64_t ino)
{
	struct revision at = { 0 };

	while (revision_next(ino, &at))
		continue;
	return at.number + 1;
}

void revision_put(const struct revision *revision)
{
	const struct index_key key = index_key(KEY_REVISION, revision->ino, revision->number, 0);

	db_put(DB_BACKING, DB_BYTES(key), DB_BYTES(*revision));
}

void revisions_prune(uint64_t ino, bool gone)
{
	const uint32_t highest = revision_new_number(ino) - 1;
	struct revision latest;
	struct backing_dentry name;

	revision_latest(ino, &latest);
	for (struct revision at = { 0 }; revision_next(ino, &at);) {
		const struct index_key key = index_key(KEY_REVISION, ino, at.number, 0);
		const bool referred_to = at.number == highest || at.number == latest.number || at.flags & REVISION_GAPS;

		if ((gone || !referred_to) && !index_revision_name(ino, at.number, &name))
			db_delete(DB_BACKING, DB_BYTES(key));
	}
}

int revision_add_flags(uint64_t ino, uint32_t number, uint32_t flags)
{
	struct revision revision;
	int err = revision_read(ino, number, &revision);

	if (!err)
		err = db_begin(DB_FREES);
	if (err)
		return err == -ENOENT ? -ESTALE : err;
	revision.flags |= flags;
	revision_put(&revision);
	return db_commit();
}
