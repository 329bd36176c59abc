#include "fs/meta/layout/evict.h"

#include <stdlib.h>

#include "fs/base/crash.h"
#include "fs/cluster/job.h"
#include "fs/meta/coherence/lease.h"
#include "fs/meta/layout/claim.h"
#include "fs/meta/layout/disown.h"
#include "fs/meta/sync.h"
#include "fs/proto/protocol.h"

static struct object_req range_of(const struct inode *inode, struct extent range, enum object_action action)
{
	return (struct object_req){
		.ino = inode->attr.ino,
		.offset = range.first * CHUNK_BYTES,
		.len = MIN(range.end * CHUNK_BYTES, FILE_MAX_BYTES) - range.first * CHUNK_BYTES,
		.generation = inode->attr.generation,
		.action = (uint16_t)action,
	};
}

/* Afterwards the range stands still, and whoever wants it asks home. -EBUSY if a process holds a grant on it. */
static int fence(struct file *file, struct inode *inode, struct extent range, struct object_rep *object)
{
	int err = file->pin ? -EBUSY : inode_begin(file->ino, inode, DB_FREES);

	if (err)
		return err;
	inode->attr.generation++;
	inode_put(inode);
	err = db_commit();
	if (!err)
		err = volume_ask(range.volume, range_of(inode, range, OBJECT_FENCE), object);
	crash_point("evict-fenced");
	return err;
}

static int evict_range(struct file *file, struct extent range)
{
	const struct extent all = { .end = FILE_MAX_CHUNKS, .volume = range.volume };
	struct object_rep object;
	struct extent own;
	struct inode inode;
	int err = fence(file, &inode, range, &object);

	if (!err)
		err = chunkmap_give_to_backing(&inode, range);
	if (err)
		return err;
	crash_point("evict-mapped");
	sync_before_evicting(file->ino);
	if (!object.granted && list_empty(&file->loads) && chunkmap_find_own(&inode, all, &own) == -ENOENT)
		return owner_vacate(&inode, range.volume);
	return volume_ask(range.volume, range_of(&inode, range, OBJECT_PUNCH), NULL);
}

int evict_all(struct file *file)
{
	struct owners owners = { 0 };
	int err = owners_list(file->ino, false, &owners);

	file_void_loads(file);
	for (size_t i = 0; i < owners.count && !err; i++)
		err = evict_range(file, (struct extent){ .end = FILE_MAX_CHUNKS, .volume = owners.rows[i].volume });
	owners_free(&owners);
	return err;
}

/* -EBUSY: not now. */
static int evict_locked(struct file *file, struct inode *inode, struct rpc *call)
{
	const struct evict_req *req = call->req;
	const struct extent range = { req->first, req->end, volume_of(call->from, req->disk), 0 };
	struct owner owner;
	int err;

	if (req->first >= req->end || req->end > FILE_MAX_CHUNKS || req->disk >= job.nr_disks)
		return -EPROTO;
	err = owner_get(file->ino, range.volume, &owner);
	if (err || owner.vacant)
		return err ? unless_absent(err) : disown_cut_stale(file->ino, range.volume);
	if (!(inode->flags & INODE_BACKED) || file_next_loading(file, req->first) < req->end)
		return -EBUSY;
	/* From now on each open must come here, so that the backing directory is looked at. */
	if (!file->pin && !chunkmap_backing_bytes(inode))
		lease_unbar(lease_bar_attr(file->ino, NO_NODE));
	return evict_range(file, range);
}

static int serve_evict(struct rpc *call)
{
	return file_serve_locked(call, evict_locked);
}

static int record_evicted_to_temp(struct file *file, struct extent run, uint32_t revision, uint64_t object_length)
{
	struct inode inode;
	int err = inode_begin(file->ino, &inode, DB_FREES);

	if (err)
		return err;
	/* The size must no longer depend on the object. */
	inode.attr.size = MAX(inode.attr.size, object_length);
	inode.attr.used_bytes += (run.end - run.first) * CHUNK_BYTES;
	chunkmap_set(&inode, run.first, run.end, backing_volume(revision));
	inode_put(&inode);
	err = db_commit();
	crash_point("evict-to-temp");
	sync_before_freeing(file->ino);
	return err ? err : volume_ask(run.volume, range_of(&inode, run, OBJECT_PUNCH), NULL);
}

/* Returns how many chunks it has freed. */
static int64_t evict_extent(struct file *file, const struct temp_range *range, struct extent extent)
{
	struct extent run = extent;
	struct object_rep object;
	struct inode inode;
	int64_t freed = 0;
	int err = fence(file, &inode, extent, &object);

	/* Grants begin at the start of an extent, so its end may still be free of them. */
	if (err == -EBUSY && !file->pin && extent.end - extent.first > 1) {
		for (; run.first < extent.end && freed >= 0; run.first++) {
			int64_t more =
				evict_extent(file, range, (struct extent){ run.first, run.first + 1, run.volume, 0 });

			freed = more < 0 ? more : freed + more;
		}
		return freed;
	}
	if (err)
		return err == -EBUSY ? 0 : err;
	extent.end = MIN(extent.end, chunks_for(object.length));
	for (; !err && run.first < extent.end; run.first = run.end + 1) {
		for (run.end = run.first; run.end < extent.end && range->is_in_temp(range, run.volume, run.end);)
			run.end++;
		if (run.end > run.first)
			err = record_evicted_to_temp(file, run, range->revision, object.length);
		freed += (int64_t)(run.end - run.first);
	}
	return err ? err : freed;
}

int64_t evict_to_temp(const struct temp_range *range)
{
	struct file *file = file_get(range->ino);
	struct extent extent;
	struct inode inode;
	int64_t freed = 0, result = file_lock(file, &inode);

	if (result) {
		file_put(file);
		return result;
	}
	result = claim_clear_the_way(file, range->first, range->end);
	for (uint64_t at = range->first;
	     result >= 0 && at < range->end && !(result = chunkmap_find(&inode, at, &extent)); at = extent.end) {
		extent.first = MAX(extent.first, at);
		extent.end = MIN(extent.end, range->end);
		result = extent.first < extent.end && !volume_is_backing(extent.volume)
				 ? evict_extent(file, range, extent)
				 : 0;
		freed += MAX(result, 0);
	}
	file_unlock(file);
	file_put(file);
	return result < 0 && result != -ENOENT ? result : freed * (int64_t)CHUNK_BYTES;
}

void evict_serve(void)
{
	rpc_serve(OP_EVICT, serve_evict);
}
