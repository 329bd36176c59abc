#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fs/cluster/job.h"
#include "staging/copy/wait_group.h"
#include "staging/writeback/content_calls.h"

#define LARGE_WIDTH 64

static struct semaphore copiers = { .free = NR_OWN_CHANNELS / 2 - 2 };

int copier_begin(struct worker_channel **channel)
{
	int err;

	semaphore_down(&copiers);
	err = outside_begin(channel);
	if (err)
		semaphore_up(&copiers);
	return err;
}

void copier_end(struct worker_channel *channel)
{
	outside_end(channel);
	semaphore_up(&copiers);
}

/* The worker makes the temporary name from this. No real name can be the same. */
static struct name stand_in(uint64_t ino, uint32_t edition)
{
	struct name name;

	snprintf(name.text, sizeof(name.text), ".stagefs-draft-%" PRIx64 "-%" PRIx32, ino, edition);
	return name;
}

struct name draft_name(uint64_t ino, uint32_t edition)
{
	return temp_name(job_tag(job.id), stand_in(ino, edition).text);
}

struct item *draft_add(struct batch *batch, uint64_t ino, uint32_t edition)
{
	const struct name name = stand_in(ino, edition);
	struct item *item = batch_add_named(batch, name.text, name.text);

	item->flags = ITEM_TEMP;
	item->stamp[SOURCE].ino = ino;
	return item;
}

struct batch *draft_batch(const char *dir, uint64_t ino, uint32_t edition)
{
	struct batch *batch = outside_batch(dir);

	draft_add(batch, ino, edition);
	return batch;
}

int draft_check_length(struct worker_channel *channel, const char *dir, const char *name, uint64_t length)
{
	struct batch *batch = outside_batch(dir);
	int err;

	batch_add_named(batch, name, name);
	outside_run(channel, batch, &(struct request){ .op = DO_STAT, .end = SOURCE });
	err = batch->items[0].err;
	if (!err && batch->items[0].stamp[SOURCE].size < length)
		err = -E_TAMPERED;
	batch_free(batch);
	return err;
}

int content_call(uint32_t node, const struct content_req *req, const void *head, size_t head_len, const char *dir,
		 struct rpc *call)
{
	char *payload = xmalloc(head_len + strlen(dir) + 1);
	int result;

	call->req = req;
	call->in = payload;
	call->in_len = (size_t)(stpcpy(mempcpy(payload, head, head_len), dir) + 1 - payload);
	result = rpc_call(node, OP_CONTENT, call);
	call->in = NULL;
	free(payload);
	return result;
}

const char *content_dir(const struct rpc *call, size_t head_len)
{
	const char *payload = call->in;

	return call->in_len > head_len && !payload[call->in_len - 1] && path_valid(payload + head_len)
		       ? payload + head_len
		       : NULL;
}

static int write_if_large(void *drafts, size_t i)
{
	struct draft *draft = (struct draft *)drafts + i;

	if (draft->err == -E_LARGE)
		large_write(draft);
	return 0;
}

void content_write(struct draft *drafts, size_t count)
{
	struct draft **small = xcalloc(count, sizeof(struct draft *));
	size_t nr_small = 0;

	for (struct draft *draft = drafts; draft < drafts + count; draft++) {
		draft->whole = false;
		draft->written_bytes = draft->freed_bytes = 0;
		draft->err = -E_LARGE;
		if (!draft->with_gaps)
			small[nr_small++] = draft;
	}
	small_write(small, nr_small);
	free(small);
	fiber_each(count, LARGE_WIDTH, write_if_large, drafts);
}

static int serve(struct rpc *call)
{
	static rpc_handler *const handlers[NR_CONTENT_KINDS] = {
		[CONTENT_LOCATE] = fetch_serve_locate, [CONTENT_RECHECK] = fetch_serve_recheck,
		[CONTENT_SMALL] = small_serve,	       [CONTENT_PIECE] = piece_serve,
		[CONTENT_AWAIT] = piece_serve_await,   [CONTENT_EVICT] = piece_serve_evict,
		[CONTENT_SUM] = piece_serve_sum,
	};
	const struct content_req *req = call->req;

	return req->kind < NR_CONTENT_KINDS ? handlers[req->kind](call) : -EPROTO;
}

void content_init(struct backing_hooks *hooks)
{
	fetch_init(hooks);
	rpc_serve(OP_CONTENT, serve);
}
