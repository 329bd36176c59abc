#include "fs/client/named.h"

#include <string.h>

#include "fs/client/cache.h"
#include "fs/net/broadcast.h"
#include "fs/proto/names.h"
#include "fs/proto/protocol.h"

static bool ask_all(const struct rpc *call)
{
	struct broadcast broadcast = broadcast_begin();
	uint32_t node = 0;

	broadcast_call(&broadcast, &(struct broadcast_call){ .op = OP_FIND_NAMED,
							     .req = call->req,
							     .in = call->in,
							     .in_len = call->in_len,
							     .end = job.nr_nodes });
	while (node < job.nr_nodes && !broadcast.nodes[node].reply)
		node++;
	if (node < job.nr_nodes)
		memcpy(call->rep, broadcast.nodes[node].reply, sizeof(struct lookup_rep));
	broadcast_end(&broadcast);
	return node < job.nr_nodes;
}

/* No lease is given, so each path through the name asks again: of the node that had it last time. */
int find_named(uint64_t dir, const char *name, struct lookup_rep *entry)
{
	const struct ino_req req = { dir };
	const struct cache_stamp stamp = cache_stamp();
	struct rpc call = { .req = &req, .rep = entry, .in = name, .in_len = strlen(name) };

	if (!dir_is_split(dir) || !node_is_lost(entry_node(dir, entry_hash(name))))
		return -EIO;
	if ((!cache_guess_name(dir, name, entry) || home_call(entry->ino, OP_FIND_NAMED, &call)) && !ask_all(&call))
		return -EIO;
	cache_put_name(dir, name, entry, stamp);
	return 0;
}
