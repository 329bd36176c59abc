#include "staging/copy/message.h"

#include <string.h>

#include "fs/cluster/job.h"

static rpc_handler *handlers[RPC_MAX_OPS];

void staging_define_ops(void)
{
	static const struct rpc_op ops[] = { TRANSFER_OPS(RPC_OP_ROW) };

	rpc_define(ops, ARRAY_SIZE(ops));
}

void staging_serve(uint32_t op, rpc_handler *handler)
{
	handlers[op] = handler;
	rpc_serve(op, handler);
}

int staging_call(uint32_t node, uint32_t op, struct rpc *call)
{
	int result;

	call->from = job.self;
	call->out_len = 0;
	if (node == job.self)
		return handlers[op](call);
	result = rpc_call(node, op, call);
	return result == -EIO ? -EHOSTDOWN : result;
}

int staging_answer(struct rpc *call, const void *data, size_t len)
{
	if (len > call->out_cap - call->out_len)
		return -EMSGSIZE;
	if (len)
		memcpy((char *)call->out + call->out_len, data, len);
	call->out_len += len;
	return 0;
}
