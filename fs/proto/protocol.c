#include "fs/proto/protocol.h"

#define HOME_OP_ROW(number, name, req, rep, flags) RPC_OP_ROW(number, name, req, rep, (flags) | RPC_HOME)

void protocol_define(void)
{
	static const struct rpc_op ops[] = { META_OPS(HOME_OP_ROW) OTHER_OPS(RPC_OP_ROW) };

	rpc_define(ops, ARRAY_SIZE(ops));
}

int home_call(uint64_t ino, uint32_t op, struct rpc *call)
{
	return rpc_call(ino_node(ino), op, call);
}

int home_ask(uint64_t ino, uint32_t op, const void *req, void *rep)
{
	return rpc_ask(ino_node(ino), op, req, rep);
}

int volume_ask(uint32_t volume, struct object_req req, struct object_rep *rep)
{
	req.disk = (uint16_t)volume_disk(volume);
	return rpc_ask(volume_node(volume), OP_OBJECT, &req, rep);
}
