/*
 * Sends each request where it belongs. A node that does not see an outside path, or may not write to it, borrows the
 * worker of one that does; nothing else in the engine knows the difference.
 */
#include "staging/copy/side.h"

#include <stdlib.h>
#include <string.h>

#define BUSY_NS (20 * NS_PER_MS)
#define GUEST_MOST_BYTES (sizeof(struct request) + BATCH_MOST_BYTES + BLOCK_BYTES)

/* Between nodes, a lane travels as its request, its packed batch, and the used part of its buffer. */
static size_t lane_flatten(const struct lane_memory *memory, size_t data_len, char *flat)
{
	char *at = mempcpy(flat, &memory->request, sizeof(memory->request));

	at = mempcpy(at, memory->packed, memory->request.batch_len);
	return (char *)mempcpy(at, memory->buffer, data_len) - flat;
}

static int lane_unflatten(struct lane_memory *memory, const char *flat, size_t len)
{
	struct request *request = &memory->request;

	if (len < sizeof(*request))
		return -EPROTO;
	memcpy(request, flat, sizeof(*request));
	flat += sizeof(*request);
	len -= sizeof(*request);
	if (!request_valid(request, NULL) || request->batch_len > len || len - request->batch_len > BLOCK_BYTES)
		return -EPROTO;
	memcpy(memory->packed, flat, request->batch_len);
	memcpy(memory->buffer, flat + request->batch_len, len - request->batch_len);
	return 0;
}

static int serve_guest(struct message *message)
{
	struct share *share = share_find(message->transfer);
	struct lane *lane;
	int err = share && message->out_cap >= GUEST_MOST_BYTES ? lane_get(share, true, &lane) : -ECANCELED;

	if (!err) {
		struct lane_memory *memory = lane_memory(lane);

		err = lane_unflatten(memory, message->body, message->len);
		if (!err)
			err = lane_call(share, lane);
		if (!err)
			message->out_len = lane_flatten(memory, memory->request.data_out, message->out);
		lane_put(lane);
	}
	if (share)
		share_put(share);
	return err;
}

static int call_as_guest(struct share *share, uint32_t node, struct lane_memory *memory)
{
	char *flat = xmalloc(GUEST_MOST_BYTES);
	struct message message = { .kind = MSG_GUEST, .body = flat, .out = flat, .out_cap = GUEST_MOST_BYTES };
	int err;

	message.len = lane_flatten(memory, memory->request.data_in, flat);
	err = share_send(share, node, &message);
	if (!err)
		err = lane_unflatten(memory, flat, message.out_len);
	free(flat);
	return err;
}

static int take_answer(struct batch *batch, const struct lane_memory *memory)
{
	struct batch *answer = batch_unpack(memory->packed, memory->request.batch_len);
	const enum end end = memory->request.end;
	bool good = answer && answer->count == batch->count && request_valid(&memory->request, answer);

	if (good && batch->count)
		memcpy(batch->items, answer->items, batch->count * sizeof(*batch->items));
	if (good) {
		char *path = batch->dir[end].path;

		batch->ticket = answer->ticket;
		batch->dir[end].path = answer->dir[end].path;
		answer->dir[end].path = path;
	}
	batch_free(answer);
	return good ? 0 : -EPROTO;
}

static int run_in_lane(struct share *share, struct batch *batch, struct request *request, struct lane *lane)
{
	struct lane_memory *memory = lane_memory(lane);
	const uint32_t node = share ? share->via[request->end] : job.self;
	int err;

	if (share && share->hung)
		return -ECANCELED;
	request->batch_len = request_has_batch(request) ? batch_pack(batch, memory->packed) : 0;
	memory->request = *request;
	err = node == job.self ? lane_call(share, lane) : call_as_guest(share, node, memory);
	if (!err && request_has_batch(request))
		err = take_answer(batch, memory);
	if (err)
		return err;
	*request = memory->request;
	return request->result;
}

int side_run_here(struct batch *batch, struct request *request, struct lane *lane)
{
	return run_in_lane(NULL, batch, request, lane);
}

static int run_outside(struct share *share, struct batch *batch, struct request *request, struct lane *lane)
{
	int err;

	if (request->end == SOURCE && share->options.dereference)
		request->flags |= WITH_FOLLOW;
	if (lane)
		return run_in_lane(share, batch, request, lane);
	err = lane_get(share, false, &lane);
	if (err)
		return err;
	err = run_in_lane(share, batch, request, lane);
	lane_put(lane);
	return err;
}

static int run_inside(struct share *share, struct batch *batch, struct request *request, struct lane *lane)
{
	const int err = inside_run(request, batch, lane ? lane_memory(lane)->buffer : NULL);
	bool in_doubt = err == -EIO;

	share->counts[COUNT_UNSYNCED] += request->end == TARGET && (request->flags & WITH_TICKET);
	batch_for_each(item, batch)
		in_doubt |= item->err == -EIO;
	if (!in_doubt || !share_blames_loss(share))
		return err;
	batch_for_each(item, batch)
		if (item->err == -EIO)
			item->err = -E_LOST;
	return err == -EIO ? -E_LOST : err;
}

int side_run(struct share *share, struct batch *batch, struct request *request, struct lane *lane)
{
	const bool on_items = request->op >= DO_STAT && request->op < DO_OPEN;
	int err;

	if (on_items && !batch->count)
		return 0;
	memcpy(request->job_id, job.id, JOB_ID_BYTES);
	request->conflict_mark = share->options.conflict_mark;
	request->umask = share->options.umask;
	request->data_out = request->lost = 0;
	if (request->end == TARGET && request->op != DO_CLOSE && !share_may_act(share))
		err = -ECANCELED;
	else if (batch->dir[request->end].inside)
		err = run_inside(share, batch, request, lane);
	else
		err = run_outside(share, batch, request, lane);
	if (err && on_items)
		batch_fail(batch, err);
	note_lost(share, batch, request->lost);
	return err;
}

int side_do(struct share *share, struct batch *batch, enum end end, enum request_op op, uint32_t flags,
	    struct lane *lane)
{
	struct request request = { .op = op, .end = end, .flags = flags };

	return side_run(share, batch, &request, lane);
}

int side_open(struct share *share, struct batch *batch, struct request *request)
{
	int err;

	request->op = DO_OPEN;
	while ((err = side_run(share, batch, request, NULL)) == -E_NO_ROOM && !share->stop)
		fiber_sleep(BUSY_NS);
	request->len = 0;
	return err == -E_NO_ROOM ? -ECANCELED : err;
}

void sides_init(void)
{
	message_serve(MSG_GUEST, serve_guest);
}
