#include "fs/client/parcel.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/memory.h"
#include "fs/client/demand.h"
#include "fs/client/reread.h"
#include "fs/cluster/counters.h"
#include "fs/cluster/tree.h"
#include "fs/loop/buffer.h"
#include "fs/proto/backing.h"
#include "fs/proto/local.h"
#include "fs/proto/replicas.h"
#include "fs/proto/timing.h"

#define MOST_BYTES (64 * MIB)
/* These hold a buffer each, and no ticket (RPC_NESTS). */
#define MOST_SERVED 128
#define MOST_TRIES 8
#define LOOK_NS (50 * NS_PER_MS)
/* In place of a chunk's number. */
#define MAP_KEY UINT64_MAX

/* One call to a node further up, and then its answer. */
struct parcel {
	struct table_link by_key; /* unless it is only a part of a chunk */
	struct expiry_link idle;
	unsigned int refs;
	uint32_t op, source;
	bool is_listed, is_done;
	struct waitq done;
	struct spread_req req;
	struct spread_rep rep;
	int64_t asked_ns;
	int result;
	size_t cap;
	char *data;
};

static void on_idle(struct expiry_link *link);

static struct {
	struct table by_key;
	struct expiry idle;
	size_t bytes;
	unsigned int nr_served;
	parcel_reader *reader;
} all = { .idle = { .life_ns = DEMAND_LASTS_NS, .expire = on_idle } };

static struct spread_req request_for(const struct attr *attr)
{
	return (struct spread_req){ .ino = attr->ino,
				    .version = attr->version,
				    .size = attr->size,
				    .root = (uint16_t)ino_node(attr->ino),
				    .reader = (uint16_t)job.self,
				    .is_sparse = attr->used_bytes < attr->size };
}

/* As much as a replica needs. */
static struct attr attr_of(const struct spread_req *req)
{
	return (struct attr){ .ino = req->ino,
			      .version = req->version,
			      .size = req->size,
			      .used_bytes = req->is_sparse ? 0 : req->size };
}

static uint64_t reply_offset(const struct spread_req *req)
{
	return req->is_whole ? req->offset - req->offset % CHUNK_BYTES : req->offset;
}

static size_t reply_bytes(uint32_t op, const struct spread_req *req)
{
	if (op == OP_SPREAD_MAP)
		return MIN(chunks_for(req->size), PARCEL_MOST_EXTENTS) * sizeof(struct extent);
	return req->is_whole ? MIN(req->size - reply_offset(req), CHUNK_BYTES) : req->len;
}

static uint64_t key_of(uint32_t op, const struct spread_req *req)
{
	return op == OP_SPREAD_MAP ? MAP_KEY : req->offset / CHUNK_BYTES;
}

static size_t memory_of(size_t cap)
{
	return sizeof(struct parcel) + buffer_memory(cap);
}

static void free_if_unused(struct parcel *parcel)
{
	if (parcel->refs || parcel->is_listed)
		return;
	all.bytes -= memory_of(parcel->cap);
	buffer_put(parcel->data, parcel->cap);
	free(parcel);
}

static void put(struct parcel *parcel)
{
	parcel->refs--;
	free_if_unused(parcel);
}

/* For one who has a reference. */
static void unlist(struct parcel *parcel)
{
	if (parcel->is_listed)
		table_remove(&all.by_key, &parcel->by_key);
	parcel->is_listed = false;
	expiry_remove(&parcel->idle);
}

static void discard(struct parcel *parcel)
{
	if (!parcel)
		return;
	unlist(parcel);
	free_if_unused(parcel);
}

static void on_idle(struct expiry_link *link)
{
	discard(container_of(link, struct parcel, idle));
}

static struct parcel *find_any(uint64_t ino, uint64_t key)
{
	return table_find(&all.by_key, ino, key, struct parcel, by_key);
}

static int64_t age_ns(const struct parcel *parcel)
{
	return monotonic_ns() - parcel->asked_ns + parcel->rep.age_ms * NS_PER_MS;
}

/* Someone else may change what lies in the backing directory. */
static bool is_outdated(const struct parcel *map)
{
	const struct extent *extents = (const struct extent *)map->data;

	for (size_t i = 0; i < (size_t)map->result / sizeof(*extents); i++)
		if (volume_is_backing(extents[i].volume))
			return age_ns(map) > LEASE_NS;
	return age_ns(map) > DEMAND_LASTS_NS;
}

static struct parcel *find(uint64_t ino, uint64_t key, uint64_t version)
{
	struct parcel *parcel = find_any(ino, key);

	if (!parcel || parcel->req.version != version)
		return NULL;
	return key == MAP_KEY && parcel->is_done && is_outdated(parcel) ? NULL : parcel;
}

bool parcel_is_here(const struct attr *attr, uint64_t chunk)
{
	return find(attr->ino, chunk, attr->version);
}

/* Home has noted that any node may have one. */
static void keep_as_replica(struct parcel *parcel)
{
	const struct attr attr = attr_of(&parcel->req);
	const uint64_t chunk = parcel->req.offset / CHUNK_BYTES;

	if (replicas_welcome_unasked(monotonic_ns() - DEMAND_LASTS_NS))
		replica_put_unasked(&attr, chunk, parcel->data, parcel->cap);
	if (replica_has(&attr, chunk))
		unlist(parcel);
}

static void fetch(void *arg)
{
	struct parcel *parcel = arg;
	struct rpc call = { .req = &parcel->req, .rep = &parcel->rep, .out = parcel->data, .out_cap = parcel->cap };
	int err = rpc_call(parcel->source, parcel->op, &call);

	if (!err && parcel->op == OP_SPREAD_READ && call.out_len != parcel->cap)
		err = -EPROTO;
	parcel->result = call.delivery != RPC_ANSWERED ? -EHOSTUNREACH : err ? err : (int)call.out_len;
	parcel->is_done = true;
	waitq_wake_all(&parcel->done);
	if (err)
		unlist(parcel);
	else if (parcel->is_listed)
		expiry_renew(&all.idle, &parcel->idle);
	if (!err && parcel->req.is_whole)
		keep_as_replica(parcel);
	put(parcel);
}

/* The nearest node above that answers, or NO_NODE. */
static uint32_t choose_source(uint32_t root)
{
	for (uint32_t node = job.self; node != root;) {
		node = tree_parent(node, root);
		if (!node_is_quiet(node))
			return node;
	}
	return NO_NODE;
}

static bool make_room(size_t bytes)
{
	while (memory_bounds(all.bytes + bytes, MOST_BYTES)) {
		struct parcel *oldest = list_first(&all.idle.items, struct parcel, idle.link);

		if (!oldest)
			return false;
		list_remove_first(&all.idle.items);
		discard(oldest);
	}
	return true;
}

/* The caller gets a reference, or NULL. Waiting for room could close a circle among the trees of several homes. */
static struct parcel *join_or_start(uint32_t op, const struct spread_req *req, uint32_t source, bool *is_joined)
{
	struct parcel *parcel = find(req->ino, key_of(op, req), req->version);
	const size_t cap = reply_bytes(op, req);

	*is_joined = parcel;
	if (parcel) {
		if (parcel->is_done)
			expiry_renew(&all.idle, &parcel->idle);
		parcel->refs++;
		return parcel;
	}
	if (!make_room(memory_of(cap)))
		return NULL;
	parcel = xmalloc(sizeof(*parcel));
	*parcel = (struct parcel){ .refs = 2, .op = op, .source = source, .req = *req, .asked_ns = monotonic_ns() };
	parcel->data = buffer_get(parcel->cap = cap);
	all.bytes += memory_of(cap);
	if (op == OP_SPREAD_MAP || req->is_whole) {
		discard(find_any(req->ino, key_of(op, req)));
		table_insert(&all.by_key, &parcel->by_key, req->ino, key_of(op, req));
		parcel->is_listed = true;
	}
	fiber_spawn(fetch, parcel);
	return parcel;
}

/* Nobody waits a whole timeout for a node that holds nothing of its own. */
static int await(struct parcel *parcel)
{
	while (!parcel->is_done) {
		if (!waitq_wait(&parcel->done, monotonic_ns() + LOOK_NS) || parcel->is_done)
			continue;
		if (node_is_quiet(parcel->source)) {
			unlist(parcel);
			return -EHOSTUNREACH;
		}
	}
	return parcel->result;
}

static int unpack(const struct parcel *parcel, const struct spread_req *req, struct rpc *call)
{
	const bool is_map = parcel->op == OP_SPREAD_MAP;
	const size_t skipped = is_map ? 0 : reply_offset(req) - reply_offset(&parcel->req);
	struct spread_rep *rep = call->rep;

	/* Two requests for one version never differ in its size. */
	if (parcel->req.size != req->size)
		return -EPROTO;
	call->out_len = is_map ? (size_t)parcel->result : reply_bytes(parcel->op, req);
	memcpy(call->out, parcel->data + skipped, call->out_len);
	*rep = parcel->rep;
	rep->age_ms = (uint32_t)(age_ns(parcel) / NS_PER_MS);
	return 0;
}

static bool take_from_replica(const struct spread_req *req, struct rpc *call)
{
	const struct attr attr = attr_of(req);

	if (replica_has(&attr, req->offset / CHUNK_BYTES) && replica_is_intact(req->ino))
		call->out_len = replica_read(&attr, call->out, reply_bytes(OP_SPREAD_READ, req), reply_offset(req));
	return call->out_len;
}

/*
 * A node with children takes whole chunks, since they will want the rest. It never passes on an error that would have
 * them try again, or the tries would multiply at each level.
 */
static int take_from_above(uint32_t op, const struct spread_req *req, struct rpc *call)
{
	struct spread_req up = *req;
	bool may_retry = true;
	int err = 0;

	up.is_whole = op == OP_SPREAD_READ && (req->reader != job.self || tree_has_children(job.self, req->root));
	for (int tries = 0; may_retry && tries < MOST_TRIES; tries++) {
		struct parcel *parcel;
		uint32_t source;
		bool is_joined;

		if (op == OP_SPREAD_READ && take_from_replica(req, call))
			return 0;
		source = choose_source(req->root);
		if (source == NO_NODE)
			return -EIO;
		parcel = join_or_start(op, &up, source, &is_joined);
		if (!parcel)
			return -EBUSY;
		err = await(parcel);
		if (err >= 0)
			err = unpack(parcel, req, call);
		/* Home has refused another reader, and has yet to hear of this one. */
		may_retry = err == -EHOSTUNREACH || (err == -ENODATA && is_joined);
		put(parcel);
	}
	return err == -EHOSTUNREACH ? -EIO : err;
}

static bool is_current(const struct spread_req *req)
{
	struct found found;

	return home_is_here(req->ino) && !vfs_getattr(req->ino, &found) && found.attr_until_ns &&
	       found.attr.version == req->version && found.attr.size == req->size;
}

static int read_at_home(const struct spread_req *req, struct rpc *call)
{
	struct open_file *file = open_file_get(req->ino);
	ssize_t len;

	call->out_len = reply_bytes(OP_SPREAD_READ, req);
	len = all.reader(file, false, call->out, call->out_len, reply_offset(req));
	open_file_put(file);
	replicas_announce(&(struct replica_id){ req->ino, req->version, 0 }, 1, NO_NODE);
	return len == (ssize_t)call->out_len ? 0 : -EIO;
}

static int map_at_home(const struct spread_req *req, struct rpc *call)
{
	struct map_rep rep = { 0 };
	struct rpc own = { .req = &(struct map_req){ req->ino, 0 }, .rep = &rep };
	int err;

	own.out = call->out;
	own.out_cap = reply_bytes(OP_SPREAD_MAP, req);
	err = rpc_call(job.self, OP_MAP_FOR_OPENS, &own);
	call->out_len = own.out_len;
	((struct spread_rep *)call->rep)->generation = rep.generation;
	return err;
}

/* Whoever has loaded a chunk serves it, so home hears only the opens of those who go the ordinary way. */
static bool is_opened_by_many(const struct spread_req *req)
{
	return has_backing() && req->size < SPREAD_LARGE_BYTES &&
	       demand_note(req->ino, 0, 1, req->reader) == MANY_READERS;
}

/* What is read between two leases that show one version is of that version. */
static int take_at_home(uint32_t op, const struct spread_req *req, struct rpc *call)
{
	int err;

	if (op == OP_SPREAD_READ && !req->is_wanted && !is_opened_by_many(req))
		return -ENODATA;
	if (!is_current(req))
		return -ESTALE;
	err = op == OP_SPREAD_READ ? read_at_home(req, call) : map_at_home(req, call);
	return err || is_current(req) ? err : -ESTALE;
}

static int take(uint32_t op, const struct spread_req *req, struct rpc *call)
{
	return req->root == job.self ? take_at_home(op, req, call) : take_from_above(op, req, call);
}

static unsigned int count_readers(const struct spread_req *req)
{
	const uint64_t before = reread_marks(req->offset, req->len) ? 0 : req->offset % MARK_SPACING;

	return demand_note(req->ino, req->offset - before, req->len + before, req->reader);
}

static int take_data(struct spread_req req, struct rpc *call)
{
	int err;

	req.is_wanted |= count_readers(&req) == MANY_READERS;
	err = take(OP_SPREAD_READ, &req, call);
	/* Others may have come meanwhile. */
	((struct spread_rep *)call->rep)->is_shared |= count_readers(&req) > 1;
	return err;
}

int parcel_read(const struct attr *attr, void *buffer, size_t len, uint64_t offset, bool is_presumed, bool *is_shared)
{
	struct spread_req req = request_for(attr);
	struct spread_rep rep = { 0 };
	int err;

	req.offset = offset;
	req.len = (uint32_t)len;
	req.is_wanted = is_presumed;
	/* The reader holds nothing that others could wait for, so it may wait for room on the way. */
	for (int tries = 1;
	     (err = take_data(req, &(struct rpc){ .rep = &rep, .out = buffer })) == -EBUSY && tries < MOST_TRIES;
	     tries++)
		fiber_sleep(LOOK_NS / MOST_TRIES * tries);
	*is_shared = rep.is_shared;
	return err ? err : (int)len;
}

int parcel_map(const struct attr *attr, uint32_t *generation, struct extent **extents)
{
	const struct spread_req req = request_for(attr);
	struct spread_rep rep = { 0 };
	struct rpc call = { .rep = &rep, .out = *extents = xmalloc(reply_bytes(OP_SPREAD_MAP, &req)) };
	const int err = take(OP_SPREAD_MAP, &req, &call);

	*generation = rep.generation;
	return err ? err : (int)(call.out_len / sizeof(**extents));
}

static bool is_valid(uint32_t op, const struct rpc *call)
{
	const struct spread_req *req = call->req;

	if (req->root >= job.nr_nodes || req->size > FILE_MAX_BYTES || req->offset >= req->size)
		return false;
	if (op == OP_SPREAD_READ ? !req->len : req->is_whole)
		return false;
	return req->len <= MIN(req->size - req->offset, CHUNK_BYTES - req->offset % CHUNK_BYTES) &&
	       call->out_cap >= reply_bytes(op, req);
}

static int serve_read(struct rpc *call)
{
	int err;

	if (!is_valid(OP_SPREAD_READ, call))
		return -EPROTO;
	if (memory_bounds(all.nr_served, MOST_SERVED))
		return -EBUSY;
	all.nr_served++;
	err = take_data(*(const struct spread_req *)call->req, call);
	all.nr_served--;
	counters_served(false, err ? 0 : (ssize_t)call->out_len);
	return err;
}

static int serve_map(struct rpc *call)
{
	return is_valid(OP_SPREAD_MAP, call) ? take(OP_SPREAD_MAP, call->req, call) : -EPROTO;
}

/* A home that has lost its latest changes may give a version's number to other content. */
static void on_restart(uint32_t node)
{
	list_for_each(parcel, &all.idle.items, struct parcel, idle.link)
		if (parcel->req.root == node)
			discard(parcel);
}

void parcels_serve(parcel_reader *reader)
{
	static struct node_hooks hooks = { .restarted = on_restart };

	all.reader = reader;
	nodes_watch(&hooks);
	rpc_serve(OP_SPREAD_READ, serve_read);
	rpc_serve(OP_SPREAD_MAP, serve_map);
}
