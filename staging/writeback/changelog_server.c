/* A home's answers to the flusher: see changelog.h. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/cluster/job.h"
#include "fs/meta/layout/size.h"
#include "fs/meta/names/entry.h"
#include "fs/meta/names/pending.h"
#include "fs/meta/names/shard.h"
#include "fs/meta/names/tally.h"
#include "fs/proto/names.h"
#include "fs/proto/protocol.h"
#include "staging/writeback/changelog.h"
#include "staging/writeback/writer_hold.h"

#define COUNT_STRIDE 1024

static int serve_mark(struct rpc *call)
{
	int err = rpc_ask(job.self, OP_DRAIN, NULL, NULL);

	*(struct changelog_mark *)call->rep = (struct changelog_mark){ changelog_latest_seq(), realtime_ns() };
	return err;
}

static int read_sized(uint64_t ino, struct inode *inode)
{
	struct file *file = file_get(ino);
	int err = size_read(file, inode);

	file_put(file);
	return err;
}

static int describe_one(void *arg, size_t i)
{
	const struct rpc *call = arg;
	struct described *described = (struct described *)call->out + i;
	const struct file *file;
	struct inode inode;
	uint64_t ino, misreads;
	int err;

	memcpy(&ino, (const char *)call->in + i * sizeof(ino), sizeof(ino));
	/* A shard that is lost only leaves a directory's times behind. */
	tally_update(ino);
	/* The size of a file that is open for writing is of no use, and would cost calls. */
	err = file_count_writable(ino) ? inode_get(ino, &inode) : read_sized(ino, &inode);
	/* Nor is that of one that was removed, whose owner may be lost. */
	if (err && !inode_get(ino, &inode) && !inode.attr.nlink)
		err = 0;
	*described = (struct described){ .state.err = err };
	if (err)
		return 0;
	misreads = db_misreads();
	file = file_find(ino);
	described->state =
		(struct inode_state){ .attr = inode.attr, .flags = inode.flags, .is_open = file && file->nr_openers };
	described->state.has_chosen_acls = inode.attr.marks & MARK_ACL && changelog_has_chosen_acls(ino);
	described->state.has_sure_name = name_is_sure(&inode);
	described->state.appends = file && file->nr_writable && file->appends_only;
	described->state.attr.writers = file_count_writable(ino);
	described->state.attr.resting = file_is_resting(&inode);
	described->state.attr.torn = file_is_torn(&inode);
	described->state.in_order = changelog_are_in_order(&inode);
	described->state.place = place_of(inode.attr.parent, inode.name);
	described->state.xattr_sum = changelog_xattr_sum(ino);
	memcpy(described->name, inode.name, inode.name_len);
	if (db_misreads() != misreads)
		*described = (struct described){ .state.err = -EIO };
	return 0;
}

static int serve_describe(struct rpc *call)
{
	const size_t count = call->in_len / sizeof(uint64_t);

	if (call->out_cap < count * sizeof(struct described))
		return -EPROTO;
	call->out_len = count * sizeof(struct described);
	return fiber_each(count, 8, describe_one, call);
}

static void forget(const struct change_ack *ack)
{
	struct db_key key = db_key(ack->id, ack->hash);
	struct stored_change record;
	struct change *change = &record.change;

	if (!change_get(ack->id, ack->hash, &record))
		return;
	if (change->seq == ack->seq) {
		db_delete(DB_CHANGES, DB_BYTES(key));
		return;
	}
	if (change->closed_seq <= ack->seq)
		change->closed_ns = 0;
	change->first_closed_ns = change->closed_ns;
	if (!change->hash && (int32_t)(change->torn_seq - (uint32_t)ack->seq) <= 0 &&
	    change->seq >> ID_COUNTER_BITS == ack->seq >> ID_COUNTER_BITS)
		change->torn_seq = 0;
	change_put(&record);
}

static int serve_forget(struct rpc *call)
{
	const size_t count = call->in_len / sizeof(struct change_ack);
	int err = count > FORGET_MOST ? -EPROTO : db_begin(DB_FREES);

	if (err)
		return err;
	for (size_t i = 0; i < count; i++) {
		struct change_ack ack;

		memcpy(&ack, (const char *)call->in + i * sizeof(ack), sizeof(ack));
		forget(&ack);
	}
	return db_commit();
}

static void renote(const struct renote_req *req, struct db_bytes value, struct renote_rep *rep)
{
	char name[NAME_BYTES + 1];
	struct entry entry;

	if (value.len <= sizeof(entry) ||
	    entry_copy_name(name, (const char *)value.data + sizeof(entry), value.len - sizeof(entry)))
		return;
	memcpy(&entry, value.data, sizeof(entry));
	if (S_ISDIR(entry.type))
		rep->dirs[rep->nr_dirs++] = entry.ino;
	if (changelog_has_entry(req->dir, name))
		return;
	(req->uncovered ? changelog_note_uncovered : changelog_note_entry)(req->dir, name);
	rep->noted++;
}

static int serve_renote(struct rpc *call)
{
	struct renote_rep rep = { 0 };
	struct renote_req req = *(const struct renote_req *)call->req;
	struct db_bytes value;
	int err = call->out_cap < sizeof(rep) ? -EPROTO : shard_check(req.dir, req.cookie + 1);
	const uint64_t last = entry_range_end(req.dir) - 1;

	err = err ? err : db_begin(DB_FREES);
	if (err)
		return err;
	for (size_t i = 0; i < RENOTE_MOST; i++) {
		if (db_seek_within(DB_ENTRIES, req.dir, req.cookie + 1, &req.cookie, &value) || req.cookie > last) {
			req.cookie = last < INT64_MAX ? last : 0;
			break;
		}
		renote(&req, value, &rep);
	}
	rep.cookie = req.cookie;
	memcpy(call->out, &rep, call->out_len = sizeof(rep));
	return db_commit();
}

static uint64_t ino_in(const struct rpc *call)
{
	return ((const struct ino_req *)call->req)->ino;
}

static int serve_renote_name(struct rpc *call)
{
	char name[NAME_BYTES + 1];
	const int err = entry_copy_name(name, call->in, call->in_len) ? -EPROTO : db_begin(DB_FREES);

	if (err)
		return err;
	changelog_note_entry(ino_in(call), name);
	return db_commit();
}

static int rewrite_locked(struct inode *inode)
{
	int64_t backing_bytes;
	int err;

	if (!inode->attr.nlink)
		return -ESTALE;
	backing_bytes = chunkmap_backing_bytes(inode);
	if (backing_bytes < 0)
		return (int)backing_bytes;
	if (inode->attr.size && backing_bytes >= (int64_t)inode->attr.size)
		return -ENODATA;
	err = db_begin(DB_FREES);
	if (err)
		return err;
	inode->flags &= ~INODE_BACKED;
	inode_put(inode);
	changelog_note_inode(inode->attr.ino);
	return db_commit();
}

static int serve_rewrite(struct rpc *call)
{
	struct file *file = file_get(ino_in(call));
	struct inode inode;
	int err = file_lock(file, &inode);

	if (!err) {
		/* The stores now have the only copy, which is worth writing back even if it cannot get a second. */
		file_adopt_cached(file);
		err = inode_get(file->ino, &inode);
		err = err ? err : rewrite_locked(&inode);
		file_unlock(file);
	}
	file_put(file);
	return err;
}

static int serve_is_noted(struct rpc *call)
{
	const uint64_t id = ino_in(call), misreads = db_misreads();
	char name[NAME_BYTES + 1];
	struct stored_change record;
	struct entry entry = { 0 };
	bool is_elsewhere;

	if (!call->in_len)
		return unless_misread(misreads, change_get(id, 0, &record));
	if (entry_copy_name(name, call->in, call->in_len))
		return -EPROTO;
	is_elsewhere = entry_get(id, name, &entry) == -EREMOTE;
	((struct number_rep *)call->rep)->value = entry.ino;
	return unless_misread(misreads, changelog_has_entry(id, name) ? 1 : is_elsewhere ? -EREMOTE : 0);
}

static int serve_hold(struct rpc *call)
{
	return hold_begin(ino_in(call));
}

static int serve_release(struct rpc *call)
{
	hold_end(ino_in(call));
	return 0;
}

static void count_file(struct dirty_count *count, uint64_t ino)
{
	struct inode inode, sized;

	if (inode_get(ino, &inode) || !lacks_backing(&inode) || !inode.attr.nlink)
		return;
	count->files++;
	count->bytes += read_sized(ino, &sized) ? inode.attr.size : sized.attr.size;
}

static int serve_count_dirty(struct rpc *call)
{
	const uint64_t misreads = db_misreads();
	struct db_key from = db_key(0, 0);
	struct dirty_count count = { 0 };
	struct db_bytes key, value;

	while (!db_seek(DB_CHANGES, DB_BYTES(from), &key, &value)) {
		const uint64_t id = db_key_first(key), hash = db_key_second(key);

		from = db_key(id, hash + 1);
		if (!hash)
			count_file(&count, id);
		if (++count.changes % COUNT_STRIDE == 0)
			fiber_yield();
	}
	*(struct dirty_count *)call->rep = count;
	return unless_misread(misreads, 0);
}

void changelog_init(void)
{
	rpc_serve(OP_WB_MARK, serve_mark);
	rpc_serve(OP_WB_COLLECT, changelog_serve_collect);
	rpc_serve(OP_WB_IS_CLEAN, changelog_serve_is_clean);
	rpc_serve(OP_WB_UNPIN, changelog_serve_unpin);
	rpc_serve(OP_WB_DESCRIBE, serve_describe);
	rpc_serve(OP_WB_FORGET, serve_forget);
	rpc_serve(OP_WB_RENOTE, serve_renote);
	rpc_serve(OP_WB_RENOTE_NAME, serve_renote_name);
	rpc_serve(OP_WB_COUNT_DIRTY, serve_count_dirty);
	rpc_serve(OP_WB_REWRITE, serve_rewrite);
	rpc_serve(OP_WB_IS_NOTED, serve_is_noted);
	rpc_serve(OP_WB_HOLD, serve_hold);
	rpc_serve(OP_WB_RELEASE, serve_release);
}
