/*
 * `down`. The node that stagectl asks leads all nodes through these rounds, each finished everywhere before the next:
 *
 *   wait, check     nothing has changed yet: a busy mount, or the client's exit, ends it here
 *   claim           one node picks one leader, so that two `down`s cannot decide differently about the stores
 *   unmount, drain  with --backing only
 *   transfers, unmount
 *   tally           nothing can write any more, so the count of unsaved files is final
 *   freeze          with --copies 2: every partner gets the last changes while it still takes them
 *   mark            if the stores are to go, all are marked so before any is removed
 *   close, exit     no mount needs any store now
 *
 * Stores are removed only if every node reports no unsaved file and no failed stage-out, or the user said --discard.
 */
#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/base/crash.h"
#include "fs/base/log.h"
#include "fs/control/record.h"
#include "fs/control/server.h"
#include "fs/fuse/mount.h"
#include "fs/meta/inode.h"
#include "fs/net/nodes.h"
#include "fs/node/store.h"
#include "staging/transfer/staging.h"
#include "tools/stagefsd/folder.h"
#include "tools/stagefsd/node.h"
#include "tools/stagefsd/stand_in.h"

/* How often a leader that waits for transfers looks whether its client is still there. */
#define WAIT_SLICE_NS NS_PER_S
/* With nodes lost, how long transfers may stand still before they count as waiting for those. */
#define STALL_NS (3 * job.timeout_ns + 20 * NS_PER_S)

/* Every node's part */

static int64_t transfers_progress(void)
{
	json_t *transfers = staging_transfers(), *transfer;
	int64_t sum = 0;
	size_t i;

	json_array_foreach(transfers, i, transfer)
		sum += json_get_int(transfer, "files") + json_get_int(transfer, "bytes") +
		       json_get_int(transfer, "total_files");
	json_decref(transfers);
	return sum;
}

static int serve_wait(struct control_call *call, json_t *args, json_t *reply)
{
	int64_t deadline_ns = awake_ns() + json_get_int(args, "wait_ns");
	bool running = node.staging_runs && staging_wait_idle(deadline_ns) != 0;

	(void)call;
	json_object_set_new(reply, "progress", json_integer(running ? transfers_progress() : 0));
	return json_object_set_new(reply, "running", json_boolean(running));
}

static int serve_check(struct control_call *call, json_t *args, json_t *reply)
{
	(void)call;
	(void)args;
	json_object_set_new(reply, "mount", json_bytes(job.mount_path));
	return json_object_set_new(reply, "open_files",
				   json_integer(node.mounted ? (json_int_t)mount_open_files() : 0));
}

static int serve_claim(struct control_call *call, json_t *args, json_t *reply)
{
	static uint32_t leader = NO_NODE;
	static int64_t leader_pid;
	static struct mutex deciding;
	json_t *about = NULL;
	bool taken;

	(void)call;
	mutex_lock(&deciding);
	/* One that has died may have been restarted since. */
	taken = leader != NO_NODE && control_ask(leader, "hello", NULL, &about, NULL) == 0 &&
		json_get_int(about, "pid") == leader_pid;
	json_decref(about);
	if (!taken) {
		leader = (uint32_t)json_get_int(args, "leader");
		leader_pid = json_get_int(args, "pid");
	}
	mutex_unlock(&deciding);
	return json_object_set_new(reply, "granted", json_boolean(!taken));
}

static int serve_transfers(struct control_call *call, json_t *args, json_t *reply)
{
	const json_t *lost = json_object_get(args, "lost");

	(void)call;
	(void)reply;
	/* The leader has waited for them already. */
	for (size_t i = 0; i < json_array_size(lost); i++)
		node_give_up((uint32_t)json_integer_value(json_array_get(lost, i)));
	node_stop_staging();
	return 0;
}

static int serve_unmount(struct control_call *call, json_t *args, json_t *reply)
{
	(void)call;
	(void)args;
	(void)reply;
	node_unmount();
	crash_point("down-unmounted");
	return 0;
}

static int serve_tally(struct control_call *call, json_t *args, json_t *reply)
{
	(void)args;
	if (!node.store_is_open)
		return control_fail(call, -ESHUTDOWN, "it was stopping already");
	json_object_set_new(reply, "failed_outs", staging_failed_outs());
	return json_object_set_new(reply, "any_unsaved", json_boolean(inode_count_unsaved()));
}

static int serve_search(struct control_call *call, json_t *args, json_t *reply)
{
	struct filter scratch = { 0 };

	if (!node.store_is_open)
		return control_fail(call, -ESHUTDOWN, "it was stopping already");
	for (size_t i = 0; i < node.options.nr_excludes; i++)
		filter_add(&scratch, false, node.options.excludes[i]);
	json_object_set_new(reply, "unsaved", staging_unsaved(&scratch, json_get_bool(args, "marks")));
	filter_clear(&scratch);
	return 0;
}

static int serve_freeze(struct control_call *call, json_t *args, json_t *reply)
{
	(void)call, (void)args, (void)reply;
	store_freeze();
	return 0;
}

static int serve_mark_removing(struct control_call *call, json_t *args, json_t *reply)
{
	(void)call, (void)args, (void)reply;
	crash_point("down-doom");
	blocking_begin(BLOCKING_LONG);
	folders_mark(MARK_REMOVING, true);
	blocking_end();
	return 0;
}

static void exit_unasked(struct timer *timer)
{
	(void)timer;
	node_exit();
}

static int serve_close(struct control_call *call, json_t *args, json_t *reply)
{
	static struct timer last_round;
	struct reason why;
	int err;

	crash_point("down-close");
	err = node_close_store(!json_get_bool(args, "remove"), &why);
	/* With nodes lost, stagectl puts it back on its own host if it cannot clear up after them. */
	blocking_begin(BLOCKING_LONG);
	record_remove(&node.tag);
	blocking_end();
	/* The leader may die before it says "exit". */
	if (!node.leads_down)
		timer_set(&last_round, awake_ns() + STALL_NS, exit_unasked);
	json_object_set_new(reply, "store", json_bytes(job.store_path));
	return err ? control_fail(call, err, "%s", why.text) : 0;
}

/* Never answers: the leader learns that the process has gone from the connection that breaks. */
static int serve_exit(struct control_call *call, json_t *args, json_t *reply)
{
	struct waitq never = { 0 };

	(void)reply;
	if (json_get_int(args, "leader") == job.self)
		return 0;
	if (node.store_is_open)
		return control_fail(call, -EBUSY, "its store is still open");
	node_exit();
	return waitq_wait(&never, NO_DEADLINE);
}

/* For a node that `down` has reached only through the launcher: it stops by itself, and keeps its store. */
static int serve_alone(struct control_call *call, json_t *args, json_t *reply)
{
	const bool force = json_get_bool(args, "force");
	struct reason why;
	int err;

	(void)reply;
	if (!force && node.mounted && mount_open_files() > 0)
		return control_fail(call, -EBUSY, "its mount %s is busy; end the programs that use it, or give --force",
				    job.mount_path);
	if (!force && node.staging_runs && staging_wait_idle(awake_ns() + job.timeout_ns) != 0)
		return control_fail(call, -EBUSY, "it still runs a transfer; try again, or give --force");
	log_info("cut off from a job that has stopped: stopping this node, and keeping its store");
	for (uint32_t n = 0; force && n < job.nr_nodes; n++)
		if (node_is_quiet(n))
			node_give_up(n);
	node_stop_staging();
	node_unmount();
	err = node_close_store(true, &why);
	control_after_reply(call, node_exit);
	return err ? control_fail(call, err, "%s", why.text) : 0;
}

/* The leader's part */

static bool any_says(const struct control_group *group, const char *key)
{
	for (uint32_t n = 0; n < job.nr_nodes; n++)
		if (json_get_bool(group->replies[n], key))
			return true;
	return false;
}

static int64_t sum_of(const struct control_group *group, const char *key)
{
	int64_t sum = 0;

	for (uint32_t n = 0; n < job.nr_nodes; n++)
		sum += json_get_int(group->replies[n], key);
	return sum;
}

static int await_transfers(struct control_call *call, struct control_group *group)
{
	json_t *args = json_pack("{s:I}", "wait_ns", (json_int_t)WAIT_SLICE_NS);
	int64_t progress = -1, moved_ns = 0;

	for (control_ask_all(group, "stop-wait", NULL); any_says(group, "running") && !control_client_gone(call);) {
		if (progress < 0)
			control_event(call, json_pack("{s:b}", "waiting", true));
		if (group->nr_lost == 0 || sum_of(group, "progress") != progress)
			moved_ns = awake_ns();
		progress = sum_of(group, "progress");
		if (awake_ns() - moved_ns > STALL_NS)
			break;
		control_ask_all(group, "stop-wait", args);
	}
	json_decref(args);
	return control_client_gone(call) ? -EPIPE : 0;
}

static int check_idle(struct control_call *call, struct control_group *group)
{
	uint32_t first = 0, nr_busy = 0;
	char *mount, others[64] = "";
	int64_t count;

	control_ask_all(group, "stop-check", NULL);
	for (uint32_t n = job.nr_nodes; n-- > 0;)
		if (json_get_int(group->replies[n], "open_files") > 0) {
			first = n;
			nr_busy++;
		}
	if (nr_busy == 0)
		return 0;
	if (nr_busy > 1)
		snprintf(others, sizeof(others), ", as on %u more node%s", nr_busy - 1, nr_busy > 2 ? "s" : "");
	mount = json_get_bytes(group->replies[first], "mount");
	count = json_get_int(group->replies[first], "open_files");
	control_fail(call, -EBUSY,
		     "node %u (%s): the mount %s is busy with %lld open file%s%s; end the programs that use it, or "
		     "give --force. The job still runs",
		     first, job.nodes[first].host, mount, (long long)count, count == 1 ? "" : "s", others);
	free(mount);
	return -EBUSY;
}

static int claim(struct control_call *call, struct control_group *group, json_t *leader)
{
	for (uint32_t n = 0; n < job.nr_nodes; n++) {
		control_ask_one(group, n, "stop-claim", leader);
		if (json_get_bool(group->replies[n], "granted"))
			return 0;
		if (!group->net.nodes[n].lost)
			break;
	}
	return control_fail(call, -EALREADY, "another 'stagectl down' is stopping this job");
}

/* Node 0 knows what patterns have left out. Returns a new object, as staging_unsaved(), or NULL. */
static json_t *search_unsaved(struct control_group *group, bool marks)
{
	json_t *args = json_pack("{s:b}", "marks", marks);
	uint32_t searcher = 0;

	control_ask_one(group, searcher, "stop-search", args);
	if (group->net.nodes[searcher].lost)
		control_ask_one(group, searcher = job.self, "stop-search", args);
	json_decref(args);
	return json_incref(json_object_get(group->replies[searcher], "unsaved"));
}

/* Returns whether every node reports that its store may go. With --backing, the drain has checked the files. */
static bool tally(struct control_group *group, bool files_count, json_t *reply)
{
	json_t *failed = json_array(), *unsaved;
	bool complete = true;

	control_ask_all(group, "stop-tally", NULL);
	for (uint32_t n = 0; n < job.nr_nodes; n++) {
		json_t *said = group->replies[n];

		complete &= said != NULL;
		json_array_extend(failed, json_object_get(said, "failed_outs"));
	}
	json_object_set_new(reply, "failed_outs", failed);
	complete &= json_array_size(failed) == 0;
	if (!files_count || job.backing_path || (complete && !any_says(group, "any_unsaved")))
		return complete;
	unsaved = search_unsaved(group, false);
	json_object_set_new(reply, "unsaved", unsaved);
	return complete && unsaved && json_get_int(unsaved, "count") == 0;
}

static void close_stores(struct control_group *group, bool remove, json_t *reply)
{
	json_t *args = json_pack("{s:b}", "remove", remove);
	json_t *lost = json_array(), *stores = json_array();
	bool *stood_in = xcalloc(job.nr_nodes, sizeof(*stood_in));

	for (uint32_t n = 0; n < job.nr_nodes; n++)
		stood_in[n] = table_has_stand_in(n) && !group->net.nodes[n].lost;
	control_ask_all(group, "stop-close", args);
	json_decref(args);
	for (uint32_t n = 0; n < job.nr_nodes; n++)
		if (group->net.nodes[n].lost || stood_in[n])
			json_array_append_new(lost, json_pack("{s:i, s:s, s:b}", "node", (int)n, "host",
							      job.nodes[n].host, "stand_in", stood_in[n]));
		else if (!remove)
			json_array_append(stores, json_object_get(group->replies[n], "store"));
	free(stood_in);
	json_object_set_new(reply, "copies", json_integer(job.copies));
	json_object_set_new(reply, "kept", json_boolean(!remove));
	json_object_set_new(reply, "stores", stores);
	json_object_set_new(reply, "lost", lost);
	json_object_set_new(reply, "resume_command", json_bytes(node.resume_command));
}

static void stop_transfers(struct control_group *group)
{
	json_t *lost = json_array(), *args = json_pack("{s:o}", "lost", lost);

	for (uint32_t n = 0; n < job.nr_nodes; n++)
		if (group->net.nodes[n].lost)
			json_array_append_new(lost, json_integer(n));
	/* Node 0 directs the transfers: it cancels them while the others' workers still answer. */
	control_ask_one(group, 0, "stop-transfers", args);
	control_ask_all(group, "stop-transfers", args);
	json_decref(args);
}

/* Returns whether every store is marked. */
static bool mark_removing(struct control_group *group)
{
	control_ask_all(group, "stop-mark", NULL);
	return group->nr_lost == 0;
}

static void stop_everywhere(struct control_call *call, struct control_group *group, const json_t *args, json_t *leader,
			    json_t *reply)
{
	const bool files_count = !json_get_bool(args, "drop_unsaved") &&
				 !(json_get_bool(args, "discard") && json_get_bool(args, "force"));
	bool safe = true, remove;

	log_info("stopping the job");
	crash_point("down-claimed");
	node.leads_down = true;
	if (job.backing_path) {
		control_ask_all(group, "stop-unmount", NULL);
		safe = node_drain_job(call, group, args, reply);
	}
	stop_transfers(group);
	control_ask_all(group, "stop-unmount", NULL);
	safe &= tally(group, files_count, reply);
	if (job_is_mirrored())
		control_ask_all(group, "stop-freeze", NULL);
	remove = json_get_bool(args, "discard") || (safe && !json_get_bool(args, "keep"));
	close_stores(group, remove && (mark_removing(group) || json_get_bool(args, "discard")), reply);
	control_ask_leaves_first(group, "stop-exit", leader);
	json_object_set(reply, "errors", group->errors);
}

static int serve_down(struct control_call *call, json_t *args, json_t *reply)
{
	json_t *leader = json_pack("{s:i, s:I}", "leader", (int)job.self, "pid", (json_int_t)table_pid(job.self));
	struct control_group group = control_group_begin();
	int err = 0;

	group.net.patience_ms = json_get_bool(args, "force") ? BROADCAST_HURRIED_MS : 0;
	/* A stand-in is of use only to write back, or to tell whether the stores may go. */
	if (!group.net.patience_ms &&
	    (job.backing_path || !(json_get_bool(args, "keep") || json_get_bool(args, "discard"))))
		stand_ins_start();
	if (group.net.patience_ms)
		control_ask_all(&group, "hello", NULL);
	else if ((err = await_transfers(call, &group)) == 0)
		err = check_idle(call, &group);
	group.net.patience_ms = 0;
	if (!err)
		err = claim(call, &group, leader);
	if (!err) {
		stop_everywhere(call, &group, args, leader, reply);
		control_after_reply(call, node_exit);
	}
	control_group_end(&group);
	json_decref(leader);
	return err;
}

/* A backing directory that hangs does not count, since a search would hang on it too. */
static bool write_back_fails(void)
{
	json_t *reply = NULL;
	const bool fails = control_ask(job.self, "flush", NULL, &reply, NULL) ||
			   (json_array_size(json_object_get(reply, "failures")) && !json_get_bool(reply, "hung"));

	json_decref(reply);
	return fails;
}

/* For `run`, which is about to save them. */
static int serve_unsaved(struct control_call *call, json_t *args, json_t *reply)
{
	struct control_group group = control_group_begin();
	json_t *unsaved = NULL;
	int err;

	(void)args;
	stand_ins_start();
	err = await_transfers(call, &group);
	if (!err && (!job.backing_path || write_back_fails()) && !(unsaved = search_unsaved(&group, true)))
		err = control_fail(call, -ESHUTDOWN, "the job is stopping");
	json_object_update(reply, unsaved);
	json_decref(unsaved);
	control_group_end(&group);
	return err;
}

void stop_init(void)
{
	control_serve("down", serve_down);
	control_serve("unsaved", serve_unsaved);
	control_serve("stop-wait", serve_wait);
	control_serve("stop-check", serve_check);
	control_serve("stop-claim", serve_claim);
	control_serve("stop-transfers", serve_transfers);
	control_serve("stop-unmount", serve_unmount);
	control_serve("stop-tally", serve_tally);
	control_serve("stop-search", serve_search);
	control_serve("stop-freeze", serve_freeze);
	control_serve("stop-mark", serve_mark_removing);
	control_serve("stop-alone", serve_alone);
	control_serve("stop-close", serve_close);
	control_serve("stop-exit", serve_exit);
}
