#include "fs/meta/names/shard.h"

#include <string.h>

#include "fs/db/db.h"
#include "fs/loop/loop.h"

_Static_assert(sizeof(struct shard) == 32 && sizeof(struct shard_key) == 16, "store format");

#define PRUNE_BATCH 512

int shard_get(uint64_t dir, struct shard *shard)
{
	const struct shard_key key = shard_key(dir);

	return db_read(DB_SETTINGS, DB_BYTES(key), shard, sizeof(*shard));
}

int shard_next(uint64_t *dir)
{
	const struct shard_key from = shard_key(*dir + 1);
	struct db_bytes key, value;
	const int err = db_seek(DB_SETTINGS, DB_BYTES(from), &key, &value);

	if (err || key.len != sizeof(from) || memcmp(key.data, from.tag, sizeof(from.tag)) != 0)
		return err ? err : -ENOENT;
	*dir = db_key_second(key);
	return 0;
}

bool shard_is_final(uint64_t dir)
{
	struct shard shard;

	return !shard_get(dir, &shard) && shard.is_final;
}

void shard_put(uint64_t dir, const struct shard *shard)
{
	const struct shard_key key = shard_key(dir);

	db_put(DB_SETTINGS, DB_BYTES(key), (struct db_bytes){ shard, sizeof(*shard) });
}

void shard_note_change(const struct step *step, int64_t time_ns)
{
	struct shard shard;

	if (shard_get(step->dir, &shard))
		return;
	shard.nr_changes++;
	shard.changed_ns = time_ns;
	shard.subdirs += S_ISDIR(step->type) - S_ISDIR(step->old_type);
	shard.is_final = true;
	shard_put(step->dir, &shard);
}

int shard_save(uint64_t dir, const struct shard *shard, bool is_new)
{
	const int err = db_begin(is_new ? DB_GROWS : DB_FREES);

	if (err)
		return err;
	shard_put(dir, shard);
	return db_commit();
}

int shard_delete(uint64_t dir)
{
	const struct shard_key key = shard_key(dir);
	const int err = db_begin(DB_FREES);

	if (err)
		return err;
	db_delete(DB_SETTINGS, DB_BYTES(key));
	return db_commit();
}

int shard_check(uint64_t dir, uint64_t hash)
{
	struct shard shard;
	int err;

	if (!held_as_shard(dir))
		return 0;
	if (shard_of(hash, job.nr_nodes) != job.self)
		return -EREMOTE;
	err = home_is_here(dir) ? 0 : shard_get(dir, &shard);
	return err == -ENOENT ? -EREMOTE : err;
}

int shard_prune(uint64_t dir, bool spares_own)
{
	uint64_t hashes[PRUNE_BATCH], hash = 0;
	struct db_bytes value;
	int count = 0, err = 0;

	while (count < PRUNE_BATCH && !(err = db_seek_within(DB_ENTRIES, dir, hash, &hash, &value))) {
		if (spares_own && shard_of(hash, job.nr_nodes) == job.self)
			hash = shard_first(job.self + 1, job.nr_nodes);
		else
			hashes[count++] = hash++;
	}
	err = unless_absent(err);
	if (err || !count || (err = db_begin(DB_FREES)))
		return err;
	for (int i = 0; i < count; i++) {
		const struct db_key key = db_key(dir, hashes[i]);

		db_delete(DB_ENTRIES, DB_BYTES(key));
	}
	err = db_commit();
	return err ? err : count;
}

int shard_prune_home(uint64_t dir)
{
	int count;

	while ((count = shard_prune(dir, true)) > 0)
		fiber_yield();
	return count;
}
