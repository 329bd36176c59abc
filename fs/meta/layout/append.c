#include "fs/meta/layout/append.h"

#include "fs/cluster/counters.h"
#include "fs/cluster/job.h"
#include "fs/meta/coherence/pages.h"
#include "fs/meta/layout/claim.h"
#include "fs/meta/layout/spill.h"
#include "fs/proto/backing.h"
#include "fs/proto/protocol.h"

/* A chunk that has just moved to the roomiest node and still does not fit will fit nowhere. */
#define MAX_SPILLS 2

/* Finds the chunk's owner, giving it one if need be. */
static int own(struct file *file, uint32_t writer, uint64_t chunk, struct inode *inode, struct extent *extent)
{
	const struct claim_req req = {
		.ino = file->ino, .first = chunk, .end = chunk + 1, .disk = chunk % job.nr_disks
	};
	int count, err = inode_get(file->ino, inode);

	if (err)
		return err;
	count = claim_list(file, inode, chunk, extent, 1);
	if (count < 0 || (count && extent->first <= chunk && !extent->tentative))
		return MIN(count, 0);
	err = claim_chunks(file, writer, &req);
	if (!err)
		err = inode_get(file->ino, inode);
	return err || !chunkmap_find(inode, chunk, extent) ? err : -EIO;
}

/* Returns how many bytes were written: those that fall within one extent, at most. Without data, sets room aside. */
static int write_piece(struct file *file, uint32_t writer, const void *data, size_t len, uint64_t offset,
		       uint32_t *volume)
{
	uint64_t chunk = offset / CHUNK_BYTES;

	for (int spills = 0;; spills++) {
		/* A kernel that writes through the pin appends to the same store file, so only that file knows its end.
		 */
		struct object_req req = { .ino = file->ino, .offset = offset, .action = file->pin == PIN_WRITE };
		struct rpc call = { .req = &req, .in = data };
		struct extent extent;
		struct inode inode;
		int result = own(file, writer, chunk, &inode, &extent);

		/* After -ENODATA the sender loads the chunk, and asks again. */
		if (result || volume_is_backing(extent.volume))
			return result ? result : -ENODATA;
		*volume = extent.volume;
		req.generation = inode.attr.generation;
		req.disk = (uint16_t)volume_disk(extent.volume);
		call.in_len = inode.flags & INODE_AT_HOME ? len : MIN(len, CHUNK_BYTES - offset % CHUNK_BYTES);
		req.len = call.in_len;
		if (data)
			result = rpc_call(volume_node(extent.volume), OP_OBJECT_WRITE, &call);
		else
			result = volume_ask(
				extent.volume,
				(struct object_req){ req.ino, offset, len, req.generation, 0, OBJECT_RESERVE }, NULL);
		if (writer == job.self && data)
			counters_piece(true, true, volume_node(extent.volume) != job.self, result);
		if (result != -ENOSPC || spills == MAX_SPILLS)
			return result;
		result = spill_chunk(file, chunk, req.len);
		if (result)
			return result;
	}
}

static int append_locked(struct file *file, const struct rpc *call, uint64_t *offset)
{
	uint32_t *volumes = ((struct append_rep *)call->rep)->volumes;
	struct inode inode;
	size_t done = 0, beyond;
	int result = size_read_locked(file, &inode);

	if (result)
		return result;
	*offset = inode.attr.size;
	if (call->in_len > FILE_MAX_BYTES - *offset)
		return -EFBIG;
	/* A writer that may wait for room must get all of its record in, or none. */
	beyond = (*offset % CHUNK_BYTES + call->in_len) - MIN(*offset % CHUNK_BYTES + call->in_len, CHUNK_BYTES);
	if (has_backing() && beyond &&
	    (result = write_piece(file, call->from, NULL, beyond, *offset + call->in_len - beyond, &volumes[1])))
		return result;
	while (done < call->in_len) {
		result = write_piece(file, call->from, (const char *)call->in + done, call->in_len - done,
				     *offset + done, &volumes[1]);
		if (result <= 0)
			break;
		volumes[0] = done ? volumes[0] : volumes[1];
		done += (size_t)result;
	}
	return done ? (int)done : result;
}

static int append(struct file *file, struct rpc *call, uint64_t *offset)
{
	struct inode inode;
	int result = file_lock(file, &inode);

	if (result)
		return result;
	result = file->nr_writers ? append_locked(file, call, offset) : -EIO;
	if (result > 0) {
		struct append_rep *rep = call->rep;

		rep->size = *offset + (uint64_t)result;
		rep->generation = inode.attr.generation;
		/* An append through the pin may have come in between, and pushed this one further. */
		if (file->pin == PIN_WRITE && !size_read_locked(file, &inode))
			rep->size = inode.attr.size;
	}
	file_unlock(file);
	return result;
}

/* Waits until no other node's call has more to append. A node's own kernel keeps its calls apart. */
static void take_turn(struct file *file, uint32_t node, uint64_t call)
{
	const struct append_turn last = file->append;

	if (last.held && last.node != node && file_opener(file, last.node))
		rpc_ask(last.node, OP_APPEND_END, &(struct append_req){ file->ino, last.call }, NULL);
	file->append = (struct append_turn){ call != 0, node, call };
}

/* The sender is a writer already. */
static int serve_append(struct rpc *call)
{
	const struct append_req *req = call->req;
	struct file *file = file_get(req->ino);
	uint64_t offset = 0;
	int result;

	if (req->call && file->append.node == call->from && file->append.call == req->call) {
		result = append(file, call, &offset);
	} else {
		mutex_lock(&file->appends);
		take_turn(file, call->from, req->call);
		result = append(file, call, &offset);
		mutex_unlock(&file->appends);
	}
	if (result > 0)
		pages_drop(file, offset, 0, NO_NODE);
	file_put(file);
	return result;
}

void append_serve(void)
{
	rpc_serve(OP_APPEND, serve_append);
}
