/* Sends commands to other nodes: to one, or to all along a tree. */
#include <stdlib.h>
#include <string.h>

#include "fs/cluster/job.h"
#include "fs/control/lines.h"
#include "fs/control/names.h"
#include "fs/control/server.h"
#include "fs/net/funnel.h"

/* The caller frees it. */
static char *encode_request(const char *name, json_t *args)
{
	json_t *request = json_pack("{s:i, s:s, s:o}", "version", CONTROL_VERSION, "command", name, "args",
				    args ? json_incref(args) : json_object());
	char *text = line_encode("", request);

	json_decref(request);
	return text;
}

/* Turns the result and the payload of OP_CONTROL into what control_ask() gives. */
static int decode_answer(uint32_t node, int result, const char *text, size_t len, json_t **reply, struct reason *why)
{
	json_t *answer = result < 0 ? NULL : json_read(text, len);
	int err;

	if (result == -EMSGSIZE)
		return reason_set(why, result, "cannot ask node %u: %s", node, strerror(-result));
	if (!answer)
		return reason_set(why, -EHOSTDOWN, "node %u (%s) does not answer", node, job.nodes[node].host);
	err = answer_unpack(answer, reply, why);
	json_decref(answer);
	return err;
}

static int ask(int (*make_call)(uint32_t node, uint32_t op, struct rpc *call), uint32_t node, const char *name,
	       json_t *args, json_t **reply, struct reason *why)
{
	struct rpc rpc = { .req = &(struct nothing){ 0 }, .out_cap = RPC_MAX_PAYLOAD };
	struct reason unused;
	char *text;
	int err;

	why = why ? why : &unused;
	if (node >= job.nr_nodes)
		return reason_set(why, -EINVAL, "cannot ask node %u: %s", node, strerror(EINVAL));
	rpc.in = text = encode_request(name, args);
	rpc.in_len = strlen(text);
	/* Only the pages that the reply fills take memory. */
	rpc.out = xmalloc(rpc.out_cap);
	err = make_call(node, OP_CONTROL, &rpc);
	err = decode_answer(node, err, rpc.out, rpc.out_len, reply, why);
	free(rpc.out);
	free(text);
	return err;
}

int control_ask(uint32_t node, const char *name, json_t *args, json_t **reply, struct reason *why)
{
	return ask(rpc_call, node, name, args, reply, why);
}

int control_ask_as_all_do(uint32_t node, const char *name, json_t **reply, struct reason *why)
{
	return ask(funnel_call, node, name, NULL, reply, why);
}

static void take_answer(struct control_group *group, uint32_t n)
{
	struct broadcast_node *node = &group->net.nodes[n];
	const size_t skip = node->reply ? sizeof(struct nothing) : 0;
	const char *text = node->reply ? (const char *)node->reply + skip : "";
	struct reason why;
	int err;

	json_decref(group->replies[n]);
	group->replies[n] = NULL;
	err = decode_answer(n, node->result, text, node->reply_len - skip, &group->replies[n], &why);
	free(node->reply);
	node->reply = NULL;
	if (err == -EHOSTDOWN) {
		node->lost = true;
	} else if (err) {
		char *line = xasprintf("node %u (%s): %s", n, job.nodes[n].host, why.text);

		json_array_append_new(group->errors, json_bytes(line));
		free(line);
	}
}

/* `call` has only its nodes and their order. */
static void ask_nodes(struct control_group *group, struct broadcast_call call, const char *name, json_t *args)
{
	char *text = encode_request(name, args);

	call.op = OP_CONTROL;
	call.req = &(struct nothing){ 0 };
	call.in = text;
	call.in_len = strlen(text);
	call.out_cap = RPC_MAX_PAYLOAD;
	broadcast_call(&group->net, &call);
	free(text);
	for (uint32_t n = call.first; n < call.end; n++)
		take_answer(group, n);
	group->nr_lost = 0;
	for (uint32_t n = 0; n < job.nr_nodes; n++)
		group->nr_lost += group->net.nodes[n].lost;
}

void control_ask_one(struct control_group *group, uint32_t node, const char *name, json_t *args)
{
	ask_nodes(group, (struct broadcast_call){ .first = node, .end = node + 1 }, name, args);
}

void control_ask_range(struct control_group *group, uint32_t first, uint32_t end, const char *name, json_t *args)
{
	ask_nodes(group, (struct broadcast_call){ .first = first, .end = end }, name, args);
}

void control_ask_all(struct control_group *group, const char *name, json_t *args)
{
	ask_nodes(group, (struct broadcast_call){ .end = job.nr_nodes }, name, args);
}

void control_ask_leaves_first(struct control_group *group, const char *name, json_t *args)
{
	ask_nodes(group, (struct broadcast_call){ .end = job.nr_nodes, .leaves_first = true }, name, args);
}

struct control_group control_group_begin(void)
{
	return (struct control_group){
		.net = broadcast_begin(),
		.replies = xcalloc(job.nr_nodes, sizeof(json_t *)),
		.errors = json_array(),
	};
}

void control_group_end(struct control_group *group)
{
	for (uint32_t n = 0; n < job.nr_nodes; n++)
		json_decref(group->replies[n]);
	free(group->replies);
	json_decref(group->errors);
	broadcast_end(&group->net);
}
