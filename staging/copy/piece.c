/*
 * Copies one piece of a large file, a block at a time, and flushes it. Only then does the sync state learn of the
 * piece, with a sum for each block: that is what a later transfer resumes from, and how it tells which blocks have
 * changed.
 */
#include <string.h>
#include <xxhash.h>

#include "fs/base/crash.h"
#include "staging/copy/engine.h"
#include "staging/copy/sync_state.h"

/* With one block each in flight. */
static struct semaphore running = { .free = 8 };

struct piece {
	struct wait_group replicating;
	struct mover *mover;
	struct batch *batch;
	uint64_t offset, end;
	struct piece_record record;
	struct piece_record before; /* what the old target holds, if `old` is open */
	struct request source, target, old;
	bool summing;
	enum piece_step step;
};

/* Holes count as zeros, since two file systems need not agree on where they are. Never 0. */
static uint64_t block_sum(const struct request *read, char *buffer)
{
	size_t at = 0;
	uint64_t sum;

	blocking_begin(BLOCKING_BRIEF);
	for (uint32_t i = 0; i < read->nr_segments; i++) {
		if (read->segments[i].at > at)
			memset(buffer + at, 0, read->segments[i].at - at);
		at = read->segments[i].at + read->segments[i].len;
	}
	memset(buffer + at, 0, read->len - MIN(at, read->len));
	sum = XXH3_64bits(buffer, read->len);
	blocking_end();
	return sum ? sum : 1;
}

static int on_block(struct piece *piece, struct request *request, enum request_op op, uint64_t offset,
		    struct worker_channel *channel)
{
	request->op = op;
	request->offset = offset;
	request->len = MIN(BLOCK_BYTES, piece->end - offset);
	request->data_in = op == DO_WRITE_BLOCK ? request->len : 0;
	return dispatch(piece->mover, piece->batch, request, channel);
}

static int open_end(struct piece *piece, struct request *request, enum end end, uint32_t flags)
{
	*request = (struct request){
		.end = end, .flags = flags, .offset = piece->offset, .len = piece->end - piece->offset
	};
	return dispatch_open(piece->mover, piece->batch, request);
}

static int close_end(struct piece *piece, struct request *request)
{
	int err = request->handle ? on_block(piece, request, DO_CLOSE, piece->end, NULL) : 0;

	request->handle = 0;
	return err;
}

static int write_block(struct piece *piece, uint64_t offset, struct worker_channel *channel, uint64_t *written)
{
	const size_t index = (offset - piece->offset) / BLOCK_BYTES;
	const struct request *read = &piece->source;
	uint64_t bytes = 0;
	int err;

	for (uint32_t i = 0; i < read->nr_segments; i++)
		bytes += read->segments[i].len;
	piece->target.other_handle = piece->old.handle;
	if (piece->old.handle && bytes == read->len && piece->record.sums[index] == piece->before.sums[index] &&
	    !on_block(piece, &piece->target, DO_CLONE_BLOCK, offset, channel)) {
		piece->mover->counts[COUNT_REUSED_BYTES] += bytes;
		return 0;
	}
	piece->step = STEP_WRITING;
	piece->target.nr_segments = read->nr_segments;
	memcpy(piece->target.segments, read->segments, read->nr_segments * sizeof(*read->segments));
	err = on_block(piece, &piece->target, DO_WRITE_BLOCK, offset, channel);
	*written = err ? 0 : bytes;
	return err;
}

static int copy_block(struct piece *piece, uint64_t offset, uint64_t *written)
{
	struct worker_channel *channel;
	int err = channel_get(piece->mover, false, &channel);

	if (err)
		return err;
	piece->step = STEP_READING;
	err = on_block(piece, &piece->source, DO_READ_BLOCK, offset, channel);
	if (!err && piece->source.nr_segments && piece->summing)
		piece->record.sums[(offset - piece->offset) / BLOCK_BYTES] =
			block_sum(&piece->source, channel_memory(channel)->buffer);
	if (!err && piece->source.nr_segments && piece->target.handle)
		err = write_block(piece, offset, channel, written);
	channel_put(channel);
	return err;
}

/* Reads the source, and writes the target if that is open. */
static int copy_blocks(struct piece *piece)
{
	/* --bwlimit is paid ahead, unless it is not known how much of a block is data. */
	const bool sparse = piece->batch->items[0].flags & ITEM_HOLED;
	struct mover *mover = piece->mover;
	int err = 0;

	for (uint64_t offset = piece->offset, next; !err && offset < piece->end; offset = next) {
		const uint64_t len = MIN(BLOCK_BYTES, piece->end - offset);
		uint64_t written = 0;

		err = mover_throttle(mover, sparse ? 0 : len);
		if (!err)
			err = copy_block(piece, offset, &written);
		next = MIN(MAX(piece->source.next / BLOCK_BYTES * BLOCK_BYTES, offset + len), piece->end);
		if (written && mover->options.replicate && piece->batch->dir[TARGET].in_mount)
			replicator->written(mover, &piece->replicating, &piece->batch->items[0], offset, len);
		mover->counts[COUNT_BYTES] += written;
		mover->counts[COUNT_DONE_BYTES] += err || !piece->target.handle ? 0 : next - offset;
		if (!err && sparse)
			err = mover_throttle(mover, written);
	}
	return err;
}

static int verify_block(struct piece *piece, uint64_t offset, uint64_t sum)
{
	struct worker_channel *channel;
	int err = mover_throttle(piece->mover, MIN(BLOCK_BYTES, piece->end - offset));

	if (!err)
		err = channel_get(piece->mover, false, &channel);
	if (err)
		return err;
	err = on_block(piece, &piece->target, DO_READ_BLOCK, offset, channel);
	if (!err && block_sum(&piece->target, channel_memory(channel)->buffer) != sum)
		err = -E_MISMATCH;
	channel_put(channel);
	return err;
}

static int verify(struct piece *piece)
{
	int err = open_end(piece, &piece->target, TARGET, WITH_NO_CACHE);

	piece->step = STEP_VERIFYING;
	for (size_t i = 0; !err && i < PIECE_MOST_BLOCKS; i++)
		if (piece->record.sums[i])
			err = verify_block(piece, piece->offset + i * BLOCK_BYTES, piece->record.sums[i]);
	close_end(piece, &piece->target);
	return err == -E_CHANGED ? -E_MISMATCH : err;
}

static int compare(struct piece *piece)
{
	int err = open_end(piece, &piece->source, SOURCE, 0);

	if (!err)
		err = copy_blocks(piece);
	close_end(piece, &piece->source);
	return err ? err : verify(piece);
}

/* Without it the piece is simply written whole. */
static void open_old(struct piece *piece)
{
	struct item *item = &piece->batch->items[0];

	piece->old = (struct request){ .op = DO_OPEN, .end = TARGET };
	item->flags &= ~ITEM_TEMP;
	dispatch(piece->mover, piece->batch, &piece->old, NULL);
	item->flags |= ITEM_TEMP;
}

static int copy(struct piece *piece, bool has_old)
{
	int err = open_end(piece, &piece->source, SOURCE, 0), flushed;

	if (!err) {
		piece->step = STEP_WRITING;
		err = open_end(piece, &piece->target, TARGET, WITH_WRITING);
	}
	if (!err && has_old)
		open_old(piece);
	if (!err)
		err = copy_blocks(piece);
	close_end(piece, &piece->old);
	close_end(piece, &piece->source);
	flushed = close_end(piece, &piece->target);
	if (err)
		return err == -E_CHANGED && piece->step != STEP_READING ? -E_TAMPERED : err;
	piece->step = STEP_FLUSHING;
	return flushed || !piece->mover->options.verify ? flushed : verify(piece);
}

/*
 * Outside, a temporary file that was made while the sync state was out of reach may have the inode number of the one
 * that the sync state tells of. So there the piece is read back before it is believed.
 */
static bool is_there(struct piece *piece)
{
	if (piece->mover->options.verify)
		return !compare(piece);
	piece->record = piece->before;
	return piece->batch->dir[TARGET].in_mount || !verify(piece);
}

static int run(struct piece *piece, uint64_t old_nonce)
{
	const struct item *item = &piece->batch->items[0];
	struct mover *mover = piece->mover;
	int err;

	piece->summing = mover->options.verify || (item->flags & ITEM_CURRENT) ||
			 (item->nonce && !piece->batch->dir[TARGET].in_mount);
	if (item->flags & ITEM_CURRENT)
		return compare(piece);
	if (item->nonce)
		sync_state_get_piece(piece->batch, piece->offset, &piece->before);
	if (item->nonce && piece->before.nonce == item->nonce && is_there(piece)) {
		mover->counts[COUNT_REUSED_BYTES] += piece->end - piece->offset;
		mover->counts[COUNT_DONE_BYTES] += piece->end - piece->offset;
		return 0;
	}
	piece->record = (struct piece_record){ .nonce = item->nonce };
	piece->step = STEP_READING;
	err = copy(piece, old_nonce && piece->before.nonce == old_nonce);
	crash_point("stage-piece");
	if (!err && item->nonce)
		sync_state_put_piece(piece->batch, piece->offset, &piece->record);
	crash_point("stage-piece-recorded");
	return err;
}

static int run_piece(struct mover *mover, struct batch *batch, struct rpc *call)
{
	const struct piece_req *req = call->req;
	const uint64_t size = batch->items[0].stamp[SOURCE].size, offset = MIN(req->offset, size);
	struct piece piece = { .mover = mover, .batch = batch, .offset = offset };
	struct piece_result result;

	batch->count = 1;
	piece.end = offset + MIN(piece_bytes(size), size - offset);
	semaphore_down(&running);
	result.err = mover->stop ? -ECANCELED : run(&piece, req->old_nonce);
	result.step = piece.step;
	semaphore_up(&running);
	wait_group_wait(&piece.replicating);
	batch_free(batch);
	*(struct piece_result *)call->rep = result;
	return 0;
}

static int serve_piece(struct rpc *call)
{
	const struct piece_req *req = call->req;

	return mover_serve_batch(call, req->pass, 0, run_piece);
}

struct piece_result piece_run(struct mover *mover, const struct batch *batch, uint64_t offset, uint64_t old_nonce)
{
	const uint64_t size = batch->items[0].stamp[SOURCE].size;
	struct piece_result result = { -EPROTO, STEP_READING };
	struct rpc call = { .req = &(struct piece_req){ mover->id, offset, old_nonce }, .rep = &result };
	int err = mover_call_with_batch(mover, place_piece(mover, batch, offset, MIN(piece_bytes(size), size - offset)),
					OP_COPY_PIECE, &call, batch);

	return err ? (struct piece_result){ err, STEP_READING } : result;
}

void piece_init(void)
{
	staging_serve(OP_COPY_PIECE, serve_piece);
}
