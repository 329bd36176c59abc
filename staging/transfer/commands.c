/*
 * Staging's commands on the control socket. stagectl may ask any node: "transfer-*" run there, and use the leader's
 * "leader-*". A transfer in the foreground lasts as long as the call that started it.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "fs/control/server.h"
#include "fs/net/nodes.h"
#include "staging/common/view.h"
#include "staging/transfer/transfer.h"

#define POLL_NS (200 * NS_PER_MS)
#define PLAN_REPLY_BYTES MIB
#define LOST_REPLY_BYTES (256 * KIB)

static int parse_pair(const json_t *json, const struct options *options, struct pair *pair)
{
	*pair = (struct pair){ json_get_int(json, "flags") & (PAIR_UNKNOWN | (PAIR_REQUIRED - 1)),
			       { json_get_bytes(json, "source"), json_get_bytes(json, "target") } };
	if ((pair->flags & PAIR_OUT) && !options->dry_run && !options->unsaved_only && !options->early)
		pair->flags |= PAIR_REQUIRED;
	for (int end = SOURCE; end <= TARGET; end++)
		if (!pair->path[end] || !path_valid(pair->path[end]))
			return -EPROTO;
	return 0;
}

static int add_pairs(struct transfer *transfer, const json_t *list)
{
	const size_t count = json_array_size(list);
	struct pair *pairs = xcalloc(count + 1, sizeof(*pairs));
	int err = 0;

	for (size_t i = 0; i < count && !err; i++)
		err = parse_pair(json_array_get(list, i), &transfer->options, &pairs[i]);
	if (!err)
		err = transfer_add(transfer, pairs, count);
	for (size_t i = 0; i < count; i++)
		pair_clear(&pairs[i]);
	free(pairs);
	return err;
}

static int find_draft(json_t *args, struct transfer **transfer, struct reason *why)
{
	if (!json_get_int(args, "id"))
		return transfer_new(json_object_get(args, "options"), transfer, why);
	*transfer = transfer_find(json_get_int(args, "id"));
	if (!*transfer || (*transfer)->state != STATE_DRAFT)
		return reason_set(why, -ENOENT, "the list of files took too long to send; repeat the command");
	return 0;
}

/*
 * Adds "pairs" to the draft "id", or to a new one with "options". With "start", that is all of them. A "refusal" is
 * stagectl's reason not to go on: such a stage-out has failed too, and `down` must know.
 */
static int leader_add(struct control_call *call, json_t *args, json_t *reply)
{
	char *refusal = json_get_bytes(args, "refusal");
	struct transfer *transfer = NULL;
	struct reason why;
	int err = find_draft(args, &transfer, &why);

	if (!err) {
		json_object_set_new(reply, "id", json_integer((json_int_t)transfer->id));
		err = add_pairs(transfer, json_object_get(args, "pairs"));
		if (!err && refusal)
			transfer_fail(transfer, "%s", refusal);
		if (!err && json_get_bool(args, "start"))
			err = transfer_start(transfer);
		if (err) {
			reason_set(&why, err, "%s: cannot record the transfer in the store: %s",
				   job.nodes[job.self].host, strerror(-err));
			transfer_drop_draft(transfer);
		}
	}
	free(refusal);
	if (err && err != -EINVAL && json_get_bool(args, "out"))
		failed_outs_unrecorded(why.text);
	return err ? control_fail(call, err, "%s", why.text) : 0;
}

static int fail_to_load(struct control_call *call, uint64_t id, int err)
{
	if (err == -ENOENT)
		return control_fail(call, err, "this job has no transfer %" PRIu64 "; 'stagectl status' lists them",
				    id);
	return control_fail(call, err, "%s: cannot read the records of transfers: %s", job.nodes[job.self].host,
			    strerror(-err));
}

static void put_news(json_t *reply, json_t *description, json_t *notes, size_t seen, bool ended)
{
	json_t *fresh = json_array();

	for (size_t i = seen; i < json_array_size(notes); i++)
		json_array_append(fresh, json_array_get(notes, i));
	json_object_set_new(reply, "transfer", description);
	json_object_set_new(reply, "notes", fresh);
	json_object_set_new(reply, "ended", json_boolean(ended));
}

/* The lost files that its notes had no room for, a page at a time. They count as notes that follow the others. */
static void put_more_lost(json_t *reply, const struct transfer *transfer, size_t seen)
{
	json_t *fresh = json_object_get(reply, "notes");
	size_t i = seen - MIN(seen, json_array_size(transfer->notes));

	for (size_t bytes = 0; i < json_array_size(transfer->more_lost) && bytes < LOST_REPLY_BYTES; i++) {
		json_t *source = json_array_get(transfer->more_lost, i);
		char *path = json_bytes_dup(source);
		char *message = xasprintf("cannot stage %s: " LOST_CAUSE, path ? path : "");

		json_array_append_new(fresh, json_pack("{s:s, s:O, s:s, s:o}", "kind", "failure", "source", source,
						       "cause", LOST_CAUSE, "message", json_bytes(message)));
		bytes += strlen(message);
		free(message);
		free(path);
	}
	json_object_set_new(reply, "ended", json_boolean(i >= json_array_size(transfer->more_lost)));
}

static void hand_over_plan(struct transfer *transfer, json_t *reply)
{
	json_t *lines = json_array(), *rest = json_array(), *line;
	size_t bytes = 0, i;

	json_array_foreach(transfer->plan, i, line) {
		json_array_append(bytes < PLAN_REPLY_BYTES ? lines : rest, line);
		bytes += json_dumpb(line, NULL, 0, JSON_COMPACT);
	}
	json_decref(transfer->plan);
	transfer->plan = rest;
	json_object_set_new(reply, "plan", lines);
	waitq_wake_all(&transfer->changed);
}

/* Waits a moment for the end, and tells how things stand. "seen" counts the notes that the caller has. */
static int leader_poll(struct control_call *call, json_t *args, json_t *reply)
{
	const uint64_t id = json_get_int(args, "id");
	const size_t seen = json_get_int(args, "seen");
	const int64_t deadline_ns = monotonic_ns() + POLL_NS;
	struct transfer *transfer = transfer_find(id);
	struct transfer_record record;
	const int err = transfer ? -ENOENT : history_load(id, &record);

	if (!err) {
		put_news(reply, json_incref(record.description), record.notes, seen, true);
		json_decref(record.json);
		return 0;
	}
	if (!transfer || transfer->state == STATE_DRAFT)
		return fail_to_load(call, id, err);
	transfer->refs++;
	while (!transfer_ended(transfer) && !json_array_size(transfer->plan) &&
	       !waitq_wait(&transfer->changed, deadline_ns))
		;
	put_news(reply, transfer_describe(transfer), transfer->notes, seen, transfer_ended(transfer));
	if (transfer_ended(transfer))
		put_more_lost(reply, transfer, seen);
	hand_over_plan(transfer, reply);
	transfer_put(transfer);
	return 0;
}

/* The stagectl that watched a transfer has gone. */
static int serve_unwatch(struct rpc *call)
{
	const struct unwatch_req *req = call->req;
	struct transfer *transfer = transfer_find(req->id);

	if (transfer && transfer->options.early) {
		transfer->unwatched = true;
		if (transfer_ended(transfer))
			transfer_release(transfer);
	} else if (req->saw_end) {
		history_drop_row(KEY_UNWAITED, req->id, 0);
		if (transfer && transfer_ended(transfer) && json_array_size(transfer->more_lost))
			transfer_release(transfer);
	} else if (transfer && req->is_owner) {
		transfer_stop(transfer, STOP_INTERRUPTED);
	}
	return 0;
}

static int leader_unwaited(struct control_call *call, json_t *args, json_t *reply)
{
	json_t *ids = json_array();
	int err;

	(void)args;
	for (uint64_t id = 0; !(err = history_next_with(KEY_UNWAITED, &id)); id++)
		json_array_append_new(ids, json_integer((json_int_t)id));
	json_object_set_new(reply, "ids", ids);
	return unless_absent(err) ? fail_to_load(call, 0, err) : 0;
}

static void await_end(struct transfer *transfer)
{
	transfer->refs++;
	while (!transfer_ended(transfer))
		waitq_wait(&transfer->changed, NO_DEADLINE);
	transfer_put(transfer);
}

/* Clears the temporary files of a transfer that is over, by walking its pairs once more. */
static int sweep(uint64_t id, json_t *spec, struct reason *why)
{
	struct transfer *sweeper;
	struct pair pair;
	uint64_t sweeper_id;
	int err;

	json_object_set_new(spec, "sweep", json_true());
	err = transfer_new(spec, &sweeper, why);
	if (err)
		return err;
	sweeper_id = sweeper->id;
	for (uint64_t serial = 0; !err && !(err = history_next_pair(KEY_PAIR, id, &serial, &pair)); serial++) {
		pair.flags &= ~PAIR_REQUIRED;
		err = transfer_add(sweeper, &pair, 1);
		pair_clear(&pair);
	}
	if (unless_absent(err) || (err = transfer_start(sweeper))) {
		transfer_drop_draft(sweeper);
		return reason_set(why, err, "cannot clear the temporary files of transfer %" PRIu64 ": %s", id,
				  strerror(-err));
	}
	await_end(sweeper);
	history_forget(sweeper_id);
	return 0;
}

static int leader_cancel(struct control_call *call, json_t *args, json_t *reply)
{
	const uint64_t id = json_get_int(args, "id");
	struct transfer *transfer = transfer_find(id);
	const char *state;
	struct reason why;
	struct transfer_record record;
	int err;

	if (transfer && transfer->state != STATE_DRAFT) {
		transfer_stop(transfer, STOP_CANCELLED);
		await_end(transfer);
	}
	err = history_load(id, &record);
	if (err)
		return fail_to_load(call, id, err);
	state = record.state;
	if (record.has_leftovers)
		err = sweep(id, record.spec, &why);
	if (!err && (!strcmp(state, "interrupted") || !strcmp(state, "killed"))) {
		state = "cancelled";
		history_set_state(id, state);
	}
	json_object_set_new(reply, "state", json_string(state));
	json_decref(record.json);
	return err ? control_fail(call, err, "%s", why.text) : 0;
}

static int ask_leader(struct control_call *call, uint32_t leader, const char *name, json_t *args, json_t *reply)
{
	struct reason why;
	json_t *answer;
	int err = control_ask(leader, name, args, &answer, &why);

	if (err == -EHOSTDOWN)
		return control_fail(
			call, err,
			"%s, and it keeps the transfer; repeat the command of a stage-out to save what survives",
			why.text);
	if (err)
		return control_fail(call, err, "%s", why.text);
	json_object_update(reply, answer);
	json_decref(answer);
	return 0;
}

/* An ID that no node could have given is node 0's to refuse. */
static uint32_t leader_for(const json_t *args)
{
	const uint64_t node = (uint64_t)json_get_int(args, "id") / IDS_PER_LEADER;

	return node < job.nr_nodes ? (uint32_t)node : 0;
}

/* Passes a transfer's news on to stagectl, until it ends or stagectl goes. */
static int follow(struct control_call *call, json_int_t id, bool owner)
{
	json_t *args = json_pack("{s:I, s:i}", "id", id, "seen", 0);
	bool ended = false;
	int err = 0;

	while (!err && !ended) {
		json_t *news = json_object();

		err = ask_leader(call, leader_for(args), "leader-poll", args, news);
		json_object_set_new(args, "seen",
				    json_integer(json_get_int(args, "seen") +
						 (json_int_t)json_array_size(json_object_get(news, "notes"))));
		ended = json_get_bool(news, "ended");
		if (err)
			json_decref(news);
		else
			err = control_event(call, news);
	}
	staging_call(leader_for(args), OP_UNWATCH, &(struct rpc){ .req = &(struct unwatch_req){ id, !err, owner } });
	json_decref(args);
	return err;
}

static int command_add(struct control_call *call, json_t *args, json_t *reply)
{
	json_t *options = json_object_get(args, "options");
	int err;

	json_object_set_new(options, "origin", json_integer(job.self));
	json_object_set_new(options, "same_view",
			    json_boolean((uint64_t)json_get_int(options, "view") == view_of_mounts()));
	/* Node 0's stand-in has its records of what was copied, and so is the one to lead. */
	if (job_is_mirrored() && options && json_get_bool(args, "out") && !json_get_bool(options, "early") &&
	    !node_answers(0))
		control_ask(job.self, "stand-in", NULL, NULL, NULL);
	err = ask_leader(call, options ? leader_choose() : leader_for(args), "leader-add", args, reply);
	if (err || !json_get_bool(args, "follow"))
		return err;
	/* So that stagectl knows what to wait for, should it be interrupted at once. */
	control_event(call, json_pack("{s:{s:O}}", "started", "id", json_object_get(reply, "id")));
	return follow(call, json_get_int(reply, "id"), true);
}

static int command_wait(struct control_call *call, json_t *args, json_t *reply)
{
	(void)reply;
	return follow(call, json_get_int(args, "id"), json_get_bool(args, "owner"));
}

struct unwaited {
	uint32_t nodes[MOST_LEADERS];
	json_t *answers[MOST_LEADERS];
	bool unreadable;
};

static int ask_unwaited(void *arg, size_t i)
{
	struct unwaited *unwaited = arg;
	const int err = control_ask(unwaited->nodes[i], "leader-unwaited", NULL, &unwaited->answers[i], NULL);

	if (err == -EIO)
		unwaited->unreadable = true;
	return 0;
}

/* "unheard" says that node 0 is lost, with whatever it kept. */
static int command_unwaited(struct control_call *call, json_t *args, json_t *reply)
{
	struct unwaited unwaited = { 0 };
	const size_t count = leaders_list(job.self, unwaited.nodes);
	json_t *ids = json_array();

	(void)args;
	fiber_each(count, count, ask_unwaited, &unwaited);
	json_object_set_new(reply, "unheard", json_boolean(!unwaited.answers[0]));
	for (size_t i = 0; i < count; i++) {
		json_array_extend(ids, json_object_get(unwaited.answers[i], "ids"));
		json_decref(unwaited.answers[i]);
	}
	json_object_set_new(reply, "ids", ids);
	return unwaited.unreadable
		       ? control_fail(call, -EIO, "a node cannot read its records of transfers; see 'stagectl status'")
		       : 0;
}

static int command_cancel(struct control_call *call, json_t *args, json_t *reply)
{
	return ask_leader(call, leader_for(args), "leader-cancel", args, reply);
}

void commands_init(void)
{
	control_serve("transfer-add", command_add);
	control_serve("transfer-wait", command_wait);
	control_serve("transfer-unwaited", command_unwaited);
	control_serve("transfer-cancel", command_cancel);
	control_serve("leader-add", leader_add);
	control_serve("leader-poll", leader_poll);
	staging_serve(OP_UNWATCH, serve_unwatch);
	control_serve("leader-unwaited", leader_unwaited);
	control_serve("leader-cancel", leader_cancel);
}
