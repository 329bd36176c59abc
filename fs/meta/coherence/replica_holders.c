#include "fs/meta/coherence/replica_holders.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/table.h"
#include "fs/cluster/job.h"
#include "fs/loop/loop.h"
#include "fs/net/nodes.h"
#include "fs/proto/protocol.h"

/* Withdrawals wait this long for company, so that removing a tree costs few messages. */
#define GATHER_NS (20 * NS_PER_MS)

struct holders {
	struct table_link by_ino;
	struct list due_link;
	uint64_t version; /* 0 while there are only drafts. Once due: the version that ended the replicas */
	bool everywhere;
	uint32_t count, *nodes;
};

struct withdrawal {
	struct replica_id ids[REPLICA_IDS_PER_CALL];
	size_t count;
	uint8_t chosen[];
};

static struct {
	struct table by_ino;
	struct list due;
	struct timer gathering;
} all;

static struct holders *find(uint64_t ino)
{
	return table_find(&all.by_ino, ino, 0, struct holders, by_ino);
}

static void choose(const struct holders *holders, uint8_t *chosen)
{
	if (holders->everywhere)
		memset(chosen, 1, job.nr_nodes);
	for (uint32_t i = 0; i < holders->count; i++)
		chosen[holders->nodes[i]] = 1;
}

static void withdraw(void *arg)
{
	struct withdrawal *withdrawal = arg;

	replicas_withdraw(withdrawal->ids, withdrawal->count, withdrawal->chosen);
	free(withdrawal);
}

static void on_gathered(struct timer *timer)
{
	struct withdrawal *withdrawal = NULL;

	(void)timer;
	list_for_each(holders, &all.due, struct holders, due_link) {
		if (!withdrawal || withdrawal->count == REPLICA_IDS_PER_CALL) {
			withdrawal = xcalloc(1, sizeof(*withdrawal) + job.nr_nodes);
			fiber_spawn(withdraw, withdrawal);
		}
		withdrawal->ids[withdrawal->count++] = (struct replica_id){ holders->by_ino.key, holders->version, 0 };
		choose(holders, withdrawal->chosen);
		list_remove(&holders->due_link);
		free(holders->nodes);
		free(holders);
	}
}

static void make_due(struct holders *holders, uint64_t version)
{
	holders->version = version;
	list_append(&all.due, &holders->due_link);
	if (!timer_is_set(&all.gathering))
		timer_set(&all.gathering, monotonic_ns() + GATHER_NS, on_gathered);
}

static bool outlives(uint64_t replicas_version, uint64_t version)
{
	return replicas_version ? replicas_version == version : version != VERSION_GONE;
}

void replica_holders_note(uint64_t ino, uint64_t version)
{
	struct holders *holders = find(ino);

	if (!holders || outlives(holders->version, version))
		return;
	table_remove(&all.by_ino, &holders->by_ino);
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

void replica_holders_add(const struct replica_id *id, uint64_t version, uint32_t node)
{
	const bool current = outlives(id->version, version);
	struct holders *holders = current ? find(id->ino) : NULL;

	if (!holders) {
		holders = xcalloc(1, sizeof(*holders));
		holders->by_ino.key = id->ino;
		if (current)
			table_insert(&all.by_ino, &holders->by_ino, id->ino, 0);
		else
			make_due(holders, version);
	}
	if (current)
		holders->version = MAX(holders->version, id->version);
	add_holder(holders, node);
}

static int serve_holders(struct rpc *call)
{
	const struct replica_id *ids = call->in;

	if (call->out_cap < job.nr_nodes)
		return -EPROTO;
	call->out_len = job.nr_nodes;
	memset(call->out, 0, job.nr_nodes);
	for (size_t i = 0; i < call->in_len / sizeof(*ids); i++)
		if (find(ids[i].ino))
			choose(find(ids[i].ino), call->out);
	return 0;
}

void replica_holders_serve(void)
{
	rpc_serve(OP_REPLICAS_HOLDERS, serve_holders);
}
