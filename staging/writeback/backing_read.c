/*
 * Reads a file in the backing directory. Each block counts only if the file still looks as the flusher says it should
 * once the block has been read, so no mix of two versions gets out. If it does not, that may be the flusher's own
 * doing.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/cluster/job.h"
#include "staging/writeback/content.h"

#define MAX_TRIES 16

struct located {
	struct stamp stamp;
	struct name name;
	uint32_t is_temp, may_grow;
	char dir[PATH_MOST_BYTES + 1];
};

struct backing_read {
	uint64_t ino;
	uint32_t revision;
	uint64_t offset, end; /* what is left to read */
	backing_sink *sink;   /* NULL to seek instead */
	void *arg;
	int sink_err;
	uint32_t seek_flags;
};

static int serve_locate(struct rpc *call)
{
	const struct locate_req *req = call->req;
	struct located *located = call->out;
	struct revision_location source;
	int err;

	if (job.self != FLUSHER || call->out_cap < sizeof(*located))
		return -EPROTO;
	err = flusher_locate(req->ino, req->revision, &source);
	if (err)
		return err;
	located->stamp = source.stamp;
	located->name = source.name;
	located->is_temp = source.is_temp;
	located->may_grow = source.may_grow;
	if (strlen(source.dir) < sizeof(located->dir))
		call->out_len = (size_t)(stpcpy(located->dir, source.dir) + 1 - (char *)located);
	free(source.dir);
	return call->out_len ? 0 : -ENAMETOOLONG;
}

static int serve_recheck(struct rpc *call)
{
	return job.self == FLUSHER ? flusher_recheck(((const struct ino_req *)call->req)->ino) : -EPROTO;
}

static int recheck(uint64_t ino)
{
	return rpc_ask(FLUSHER, OP_WB_RECHECK, &(struct ino_req){ ino }, NULL);
}

static int locate(const struct backing_read *fetch, struct located *located)
{
	const struct locate_req req = { .ino = fetch->ino, .revision = fetch->revision };
	struct rpc call = { .req = &req, .out = located, .out_cap = sizeof(*located) };
	int err = rpc_call(FLUSHER, OP_WB_LOCATE, &call);

	if (err)
		return err;
	located->name.text[NAME_BYTES] = '\0';
	return call.out_len > offsetof(struct located, dir) && !((char *)located)[call.out_len - 1] ? 0 : -EPROTO;
}

/* A temporary file changes all the time, but what is missing from its end must not pass for a hole. */
static int check_temp(const struct located *located, struct worker_channel *channel)
{
	return located->is_temp || located->may_grow
		       ? temp_file_check_length(channel, located->dir, located->name.text, located->stamp.size)
		       : 0;
}

static int read_blocks(struct backing_read *fetch, const struct located *located, struct worker_channel *channel,
		       struct request *request)
{
	while (fetch->offset < fetch->end) {
		int err;

		request->op = DO_READ_BLOCK;
		request->offset = fetch->offset;
		request->len = MIN(BLOCK_BYTES, fetch->end - fetch->offset);
		err = backing_io_run(channel, NULL, request);
		if (!err)
			err = check_temp(located, channel);
		for (uint32_t i = 0; !err && i < request->nr_segments; i++) {
			const struct segment *data = &request->segments[i];

			err = fetch->sink_err = fetch->sink(fetch->arg, backing_io_buffer(channel) + data->at,
							    data->len, fetch->offset + data->at);
		}
		if (err)
			return err;
		fetch->offset += request->len;
	}
	return 0;
}

static int seek(struct backing_read *fetch, const struct located *located, struct worker_channel *channel,
		struct request *request)
{
	int err;

	request->op = DO_SEEK;
	request->flags |= fetch->seek_flags;
	err = backing_io_run(channel, NULL, request);
	if (!err)
		err = check_temp(located, channel);
	if (!err)
		fetch->offset = MIN(request->next, FILE_MAX_BYTES);
	return err;
}

static int use(struct backing_read *fetch, const struct located *located)
{
	const uint64_t len = fetch->end - fetch->offset;
	struct batch *batch = backing_io_batch(located->dir);
	/* Without a length, the worker spares itself a second open for O_DIRECT. */
	struct request request = { .op = DO_OPEN, .offset = fetch->offset, .len = len < CHUNK_BYTES ? 0 : len };
	struct worker_channel *channel;
	int err = backing_io_begin(&channel);

	batch_add_named(batch, located->name.text, located->name.text)->stamp[SOURCE] = located->stamp;
	request.flags = located->is_temp ? WITH_ANY_STAMP : located->may_grow ? WITH_GROWTH : WITH_SAME_STAMP;
	if (!err) {
		err = backing_io_run(channel, batch, &request);
		request.len = 0;
		if (!err) {
			err = fetch->sink ? read_blocks(fetch, located, channel, &request)
					  : seek(fetch, located, channel, &request);
			request.op = DO_CLOSE;
			backing_io_run(channel, NULL, &request);
		}
		backing_io_end(channel);
	}
	batch_free(batch);
	return err;
}

static bool is_mismatch(int err)
{
	return err == -E_CHANGED || err == -ENOENT || err == -ENOTDIR || err == -ELOOP || err == -ESTALE ||
	       err == -E_TAMPERED;
}

static int run(struct backing_read *fetch)
{
	struct located *located = xmalloc(sizeof(*located));
	int err = 0;

	for (int tries = 0; tries < MAX_TRIES && !(err = locate(fetch, located)); tries++) {
		err = use(fetch, located);
		if (!err || fetch->sink_err)
			break;
		if (!is_mismatch(err) && err != -E_WORKER && err != -E_NO_ROOM) {
			log_error("cannot read %s/%s: %s", located->dir, located->name.text, strerror(-err));
			break;
		}
		if (tries && is_mismatch(err) && !located->is_temp && recheck(fetch->ino))
			break;
	}
	free(located);
	return !err || fetch->sink_err || err == -EACCES ? err : -EIO;
}

static int read_range(uint64_t ino, uint32_t revision, uint64_t offset, uint64_t len, backing_sink *sink, void *arg)
{
	struct backing_read fetch = { ino, revision, offset, offset + len, .sink = sink, .arg = arg };

	return len ? run(&fetch) : 0;
}

static int64_t seek_from(uint64_t ino, uint32_t revision, uint64_t offset, int whence)
{
	struct backing_read fetch = { ino, revision, offset, offset,
				      .seek_flags = whence == SEEK_HOLE ? WITH_HOLE : 0 };
	int err = run(&fetch);

	return err ? err : (int64_t)fetch.offset;
}

void fetch_init(struct backing_hooks *hooks)
{
	hooks->read = read_range;
	hooks->seek = seek_from;
	hooks->recheck = recheck;
	rpc_serve(OP_WB_LOCATE, serve_locate);
	rpc_serve(OP_WB_RECHECK, serve_recheck);
}
