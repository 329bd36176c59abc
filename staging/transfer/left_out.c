/*
 * What stage-outs have left out by their patterns, and which so does not count as unsaved. The files get no mark, since
 * they count again once they change or move. The leader keeps each source's patterns, and when they were last applied.
 */
#include <stdlib.h>
#include <string.h>

#include "staging/transfer/transfer.h"

/* Stored, under KEY_LEFT_OUT. */
struct application {
	int64_t time_ns;
};

struct rules {
	struct table_link by_digest;
	struct filter filter;
};

void left_out_record(const struct transfer *transfer)
{
	const uint64_t digest = (uint64_t)rules_digest(&transfer->options);
	const struct application now = { realtime_ns() };
	struct pair pair;
	int err = history_put_json(KEY_RULES, digest, transfer->options.rules);

	for (uint64_t serial = 0; !err && !history_next_pair(KEY_PAIR, transfer->id, &serial, &pair); serial++) {
		const struct key key =
			key_of(KEY_LEFT_OUT, path_hash(pair.path[SOURCE]), digest, !!(pair.flags & PAIR_INTO));

		if (pair.flags & PAIR_OUT)
			err = key_put(&key, DB_BYTES(now));
		pair_clear(&pair);
		if (serial % 1024 == 1023)
			fiber_yield();
	}
}

static const struct filter *filter_of(struct table *cache, uint64_t digest)
{
	struct rules *rules = table_find(cache, digest, 0, struct rules, by_digest);
	struct reason unused;
	json_t *stored;

	if (rules)
		return &rules->filter;
	rules = xcalloc(1, sizeof(*rules));
	/* Patterns that cannot be read leave nothing out, so the files count as unsaved. */
	history_get_json(KEY_RULES, digest, &stored);
	if (options_parse_rules(stored, &rules->filter, &unused))
		filter_clear(&rules->filter);
	json_decref(stored);
	table_insert(cache, &rules->by_digest, digest, 0);
	return &rules->filter;
}

/* Finds the first row from `key` on that has its source. One that cannot be read leaves nothing out either. */
static bool seek(struct key *key, struct application *applied)
{
	struct db_bytes value;

	if (key_seek(key, offsetof(struct key, second), &value) || value.len != sizeof(*applied))
		return false;
	memcpy(applied, value.data, sizeof(*applied));
	return true;
}

bool left_out_of(struct table *cache, const char *source, const char *path, int64_t changed_ns)
{
	struct key key = key_of(KEY_LEFT_OUT, path_hash(source), 0, 0);

	for (struct application applied; seek(&key, &applied); key.third = htobe64(be64toh(key.third) + 1))
		if (changed_ns <= applied.time_ns && !filter_reaches(filter_of(cache, be64toh(key.second)),
								     path_for_patterns(path, source, key.third), false))
			return true;
	return false;
}

void left_out_clear(struct table *cache)
{
	size_t count;
	uint64_t *digests = table_keys(cache, &count);

	for (size_t i = 0; i < count; i++) {
		struct rules *rules = table_find(cache, digests[i], 0, struct rules, by_digest);

		table_remove(cache, &rules->by_digest);
		filter_clear(&rules->filter);
		free(rules);
	}
	free(digests);
}
