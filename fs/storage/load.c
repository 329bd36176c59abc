/*
 * Home may give a load up while it is still running here, and its chunks may then get new data. They can become this
 * volume's only by another load, which waits for this one, or after a cut or a spill's punch, which void it.
 */
#include "fs/storage/load.h"

#include <string.h>

#include "fs/base/crash.h"
#include "fs/cluster/job.h"
#include "fs/net/gate.h"
#include "fs/net/nodes.h"
#include "fs/proto/backing.h"
#include "fs/proto/names.h"
#include "fs/proto/reclaim.h"
#include "fs/storage/disk.h"
#include "fs/storage/object_index.h"
#include "fs/storage/object_table.h"
#include "fs/storage/reclaim.h"
#include "fs/storage/second_copy.h"
#include "fs/storage/space.h"

#define MAX_TRIES 100

struct loading {
	struct list link;
	struct load_req req;
	struct load_rep rep;
	bool voided, writing, holds_room;
	struct waitq changed;
	uint64_t reserved_bytes;
	/* Where data goes that passes the store by. */
	char *buffer;
	uint64_t offset;
};

static struct list loadings;

static bool overlaps(const struct loading *loading, uint64_t ino, uint64_t first, uint64_t end)
{
	return loading->req.ino == ino && loading->req.disk != NO_VOLUME && loading->req.first < end &&
	       first < loading->req.end;
}

static struct loading *find_overlap(uint64_t ino, uint64_t first, uint64_t end)
{
	list_for_each(loading, &loadings, struct loading, link)
		if (overlaps(loading, ino, first, end))
			return loading;
	return NULL;
}

void load_void(uint64_t ino, uint32_t disk, uint64_t offset, uint64_t len)
{
	for (struct loading *writing = NULL;; writing = NULL) {
		list_for_each(loading, &loadings, struct loading, link) {
			if (loading->req.disk != disk ||
			    !overlaps(loading, ino, offset / CHUNK_BYTES, chunks_for(offset + len)))
				continue;
			loading->voided = true;
			writing = loading->writing ? loading : writing;
		}
		if (!writing)
			return;
		waitq_wait(&writing->changed, NO_DEADLINE);
	}
}

static void enlist(struct loading *loading)
{
	static uint64_t last_ticket;

	loading->req.ticket = (uint64_t)job.incarnation << ID_COUNTER_BITS | ++last_ticket;
	list_append(&loadings, &loading->link);
}

static void delist(struct loading *loading)
{
	list_remove(&loading->link);
	waitq_wake_all(&loading->changed);
}

static void note_room(struct loading *loading)
{
	const bool holds_room = loading->reserved_bytes || loading->writing;

	reclaim_count_loads(holds_room - loading->holds_room);
	loading->holds_room = holds_room;
}

static void unreserve(struct loading *loading, uint64_t bytes)
{
	bytes = MIN(bytes, loading->reserved_bytes);
	if (bytes)
		disk_unreserve(loading->req.disk, bytes);
	loading->reserved_bytes -= bytes;
	note_room(loading);
}

static int reserve(struct loading *loading)
{
	const uint64_t bytes = roundup(loading->rep.len, disk_block_bytes());

	if (reclaim_make(loading->req.disk, bytes) < 0 || !space_reserve(loading->req.disk, bytes))
		return -ENOSPC;
	loading->reserved_bytes = bytes;
	note_room(loading);
	return 0;
}

/* Writes `data` to the range or, if that is NULL, punches it. */
static int change_object(struct loading *loading, const void *data, uint64_t len, uint64_t offset)
{
	const struct object_req req = { loading->req.ino,	offset, len, LOAD_GENERATION, loading->req.disk,
					data ? 0 : OBJECT_PUNCH };
	struct rpc call = { .req = &req, .in = data, .in_len = data ? len : 0 };
	int result;

	if (loading->voided)
		return -EAGAIN;
	loading->writing = true;
	note_room(loading);
	result = rpc_call(job.self, data ? OP_OBJECT_WRITE : OP_OBJECT, &call);
	loading->writing = false;
	note_room(loading);
	waitq_wake_all(&loading->changed);
	return data && result >= 0 && (uint64_t)result < len ? -ENOSPC : MIN(result, 0);
}

static int clear_object(struct loading *loading)
{
	return change_object(loading, NULL, MIN(loading->req.end * CHUNK_BYTES, FILE_MAX_BYTES) - loading->offset,
			     loading->offset);
}

static int store(void *arg, const void *data, size_t len, uint64_t offset)
{
	struct loading *loading = arg;
	int err;

	unreserve(loading, roundup(len, disk_block_bytes()));
	/* Another load may take that room while the object is being opened, and these bytes must not be read twice. */
	for (int tries = 0; (err = change_object(loading, data, len, offset)) == -ENOSPC && tries < MAX_TRIES; tries++)
		if (reclaim_make(loading->req.disk, len) < 0)
			break;
	return err;
}

static int copy_out(void *arg, const void *data, size_t len, uint64_t offset)
{
	const struct loading *loading = arg;

	memcpy(loading->buffer + (offset - loading->offset), data, len);
	return 0;
}

static int tell_end(const struct loading *loading, bool done, uint64_t length)
{
	const struct load_end_req req = { loading->req.ino, loading->req.ticket, length, done, 0 };

	return home_ask(req.ino, OP_LOAD_END, &req, NULL);
}

/* If the second copy cannot be given up, the chunks are read past the store. */
static int forgo_second_copy(struct loading *loading)
{
	int err;

	if (loading->voided)
		return -EAGAIN;
	loading->writing = true;
	err = second_copy->forgo(loading->req.ino, loading->req.disk);
	loading->writing = false;
	waitq_wake_all(&loading->changed);
	return err ? -ENOSPC : 0;
}

/* A file that is emptied adopts nothing, and may have kept its empty object. */
static int adopt_cached(const struct loading *loading)
{
	struct object *object;
	const int err = object_get(loading->req.ino, loading->req.disk, false, &object);

	if (err)
		return err;
	second_copy->changed(object, CHANGE_WRITE, (struct span){ 0 });
	object_put(object);
	return 0;
}

static int fill_object(struct loading *loading)
{
	const struct object_req look = { .ino = loading->req.ino,
					 .action =
						 second_copy && !loading->rep.is_backed ? OBJECT_SECURE : OBJECT_STAT };
	struct object_rep object = { 0 };
	int ended, err = reserve(loading);

	if (!err && second_copy && loading->rep.is_backed)
		err = forgo_second_copy(loading);
	else if (!err && second_copy && object_index_is_cached(loading->req.disk, look.ino))
		err = adopt_cached(loading);
	/* A crash may have left bytes there. */
	if (!err)
		err = clear_object(loading);
	if (!err)
		err = backing_hooks->read(look.ino, loading->rep.revision, loading->offset, loading->rep.len, store,
					  loading);
	unreserve(loading, UINT64_MAX);
	if (!err)
		err = volume_ask(volume_of(job.self, loading->req.disk), look, &object);
	if (!err && loading->voided)
		err = -EAGAIN;
	if (err)
		clear_object(loading);
	/* A node that may change nothing reads past its store. */
	if (err == -EIO && gate_check())
		err = -ENOSPC;
	crash_point("load-written");
	ended = tell_end(loading, !err, object.length);
	return err ? err : ended;
}

static uint32_t choose_disk(uint64_t ino, uint64_t chunk)
{
	const uint32_t first = (uint32_t)((ino + chunk / MAX_LOAD_CHUNKS) % job.nr_disks);

	for (uint32_t i = 0; job.nr_disks > 1 && i < job.nr_disks; i++)
		if (disk_fits((first + i) % job.nr_disks, CHUNK_BYTES))
			return (first + i) % job.nr_disks;
	return first;
}

int load_chunks(uint64_t ino, uint64_t first, uint64_t end)
{
	struct loading loading = { .req = { ino, first, MIN(end, first + MAX_LOAD_CHUNKS) },
				   .offset = first * CHUNK_BYTES };
	struct loading *other = find_overlap(ino, first, first + 1);
	int err;

	if (!backing_hooks)
		return -EIO;
	/* Its store takes no data, so its readers go past that. */
	if (job.stands_in)
		return -ENOSPC;
	if (other) {
		while ((other = find_overlap(ino, first, first + 1)))
			waitq_wait(&other->changed, NO_DEADLINE);
		return 0;
	}
	while ((other = find_overlap(ino, first, loading.req.end)))
		loading.req.end = other->req.first;
	loading.req.disk = choose_disk(ino, first);
	enlist(&loading);
	err = home_ask(ino, OP_LOAD_BEGIN, &loading.req, &loading.rep);
	if (!err && loading.rep.end > first && loading.rep.end <= loading.req.end) {
		loading.req.end = loading.rep.end;
		waitq_wake_all(&loading.changed);
		err = fill_object(&loading);
		err = err == -EAGAIN || err == -ESTALE ? 0 : err;
	}
	delist(&loading);
	return err;
}

static int load_here(uint64_t ino, uint64_t chunk, bool may_wait)
{
	int err = load_chunks(ino, chunk, chunk + 1);

	for (int tries = 0; err == -ENOSPC && may_wait && !job.stands_in && tries < MAX_TRIES; tries++) {
		err = reclaim_ask(job.self, NO_VOLUME, CHUNK_BYTES, true);
		if (err < 0)
			return err == -ENOSPC ? load_chunks(ino, chunk, chunk + 1) : err;
		tries = err ? 0 : tries;
		err = load_chunks(ino, chunk, chunk + 1);
	}
	return err;
}

/* A file that is write-only in the backing directory becomes readable there when its temporary file is begun. */
static int load_here_if_write_only(uint64_t ino, uint64_t chunk)
{
	int hurried = 0, err = -EACCES;
	uint64_t sweeps;

	for (int tries = 0; err == -EACCES && !hurried && tries < MAX_TRIES; tries++) {
		hurried = backing_hooks->hurry(&sweeps);
		err = load_here(ino, chunk, true);
	}
	return err;
}

int load_for_writing(uint64_t ino, uint64_t offset)
{
	struct load_here_req req = { .ino = ino, .chunk = offset / CHUNK_BYTES };
	int err = load_here(ino, req.chunk, true);

	if (err == -EACCES)
		err = load_here_if_write_only(ino, req.chunk);
	for (uint32_t turn = 1; err == -ENOSPC && turn / 2 < job.nr_nodes; turn++) {
		const uint32_t node = (job.self + turn) % job.nr_nodes;

		req.may_wait = turn > job.nr_nodes;
		if (node != job.self && !node_is_lost(node))
			err = rpc_ask(node, OP_LOAD_HERE, &req, NULL);
	}
	return err;
}

int load_past_store(uint64_t ino, void *buffer, size_t len, uint64_t offset, bool past_owner)
{
	const uint64_t chunk = offset / CHUNK_BYTES, within = offset % CHUNK_BYTES;
	struct loading loading = { .req = { ino, chunk, chunk + 1, .disk = NO_VOLUME, .past_owner = past_owner },
				   .buffer = buffer,
				   .offset = offset };
	int ended, err;

	if (!backing_hooks)
		return -EIO;
	enlist(&loading);
	err = home_ask(ino, OP_LOAD_BEGIN, &loading.req, &loading.rep);
	if (!err && loading.rep.end) {
		len = MIN(len, loading.rep.len - MIN(loading.rep.len, within));
		memset(buffer, 0, len);
		err = backing_hooks->read(ino, loading.rep.revision, offset, len, copy_out, &loading);
		ended = tell_end(&loading, !err, 0);
		err = err ? err : ended;
	} else if (!err) {
		err = -EAGAIN;
	}
	delist(&loading);
	return err == -EAGAIN ? -ESTALE : err ? err : (int)len;
}

static int serve_loading(struct rpc *call)
{
	const struct load_end_req *req = call->req;

	list_for_each(loading, &loadings, struct loading, link)
		if (loading->req.ticket == req->ticket)
			return 1;
	return 0;
}

static int serve_load_here(struct rpc *call)
{
	const struct load_here_req *req = call->req;

	return req->chunk < FILE_MAX_CHUNKS ? load_here(req->ino, req->chunk, req->may_wait) : -EPROTO;
}

void loads_serve(void)
{
	rpc_serve(OP_LOAD_HERE, serve_load_here);
	rpc_serve(OP_LOADING, serve_loading);
}
