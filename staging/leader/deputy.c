/*
 * Who leads. Node 0 does while it answers; else the first of a few deputies, spread over the job since neighbours tend
 * to fail together. After a node's return there can be transfers at two leaders, which then take turns.
 */
#include <stdlib.h>
#include <string.h>

#include "fs/net/nodes.h"
#include "staging/leader/transfer.h"

#define MOST_DEPUTIES 16
#define RETRY_NS (100 * NS_PER_MS)
#define NODES_AT_ONCE 1024

/* What a node answers to MSG_TURN. */
enum {
	TURN_TAKEN = 1 << 0,
	TURN_HAS_DEBTS = 1 << 1,
};

/* Of this node's transfers: those that have the turn, or are asking for it. */
static size_t nr_claims;

size_t deputies_list(uint32_t also, uint32_t nodes[MOST_LEADERS])
{
	const size_t count = MIN(job.nr_nodes, MOST_DEPUTIES);
	bool listed = false;

	_Static_assert(MOST_DEPUTIES < MOST_LEADERS, "there is room for one more");
	for (size_t i = 0; i < count; i++) {
		nodes[i] = (uint32_t)(i * job.nr_nodes / count);
		listed |= nodes[i] == also;
	}
	nodes[count] = also;
	return count + !listed;
}

uint32_t leader_choose(void)
{
	uint32_t nodes[MOST_LEADERS];
	const size_t count = deputies_list(job.self, nodes);

	for (size_t i = 0; i < count && nodes[i] != job.self; i++) {
		if (node_answers(nodes[i]))
			return nodes[i];
		/* So that their timeouts run side by side. */
		for (size_t j = i + 1; j < count; j++)
			node_suspect(nodes[j]);
	}
	return job.self;
}

static int serve_turn(struct message *message)
{
	(void)message;
	return (nr_claims ? TURN_TAKEN : 0) | (owed_any() ? TURN_HAS_DEBTS : 0);
}

struct poll {
	uint32_t nodes[MOST_LEADERS];
	int answers[MOST_LEADERS];
};

static int ask_for_turn(void *arg, size_t i)
{
	struct poll *poll = arg;
	const int answer =
		poll->nodes[i] == job.self ? 0 : message_send(poll->nodes[i], &(struct message){ .kind = MSG_TURN });

	poll->answers[i] = MAX(answer, 0);
	return poll->answers[i] & TURN_TAKEN ? -EBUSY : 0;
}

void turn_take(struct transfer *transfer)
{
	struct poll poll = { 0 };
	const size_t count = deputies_list(transfer->options.origin, poll.nodes);

	/* Two that ask at once both step back, for different times. */
	for (nr_claims++; !transfer->stop && fiber_each(count, count, ask_for_turn, &poll); nr_claims++) {
		nr_claims--;
		waitq_wait(&transfer->changed, monotonic_ns() + RETRY_NS + realtime_ns() % 97 * NS_PER_MS);
	}
	transfer->nr_debtors = 0;
	for (size_t i = 0; i < count; i++)
		if (poll.answers[i] & TURN_HAS_DEBTS)
			transfer->debtors[transfer->nr_debtors++] = poll.nodes[i];
}

void turn_give(void)
{
	nr_claims--;
}

static int call_node(void *members, size_t node)
{
	((struct member *)members)[node].lost = message_send(node, &(struct message){ .kind = MSG_ROLL }) != 0;
	return 0;
}

static int serve_lost(struct message *message)
{
	uint32_t node;

	for (size_t at = 0; at + sizeof(node) <= message->len; at += sizeof(node)) {
		memcpy(&node, (const char *)message->body + at, sizeof(node));
		node_suspect(node);
	}
	return 0;
}

static int tell_of_lost(void *news, size_t node)
{
	struct message message = *(const struct message *)news;

	message_send(node, &message);
	return 0;
}

json_t *roll_call(struct transfer *transfer)
{
	json_t *lost = json_array();
	uint32_t *nodes = xcalloc(job.nr_nodes, sizeof(*nodes));
	struct message news = { .kind = MSG_LOST, .body = nodes };
	bool needed = json_get_bool(transfer->spec, "again") || transfer->options.dry_run;

	for (uint32_t node = 0; node < job.nr_nodes; node++)
		needed |= node_is_lost(node);
	if (needed)
		fiber_each(job.nr_nodes, NODES_AT_ONCE, call_node, transfer->members);
	for (uint32_t node = 0; needed && node < job.nr_nodes; node++) {
		if (transfer->members[node].lost) {
			nodes[json_array_size(lost)] = node;
			json_array_append_new(lost, json_integer(node));
		}
	}
	/* Else each node would begin its own timeout only when the walk got to it, one after another. */
	news.len = json_array_size(lost) * sizeof(*nodes);
	if (news.len)
		fiber_each(job.nr_nodes, NODES_AT_ONCE, tell_of_lost, &news);
	free(nodes);
	return lost;
}

void deputy_init(void)
{
	message_serve(MSG_LOST, serve_lost);
	message_serve(MSG_TURN, serve_turn);
}
