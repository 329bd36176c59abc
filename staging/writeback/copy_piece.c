/*
 * Copies a piece of a file to its temporary file. Writes pass no daemon under a grant, so nothing says which chunks
 * have changed: their sums do, against those of what the temporary file holds. Reading them here costs little beside
 * writing there.
 */
#include <fcntl.h>
#include <string.h>
#include <xxhash.h>

#include "fs/base/crash.h"
#include "fs/client/vfs.h"
#include "fs/loop/buffer.h"
#include "fs/meta/layout/evict.h"
#include "staging/writeback/temp_file.h"

#define PAGE_BYTES 4096

struct piece_copy {
	struct list link; /* in `running` */
	const struct write_piece_req *req;
	struct piece_sums *state;
	struct handle *source;
	struct worker_channel *channel;
	struct batch *temp;
	struct request target; /* open once it has a handle */
};

static struct list running;
static struct waitq piece_ended;

static bool is_zero(const char *data, size_t len)
{
	return !len || (!data[0] && !memcmp(data, data + 1, len - 1));
}

uint64_t chunk_sum(const char *data, size_t len)
{
	uint64_t sum;

	blocking_begin(BLOCKING_BRIEF);
	while (len >= PAGE_BYTES && is_zero(data + len - PAGE_BYTES, PAGE_BYTES))
		len -= PAGE_BYTES;
	while (len && !data[len - 1])
		len--;
	sum = XXH3_64bits(data, len) | 1;
	blocking_end();
	return sum;
}

static bool sums_agree(uint64_t recorded, uint64_t sum)
{
	return (recorded == SUM_HOLE ? XXH3_64bits("", 0) | 1 : recorded) == sum;
}

static int on_target(struct piece_copy *piece, enum request_op op, uint64_t offset, uint64_t len)
{
	struct request *target = &piece->target;
	int err = 0;

	if (!target->handle) {
		target->op = DO_OPEN;
		target->end = TARGET;
		target->flags = WITH_WRITING | WITH_ANY_STAMP;
		err = backing_io_run(piece->channel, piece->temp, target);
	}
	target->op = op;
	target->offset = offset;
	target->next = offset + len;
	target->len = target->data_in = op == DO_WRITE_BLOCK ? len : 0;
	return err ? err : backing_io_run(piece->channel, NULL, target);
}

static void add_segment(struct request *request, uint32_t at, uint32_t len)
{
	struct segment *last = request->nr_segments ? &request->segments[request->nr_segments - 1] : NULL;

	if (last && (last->at + last->len == at || request->nr_segments == MOST_SEGMENTS))
		last->len = at + len - last->at;
	else
		request->segments[request->nr_segments++] = (struct segment){ at, len };
}

static int copy_chunk(struct piece_copy *piece, uint64_t offset, size_t len, uint64_t *recorded)
{
	char *data = backing_io_buffer(piece->channel);
	ssize_t got = vfs_read_in_passing(piece->source, data, len, offset);
	uint64_t sum;
	int err;

	if (got < 0)
		return (int)got;
	memset(data + got, 0, len - (size_t)got);
	sum = chunk_sum(data, len);
	if (piece->state->sparse ? sums_agree(*recorded, sum) : *recorded == sum)
		return 0;
	/* Clearing may use the buffer. */
	if (piece->state->sparse && *recorded != SUM_HOLE) {
		err = on_target(piece, DO_CLEAR_RANGE, offset, len);
		*recorded = SUM_HOLE;
		return err ? err : 1;
	}
	piece->target.nr_segments = 0;
	for (size_t at = 0; at < len; at += PAGE_BYTES)
		if (!piece->state->sparse || !is_zero(data + at, MIN(PAGE_BYTES, len - at)))
			add_segment(&piece->target, (uint32_t)at, (uint32_t)MIN(PAGE_BYTES, len - at));
	for (uint32_t i = 0; i < piece->target.nr_segments; i++)
		piece->state->written_bytes += piece->target.segments[i].len;
	*recorded = sum;
	return on_target(piece, DO_WRITE_BLOCK, offset, len);
}

static int copy(struct piece_copy *piece)
{
	const struct write_piece_req *req = piece->req;
	int closed = 0, err = 0;

	for (uint64_t i = 0; i < chunks_for(req->len) && !err; i++) {
		const uint64_t at = i * CHUNK_BYTES;

		if (piece->state->skipped >> i & 1)
			continue;
		do
			err = copy_chunk(piece, req->offset + at, MIN(CHUNK_BYTES, req->len - at),
					 &piece->state->sums[i]);
		while (err > 0);
	}
	crash_point("backing-temp-piece");
	if (piece->target.handle)
		closed = on_target(piece, DO_CLOSE, 0, 0);
	return err ? err : closed;
}

static bool is_running(uint64_t ino, uint64_t offset, uint64_t end)
{
	list_for_each(piece, &running, struct piece_copy, link)
		if (piece->req->ino == ino && piece->req->offset >= offset && piece->req->offset < end)
			return true;
	return false;
}

int piece_serve_await(struct rpc *call)
{
	while (is_running(((const struct ino_req *)call->req)->ino, 0, UINT64_MAX))
		waitq_wait(&piece_ended, NO_DEADLINE);
	return 0;
}

int piece_serve(struct rpc *call)
{
	struct piece_copy piece = { .req = call->req, .state = call->rep };
	const struct write_piece_req *req = call->req;
	const char *dir = content_dir(call, 0);
	int err;

	if (!dir || req->len > PIECE_BYTES || req->offset > FILE_MAX_BYTES)
		return -EPROTO;
	*piece.state = req->state;
	/* One that a flusher has given up on must not write after this one. */
	while (is_running(req->ino, req->offset, req->offset + 1))
		waitq_wait(&piece_ended, NO_DEADLINE);
	list_append(&running, &piece.link);
	piece.temp = temp_file_batch(dir, req->ino, req->revision);
	piece.temp->items[0].temp = piece.state->mark;
	err = vfs_open(FROM_DAEMON, req->ino, O_RDONLY, &piece.source);
	if (!err) {
		err = copier_begin(&piece.channel);
		if (!err) {
			err = copy(&piece);
			copier_end(piece.channel);
		}
		vfs_close(piece.source);
	}
	batch_free(piece.temp);
	list_remove(&piece.link);
	waitq_wake_all(&piece_ended);
	return err == -ENOENT && backing_root_is_gone() ? -E_UNMOUNTED : err;
}

int piece_serve_sum(struct rpc *call)
{
	struct rpc read = { .req = call->req, .out = buffer_get(CHUNK_BYTES), .out_cap = CHUNK_BYTES };
	const int got = rpc_call(job.self, OP_OBJECT_READ, &read);

	if (got >= 0)
		((struct number_rep *)call->rep)->value = chunk_sum(read.out, (size_t)got);
	buffer_put(read.out, CHUNK_BYTES);
	return MIN(got, 0);
}

struct eviction {
	struct temp_range range;
	struct piece_sums state;
};

static bool is_in_temp(const struct temp_range *range, uint32_t volume, uint64_t chunk)
{
	const struct eviction *eviction = container_of(range, struct eviction, range);
	const uint64_t offset = chunk * CHUNK_BYTES;
	const struct object_req req = { range->ino,
					offset,
					MIN(CHUNK_BYTES, FILE_MAX_BYTES - offset),
					UINT32_MAX,
					(uint16_t)volume_disk(volume),
					0 };
	struct number_rep sum;

	return !rpc_ask(volume_node(volume), OP_WB_SUM_CHUNK, &req, &sum) &&
	       sums_agree(eviction->state.sums[chunk - range->first], sum.value);
}

int piece_serve_evict(struct rpc *call)
{
	const struct write_piece_req *req = call->req;
	const uint64_t first = req->offset / CHUNK_BYTES;
	struct eviction eviction = { .range = { req->ino, first, first + chunks_for(req->len), req->revision,
						is_in_temp },
				     .state = req->state };

	if (req->len > PIECE_BYTES || req->offset > FILE_MAX_BYTES - req->len)
		return -EPROTO;
	return (int)evict_to_temp(&eviction.range);
}
