#include "fs/meta/coherence/replica_holders.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/table.h"
#include "fs/cluster/job.h"
#include "fs/loop/loop.h"
#include "fs/meta/inode.h"
#include "fs/net/nodes.h"

#define ASK_WIDTH 64
#define IDS_PER_CALL 2048
/* Withdrawals wait this long for company, so that removing a tree costs few messages. */
#define GATHER_NS (20 * NS_PER_MS)
#define GONE UINT64_MAX

struct holders {
	struct table_link by_ino;
	struct list due_link;
	uint64_t version; /* 0 while there are only drafts. Once due: the version that ended the replicas */
	bool everywhere;
	uint32_t count, *nodes;
};

/* Files, and the nodes that are to hear of them. */
struct notice {
	struct copies_req req;
	struct replica_id *ids;
	size_t count;
	uint8_t *chosen;
	uint64_t *bytes;
};

static rpc_handler *handlers[NR_COPIES_KINDS];
static struct table replicated;
static struct list due;
static struct timer gathering;

static struct holders *find(uint64_t ino)
{
	return table_find(&replicated, ino, 0, struct holders, by_ino);
}

static void choose(const struct holders *holders, uint8_t *chosen)
{
	if (holders->everywhere)
		memset(chosen, 1, job.nr_nodes);
	for (uint32_t i = 0; i < holders->count; i++)
		chosen[holders->nodes[i]] = 1;
}

static int tell_chosen(void *arg, size_t node)
{
	struct notice *notice = arg;
	struct copies_rep rep;
	struct rpc call = { .req = &notice->req, .rep = &rep, .in = notice->ids };

	call.in_len = notice->count * sizeof(*notice->ids);
	if (notice->chosen[node] && !rpc_call((uint32_t)node, OP_COPIES, &call) && notice->bytes)
		notice->bytes[node] += rep.bytes;
	return 0;
}

static void withdraw(void *arg)
{
	struct notice *notice = arg;

	fiber_each(job.nr_nodes, ASK_WIDTH, tell_chosen, notice);
	free(notice->chosen);
	free(notice->ids);
	free(notice);
}

static void on_gathered(struct timer *timer)
{
	struct notice *notice = NULL;

	(void)timer;
	list_for_each(holders, &due, struct holders, due_link) {
		if (!notice || notice->count == IDS_PER_CALL) {
			notice = xcalloc(1, sizeof(*notice));
			notice->req.kind = COPIES_WITHDRAW;
			notice->ids = xmalloc(IDS_PER_CALL * sizeof(*notice->ids));
			notice->chosen = xcalloc(job.nr_nodes, 1);
			fiber_spawn(withdraw, notice);
		}
		notice->ids[notice->count++] = (struct replica_id){ holders->by_ino.key, holders->version, 0 };
		choose(holders, notice->chosen);
		list_remove(&holders->due_link);
		free(holders->nodes);
		free(holders);
	}
}

static void make_due(struct holders *holders, uint64_t version)
{
	holders->version = version;
	list_append(&due, &holders->due_link);
	if (!timer_is_set(&gathering))
		timer_set(&gathering, monotonic_ns() + GATHER_NS, on_gathered);
}

static bool outlives(uint64_t replicas_version, uint64_t version)
{
	return replicas_version ? replicas_version == version : version != GONE;
}

static void on_inode_change(uint64_t ino, const struct attr *attr)
{
	const uint64_t version = attr ? attr->version : GONE;
	struct holders *holders = find(ino);

	if (!holders || outlives(holders->version, version))
		return;
	table_remove(&replicated, &holders->by_ino);
	make_due(holders, version);
}

static void add_holder(struct holders *holders, uint32_t node)
{
	holders->everywhere |= node >= job.nr_nodes;
	for (uint32_t i = 0; i < holders->count; i++)
		if (holders->nodes[i] == node)
			return;
	if (holders->everywhere)
		return;
	holders->nodes = xrealloc(holders->nodes, (holders->count + 1) * sizeof(node));
	holders->nodes[holders->count++] = node;
}

static void take_announcement(const struct replica_id *id, uint32_t node)
{
	struct inode inode;
	const uint64_t version = inode_get(id->ino, &inode) ? GONE : inode.attr.version;
	const bool current = outlives(id->version, version);
	struct holders *holders = current ? find(id->ino) : NULL;

	if (!holders) {
		holders = xcalloc(1, sizeof(*holders));
		holders->by_ino.key = id->ino;
		if (current)
			table_insert(&replicated, &holders->by_ino, id->ino, 0);
		else
			make_due(holders, version);
	}
	if (current)
		holders->version = MAX(holders->version, id->version);
	add_holder(holders, node);
}

static int serve_ids(struct rpc *call)
{
	const struct copies_req *req = call->req;
	const struct replica_id *ids = call->in;
	struct copies_rep *rep = call->rep;

	if (req->kind == COPIES_HOLDERS) {
		if (call->out_cap < job.nr_nodes)
			return -EPROTO;
		call->out_len = job.nr_nodes;
		memset(call->out, 0, job.nr_nodes);
	}
	for (size_t i = 0; i < call->in_len / sizeof(*ids); i++) {
		if (req->kind == COPIES_ANNOUNCE)
			take_announcement(&ids[i], req->root);
		else if (req->kind == COPIES_WITHDRAW)
			replica_withdraw(ids[i].ino, ids[i].version);
		else if (req->kind == COPIES_HELD)
			rep->bytes += replica_held_bytes(&ids[i]);
		else if (find(ids[i].ino))
			choose(find(ids[i].ino), call->out);
	}
	return 0;
}

static int by_ino(const void *a, const void *b)
{
	uint64_t left = ((const struct replica_id *)a)->ino, right = ((const struct replica_id *)b)->ino;

	return (left > right) - (left < right);
}

/* Takes the next run of the errand's files that have one home, until there is none. */
static int tell_homes(void *arg, size_t unused)
{
	struct notice *rest = arg;
	uint8_t *chosen = rest->chosen ? xmalloc(job.nr_nodes) : NULL;

	(void)unused;
	while (rest->count) {
		const uint32_t home = ino_home(rest->ids->ino);
		struct rpc call = { .req = &rest->req, .in = rest->ids, .out = chosen };

		call.out_cap = chosen ? job.nr_nodes : 0;
		for (size_t i = 0; i < IDS_PER_CALL && rest->count && ino_home(rest->ids->ino) == home; i++) {
			call.in_len += sizeof(*rest->ids);
			rest->ids++;
			rest->count--;
		}
		if (!rpc_call(home, OP_COPIES, &call))
			for (size_t node = 0; chosen && node < call.out_len; node++)
				rest->chosen[node] |= chosen[node];
	}
	free(chosen);
	return 0;
}

static void ask_homes(struct notice notice)
{
	const size_t width = MIN(MIN(notice.count, job.nr_nodes), ASK_WIDTH);

	if (!width)
		return;
	qsort(notice.ids, notice.count, sizeof(*notice.ids), by_ino);
	fiber_each(width, width, tell_homes, &notice);
}

void replicas_announce(struct replica_id *ids, size_t count, uint32_t holder)
{
	ask_homes((struct notice){ .req = { .kind = COPIES_ANNOUNCE, .root = holder }, .ids = ids, .count = count });
}

void replicas_where(struct replica_id *ids, size_t count, uint64_t *bytes)
{
	for (size_t at = 0; at < count; at += IDS_PER_CALL) {
		struct notice notice = { .req.kind = COPIES_HOLDERS, .ids = ids + at, .bytes = bytes };

		notice.count = MIN(count - at, IDS_PER_CALL);
		notice.chosen = xcalloc(job.nr_nodes, 1);
		ask_homes(notice);
		notice.req.kind = COPIES_HELD;
		fiber_each(job.nr_nodes, ASK_WIDTH, tell_chosen, &notice);
		free(notice.chosen);
	}
}

static void announce_again(void *home)
{
	size_t count;
	struct replica_id *ids = replicas_list(*(uint32_t *)home, &count);

	replicas_announce(ids, count, job.self);
	free(ids);
	free(home);
}

/* A home that was restarted has forgotten our replicas, and one that was out of reach could not withdraw them. */
static void on_return(uint32_t node)
{
	if (replicas_bytes())
		fiber_spawn(announce_again, memcpy(xmalloc(sizeof(node)), &node, sizeof(node)));
}

static int serve(struct rpc *call)
{
	const struct copies_req *req = call->req;

	return req->kind < NR_COPIES_KINDS && handlers[req->kind] ? handlers[req->kind](call) : -EPROTO;
}

void copies_serve(enum copies_kind kind, rpc_handler *handler)
{
	handlers[kind] = handler;
}

void replica_holders_serve(void)
{
	static struct node_hooks hooks = { .returned = on_return, .restarted = on_return };

	nodes_watch(&hooks);
	for (enum copies_kind kind = COPIES_ANNOUNCE; kind <= COPIES_WITHDRAW; kind++)
		copies_serve(kind, serve_ids);
	rpc_serve(OP_COPIES, serve);
	rpc_serve(OP_COPIES_BULK, serve);
	inode_watcher = on_inode_change;
}
