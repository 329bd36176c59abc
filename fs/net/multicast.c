#include "fs/net/multicast.h"

#include <string.h>

#include "fs/base/clock.h"
#include "fs/cluster/job.h"
#include "fs/cluster/tree.h"
#include "fs/loop/loop.h"
#include "fs/net/broadcast.h"

#define CALLS_AT_ONCE 256
/* How long a node that a relay has lost gets to answer. */
#define LAST_CHANCE_NS MIN(job.timeout_ns / 8, NS_PER_S / 2)

struct multicast {
	const uint32_t *nodes;
	uint32_t op;
	const void *req;
	int *results;
	char *reps;
	struct broadcast tree; /* zeroed if the nodes are few */
};

struct last_chance {
	struct timer timer;
	uint32_t node;
};

static void give_up(struct timer *timer)
{
	node_give_up(container_of(timer, struct last_chance, timer)->node);
}

/* A relay may have lost a node that this one can reach. If not, that node has had its timeout already. */
static bool answers_after_all(uint32_t node)
{
	struct last_chance chance = { .node = node };
	bool answers;

	if (node_is_lost(node))
		return false;
	timer_set(&chance.timer, awake_ns() + LAST_CHANCE_NS, give_up);
	answers = node_answers(node);
	timer_cancel(&chance.timer);
	return answers;
}

/* Takes the node's answer from the tree, or else asks it. */
static int finish(void *arg, size_t i)
{
	const struct multicast *multicast = arg;
	const uint32_t node = multicast->nodes[i];
	const struct broadcast_node *answer =
		multicast->tree.nodes && node < job.nr_nodes ? &multicast->tree.nodes[node] : NULL;
	const size_t rep_len = rpc_find_op(multicast->op)->rep_len;
	void *rep = multicast->reps ? multicast->reps + i * rep_len : NULL;

	if (!answer || (answer->lost && answers_after_all(node))) {
		multicast->results[i] = rpc_ask(node, multicast->op, multicast->req, rep);
	} else {
		multicast->results[i] = answer->result;
		if (rep && answer->result >= 0)
			memcpy(rep, answer->reply, rep_len);
	}
	return MIN(multicast->results[i], 0);
}

/* Returns how many of the nodes have not answered. */
static size_t ask_along_tree(struct multicast *multicast, size_t count)
{
	struct broadcast *tree = &multicast->tree;
	size_t nr_unanswered = 0;

	*tree = broadcast_begin();
	for (uint32_t node = 0; node < job.nr_nodes; node++)
		tree->nodes[node].lost = true;
	for (size_t i = 0; i < count; i++)
		if (multicast->nodes[i] < job.nr_nodes)
			tree->nodes[multicast->nodes[i]].lost = false;
	broadcast_call(tree,
		       &(struct broadcast_call){ .op = multicast->op, .req = multicast->req, .end = job.nr_nodes });
	for (size_t i = 0; i < count; i++)
		nr_unanswered += multicast->nodes[i] >= job.nr_nodes || tree->nodes[multicast->nodes[i]].lost;
	return nr_unanswered;
}

int multicast_ask(const uint32_t *nodes, size_t count, uint32_t op, const void *req, int *results, void *reps)
{
	struct multicast multicast = { .nodes = nodes, .op = op, .req = req, .results = results, .reps = reps };
	const size_t nr_to_ask = count > wide_tree_fan_out() ? ask_along_tree(&multicast, count) : count;
	const int err = fiber_each(count, MIN(nr_to_ask, CALLS_AT_ONCE), finish, &multicast);

	if (multicast.tree.nodes)
		broadcast_end(&multicast.tree);
	return err;
}
