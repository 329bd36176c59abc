/*
 * The leader's records of transfers. A transfer's pairs are written before it starts, and removed only when it has run
 * to its end; so whenever the daemon is killed, the store says what may not have been saved.
 *
 * These records may use the database's reserve: a full store is when a stage-out is needed most.
 */
#include <stdlib.h>
#include <string.h>

#include "staging/transfer/transfer.h"

#define RECORD_FORMAT 1
#define CHANGE_BYTES (32 * KIB)
#define CHANGE_ROWS 128

/* Finds the first row of a kind from the given numbers on, and leaves its own numbers there. */
static int seek(enum key_kind kind, uint64_t *id, uint64_t *serial, struct db_bytes *value)
{
	struct key key = key_of(kind, *id, *serial, 0);
	const int err = key_seek(&key, offsetof(struct key, first), value);

	*id = be64toh(key.first);
	*serial = be64toh(key.second);
	return err;
}

static int put_row(enum key_kind kind, uint64_t id, const void *data, size_t len)
{
	const struct key key = key_of(kind, id, 0, 0);

	return key_put(&key, (struct db_bytes){ data, len });
}

void history_drop_row(enum key_kind kind, uint64_t id, uint64_t serial)
{
	const struct key key = key_of(kind, id, serial, 0);
	struct db_bytes value;

	if (db_get(DB_STAGING, DB_BYTES(key), &value) == -ENOENT || db_begin(DB_FREES))
		return;
	db_delete(DB_STAGING, DB_BYTES(key));
	db_commit();
}

void history_drop_rows(enum key_kind kind, uint64_t id)
{
	for (size_t count = CHANGE_ROWS; count == CHANGE_ROWS;) {
		uint64_t serials[CHANGE_ROWS], found = id, serial = 0;
		struct db_bytes value;

		for (count = 0; count < CHANGE_ROWS && !seek(kind, &found, &serial, &value) && found == id; serial++)
			serials[count++] = serial;
		if (!count || db_begin(DB_FREES))
			return;
		for (size_t i = 0; i < count; i++) {
			const struct key key = key_of(kind, id, serials[i], 0);

			db_delete(DB_STAGING, DB_BYTES(key));
		}
		if (db_commit())
			return;
		if (count == CHANGE_ROWS)
			fiber_yield();
	}
}

int history_next_with(enum key_kind kind, uint64_t *id)
{
	struct db_bytes value;
	uint64_t serial = 0;

	return seek(kind, id, &serial, &value);
}

int history_next_id(uint64_t *id)
{
	const struct key key = key_of(KEY_LAST_ID, 0, 0, 0);
	const int err = db_read(DB_STAGING, DB_BYTES(key), id, sizeof(*id));

	if (unless_absent(err))
		return err;
	if (err)
		*id = job.self * IDS_PER_LEADER;
	++*id;
	return put_row(KEY_LAST_ID, 0, id, sizeof(*id));
}

int history_put_json(enum key_kind kind, uint64_t id, const json_t *json)
{
	char *text = json_dumps(json, JSON_COMPACT);
	int err = text ? put_row(kind, id, text, strlen(text)) : -ENOMEM;

	free(text);
	return err;
}

int history_get_json(enum key_kind kind, uint64_t id, json_t **json)
{
	const struct key key = key_of(kind, id, 0, 0);
	struct db_bytes value;
	const int err = db_get(DB_STAGING, DB_BYTES(key), &value);

	*json = err ? NULL : json_loadb(value.data, value.len, 0, NULL);
	return err || *json ? err : -ENOENT;
}

/* Takes `json` over. */
static int put_new_json(enum key_kind kind, uint64_t id, json_t *json)
{
	int err = history_put_json(kind, id, json);

	json_decref(json);
	return err;
}

int history_save(const struct transfer *transfer, enum state state, bool ran_through)
{
	const struct options *options = &transfer->options;
	const char unwaited = 1;
	json_t *description;
	int err;

	if (options->early)
		return 0;
	description = transfer_describe(transfer);
	description_set_state(description, state_names[state]);
	err = put_new_json(KEY_TRANSFER, transfer->id,
			   json_pack("{s:i, s:o, s:O, s:I, s:I, s:b, s:b, s:{s:o, s:i, s:b}}", "format", RECORD_FORMAT,
				     "transfer", description, "notes", transfer->notes, "rules_digest",
				     (json_int_t)rules_digest(options), "sources_digest",
				     (json_int_t)transfer->sources_digest, "ran_through", ran_through, "has_leftovers",
				     state == STATE_QUEUED || transfer->was_interrupted || transfer->all_in_doubt,
				     "spec", "mount", json_bytes(options->mount), "origin", (int)options->origin,
				     "dereference", options->dereference));
	if (err || state != STATE_QUEUED || options->sweep || options->dry_run)
		return err;
	/* Without its options it would only not be resumed. */
	if (!transfer->counts[COUNT_FAILED])
		put_new_json(KEY_SPEC, transfer->id, options_dump(options));
	return put_row(KEY_UNWAITED, transfer->id, &unwaited, sizeof(unwaited));
}

int history_load(uint64_t id, struct transfer_record *record)
{
	json_t *json;
	const int err = history_get_json(KEY_TRANSFER, id, &json);

	*record = (struct transfer_record){
		.json = json,
		.description = json_object_get(json, "transfer"),
		.notes = json_object_get(json, "notes"),
		.spec = json_object_get(json, "spec"),
		.state = json_get_word(json_object_get(json, "transfer"), "state"),
		.rules_digest = json_get_int(json, "rules_digest"),
		.sources_digest = json_get_int(json, "sources_digest"),
		.ran_through = json_get_bool(json, "ran_through"),
		.has_leftovers = json_get_bool(json, "has_leftovers"),
	};
	return err;
}

void history_set_state(uint64_t id, const char *state)
{
	struct transfer_record record;

	if (history_load(id, &record))
		return;
	description_set_state(record.description, state);
	put_new_json(KEY_TRANSFER, id, record.json);
}

void history_forget(uint64_t id)
{
	history_drop_rows(KEY_PAIR, id);
	history_drop_row(KEY_UNWAITED, id, 0);
	history_drop_row(KEY_TRANSFER, id, 0);
}

/* A row is its flags in one byte, then both paths with their NULs. Returns its length. */
static size_t put_pair(const struct key *key, const struct pair *pair)
{
	const size_t len = 1 + strlen(pair->path[SOURCE]) + 1 + strlen(pair->path[TARGET]) + 1;
	char *row = xmalloc(len);

	row[0] = (char)pair->flags;
	stpcpy(stpcpy(row + 1, pair->path[SOURCE]) + 1, pair->path[TARGET]);
	db_put(DB_STAGING, DB_BYTES(*key), (struct db_bytes){ row, len });
	free(row);
	return sizeof(*key) + len;
}

int history_put_pairs(enum key_kind kind, uint64_t id, uint64_t serial, const struct pair *pairs, size_t count)
{
	int err = 0;

	for (size_t i = 0; i < count && !err && !(err = db_begin(DB_FREES)); err = db_commit()) {
		for (size_t bytes = 0; i < count && bytes < CHANGE_BYTES; i++) {
			const struct key key = key_of(kind, id, serial + i, 0);

			bytes += put_pair(&key, &pairs[i]);
		}
	}
	return err;
}

int history_next_pair(enum key_kind kind, uint64_t id, uint64_t *serial, struct pair *pair)
{
	struct db_bytes value;
	int err;

	for (uint64_t found = id; !(err = seek(kind, &found, serial, &value)) && found == id; ++*serial) {
		const char *row = value.data;

		if (value.len < 3 || row[value.len - 1] || strlen(row + 1) + 2 == value.len)
			continue;
		*pair = (struct pair){ (uint8_t)row[0], { xstrdup(row + 1), xstrdup(row + strlen(row + 1) + 2) } };
		if (path_valid(pair->path[SOURCE]) && path_valid(pair->path[TARGET]))
			return 0;
		pair_clear(pair);
	}
	return err ? err : -ENOENT;
}

void pair_clear(struct pair *pair)
{
	free(pair->path[SOURCE]);
	free(pair->path[TARGET]);
}
