/*
 * "ranks": counts or signals what `stagectl run` started, on every host of the job but the one that asks.
 * "stopping": tells every node that the command is being stopped, that it then exited with 0, or that it starts
 * "again".
 */
#include "fs/control/ranks.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "fs/cluster/job.h"
#include "fs/control/server.h"
#include "fs/meta/file.h"
#include "tools/stagefsd/node.h"

static int serve_space(struct control_call *call, json_t *args, json_t *reply)
{
	char *space = ranks_space();

	(void)call, (void)args;
	json_object_set_new(reply, "space", json_string(space));
	free(space);
	return 0;
}

static int serve_here(struct control_call *call, json_t *args, json_t *reply)
{
	const int64_t signal = json_get_int(args, "signal");
	const struct ranks_order order = { json_get_word(args, "mark"), 0, (int)signal,
					   json_get_bool(args, "everyone") };
	struct ranks_count count;

	if (strlen(order.mark) != RANKS_MARK_LEN || signal < 0 || signal > SIGRTMAX)
		return control_fail(call, -EINVAL, "no mark, or no such signal");
	blocking_begin(BLOCKING_LONG);
	count = ranks_signal(&order);
	blocking_end();
	json_object_set_new(reply, "running", json_integer(count.running));
	return json_object_set_new(reply, "signalled", json_integer(count.signalled));
}

/* Leaves one node in the group for each host, so that no rank gets the signal twice. */
static void pick_nodes(struct control_group *group, const char *callers_space)
{
	json_t *seen = json_pack("{s:b}", callers_space, true);

	control_ask_all(group, "ranks-space", NULL);
	for (uint32_t n = 0; n < job.nr_nodes; n++) {
		const char *space = json_get_word(group->replies[n], "space");

		group->net.nodes[n].lost |= json_object_get(seen, space) != NULL;
		json_object_set_new(seen, space, json_true());
	}
	json_decref(seen);
}

static int serve_ranks(struct control_call *call, json_t *args, json_t *reply)
{
	struct control_group group = control_group_begin();
	struct ranks_count sum = { 0 };

	(void)call;
	pick_nodes(&group, json_get_word(args, "space"));
	control_ask_all(&group, "ranks-here", args);
	for (uint32_t n = 0; n < job.nr_nodes; n++) {
		sum.running += json_get_int(group.replies[n], "running");
		sum.signalled += json_get_int(group.replies[n], "signalled");
	}
	json_object_set_new(reply, "running", json_integer(sum.running));
	json_object_set_new(reply, "signalled", json_integer(sum.signalled));
	control_group_end(&group);
	return 0;
}

static int serve_stopping_here(struct control_call *call, json_t *args, json_t *reply)
{
	(void)call, (void)reply;
	watch_partner(args);
	command_state = json_get_bool(args, "ended_well") ? COMMAND_ENDED_WELL : COMMAND_STOPS;
	if (json_get_bool(args, "again")) {
		command_state = COMMAND_RUNS;
		command_restarted_ns = realtime_ns();
	}
	return 0;
}

static int serve_stopping(struct control_call *call, json_t *args, json_t *reply)
{
	struct control_group group = watch_group_begin(args);

	(void)call, (void)reply;
	control_ask_all(&group, "stopping-here", args);
	control_group_end(&group);
	return 0;
}

void ranks_init(void)
{
	control_serve("stopping", serve_stopping);
	control_serve("stopping-here", serve_stopping_here);
	control_serve("ranks", serve_ranks);
	control_serve("ranks-space", serve_space);
	control_serve("ranks-here", serve_here);
}
