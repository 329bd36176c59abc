#include "fs/proto/reclaim.h"

#include "fs/net/funnel.h"
#include "fs/proto/backing.h"

void reclaim_removed_here(void)
{
	rpc_ask(job.self, OP_DRAIN, NULL, NULL);
	rpc_ask(job.self, OP_PURGE, NULL, NULL);
}

int reclaim_ask_space(const struct space_req *req, struct space *space)
{
	uint32_t node = ino_node(ROOT_INO);
	int err;

	while (node_is_lost(node))
		node++;
	err = funnel_call(node, OP_JOB_SPACE, &(struct rpc){ .req = req, .rep = space });
	return err == -EIO && node != job.self ? rpc_ask(job.self, OP_JOB_SPACE, req, space) : err;
}

void reclaim_removed_everywhere(void)
{
	reclaim_ask_space(NULL, NULL);
}

int reclaim_ask(uint32_t node, uint32_t disk, uint64_t bytes, bool may_wait)
{
	const struct room_req req = { bytes, disk, may_wait };

	return backing_hooks ? rpc_ask(node, OP_MAKE_ROOM, &req, NULL) : -ENOSPC;
}

int reclaim_ask_others(uint32_t except, uint64_t bytes)
{
	for (uint32_t turn = 0; backing_hooks && turn < 2 * job.nr_nodes; turn++) {
		uint32_t node = (except + turn) % job.nr_nodes;
		int result = node == except ? -ENOSPC : reclaim_ask(node, NO_VOLUME, bytes, turn >= job.nr_nodes);

		if (result >= 0)
			return result;
	}
	return -ENOSPC;
}

bool reclaim_retry(uint32_t node, int result, int *seen)
{
	if (result != -ENOSPC || !backing_hooks)
		return false;
	result = rpc_ask(node, OP_NAMES_ROOM, NULL, NULL);
	if (result < 0 || result == *seen)
		return false;
	*seen = result;
	return true;
}

int reclaim_call(uint32_t node, uint32_t op, struct rpc *call)
{
	int result, seen = 0;

	do
		result = rpc_call(node, op, call);
	while (reclaim_retry(node, result, &seen));
	return result;
}
