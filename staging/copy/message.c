/* Staging's messages, carried as the payload of OP_STAGING and OP_STAGING_BULK. Handlers check their own bodies. */
#include "staging/copy/message.h"

#include <stdlib.h>
#include <string.h>

#include "fs/cluster/job.h"
#include "fs/net/rpc.h"
#include "fs/proto/protocol.h"

struct head {
	uint32_t kind, unused;
	uint64_t transfer, args[4];
};

static message_handler *handlers[NR_MESSAGE_KINDS];

static int serve(struct rpc *call)
{
	struct message message = { .from = call->from, .out = call->out, .out_cap = call->out_cap };
	struct head head;
	int result;

	if (call->in_len < sizeof(head))
		return -EPROTO;
	memcpy(&head, call->in, sizeof(head));
	if (head.kind >= NR_MESSAGE_KINDS || !handlers[head.kind])
		return -EPROTO;
	message.kind = head.kind;
	message.transfer = head.transfer;
	memcpy(message.args, head.args, sizeof(head.args));
	message.body = (const char *)call->in + sizeof(head);
	message.len = call->in_len - sizeof(head);
	result = handlers[head.kind](&message);
	call->out_len = message.out_len;
	return result;
}

void message_serve(enum message_kind kind, message_handler *handler)
{
	static bool listening;

	handlers[kind] = handler;
	if (listening)
		return;
	listening = true;
	rpc_serve(OP_STAGING, serve);
	rpc_serve(OP_STAGING_BULK, serve);
}

int message_send(uint32_t node, struct message *message)
{
	static const struct nothing nothing;
	struct head head = { .kind = message->kind, .transfer = message->transfer };
	struct rpc call = { .req = &nothing, .out = message->out, .out_cap = message->out_cap };
	char *payload;
	int result;

	message->out_len = 0;
	message->from = job.self;
	if (node == job.self)
		return handlers[message->kind](message);
	memcpy(head.args, message->args, sizeof(head.args));
	call.in_len = sizeof(head) + message->len;
	call.in = payload = xmalloc(call.in_len);
	memcpy(payload, &head, sizeof(head));
	if (message->len)
		memcpy(payload + sizeof(head), message->body, message->len);
	result = rpc_call(node, message->kind == MSG_GUEST ? OP_STAGING_BULK : OP_STAGING, &call);
	message->out_len = call.out_len;
	free(payload);
	/* Handlers keep the errors of files out of their own result, so this one is the network's. */
	return result == -EIO ? -EHOSTDOWN : result;
}

int message_answer(struct message *message, const void *data, size_t len)
{
	if (len > message->out_cap - message->out_len)
		return -EMSGSIZE;
	if (len)
		memcpy((char *)message->out + message->out_len, data, len);
	message->out_len += len;
	return 0;
}
