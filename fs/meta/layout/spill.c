/*
 * The old owner is fenced first, so the chunk stands still while it is copied, and the map changes only when the copy
 * is whole. A crash can leave bytes in an object outside its node's claims: nothing reads those, and a later move
 * clears its target first.
 */
#include "fs/meta/layout/spill.h"

#include "fs/base/crash.h"
#include "fs/cluster/job.h"
#include "fs/db/db.h"
#include "fs/db/journal.h"
#include "fs/loop/buffer.h"
#include "fs/meta/layout/disown.h"
#include "fs/meta/layout/place.h"
#include "fs/proto/protocol.h"

struct move {
	struct object_req chunk;
	uint32_t from, to;
};

static int act(const struct move *move, uint32_t volume, enum object_action action, uint64_t offset,
	       struct object_rep *rep)
{
	struct object_req req = move->chunk;

	req.action = action;
	req.len -= offset - req.offset;
	req.offset = offset;
	return volume_ask(volume, req, rep);
}

static int copy_run(const struct move *move, uint64_t offset, uint64_t len)
{
	struct object_req req = { move->chunk.ino, offset, len, move->chunk.generation, volume_disk(move->from), 0 };
	void *buffer = buffer_get(len);
	struct rpc read = { .req = &req, .out = buffer, .out_cap = len };
	int result = rpc_call(volume_node(move->from), OP_OBJECT_READ, &read);

	if (result > 0) {
		struct rpc write = { .req = &req, .in = buffer, .in_len = read.out_len };

		req.disk = (uint16_t)volume_disk(move->to);
		result = rpc_call(volume_node(move->to), OP_OBJECT_WRITE, &write);
		if (result >= 0 && (size_t)result < read.out_len)
			result = -ENOSPC;
	}
	buffer_put(buffer, len);
	return MIN(result, 0);
}

/* Returns whether there was anything to copy, or -errno. */
static int copy_chunk(const struct move *move)
{
	uint64_t end = move->chunk.offset + move->chunk.len;
	struct object_rep data, hole = { .value = move->chunk.offset };
	int err = act(move, move->to, OBJECT_PUNCH, move->chunk.offset, NULL), copied = 0;

	while (!err && hole.value < end) {
		err = act(move, move->from, OBJECT_SEEK_DATA, hole.value, &data);
		if (err || data.value >= end)
			break;
		err = act(move, move->from, OBJECT_SEEK_HOLE, data.value, &hole);
		if (!err)
			err = copy_run(move, data.value, hole.value - data.value);
		copied = 1;
	}
	return err ? err : copied;
}

static int raise_generation(struct file *file, struct move *move)
{
	struct inode inode;
	int err = inode_begin(file->ino, &inode, DB_GROWS);

	if (err)
		return err;
	move->chunk.generation = ++inode.attr.generation;
	owner_add(file->ino, move->to);
	inode_put(&inode);
	return db_commit();
}

static int change_owner(struct file *file, const struct move *move, uint64_t old_length)
{
	uint64_t chunk = move->chunk.offset / CHUNK_BYTES;
	struct inode inode;
	int err = inode_begin(file->ino, &inode, DB_GROWS);

	if (err)
		return err;
	/* The old object may end in a hole, which the copy lacks. */
	inode.attr.size = MAX(inode.attr.size, old_length);
	chunkmap_set(&inode, chunk, chunk + 1, move->to);
	inode_put(&inode);
	return db_commit();
}

int spill_chunk(struct file *file, uint64_t chunk, uint64_t bytes)
{
	uint64_t offset = chunk * CHUNK_BYTES;
	struct move move = { .chunk = { file->ino, offset, MIN(CHUNK_BYTES, FILE_MAX_BYTES - offset), 0, 0, 0 } };
	struct object_rep fenced = { 0 };
	struct extent extent;
	struct inode inode;
	int err = inode_get(file->ino, &inode);

	if (err || inode.flags & INODE_AT_HOME || inode.attr.layout == LAYOUT_LOCAL || file->pin)
		return err ? err : -ENOSPC;
	err = chunkmap_find_at(&inode, chunk, &extent);
	if (err || volume_is_backing(extent.volume))
		return unless_absent(err);
	move.from = extent.volume;
	move.to = place_find_room(bytes, move.from);
	if (move.to == NO_VOLUME)
		return -ENOSPC;
	err = disown_cut_stale(file->ino, move.to);
	if (!err)
		err = raise_generation(file, &move);
	crash_point("spill-begun");
	if (!err)
		err = act(&move, move.from, OBJECT_FENCE, offset, &fenced);
	crash_point("spill-fenced");
	if (!err)
		err = copy_chunk(&move);
	/* What fsync has promised must hold in the new place before the old one is given up. */
	if (err > 0)
		err = act(&move, move.to, OBJECT_SYNC, offset, NULL);
	crash_point("spill-copied");
	if (!err)
		err = change_owner(file, &move, fenced.length);
	crash_point("spill-recorded");
	if (err || !journal_sync_if_begun())
		act(&move, err ? move.to : move.from, OBJECT_PUNCH, offset, NULL);
	return err == -EBUSY ? -ENOSPC : err;
}

static int spill_locked(struct file *file, struct inode *inode, struct rpc *call)
{
	const struct spill_req *req = call->req;

	if (req->chunk >= FILE_MAX_CHUNKS)
		return -EPROTO;
	/* With another generation the chunk may have moved already: the sender tries its write again. */
	return req->generation == inode->attr.generation ? spill_chunk(file, req->chunk, req->bytes) : 0;
}

static int serve_spill(struct rpc *call)
{
	return file_serve_locked(call, spill_locked);
}

void spill_serve(void)
{
	rpc_serve(OP_SPILL, serve_spill);
}
