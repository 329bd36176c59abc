#include "tools/stagefsd/fence.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/crash.h"
#include "fs/base/log.h"
#include "fs/control/server.h"
#include "fs/net/nodes.h"
#include "tools/stagefsd/node.h"

static json_t *lineage;
static bool is_recorded = true;

json_t *fence_lineage(void)
{
	if (!lineage)
		lineage = json_object();
	return lineage;
}

static int record(void *arg)
{
	json_t *snapshot;
	int err;

	(void)arg;
	if (is_recorded || !node.store_is_open || job.stands_in)
		return 0;
	is_recorded = true;
	snapshot = json_deep_copy(lineage);
	blocking_begin(BLOCKING_LONG);
	err = lineage_record(job.store_path, snapshot);
	blocking_end();
	json_decref(snapshot);
	if (err) {
		log_error("cannot note in the store %s which nodes were given up: %s", job.store_path, strerror(-err));
		is_recorded = false;
	}
	return err;
}

int fence_learn(const json_t *news)
{
	static struct group_commit recording;

	if (!job_is_mirrored())
		return 0;
	if (lineage_merge(fence_lineage(), news)) {
		is_recorded = false;
		for (uint32_t n = 0; n < job.nr_nodes; n++)
			node_fence(n, lineage_get(lineage, n).daemon);
	}
	return group_commit_join(&recording, record, NULL);
}

void fence_start(const json_t *first)
{
	for (uint32_t n = 0; n < job.nr_nodes; n++)
		job.nodes[n].epoch = lineage_get(first, n).daemon;
	fence_learn(first);
}

int fence_raise(uint32_t number, struct least_epochs least)
{
	json_t *news = json_object();
	int err;

	lineage_raise(news, number, least);
	err = fence_learn(news);
	json_decref(news);
	return err;
}

/* A node whose disk is full refuses the daemon all the same. */
static int serve_fence(struct control_call *call, json_t *args, json_t *reply)
{
	(void)call, (void)reply;
	fence_learn(json_object_get(args, "lineage"));
	return 0;
}

bool fence_node_answers(uint32_t number)
{
	/* The first may only find that an old connection has ended. */
	for (int tries = 0; tries < 2; tries++)
		if (!rpc_ask(number, OP_PING, NULL, NULL))
			return true;
	return false;
}

bool fence_out(uint32_t number)
{
	struct control_group group = control_group_begin();
	bool partner_knows;
	json_t *args;

	log_info("giving node %u (%s) up", number, job.nodes[number].host);
	fence_raise(number, (struct least_epochs){ .daemon = job.nodes[number].epoch + 1 });
	crash_point("rebuild-fencing");
	args = json_pack("{s:o}", "lineage", json_deep_copy(lineage));
	control_ask_all(&group, "fence", args);
	partner_knows = group.replies[partner_of(number, job.nr_nodes)] != NULL;
	json_decref(args);
	control_group_end(&group);
	return partner_knows;
}

/* For `up`, which is about to make that node's store from its second copy. */
static int serve_give_up(struct control_call *call, json_t *args, json_t *reply)
{
	const uint64_t number = (uint64_t)json_get_int(args, "node");

	(void)call;
	if (!job_is_mirrored() || number >= job.nr_nodes)
		return -EINVAL;
	if (fence_node_answers((uint32_t)number) && !table_has_stand_in((uint32_t)number))
		return json_object_set_new(reply, "answers", json_true());
	json_object_set_new(reply, "vacant_ns", json_integer(node_dead_for_ns((uint32_t)number)));
	json_object_set_new(reply, "partner_knows", json_boolean(fence_out((uint32_t)number)));
	return json_object_set_new(reply, "epoch", json_integer(job.nodes[number].epoch));
}

void fence_init(void)
{
	control_serve("fence", serve_fence);
	control_serve("give-up", serve_give_up);
}
