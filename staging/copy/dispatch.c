/*
 * Sends each request where it belongs. A node that does not see an external path, or may not write to it, borrows the
 * worker of one that does; nothing else in the engine knows the difference.
 */
#include "staging/copy/dispatch.h"

#include <stdlib.h>
#include <string.h>

#define BUSY_NS (20 * NS_PER_MS)
#define REMOTE_MOST_BYTES (sizeof(struct request) + BATCH_MOST_BYTES + BLOCK_BYTES)

/* Between nodes, a channel travels as its request, its packed batch, and the used part of its buffer. */
static size_t channel_flatten(const struct channel_memory *memory, size_t data_len, char *flat)
{
	char *at = mempcpy(flat, &memory->request, sizeof(memory->request));

	at = mempcpy(at, memory->packed, memory->request.batch_len);
	return (char *)mempcpy(at, memory->buffer, data_len) - flat;
}

static int channel_unflatten(struct channel_memory *memory, const char *flat, size_t len)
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

static int serve_remote(struct rpc *call)
{
	const struct pass_req *req = call->req;
	struct mover *mover = mover_find(req->pass);
	struct worker_channel *channel;
	int err = mover && call->out_cap >= REMOTE_MOST_BYTES ? channel_get(mover, true, &channel) : -ECANCELED;

	if (!err) {
		struct channel_memory *memory = channel_memory(channel);

		err = channel_unflatten(memory, call->in, call->in_len);
		if (!err)
			err = channel_call(mover, channel);
		if (!err)
			call->out_len = channel_flatten(memory, memory->request.data_out, call->out);
		channel_put(channel);
	}
	if (mover)
		mover_put(mover);
	return err;
}

static int call_remote(struct mover *mover, uint32_t node, struct channel_memory *memory)
{
	char *flat = xmalloc(REMOTE_MOST_BYTES);
	struct rpc call = {
		.req = &(struct pass_req){ mover->id }, .in = flat, .out = flat, .out_cap = REMOTE_MOST_BYTES
	};
	int err;

	call.in_len = channel_flatten(memory, memory->request.data_in, flat);
	err = mover_call(mover, node, OP_RUN_REQUEST, &call);
	if (!err)
		err = channel_unflatten(memory, flat, call.out_len);
	free(flat);
	return err;
}

static int take_answer(struct batch *batch, const struct channel_memory *memory)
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

static int run_in_channel(struct mover *mover, struct batch *batch, struct request *request,
			  struct worker_channel *channel)
{
	struct channel_memory *memory = channel_memory(channel);
	const uint32_t node = mover ? mover->via[request->end] : job.self;
	int err;

	if (mover && mover->hung)
		return -ECANCELED;
	request->batch_len = request_has_batch(request) ? batch_pack(batch, memory->packed) : 0;
	memory->request = *request;
	err = node == job.self ? channel_call(mover, channel) : call_remote(mover, node, memory);
	if (!err && request_has_batch(request))
		err = take_answer(batch, memory);
	if (err)
		return err;
	*request = memory->request;
	return request->result;
}

int dispatch_here(struct batch *batch, struct request *request, struct worker_channel *channel)
{
	return run_in_channel(NULL, batch, request, channel);
}

static int run_external(struct mover *mover, struct batch *batch, struct request *request,
			struct worker_channel *channel)
{
	int err;

	if (request->end == SOURCE && mover->options.dereference)
		request->flags |= WITH_FOLLOW;
	if (channel)
		return run_in_channel(mover, batch, request, channel);
	err = channel_get(mover, false, &channel);
	if (err)
		return err;
	err = run_in_channel(mover, batch, request, channel);
	channel_put(channel);
	return err;
}

static int run_in_mount(struct mover *mover, struct batch *batch, struct request *request,
			struct worker_channel *channel)
{
	const int err = mount_run(request, batch, channel ? channel_memory(channel)->buffer : NULL);
	bool in_doubt = err == -EIO;

	mover->counts[COUNT_UNSYNCED] += request->end == TARGET && (request->flags & WITH_TICKET);
	batch_for_each(item, batch)
		in_doubt |= item->err == -EIO;
	if (!in_doubt || !mover_blames_loss(mover))
		return err;
	batch_for_each(item, batch)
		if (item->err == -EIO)
			item->err = -E_LOST;
	return err == -EIO ? -E_LOST : err;
}

uint32_t transfer_tag(bool in_mount)
{
	return job_tag(job.id) ^ (job.backing_path && !in_mount);
}

int dispatch(struct mover *mover, struct batch *batch, struct request *request, struct worker_channel *channel)
{
	const bool on_items = request->op >= DO_STAT && request->op < DO_OPEN;
	int err;

	if (on_items && !batch->count)
		return 0;
	memcpy(request->job_id, job.id, JOB_ID_BYTES);
	request->temp_tag = transfer_tag(batch->dir[TARGET].in_mount);
	request->conflict_mark = mover->options.conflict_mark;
	request->umask = mover->options.umask;
	request->data_out = request->lost = 0;
	if (request->end == TARGET && request->op != DO_CLOSE && !mover_may_act(mover))
		err = -ECANCELED;
	else if (batch->dir[request->end].in_mount)
		err = run_in_mount(mover, batch, request, channel);
	else
		err = run_external(mover, batch, request, channel);
	if (err && on_items)
		batch_fail(batch, err);
	note_lost(mover, batch, request->lost);
	return err;
}

int dispatch_op(struct mover *mover, struct batch *batch, enum end end, enum request_op op, uint32_t flags,
		struct worker_channel *channel)
{
	struct request request = { .op = op, .end = end, .flags = flags };

	return dispatch(mover, batch, &request, channel);
}

int dispatch_open(struct mover *mover, struct batch *batch, struct request *request)
{
	int err;

	request->op = DO_OPEN;
	while ((err = dispatch(mover, batch, request, NULL)) == -E_NO_ROOM && !mover->stop)
		fiber_sleep(BUSY_NS);
	request->len = 0;
	return err == -E_NO_ROOM ? -ECANCELED : err;
}

void dispatch_init(void)
{
	staging_serve(OP_RUN_REQUEST, serve_remote);
}
