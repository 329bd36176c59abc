/*
 * A home's notes as of one moment, for the flusher. Reading millions takes seconds, so other fibers run meanwhile, and
 * the notes that they renew are read again at the end.
 */
#include <stdlib.h>
#include <string.h>

#include "fs/meta/names/entry.h"
#include "staging/writeback/changelog.h"

#define NOTES_PER_YIELD 1024

struct renewed {
	struct table_link by_key;
	struct list link;
};

static struct {
	struct mutex mutex;
	char *bytes; /* that the flusher is fetching */
	size_t len, room;
	struct table renewed_by_key;
	struct list renewed;
	struct file **pins;
	size_t nr_pins;
} snapshot;

int changelog_serve_unpin(struct rpc *call)
{
	(void)call;
	while (snapshot.nr_pins)
		file_put(snapshot.pins[--snapshot.nr_pins]);
	free(snapshot.pins);
	snapshot.pins = NULL;
	return 0;
}

static void add(struct stored_change *record, bool pin)
{
	struct change *change = &record->change;
	struct entry entry;
	struct inode inode;

	if (change->hash) {
		const int err = entry_get(change->id, record->name, &entry);

		/* Elsewhere, -EREMOTE means that the shard has gone with its directory. */
		change->ino = !err ? entry.ino : err == -EREMOTE && home_is_here(change->id) ? IN_SHARD : 0;
	} else if (pin && !inode_get(change->id, &inode) && lacks_backing(&inode)) {
		snapshot.pins = array_grow(snapshot.pins, snapshot.nr_pins, sizeof(struct file *));
		snapshot.pins[snapshot.nr_pins++] = file_get(change->id);
	}
	if (snapshot.len + sizeof(*record) > snapshot.room) {
		snapshot.room = 2 * snapshot.room + sizeof(*record);
		snapshot.bytes = xrealloc(snapshot.bytes, snapshot.room);
	}
	memcpy(snapshot.bytes + snapshot.len, record, sizeof(*change) + change->name_len);
	snapshot.len += sizeof(*change) + change->name_len;
}

static bool was_renewed(uint64_t id, uint64_t hash)
{
	return table_find(&snapshot.renewed_by_key, id, hash, struct renewed, by_key);
}

static void on_renewed(uint64_t id, uint64_t hash)
{
	struct renewed *renewed = was_renewed(id, hash) ? NULL : xcalloc(1, sizeof(*renewed));

	if (!renewed)
		return;
	table_insert(&snapshot.renewed_by_key, &renewed->by_key, id, hash);
	list_append(&snapshot.renewed, &renewed->link);
}

static void replace_renewed(bool pin)
{
	const size_t old_len = snapshot.len;
	struct stored_change record;

	snapshot.len = 0;
	for (size_t at = 0, len; at < old_len; at += len) {
		memcpy(&record.change, snapshot.bytes + at, sizeof(record.change));
		len = sizeof(record.change) + record.change.name_len;
		if (was_renewed(record.change.id, record.change.hash))
			continue;
		memmove(snapshot.bytes + snapshot.len, snapshot.bytes + at, len);
		snapshot.len += len;
	}
	list_for_each(renewed, &snapshot.renewed, struct renewed, link) {
		if (change_get(renewed->by_key.key, renewed->by_key.subkey, &record))
			add(&record, pin);
		table_remove(&snapshot.renewed_by_key, &renewed->by_key);
		list_remove(&renewed->link);
		free(renewed);
	}
}

/* Fails if a read does: the flusher takes a missing note for "unchanged", and a missing entry for "removed". */
static int take(bool pin)
{
	const uint64_t misreads = db_misreads();
	struct db_key from = db_key(0, 0);
	struct stored_change record;
	struct db_bytes key, value;

	changelog_serve_unpin(NULL);
	snapshot.len = 0;
	changelog_watcher = on_renewed;
	for (size_t count = 1; !db_seek(DB_CHANGES, DB_BYTES(from), &key, &value); count++) {
		from = db_key(db_key_first(key), db_key_second(key) + 1);
		if (change_parse(value, &record))
			add(&record, pin);
		if (count % NOTES_PER_YIELD == 0)
			fiber_yield();
	}
	changelog_watcher = NULL;
	replace_renewed(pin);
	changelog_collected();
	return unless_misread(misreads, 0);
}

static int send_page(struct rpc *call, uint64_t offset)
{
	if (offset && offset >= snapshot.len)
		return -EIO;
	call->out_len = MIN(call->out_cap, snapshot.len - offset);
	if (call->out_len)
		memcpy(call->out, snapshot.bytes + offset, call->out_len);
	if (offset + call->out_len < snapshot.len)
		return 1;
	free(snapshot.bytes);
	snapshot.bytes = NULL;
	snapshot.len = snapshot.room = 0;
	return 0;
}

int changelog_serve_collect(struct rpc *call)
{
	const struct collect_req *req = call->req;
	int result;

	mutex_lock(&snapshot.mutex);
	result = req->offset ? 0 : take(req->pin);
	if (!result)
		result = send_page(call, req->offset);
	mutex_unlock(&snapshot.mutex);
	return result;
}

int changelog_serve_is_clean(struct rpc *call)
{
	struct db_bytes key, value;

	(void)call;
	if (snapshot.nr_pins || db_seek(DB_CHANGES, (struct db_bytes){ 0 }, &key, &value) != -ENOENT)
		return false;
	changelog_collected();
	return true;
}
