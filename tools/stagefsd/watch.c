/*
 * "watch": replies with the nodes that are "lost", as soon as they are others than those "known"; or without "known",
 * after one look. Nodes learn of a loss only by calling, so for as long as someone watches, all are asked again and
 * again. With "patience_ns", a node is lost after so long a silence, if that is less than usual.
 */
#include <stdlib.h>

#include "fs/base/clock.h"
#include "fs/cluster/job.h"
#include "fs/control/server.h"
#include "fs/net/nodes.h"
#include "tools/stagefsd/fence.h"
#include "tools/stagefsd/node.h"

#define PAUSE_NS MIN(job.timeout_ns / 10, NS_PER_S)
/* For each so many nodes the pause is longer by as much again, up to the timeout. */
#define NODES_PER_PAUSE 256
/* How long a node that another has lost gets to answer. */
#define LAST_CHANCE_NS (NS_PER_S / 2)
/* For a node that has lost its partner to tell its witnesses, and then to answer. */
#define FALL_BEHIND_NS NS_PER_S

struct last_chance {
	struct timer timer;
	uint32_t node;
	int64_t patience_ns;
};

static struct waitq changed;

static void give_up(struct timer *timer)
{
	node_give_up(container_of(timer, struct last_chance, timer)->node);
}

static void await_answer(void *arg)
{
	struct last_chance *chance = arg;

	timer_set(&chance->timer, awake_ns() + chance->patience_ns, give_up);
	fence_node_answers(chance->node);
	timer_cancel(&chance->timer);
	free(chance);
}

static void give_last_chance(uint64_t n, int64_t patience_ns)
{
	struct last_chance *chance;

	if (n >= job.nr_nodes || node_is_lost((uint32_t)n))
		return;
	chance = xcalloc(1, sizeof(*chance));
	chance->node = (uint32_t)n;
	chance->patience_ns = patience_ns;
	fiber_spawn(await_answer, chance);
}

static int64_t patience_of(const json_t *args)
{
	const int64_t patience_ns = json_get_int(args, "patience_ns");

	return patience_ns > 0 && patience_ns < job.timeout_ns ? patience_ns : 0;
}

/* A node that waits for its partner answers nothing (fs/net/gate.h), and would be taken for lost too. */
void watch_partner(const json_t *args)
{
	if (job_is_mirrored() && patience_of(args))
		give_last_chance(partner_of(job.self, job.nr_nodes), patience_of(args));
}

struct control_group watch_group_begin(const json_t *args)
{
	struct control_group group = control_group_begin();

	watch_partner(args);
	if (patience_of(args))
		group.net.patience_ms =
			(uint32_t)((patience_of(args) + (job_is_mirrored() ? FALL_BEHIND_NS : 0)) / NS_PER_MS);
	return group;
}

/* Else each node would wait out a timeout of its own when the saving begins. */
static int serve_here(struct control_call *call, json_t *args, json_t *reply)
{
	const json_t *number;
	size_t i;

	(void)call;
	watch_partner(args);
	json_array_foreach(json_object_get(args, "lost"), i, number)
		give_last_chance((uint64_t)json_integer_value(number), LAST_CHANCE_NS);
	return node.stopping && !node.leaves_others ? json_object_set_new(reply, "stopping", json_true()) : 0;
}

/* Tells all nodes of those in `lost`, which it takes over. Returns those that did not answer. */
static json_t *call_roll(json_t *lost, int64_t patience_ns, bool *stopping)
{
	json_t *args = json_pack("{s:o, s:I}", "lost", lost, "patience_ns", (json_int_t)patience_ns);
	struct control_group group = watch_group_begin(args);
	json_t *missing = json_array();

	control_ask_all(&group, "watch-here", args);
	for (uint32_t n = 0; n < job.nr_nodes; n++) {
		if (group.net.nodes[n].lost || table_has_stand_in(n))
			json_array_append_new(missing, json_integer(n));
		*stopping |= json_get_bool(group.replies[n], "stopping");
	}
	control_group_end(&group);
	json_decref(args);
	return missing;
}

static int serve_watch(struct control_call *call, json_t *args, json_t *reply)
{
	const int64_t pause_ns = MIN(PAUSE_NS * (1 + job.nr_nodes / NODES_PER_PAUSE), job.timeout_ns);
	const json_t *known = json_object_get(args, "known");
	bool stopping = false;

	if (!control_is_local(call))
		return -EPERM;
	do {
		json_t *lost = call_roll(json_array(), patience_of(args), &stopping);

		/* The second call also shows whether only a connection had broken. */
		if (json_array_size(lost) && !json_equal(lost, known))
			lost = call_roll(lost, patience_of(args), &stopping);
		json_object_set_new(reply, "lost", lost);
		if (stopping)
			return control_fail(call, -ESHUTDOWN, "the job is stopping");
		if (!json_equal(lost, known))
			return 0;
	} while (control_wait(call, &changed, monotonic_ns() + pause_ns) != -EPIPE);
	return -EPIPE;
}

static void on_change(uint32_t n)
{
	(void)n;
	waitq_wake_all(&changed);
}

void watch_init(void)
{
	static struct node_hooks hooks = { .lost = on_change, .returned = on_change };

	nodes_watch(&hooks);
	control_serve("watch", serve_watch);
	control_serve("watch-here", serve_here);
}
