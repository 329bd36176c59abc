/*
 * A round goes down a tree. A range of nodes is cut into a bounded number of groups; the first node of each is asked
 * itself, and also asked to broadcast the rest. If it cannot, whoever asked it asks them one by one, so a node may get
 * a command twice.
 */
#include "tools/stagefsd/broadcast.h"

#include <stdlib.h>

#include "fs/base/clock.h"
#include "fs/net/nodes.h"
#include "tools/stagefsd/node.h"

#define BROADCAST_WIDTH 256
#define HURRIED_NS (3 * NS_PER_S)

struct broadcast broadcast_begin(void)
{
	return (struct broadcast){ .nodes = xcalloc(job.nr_nodes, sizeof(struct broadcast_node)),
				   .errors = json_array() };
}

struct impatience {
	struct timer timer;
	uint32_t node;
};

static void give_up(struct timer *timer)
{
	node_give_up(container_of(timer, struct impatience, timer)->node);
}

void broadcast_one(struct broadcast *broadcast, uint32_t n, const char *name, json_t *args)
{
	struct broadcast_node *asked = &broadcast->nodes[n];
	struct impatience impatience = { .node = n };
	struct reason why;
	int err;

	json_decref(asked->reply);
	asked->reply = NULL;
	if (asked->lost)
		return;
	if (broadcast->hurried)
		timer_set(&impatience.timer, awake_ns() + HURRIED_NS, give_up);
	err = control_ask(n, name, args, &asked->reply, &why);
	timer_cancel(&impatience.timer);
	if (err == -EHOSTDOWN) {
		asked->lost = true;
		broadcast->nr_lost++;
	} else if (err) {
		char *line = xasprintf("node %u (%s): %s", n, job.nodes[n].host, why.text);

		json_array_append_new(broadcast->errors, json_bytes(line));
		free(line);
	}
}

struct round {
	struct broadcast *broadcast;
	const char *name;
	json_t *args;
	bool inward;
	uint32_t first, end;
	uint32_t nr_groups;
};

static int ask_node(void *arg, size_t i)
{
	const struct round *round = arg;

	broadcast_one(round->broadcast, round->first + (uint32_t)i, round->name, round->args);
	return 0;
}

static json_t *list_lost(const struct round *round)
{
	json_t *lost = json_array();

	for (uint32_t n = round->first; n < round->end; n++)
		if (round->broadcast->nodes[n].lost)
			json_array_append_new(lost, json_integer(n));
	return lost;
}

static void mark_lost(struct broadcast *broadcast, const json_t *lost)
{
	for (size_t i = 0; i < json_array_size(lost); i++) {
		uint64_t n = (uint64_t)json_integer_value(json_array_get(lost, i));

		if (n < job.nr_nodes && !broadcast->nodes[n].lost) {
			broadcast->nodes[n].lost = true;
			broadcast->nr_lost++;
		}
	}
}

static int delegate(const struct round *round, uint32_t deputy)
{
	json_t *reply = NULL, *args = json_pack("{s:s, s:O?, s:b, s:i, s:i, s:o}", "name", round->name, "args",
						round->args, "inward", round->inward, "first", (int)round->first, "end",
						(int)round->end, "lost", list_lost(round));
	int err;

	json_object_set_new(args, "hurried", json_boolean(round->broadcast->hurried));
	err = control_ask(deputy, "survey", args, &reply, NULL);
	for (uint32_t n = round->first; !err && n < round->end; n++) {
		json_t *said = json_array_get(json_object_get(reply, "replies"), n - round->first);

		json_decref(round->broadcast->nodes[n].reply);
		round->broadcast->nodes[n].reply = json_is_object(said) ? json_incref(said) : NULL;
	}
	mark_lost(round->broadcast, json_object_get(reply, "lost"));
	json_array_extend(round->broadcast->errors, json_object_get(reply, "errors"));
	json_decref(reply);
	json_decref(args);
	return err;
}

/* Each group makes two tasks: its first node, and the rest. */
static int ask_half_group(void *arg, size_t task)
{
	const struct round *round = arg;
	uint64_t count = round->end - round->first, group = task / 2;
	uint32_t deputy = round->first + (uint32_t)(group * count / round->nr_groups);
	struct round rest = *round;

	rest.first = deputy + 1;
	rest.end = round->first + (uint32_t)((group + 1) * count / round->nr_groups);
	if (task % 2 && rest.first < rest.end && (round->broadcast->nodes[deputy].lost || delegate(&rest, deputy) != 0))
		fiber_each(rest.end - rest.first, BROADCAST_WIDTH, ask_node, &rest);
	if (task % 2 == round->inward)
		broadcast_one(round->broadcast, deputy, round->name, round->args);
	return 0;
}

static void run_round(struct round *round)
{
	/* A site that forbids nodes to launch one another still lets their daemons talk. */
	round->nr_groups = tree_groups(round->end - round->first, MIN(options_fan_out(&node.options), JOB_FAN_OUT));
	fiber_each(2 * (size_t)round->nr_groups, BROADCAST_WIDTH, ask_half_group, round);
}

void broadcast_all(struct broadcast *broadcast, const char *name, json_t *args)
{
	run_round(&(struct round){ .broadcast = broadcast, .name = name, .args = args, .end = job.nr_nodes });
}

void broadcast_all_inward(struct broadcast *broadcast, const char *name, json_t *args)
{
	run_round(&(struct round){
		.broadcast = broadcast, .name = name, .args = args, .inward = true, .end = job.nr_nodes });
}

static int serve_broadcast(struct control_call *call, json_t *args, json_t *reply)
{
	int64_t first = json_get_int(args, "first"), end = json_get_int(args, "end");
	json_t *passed = json_object_get(args, "args"), *replies;
	struct broadcast broadcast;
	struct round round = { .broadcast = &broadcast,
			       .name = json_get_word(args, "name"),
			       .args = json_is_object(passed) ? passed : NULL,
			       .inward = json_get_bool(args, "inward"),
			       .first = (uint32_t)first,
			       .end = (uint32_t)end };

	(void)call;
	if (first < 0 || first >= end || end > job.nr_nodes)
		return -EINVAL;
	broadcast = broadcast_begin();
	broadcast.hurried = json_get_bool(args, "hurried");
	mark_lost(&broadcast, json_object_get(args, "lost"));
	run_round(&round);
	replies = json_array();
	for (uint32_t n = round.first; n < round.end; n++)
		json_array_append(replies, broadcast.nodes[n].reply ? broadcast.nodes[n].reply : json_null());
	json_object_set_new(reply, "replies", replies);
	json_object_set_new(reply, "lost", list_lost(&round));
	json_object_set(reply, "errors", broadcast.errors);
	broadcast_end(&broadcast);
	return 0;
}

void broadcast_init(void)
{
	control_serve("survey", serve_broadcast);
}

void broadcast_end(struct broadcast *broadcast)
{
	for (uint32_t n = 0; n < job.nr_nodes; n++)
		json_decref(broadcast->nodes[n].reply);
	free(broadcast->nodes);
	json_decref(broadcast->errors);
}
