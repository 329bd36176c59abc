#include "fs/proto/shards.h"

#include "fs/proto/names.h"
#include "fs/proto/reclaim.h"

int shards_gather(struct rpc *call)
{
	struct list_req req = *(const struct list_req *)call->req;
	struct list_rep *whole = call->rep;
	int count = 0;

	call->out_len = 0;
	/* What nobody has asked for yet is worth one call. */
	while (req.cookie < INT64_MAX && req.most && !(count && req.is_ahead)) {
		const uint32_t node = shard_of(req.cookie + 1, job.nr_nodes);
		struct list_rep rep;
		struct rpc part = { .req = &req, .rep = &rep, .out = (char *)call->out + call->out_len };
		int more;

		part.out_cap = call->out_cap - call->out_len;
		more = rpc_call(node, OP_SHARD_LIST, &part);
		if (more < 0 || (uint32_t)more > req.most)
			return count ? count : more < 0 ? more : -EPROTO;
		count += more;
		req.most -= (uint32_t)more;
		call->out_len += part.out_len;
		if (!rep.ends)
			break;
		req.cookie = shard_first(node + 1, job.nr_nodes) - 1;
	}
	whole->ends = req.cookie >= INT64_MAX;
	return count;
}

int shards_list(struct rpc *call)
{
	const struct list_req *req = call->req;
	struct list_rep *rep = call->rep;
	int count = 0;

	*rep = (struct list_rep){ .is_split =
					  (req->is_ahead || req->cookie >= FIRST_COOKIE) && dir_is_split(req->dir) };
	if (!rep->is_split)
		count = reclaim_call(ino_node(req->dir), OP_LIST, call);
	if (count || !rep->is_split)
		return count;
	dir_learn_split(req->dir, true);
	count = shards_gather(call);
	/* A shard that is gone: the directory has been removed, as a rule. */
	return count == -EREMOTE ? (dir_ask_split(req->dir) || dir_is_split(req->dir) ? -EIO : -ENOENT) : count;
}
