/* The node that has a directory's sync state knows whose copies are in it, and so does the work. */
#include "staging/copy/displaced.h"

#include <stdlib.h>

#include "staging/copy/keys.h"
#include "staging/copy/message.h"
#include "staging/copy/mount_ops.h"
#include "staging/copy/sync_state.h"

#define WIDTH 16

enum fate {
	PREV_GOES,
	TARGET_GONE,
	TARGET_IS_PREV,
};

struct displacement {
	uint64_t fate, dir_hash, name_hash, prev_hash;
	uint64_t source_ino, old_ino; /* of the file that takes the name, and of the external one that had it */
};

/* The file stays saved if its latest copy is another one. */
static int unsave(const struct displacement *what, uint64_t ino, uint64_t name_hash)
{
	const struct attr_change change = { .what = SET_UNSAVED,
					    .saved_version = mount_copy_mark_of(what->dir_hash, name_hash) };
	const int err = ino == what->source_ino ? 0 : vfs_setattr(FROM_DAEMON, ino, &change, NULL);

	return err == -ESTALE ? 0 : unless_absent(err);
}

static int displace_copies(const struct displacement *what, uint64_t name_hash)
{
	struct key key = key_of(KEY_COPIES, what->dir_hash, name_hash, 0);
	struct copy_record record;
	int err, failure = 0;

	for (err = sync_state_seek_copy(&key, &record); !err; err = sync_state_next_copy(&key, &record)) {
		const struct key backup = key_of(KEY_BACKUP, what->dir_hash, name_hash, record.ino);

		/* The record of a stage-in outlives its original. */
		if (record.ino == what->source_ino ||
		    (what->fate != PREV_GOES && record.from_in && record.external_ino != what->old_ino))
			continue;
		if (what->fate != TARGET_IS_PREV || key_put(&backup, (struct db_bytes){ "", 0 }))
			err = unsave(what, record.ino, name_hash);
		failure = failure ? failure : err;
	}
	return failure ? failure : unless_absent(err);
}

static int displace_backups(const struct displacement *what)
{
	struct key key = key_of(KEY_BACKUP, what->dir_hash, what->name_hash, 0);
	struct db_bytes value;
	int err;

	while (!(err = key_seek(&key, offsetof(struct key, third), &value))) {
		err = unsave(what, be64toh(key.third), what->name_hash);
		if (!err)
			err = db_begin(DB_FREES);
		if (err)
			return err;
		db_delete(DB_STAGING, DB_BYTES(key));
		err = db_commit();
		if (err)
			return err;
	}
	return unless_absent(err);
}

static int displace(void *all, size_t i)
{
	struct displacement what;
	int err;

	memcpy(&what, (const char *)all + i * sizeof(what), sizeof(what));
	if (what.fate != PREV_GOES)
		return displace_copies(&what, what.name_hash);
	err = displace_backups(&what);
	return err ? err : displace_copies(&what, what.prev_hash);
}

static int serve_displace(struct rpc *call)
{
	const size_t count = call->in_len / sizeof(struct displacement);

	if (call->in_len % sizeof(struct displacement) || count > BATCH_MOST_ITEMS)
		return -EPROTO;
	return fiber_each(count, WIDTH, displace, (void *)call->in);
}

void displaced_init(void)
{
	staging_serve(OP_DISPLACE, serve_displace);
}

static bool drops_prev(const struct item *item)
{
	return !item->err && item->flags & ITEM_DROP_PREV;
}

static bool has_displaced(const struct item *item)
{
	return item->old.mode && item->kept != KEPT_CONFLICT && (!(item->flags & ITEM_CURRENT) || item->old_source);
}

static int tell(const struct batch *batch, bool is_before)
{
	const uint64_t dir_hash = path_hash(batch->dir[TARGET].path);
	struct displacement *all;
	struct rpc call = { 0 };
	size_t count = 0;
	int err;

	if (batch->dir[TARGET].in_mount)
		return 0;
	all = xmalloc((batch->count + 1) * sizeof(*all));
	batch_for_each(item, batch) {
		const enum fate after = item->kept == KEPT_PREV ? TARGET_IS_PREV : TARGET_GONE;
		struct name prev;

		if (is_before ? !drops_prev(item) : !has_displaced(item))
			continue;
		backup_name(item->name[TARGET], &prev);
		all[count++] = (struct displacement){
			.fate = is_before ? PREV_GOES : after,
			.dir_hash = dir_hash,
			.name_hash = path_hash(item->name[TARGET]),
			.prev_hash = path_hash(prev.text),
			.source_ino = batch->dir[SOURCE].in_mount ? item->stamp[SOURCE].ino : 0,
			.old_ino = item->old.ino,
		};
	}
	call.in = all;
	call.in_len = count * sizeof(*all);
	err = count ? staging_call(dir_hash % job.nr_nodes, OP_DISPLACE, &call) : 0;
	free(all);
	return err;
}

void displaced_before_commit(struct batch *batch)
{
	if (!tell(batch, true))
		return;
	batch_for_each(item, batch)
		if (drops_prev(item))
			item->flags = (item->flags & ~ITEM_DROP_PREV) | ITEM_SHIFT_PREV;
}

int displaced_after_commit(const struct batch *batch)
{
	return tell(batch, false);
}
