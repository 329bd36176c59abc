#include "staging/writeback/shadow.h"

#include <endian.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fs/proto/names.h"

_Static_assert(offsetof(struct shadow, name) == 32 && sizeof(struct edition) == 152, "store format");

static const struct db_bytes no_value = { "", 0 };
static uint64_t known_misreads;

void shadow_trust(void)
{
	known_misreads = db_misreads();
}

int shadow_check(void)
{
	return unless_misread(known_misreads, 0);
}

int shadow_begin(void)
{
	return shadow_check() ? -EIO : db_begin(DB_FREES);
}

struct shadow_key shadow_key(enum shadow_kind kind, uint64_t first, uint64_t second, uint64_t third)
{
	const uint64_t numbers[3] = { htobe64(first), htobe64(second), htobe64(third) };
	struct shadow_key key = { { kind } };

	memcpy(key.bytes + 1, numbers, sizeof(numbers));
	return key;
}

bool shadow_seek(enum shadow_kind kind, uint64_t numbers[3], struct db_bytes *value)
{
	const struct shadow_key from = shadow_key(kind, numbers[0], numbers[1], numbers[2]);
	struct db_bytes key;

	if (db_seek(DB_BACKING, DB_BYTES(from), &key, value) || key.len != sizeof(from) ||
	    *(const uint8_t *)key.data != kind)
		return false;
	memcpy(numbers, (const char *)key.data + 1, sizeof(from) - 1);
	for (size_t i = 0; i < 3; i++)
		numbers[i] = be64toh(numbers[i]);
	return true;
}

struct shadow shadow_make(uint64_t dir, const char *name, uint64_t ino, uint32_t edition, uint32_t type)
{
	struct shadow shadow = { .dir = dir, .hash = entry_hash(name), .ino = ino, .edition = edition };

	shadow.type = type & S_IFMT;
	snprintf(shadow.name.text, sizeof(shadow.name.text), "%s", name);
	return shadow;
}

static bool parse(struct db_bytes value, struct shadow *shadow)
{
	if (value.len <= offsetof(struct shadow, name) || value.len > offsetof(struct shadow, name) + NAME_BYTES)
		return false;
	memcpy(shadow, value.data, value.len);
	shadow->name.text[value.len - offsetof(struct shadow, name)] = '\0';
	return true;
}

static bool get(uint64_t dir, uint64_t hash, struct shadow *shadow)
{
	const struct shadow_key key = shadow_key(KEY_NAME, dir, hash, 0);
	struct db_bytes value;

	return !db_get(DB_BACKING, DB_BYTES(key), &value) && parse(value, shadow);
}

bool shadow_at(uint64_t dir, const char *name, struct shadow *shadow)
{
	return get(dir, entry_hash(name), shadow);
}

bool shadow_next_in(uint64_t dir, struct shadow *at)
{
	uint64_t numbers[3] = { dir, at->hash + 1, 0 };
	struct db_bytes value;

	return shadow_seek(KEY_NAME, numbers, &value) && numbers[0] == dir && parse(value, at);
}

bool shadow_next_of(uint64_t ino, struct shadow *at)
{
	uint64_t numbers[3] = { ino, at->dir, at->hash + 1 };
	struct db_bytes value;

	return shadow_seek(KEY_NAME_OF, numbers, &value) && numbers[0] == ino && get(numbers[1], numbers[2], at);
}

bool shadow_next_hidden(struct shadow *at)
{
	uint64_t numbers[3] = { at->dir, at->hash + 1, 0 };
	struct db_bytes value;

	return shadow_seek(KEY_HIDDEN, numbers, &value) && get(numbers[0], numbers[1], at);
}

bool shadow_of(uint64_t ino, struct shadow *shadow)
{
	shadow->dir = shadow->hash = 0;
	return shadow_next_of(ino, shadow);
}

int shadow_of_edition(uint64_t ino, uint32_t edition, struct shadow *shadow)
{
	int count = 0;

	for (struct shadow at = { 0 }; count < 2 && shadow_next_of(ino, &at);)
		if (at.edition == edition && (!count++ || name_is_hidden(shadow->name.text)))
			*shadow = at;
	return count;
}

bool name_is_hidden(const char *name)
{
	uint64_t hash;
	uint32_t tag;

	return temp_name_parse(name, &tag, &hash) && tag == job_tag(job.id);
}

void shadow_drop(const struct shadow *shadow)
{
	const struct shadow_key keys[] = {
		shadow_key(KEY_NAME, shadow->dir, shadow->hash, 0),
		shadow_key(KEY_NAME_OF, shadow->ino, shadow->dir, shadow->hash),
		shadow_key(KEY_HIDDEN, shadow->dir, shadow->hash, 0),
	};

	shadow_forget_path(shadow->ino);
	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		db_delete(DB_BACKING, DB_BYTES(keys[i]));
}

void shadow_put(const struct shadow *shadow)
{
	const struct shadow_key key = shadow_key(KEY_NAME, shadow->dir, shadow->hash, 0);
	const struct shadow_key of_key = shadow_key(KEY_NAME_OF, shadow->ino, shadow->dir, shadow->hash);
	const struct shadow_key hidden_key = shadow_key(KEY_HIDDEN, shadow->dir, shadow->hash, 0);
	struct shadow old;

	if (get(shadow->dir, shadow->hash, &old))
		shadow_drop(&old);
	shadow_forget_path(shadow->ino);
	db_put(DB_BACKING, DB_BYTES(key),
	       (struct db_bytes){ shadow, offsetof(struct shadow, name) + strlen(shadow->name.text) });
	db_put(DB_BACKING, DB_BYTES(of_key), no_value);
	if (name_is_hidden(shadow->name.text))
		db_put(DB_BACKING, DB_BYTES(hidden_key), no_value);
}

int shadow_rename(const struct shadow *shadow, const char *name)
{
	const struct shadow renamed = shadow_make(shadow->dir, name, shadow->ino, shadow->edition, shadow->type);
	int err = shadow_begin();

	if (err)
		return err;
	shadow_drop(shadow);
	shadow_put(&renamed);
	return db_commit();
}

bool shadow_has_dir(uint64_t dir)
{
	struct shadow shadow;

	return dir == ROOT_INO || shadow_of(dir, &shadow);
}

bool shadow_within(uint64_t dir, uint64_t above)
{
	struct shadow shadow;

	while (dir != above && shadow_of(dir, &shadow))
		dir = shadow.dir;
	return dir == above;
}

struct given given_of(const struct attr *attr, uint64_t xattr_sum)
{
	return (struct given){ attr->mtime_ns, xattr_sum, attr->mode, attr->uid, attr->gid, attr->marks };
}

struct stamp edition_expects(const struct edition *edition)
{
	struct stamp stamp = edition->stamp;

	if (edition->flags & EDITION_TWIN)
		stamp.nlink = UINT32_MAX;
	return stamp;
}

int edition_read(uint64_t ino, uint32_t number, struct edition *edition)
{
	const struct shadow_key key = shadow_key(KEY_EDITION, ino, number, 0);

	return db_read(DB_BACKING, DB_BYTES(key), edition, sizeof(*edition));
}

bool edition_get(uint64_t ino, uint32_t number, struct edition *edition)
{
	return !edition_read(ino, number, edition);
}

bool edition_next(uint64_t ino, struct edition *at)
{
	uint64_t numbers[3] = { ino, at->ino ? at->number + 1ULL : 0, 0 };
	struct db_bytes value;

	return shadow_seek(KEY_EDITION, numbers, &value) && numbers[0] == ino &&
	       edition_get(ino, (uint32_t)numbers[1], at);
}

bool edition_latest(uint64_t ino, struct edition *edition)
{
	*edition = (struct edition){ 0 };
	for (struct edition at = { 0 }; edition_next(ino, &at);)
		if (!(at.flags & (EDITION_DRAFT | EDITION_GAPS)))
			*edition = at;
	return edition->ino;
}

uint32_t edition_new_number(uint64_t ino)
{
	struct edition at = { 0 };

	while (edition_next(ino, &at))
		continue;
	return at.number + 1;
}

void edition_put(const struct edition *edition)
{
	const struct shadow_key key = shadow_key(KEY_EDITION, edition->ino, edition->number, 0);

	db_put(DB_BACKING, DB_BYTES(key), DB_BYTES(*edition));
}

void editions_prune(uint64_t ino, bool gone)
{
	const uint32_t highest = edition_new_number(ino) - 1;
	struct edition latest;
	struct shadow name;

	edition_latest(ino, &latest);
	for (struct edition at = { 0 }; edition_next(ino, &at);) {
		const struct shadow_key key = shadow_key(KEY_EDITION, ino, at.number, 0);
		const bool referred_to = at.number == highest || at.number == latest.number || at.flags & EDITION_GAPS;

		if ((gone || !referred_to) && !shadow_of_edition(ino, at.number, &name))
			db_delete(DB_BACKING, DB_BYTES(key));
	}
}

int edition_add_flags(uint64_t ino, uint32_t number, uint32_t flags)
{
	struct edition edition;
	int err = edition_read(ino, number, &edition);

	if (!err)
		err = db_begin(DB_FREES);
	if (err)
		return err == -ENOENT ? -ESTALE : err;
	edition.flags |= flags;
	edition_put(&edition);
	return db_commit();
}
