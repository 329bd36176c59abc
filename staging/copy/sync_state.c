/*
 * A record is written only after what it describes is on stable storage, so losing one costs a copy, and never data.
 */
#include "staging/copy/sync_state.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/table.h"
#include "staging/copy/keys.h"
#include "staging/copy/message.h"

struct copy_entry {
	struct key key;
	struct copy_record record;
};

int sync_state_seek_copy(struct key *key, struct copy_record *record)
{
	struct db_bytes value;
	const int err = key_seek(key, offsetof(struct key, third), &value);

	if (err || value.len != sizeof(*record))
		return err ? err : -ENOENT;
	memcpy(record, value.data, sizeof(*record));
	return 0;
}

int sync_state_next_copy(struct key *key, struct copy_record *record)
{
	key->third = htobe64(be64toh(key->third) + 1);
	return key->third ? sync_state_seek_copy(key, record) : -ENOENT;
}

static bool tells_of_target(const struct copy_record *record, const struct copy_record *wanted)
{
	return wanted->ino && !wanted->from_in && record->external_ino == wanted->external_ino &&
	       record->external_ctime_ns == wanted->external_ctime_ns;
}

/* Gives zeros if there is none. */
static int find_copy(const struct copy_entry *wanted, struct copy_record *found)
{
	struct copy_record other;
	struct key key = wanted->key;
	int err = db_read(DB_STAGING, DB_BYTES(key), found, sizeof(*found));

	if (err)
		*found = (struct copy_record){ 0 };
	if (unless_absent(err) || found->ino == wanted->record.ino)
		return unless_absent(err);
	/* The file in the mount may have been moved. */
	key.third = 0;
	for (err = sync_state_seek_copy(&key, &other); !err; err = sync_state_next_copy(&key, &other)) {
		if (other.ino == wanted->record.ino) {
			*found = other;
			return 0;
		}
		if (!found->ino && tells_of_target(&other, &wanted->record))
			*found = other;
	}
	return unless_absent(err);
}

/* Within a change, whose commit fails if a read here does. */
static void store_copy(const struct copy_entry *entry)
{
	struct copy_record other;
	struct key key = entry->key;

	/* A stage-out supersedes earlier ones. Places that the file was staged in to are kept: they must not go back.
	 */
	key.third = 0;
	for (bool more = !entry->record.from_in && !sync_state_seek_copy(&key, &other); more;
	     more = !sync_state_next_copy(&key, &other))
		if (!other.from_in || other.ino == entry->record.ino)
			db_delete(DB_STAGING, DB_BYTES(key));
	if (entry->record.ino)
		db_put(DB_STAGING, DB_BYTES(entry->key), DB_BYTES(entry->record));
	else
		db_delete(DB_STAGING, DB_BYTES(entry->key));
}

static bool holds_entries(const struct rpc *call)
{
	return call->in_len % sizeof(struct copy_entry) == 0 &&
	       call->in_len <= BATCH_MOST_ITEMS * sizeof(struct copy_entry);
}

static struct copy_entry entry_at(const struct rpc *call, size_t offset)
{
	struct copy_entry entry;

	memcpy(&entry, (const char *)call->in + offset, sizeof(entry));
	entry.key.kind = htobe64(KEY_COPIES);
	return entry;
}

static int serve_get_copies(struct rpc *call)
{
	int err = holds_entries(call) ? 0 : -EPROTO;

	for (size_t at = 0; !err && at < call->in_len; at += sizeof(struct copy_entry)) {
		const struct copy_entry entry = entry_at(call, at);
		struct copy_record record;

		err = find_copy(&entry, &record);
		if (!err)
			err = rpc_answer(call, &record, sizeof(record));
	}
	return err;
}

static int serve_put_copies(struct rpc *call)
{
	const int err = holds_entries(call) ? db_begin(DB_FREES) : -EPROTO;

	for (size_t at = 0; !err && at < call->in_len; at += sizeof(struct copy_entry)) {
		const struct copy_entry entry = entry_at(call, at);

		store_copy(&entry);
	}
	return err ? err : db_commit();
}

static struct key progress_key(const struct sync_state_req *req)
{
	return key_of(req->kind == KEY_TEMP ? KEY_TEMP : KEY_PIECE, req->dir_hash, req->name_hash, req->offset);
}

static int serve_get_progress(struct rpc *call)
{
	const struct key key = progress_key(call->req);
	struct db_bytes value;
	const int err = db_get(DB_STAGING, DB_BYTES(key), &value);

	return err ? unless_absent(err) : rpc_answer(call, value.data, value.len);
}

static int serve_put_progress(struct rpc *call)
{
	const struct key key = progress_key(call->req);

	if (call->in_len > MAX(sizeof(struct temp_record), sizeof(struct piece_record)))
		return -EPROTO;
	return key_put(&key, (struct db_bytes){ call->in, call->in_len });
}

void sync_state_init(void)
{
	staging_serve(OP_GET_COPIES, serve_get_copies);
	staging_serve(OP_PUT_COPIES, serve_put_copies);
	staging_serve(OP_GET_PROGRESS, serve_get_progress);
	staging_serve(OP_PUT_PROGRESS, serve_put_progress);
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

static bool has_foreign_prev(const struct item *item)
{
	return item->kept == KEPT_PREV ? item->history >= TARGET_UNSEEN : item->flags & ITEM_FOREIGN_PREV;
}

static int send_copies(const struct batch *batch, uint32_t op, struct copy_record *records)
{
	const enum end mount = batch_mount_end(batch), external = external_end(batch);
	const uint64_t dir = dir_hash(batch);
	struct copy_entry *entries = xmalloc((batch->count + 1) * sizeof(*entries)), *entry = entries;
	struct rpc call = { .in = entries, .out = records };
	int err;

	batch_for_each(item, batch) {
		const struct stamp *in = &item->stamp[mount], *out = &item->stamp[external];
		/* A stage-in passes on nothing that the job has chosen, so the next stage-out still has to. */
		const bool owes_choice = mount == TARGET && item->flags & ITEM_REFRESH && in->marks & MARKS_CHOSEN;
		const bool is_own_copy = item->flags & ITEM_CURRENT && item->flags & ITEM_FROM_OUT;

		entry->key =
			key_of(KEY_COPIES, dir, path_hash(item->name[external]), sync_state_path_hash(batch, item));
		entry++->record = (struct copy_record){
			.path_hash_in_mount = sync_state_path_hash(batch, item),
			.ino = in->ino,
			.version = in->writers ? NO_VERSION : in->version,
			.ctime_ns = owes_choice ? 0 : in->ctime_ns,
			.external_ino = out->ino,
			.external_size = out->size,
			.external_mtime_ns = out->mtime_ns,
			.external_ctime_ns = out->ctime_ns,
			.nonce = item->nonce,
			.permissions = owes_choice ? 0 : stamp_permissions(in),
			.from_in = (mount == TARGET && !is_own_copy) || (item->flags & ITEM_FROM_IN),
			.traits = (batch->flags & BATCH_EARLY ? COPY_EARLY : 0) |
				  (batch->flags & BATCH_MOVED ? 0 : COPY_FOLLOWS),
			.torn = in->torn,
			.foreign_prev = has_foreign_prev(item),
		};
	}
	call.in_len = batch->count * sizeof(*entries);
	call.out_cap = records ? batch->count * sizeof(*records) : 0;
	err = batch->count ? staging_call(dir % job.nr_nodes, op, &call) : 0;
	free(entries);
	return err || call.out_len == call.out_cap ? err : -EPROTO;
}

int sync_state_get_copies(const struct batch *batch, struct copy_record *records)
{
	return send_copies(batch, OP_GET_COPIES, records);
}

bool sync_state_is_supplanted(const struct batch *batch, const struct item *item, const struct copy_record *record)
{
	return batch->dir[SOURCE].in_mount && record->ino && record->ino != item->stamp[SOURCE].ino &&
	       record->path_hash_in_mount == sync_state_path_hash(batch, item);
}

uint32_t sync_state_permissions(const struct copy_record *record, const struct stamp *target)
{
	return record->external_ino == target->ino ? record->permissions : 0;
}

int sync_state_put_copies(const struct batch *batch)
{
	return send_copies(batch, OP_PUT_COPIES, NULL);
}

bool sync_state_describes(const struct copy_record *record, const struct stamp *external)
{
	/* Each further hard link moves the change time. */
	return record->ino && external->mode && record->external_ino == external->ino &&
	       record->external_size == external->size && record->external_mtime_ns == external->mtime_ns &&
	       (record->external_ctime_ns == external->ctime_ns || (!record->from_in && external->nlink > 1));
}

void sync_state_restamp(struct copy_record *record, const struct stamp *external)
{
	if (record->external_ino == external->ino && record->external_size == external->size &&
	    record->external_mtime_ns == external->mtime_ns)
		record->external_ctime_ns = external->ctime_ns;
}

int sync_state_put_records(const struct batch *batch, const struct copy_record *records)
{
	const uint64_t dir = dir_hash(batch);
	struct copy_entry *entries = xmalloc((batch->count + 1) * sizeof(*entries));
	struct rpc call = { .in = entries, .in_len = batch->count * sizeof(*entries) };
	int err;

	for (size_t i = 0; i < batch->count; i++) {
		const uint64_t name = path_hash(batch->items[i].name[external_end(batch)]);

		entries[i] =
			(struct copy_entry){ key_of(KEY_COPIES, dir, name, records[i].path_hash_in_mount), records[i] };
	}
	err = batch->count ? staging_call(dir % job.nr_nodes, OP_PUT_COPIES, &call) : 0;
	free(entries);
	return err;
}

static int send_one(const struct batch *batch, enum key_kind kind, uint64_t offset, const void *put, void *got,
		    size_t len)
{
	const struct sync_state_req req = { kind, dir_hash(batch), path_hash(batch->items[0].name[external_end(batch)]),
					    offset };
	struct rpc call = { .req = &req, .in = put, .in_len = put ? len : 0, .out = got, .out_cap = put ? 0 : len };
	const int err = staging_call(req.dir_hash % job.nr_nodes, put ? OP_PUT_PROGRESS : OP_GET_PROGRESS, &call);

	if (got && (err || call.out_len != len))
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
