/*
 * The sync state's messages: a run of keys, each followed by a record. A record is written only after what it tells of
 * is on stable storage, so losing one costs a copy, and never data.
 */
#include "staging/copy/sync_state.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/table.h"
#include "staging/copy/keys.h"
#include "staging/copy/message.h"

enum verb {
	GET,
	PUT,
};

struct copy_entry {
	struct key key;
	struct copy_record record;
};

/* Finds the first record of the key's external file, from the key's place on, and leaves its place in the key. */
static bool seek_copy(struct key *key, struct copy_record *record)
{
	struct db_bytes found, value;

	if (db_seek(DB_STAGING, DB_BYTES(*key), &found, &value) || found.len != sizeof(*key) ||
	    memcmp(found.data, key, offsetof(struct key, third)) != 0 || value.len != sizeof(*record))
		return false;
	memcpy(key, found.data, sizeof(*key));
	memcpy(record, value.data, sizeof(*record));
	return true;
}

static bool next_copy(struct key *key, struct copy_record *record)
{
	key->third = htobe64(be64toh(key->third) + 1);
	return key->third && seek_copy(key, record);
}

static bool tells_of_target(const struct copy_record *record, const struct copy_record *wanted)
{
	return wanted->ino && !wanted->from_in && record->external_ino == wanted->external_ino &&
	       record->external_ctime_ns == wanted->external_ctime_ns;
}

static struct copy_record find_copy(const struct copy_entry *wanted)
{
	struct copy_record here, other;
	struct key key = wanted->key;

	if (db_read(DB_STAGING, DB_BYTES(key), &here, sizeof(here)))
		here = (struct copy_record){ 0 };
	/* The file in the mount may have been moved. */
	key.third = 0;
	for (bool more = here.ino != wanted->record.ino && seek_copy(&key, &other); more;
	     more = next_copy(&key, &other)) {
		if (other.ino == wanted->record.ino)
			return other;
		if (!here.ino && tells_of_target(&other, &wanted->record))
			here = other;
	}
	return here;
}

static void store_copy(const struct copy_entry *entry)
{
	struct copy_record other;
	struct key key = entry->key;

	/* A stage-out supersedes earlier ones. Places that the file was staged in to are kept: they must not go back.
	 */
	key.third = 0;
	for (bool more = !entry->record.from_in && seek_copy(&key, &other); more; more = next_copy(&key, &other))
		if (!other.from_in || other.ino == entry->record.ino)
			db_delete(DB_STAGING, DB_BYTES(key));
	db_put(DB_STAGING, DB_BYTES(entry->key), DB_BYTES(entry->record));
}

static int serve_copies(struct message *message, enum verb verb)
{
	struct copy_entry entry;
	int err = verb == PUT ? db_begin(DB_FREES) : 0;

	for (size_t at = 0; !err && at + sizeof(entry) <= message->len; at += sizeof(entry)) {
		memcpy(&entry, (const char *)message->body + at, sizeof(entry));
		entry.key.kind = htobe64(KEY_COPIES);
		if (verb == PUT) {
			store_copy(&entry);
		} else {
			entry.record = find_copy(&entry);
			err = message_answer(message, &entry.record, sizeof(entry.record));
		}
	}
	return err || verb == GET ? err : db_commit();
}

static int serve_sync_state(struct message *message)
{
	const enum verb verb = message->args[0] ? PUT : GET;
	const uint64_t kind = message->args[1];
	struct db_bytes value;
	struct key key;
	int err;

	if (message->len < sizeof(key) || message->len > BATCH_MOST_ITEMS * sizeof(struct copy_entry))
		return -EPROTO;
	if (kind == KEY_COPIES)
		return serve_copies(message, verb);
	memcpy(&key, message->body, sizeof(key));
	key.kind = htobe64(kind == KEY_TEMP ? KEY_TEMP : KEY_PIECE);
	if (verb == GET)
		return !db_get(DB_STAGING, DB_BYTES(key), &value) ? message_answer(message, value.data, value.len) : 0;
	/* Files must get out of a full store too. */
	err = db_begin(DB_FREES);
	if (err)
		return err;
	value = (struct db_bytes){ (const char *)message->body + sizeof(key), message->len - sizeof(key) };
	db_put(DB_STAGING, DB_BYTES(key), value);
	return db_commit();
}

void sync_state_init(void)
{
	message_serve(MSG_LEDGER, serve_sync_state);
}

static enum end external_end(const struct batch *batch)
{
	return batch_mount_end(batch) == SOURCE ? TARGET : SOURCE;
}

static uint64_t dir_hash(const struct batch *batch)
{
	return path_hash(batch->dir[external_end(batch)].path);
}

uint64_t sync_state_path_hash(const struct batch *batch, const struct item *item)
{
	const enum end mount = batch_mount_end(batch);

	return table_hash(path_hash(batch->dir[mount].path), path_hash(item->name[mount]));
}

static int send_copies(const struct batch *batch, enum verb verb, struct copy_record *records)
{
	const enum end mount = batch_mount_end(batch), external = external_end(batch);
	const uint64_t dir = dir_hash(batch);
	struct copy_entry *entries = xmalloc((batch->count + 1) * sizeof(*entries)), *entry = entries;
	struct message message = { .kind = MSG_LEDGER, .args = { verb, KEY_COPIES }, .body = entries, .out = records };
	int err;

	batch_for_each(item, batch) {
		const struct stamp *in = &item->stamp[mount], *out = &item->stamp[external];

		entry->key =
			key_of(KEY_COPIES, dir, path_hash(item->name[external]), sync_state_path_hash(batch, item));
		entry++->record = (struct copy_record){
			.path_hash_in_mount = sync_state_path_hash(batch, item),
			.ino = in->ino,
			.version = in->writers ? NO_VERSION : in->version,
			.ctime_ns = in->ctime_ns,
			.external_ino = out->ino,
			.external_size = out->size,
			.external_mtime_ns = out->mtime_ns,
			.external_ctime_ns = out->ctime_ns,
			.nonce = item->nonce,
			.permissions = stamp_permissions(in),
			.from_in = mount == TARGET || (item->flags & ITEM_FROM_IN),
			.torn = in->torn,
		};
	}
	message.len = batch->count * sizeof(*entries);
	message.out_cap = records ? batch->count * sizeof(*records) : 0;
	err = batch->count ? message_send(dir % job.nr_nodes, &message) : 0;
	free(entries);
	return err || message.out_len == message.out_cap ? err : -EPROTO;
}

int sync_state_get_copies(const struct batch *batch, struct copy_record *records)
{
	return send_copies(batch, GET, records);
}

uint32_t sync_state_permissions(const struct copy_record *record, const struct stamp *target)
{
	return record->external_ino == target->ino ? record->permissions : 0;
}

int sync_state_put_copies(const struct batch *batch)
{
	return send_copies(batch, PUT, NULL);
}

static int send_one(const struct batch *batch, enum key_kind kind, uint64_t offset, const void *put, void *got,
		    size_t len)
{
	const uint64_t dir = dir_hash(batch);
	const struct key key = key_of(kind, dir, path_hash(batch->items[0].name[external_end(batch)]), offset);
	char body[sizeof(key) + MAX(sizeof(struct temp_record), sizeof(struct piece_record))];
	struct message message = { .kind = MSG_LEDGER, .args = { put ? PUT : GET, kind }, .body = body, .out = got };
	int err;

	memcpy(body, &key, sizeof(key));
	if (put)
		memcpy(body + sizeof(key), put, len);
	message.len = sizeof(key) + (put ? len : 0);
	message.out_cap = put ? 0 : len;
	err = message_send(dir % job.nr_nodes, &message);
	if (got && (err || message.out_len != len))
		memset(got, 0, len);
	return err;
}

int sync_state_get_temp(const struct batch *batch, struct temp_record *record)
{
	return send_one(batch, KEY_TEMP, 0, NULL, record, sizeof(*record));
}

int sync_state_put_temp(const struct batch *batch, const struct temp_record *record)
{
	return send_one(batch, KEY_TEMP, 0, record, NULL, sizeof(*record));
}

int sync_state_get_piece(const struct batch *batch, uint64_t offset, struct piece_record *record)
{
	return send_one(batch, KEY_PIECE, offset, NULL, record, sizeof(*record));
}

int sync_state_put_piece(const struct batch *batch, uint64_t offset, const struct piece_record *record)
{
	return send_one(batch, KEY_PIECE, offset, record, NULL, sizeof(*record));
}
