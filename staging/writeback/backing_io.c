#include "staging/writeback/backing_io.h"

#include <string.h>

#include "fs/net/gate.h"
#include "staging/copy/dispatch.h"

struct anchor backing_anchor;

int backing_io_begin(struct worker_channel **channel)
{
	/* In order of arrival: else a steady stream of loads keeps an early one waiting, and its reader with it. */
	static struct mutex queue;
	int err;

	channels_hold();
	mutex_lock(&queue);
	err = channel_get(NULL, false, channel);
	mutex_unlock(&queue);
	if (err)
		channels_release();
	return err;
}

char *backing_io_buffer(struct worker_channel *channel)
{
	return channel_memory(channel)->buffer;
}

void backing_io_end(struct worker_channel *channel)
{
	channel_put(channel);
	channels_release();
}

static bool writes(const struct request *request)
{
	return request->op == DO_NSOPS || request->op == DO_CREATE || request->op == DO_WRITE ||
	       request->op == DO_WRITE_BLOCK || request->op == DO_CLEAR_RANGE || request->op == DO_SET_ATTRS;
}

int backing_io_run(struct worker_channel *channel, struct batch *batch, struct request *request)
{
	struct worker_channel *own = NULL;
	int err = channel ? 0 : backing_io_begin(&own);

	/* Another daemon may be writing back in its place. */
	if (!err && gate.confirm && writes(request))
		err = gate.confirm();
	memcpy(request->job_id, job.id, JOB_ID_BYTES);
	request->temp_tag = job_tag(job.id);
	request->anchor = backing_anchor;
	request->data_out = request->lost = 0;
	if (!err)
		err = dispatch_here(batch, request, channel ? channel : own);
	if (own)
		backing_io_end(own);
	if (err && batch)
		batch_fail(batch, err);
	/* From here on, -ESTALE says that one of our own inodes is gone. */
	for (size_t i = 0; batch && i < batch->count; i++)
		batch->items[i].err = batch->items[i].err == -ESTALE ? -E_CHANGED : batch->items[i].err;
	return err == -ESTALE ? -E_CHANGED : err;
}

struct batch *backing_io_batch(const char *dir)
{
	const struct folder folder = { .path = (char *)dir };

	return batch_new(&folder, &folder);
}

static int run_on_top(struct request *request)
{
	struct batch *batch = backing_io_batch(job.backing_path);
	const int err = backing_io_run(NULL, batch, request);

	batch_free(batch);
	return err;
}

int backing_find_anchor(void)
{
	struct request request = { .op = DO_FIND_MOUNT, .end = TARGET };
	const int err = run_on_top(&request);

	if (!err)
		backing_anchor = request.anchor;
	return err;
}

bool backing_root_is_gone(void)
{
	const int err = run_on_top(&(struct request){ .op = DO_STAT, .end = TARGET });

	return err == -ENOENT || err == -ENOTDIR;
}
