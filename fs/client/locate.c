#include "fs/client/locate.h"

#include "fs/client/growth.h"
#include "fs/client/pages.h"
#include "fs/client/session.h"
#include "fs/client/spread.h"
#include "fs/proto/backing.h"
#include "fs/proto/local.h"
#include "fs/proto/reclaim.h"

/* A claim's reply has room for every chunk of it, and for those that a stripe adds. */
#define EXTENTS_PER_REPLY (MAX_CLAIM_CHUNKS + 32)
#define MOST_RANKS_A_NODE 256

static void cut_piece(const struct open_file *file, uint64_t offset, uint64_t len, uint64_t end_chunk, uint32_t volume,
		      struct located_range *piece)
{
	piece->node = volume == NO_VOLUME ? NO_NODE : volume_is_backing(volume) ? BACKING_NODE : volume_node(volume);
	piece->revision = volume_revision(volume);
	piece->req = (struct object_req){
		.ino = file->ino,
		.offset = offset,
		.len = MIN(len, end_chunk * CHUNK_BYTES - offset),
		.generation = file->map.generation,
		.disk = (uint16_t)volume_disk(volume),
	};
}

int locate(struct open_file *file, uint64_t offset, uint64_t len, struct located_range *piece)
{
	const struct map_req req = { file->ino, offset / CHUNK_BYTES };
	struct extent extents[EXTENTS_PER_REPLY];
	struct map_rep rep;
	struct rpc call = { .req = &req, .rep = &rep, .out = extents, .out_cap = sizeof(extents) };

	/* Home may have taken chunks from a lost owner without telling us: see fs/meta/layout/disown.h. */
	if (has_backing() && !session_is_leased(file) && monotonic_ns() >= file->leased.until_ns)
		map_forget(&file->map);
	if (!map_find(&file->map, req.first, &extents[0]))
		spread_learn_map(file);
	while (!map_find(&file->map, req.first, &extents[0])) {
		int err = home_call(file->ino, OP_MAP, &call);

		if (err)
			return err;
		if (!map_learn(&file->map, rep.generation, extents, call.out_len / sizeof(extents[0]), false))
			continue;
		if (!call.out_len || extents[0].first > req.first)
			extents[0] =
				(struct extent){ 0, call.out_len ? extents[0].first : FILE_MAX_CHUNKS, NO_VOLUME, 0 };
		break;
	}
	cut_piece(file, offset, len, extents[0].end, extents[0].volume, piece);
	return 0;
}

/*
 * A rank may write much before any other node has opened the file, and then only its gaps tell it from a lone writer.
 * A private file is most likely written where it was made, so there they must fit the job exactly. One of two nodes
 * cannot get more than twice its share anyway.
 */
static bool expects_all(const struct handle *handle, uint32_t nr_interleaved)
{
	const uint32_t most = job.nr_nodes * (home_is_here(handle->file->ino) ? 1 : MOST_RANKS_A_NODE);

	return job.nr_nodes > 2 && nr_interleaved >= job.nr_nodes && nr_interleaved <= most &&
	       stride_suits(&handle->stride, job.nr_nodes);
}

static struct claim_req plan_claim(const struct handle *handle, uint64_t offset, uint64_t len, uint32_t disk)
{
	struct open_file *file = handle->file;
	const struct stride *stride = &handle->stride;
	struct claim_req req = { .first = offset / CHUNK_BYTES, .disk = disk };

	req.end = MIN(chunks_for(offset + len), req.first + (disk == NO_VOLUME ? 1 : MAX_CLAIM_CHUNKS));
	if (offset >= stride->first && offset + len <= stride->end)
		req.nr_interleaved = stride_count_nodes(stride, file->nr_writable);
	req.expects_all = expects_all(handle, req.nr_interleaved);
	if (!req.expects_all && !growth_is_shared(file))
		req.nr_interleaved = 0;
	if (req.nr_interleaved)
		req.ahead = stride_plan_ahead(stride, file->nr_writable);
	/* What lies beyond a stage-in's piece is meant for another node. */
	else if (file->growth.nr_kernel_handles)
		req.ahead = map_plan_ahead(&file->map, req.first, req.end);
	return req;
}

/* With the file's mutex held. -ENODATA: the first chunk must be loaded. */
static int claim(struct open_file *file, struct claim_req req)
{
	struct extent extents[EXTENTS_PER_REPLY];
	struct map_rep rep;
	struct rpc call = { .req = &req, .rep = &rep, .out = extents, .out_cap = sizeof(extents) };
	const int64_t began_ns = monotonic_ns();
	int err;

	req.ino = file->ino;
	req.unused_chunks = map_give_back(&file->map);
	err = session_call_once(file, OP_CLAIM, &call, &req.serial, crowd_may_delay(file->ino, &file->claims_pace));
	crowd_time(&file->claims_pace, began_ns);
	if (err)
		return err;
	file->is_writer = true;
	if (rep.watched)
		open_file_watched(file);
	if (rep.shared)
		growth_share(file);
	map_learn(&file->map, rep.generation, extents, call.out_len / sizeof(extents[0]), true);
	return req.end && call.out_len && volume_is_backing(extents[0].volume) ? -ENODATA : 0;
}

int become_writer(struct open_file *file)
{
	int err, seen = 0;

	if (file->is_writer)
		return session_check(file);
	do {
		mutex_lock(&file->mutex);
		err = file->is_writer ? 0 : claim(file, (struct claim_req){ 0 });
		mutex_unlock(&file->mutex);
	} while (reclaim_retry(ino_node(file->ino), err, &seen));
	return err;
}

int locate_for_writing(const struct handle *handle, uint64_t offset, uint64_t len, struct located_range *piece)
{
	struct open_file *file = handle->file;
	uint64_t chunk = offset / CHUNK_BYTES;
	struct extent extent;
	int lapsed = file->is_writer ? session_check(file) : 0;
	int seen = 0;

	if (lapsed)
		return lapsed;
	while (!file->is_writer || !map_find(&file->map, chunk, &extent)) {
		uint32_t disk = space_next_disk(MIN(len, CHUNK_BYTES));
		int err = 0;

		/* What was just removed here should make room here, rather than send new data away. */
		if (disk == NO_VOLUME) {
			reclaim_removed_here();
			reclaim_make(NO_VOLUME, MIN(len, CHUNK_BYTES));
			disk = space_next_disk(MIN(len, CHUNK_BYTES));
		}
		mutex_lock(&file->mutex);
		if (!file->is_writer || !map_find(&file->map, chunk, &extent))
			err = claim(file, plan_claim(handle, offset, len, disk));
		mutex_unlock(&file->mutex);
		if (err == -ENODATA)
			err = load_for_writing(file->ino, offset);
		if (err && !reclaim_retry(ino_node(file->ino), err, &seen))
			return err;
	}
	cut_piece(file, offset, len, extent.end, extent.volume, piece);
	map_use(&file->map, chunk, chunks_for(offset + piece->req.len));
	return 0;
}

int piece_call(struct open_file *file, const struct located_range *piece, uint32_t op, struct rpc *call)
{
	int result;

	call->req = &piece->req;
	result = rpc_call(piece->node, op, call);
	if (result == -ESTALE && file->map.generation == piece->req.generation)
		map_forget(&file->map);
	return result;
}
