/* What this node and the homes tell each other of its replicas: see fs/proto/replicas.h. */
#include <stdlib.h>
#include <string.h>

#include "fs/proto/protocol.h"
#include "fs/storage/disk.h"
#include "fs/storage/replica.h"

static void withdraw(uint64_t ino, uint64_t version)
{
	struct replica *replica = replica_find(ino);

	if (replica && replica->id.version < version)
		replica_discard(replica);
}

static uint64_t held_bytes(const struct replica_id *id)
{
	const struct replica *replica = id->version ? replica_find_exactly(id) : NULL;
	uint64_t bytes = 0;

	for (size_t i = 0; replica && i < replica->count; i++)
		bytes += replica->chunks[i].bytes;
	return bytes;
}

static int serve_withdraw(struct rpc *call)
{
	const struct replica_id *ids = call->in;

	for (size_t i = 0; i < call->in_len / sizeof(*ids); i++)
		withdraw(ids[i].ino, ids[i].version);
	return 0;
}

static int serve_held(struct rpc *call)
{
	const struct replica_id *ids = call->in;
	struct number_rep *bytes = call->rep;

	for (size_t i = 0; i < call->in_len / sizeof(*ids); i++)
		bytes->value += held_bytes(&ids[i]);
	return 0;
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

void replicas_serve(void)
{
	static struct node_hooks hooks = { .returned = on_return, .restarted = on_return };

	nodes_watch(&hooks);
	rpc_serve(OP_REPLICAS_WITHDRAW, serve_withdraw);
	rpc_serve(OP_REPLICAS_HELD, serve_held);
}
