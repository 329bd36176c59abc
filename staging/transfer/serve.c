/* What movers ask of the leader: the options, somewhere to report, bandwidth, and nodes for new data. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/log.h"
#include "fs/base/text.h"
#include "fs/cluster/tree.h"
#include "staging/copy/dispatch.h"
#include "staging/transfer/disconnected.h"
#include "staging/transfer/transfer.h"

/* What is kept for stagectl; the log has everything. Warnings leave room for failures. */
#define NOTES_MOST_BYTES (160 * KIB)
#define WARNINGS_MOST_BYTES (48 * KIB)
#define PLAN_MOST_LINES 4096
/* See slack_for(). */
#define TINY_COST (64 * KIB)
#define LEAST_SLACK (16 * KIB)
#define SLACK_DIVISOR 8
/* Large directories come in bursts, which even out by themselves if there are several. */
#define CROWD_FILES 128
#define CROWD_SLACK (32 * MIB)

/* The transfer whose running pass the request names, which each does in its first field; or NULL. */
static struct transfer *running(const struct rpc *call)
{
	const uint64_t pass = *(const uint64_t *)call->req;
	struct transfer *transfer = transfer_find(transfer_id_of(pass));

	return transfer && transfer->pass == pass && call->from < job.nr_nodes ? transfer : NULL;
}

/*
 * In a large job the members form trees, in the order in which they join. A node waits for its guide and for its
 * writer, so writers have a tree of their own; and a node that has left is not put in again.
 */
static uint32_t choose_guide(struct transfer *transfer, uint32_t node)
{
	const struct options *options = &transfer->options;
	const bool writes = probe_writer_for(options, node) == node;
	struct transfer_node *tree = transfer->members + (writes ? 0 : options->max_writers);
	const uint32_t place = transfer->nr_joiners[writes];

	if (!wide_tree_is_used() || transfer->members[node].mover)
		return options->origin;
	tree[transfer->nr_joiners[writes]++].joiner = node;
	return place ? tree[wide_tree_parent(place, 0)].joiner : options->origin;
}

static int serve_join(struct rpc *call)
{
	const struct join_req *req = call->req;
	struct transfer *transfer = running(call);
	struct transfer_node *member;
	json_t *options;

	if (!transfer)
		return -ECANCELED;
	member = &transfer->members[call->from];
	/* It has left in between, and with it went work that it may have dropped, and failures that it never told of.
	 */
	if (member->joined && member->mover != req->mover)
		return -ECONNRESET;
	if (member->mover != req->mover) {
		member->guide = choose_guide(transfer, call->from);
		member->joined = true;
		member->mover = req->mover;
		member->nr_reports = 0;
	}
	((struct join_rep *)call->rep)->guide = member->guide;
	options = options_dump(&transfer->options);
	call->out_len = json_dumpb(options, call->out, call->out_cap, JSON_COMPACT);
	json_decref(options);
	if (call->out_len <= call->out_cap)
		return transfer->stop;
	call->out_len = 0;
	return -EMSGSIZE;
}

static void record_failed_out(struct transfer *transfer, const json_t *source)
{
	struct pair pair = { PAIR_OUT | PAIR_REQUIRED, { json_bytes_dup(source), "/" } };

	if (!pair.path[SOURCE] || !path_valid(pair.path[SOURCE]) ||
	    history_put_pairs(KEY_FAILED_OUT, transfer->id, transfer->nr_failed_outs++, &pair, 1))
		transfer->all_in_doubt = true;
	free(pair.path[SOURCE]);
}

static void log_note(const struct transfer *transfer, const json_t *note, bool failure)
{
	char *message = json_get_bytes(note, "message"), *line = printable(message ? message : "");

	log_line(failure ? "error" : "warning", "transfer %" PRIu64 ": %s", transfer->id, line);
	free(line);
	free(message);
}

/* A later pass meets the same failures, perhaps on other nodes and so in other words. */
static bool was_told(struct transfer *transfer, json_t *note)
{
	const char *source = json_get_word(note, "source");
	const bool unique = !json_object_del(note, "unique");
	const json_t *pass;
	char key[20];

	snprintf(key, sizeof(key), "%" PRIx64,
		 *source ? table_hash(path_hash(source), path_hash(json_get_word(note, "target")))
			 : path_hash(json_get_word(note, "message")));
	pass = json_object_get(transfer->told, key);
	if (pass)
		return unique || (uint64_t)json_integer_value(pass) != transfer->pass;
	json_object_set_new(transfer->told, key, json_integer((json_int_t)transfer->pass));
	return false;
}

void transfer_note(struct transfer *transfer, json_t *note)
{
	const bool failure = !strcmp(json_get_word(note, "kind"), "failure");
	const uint32_t once = json_get_int(note, "once");
	const bool lost = !json_object_del(note, "lost");
	size_t len;

	if (!strcmp(json_get_word(note, "kind"), "plan")) {
		json_array_append(transfer->plan, note);
		return;
	}
	if (!strcmp(json_get_word(note, "kind"), "unreachable")) {
		json_array_append(transfer->unreachable, note);
		return;
	}
	if ((once & transfer->warned_once) || was_told(transfer, note)) {
		transfer->counts[COUNT_FAILED] -= failure;
		return;
	}
	transfer->warned_once |= once;
	transfer->nr_warnings += !failure;
	if (json_object_get(note, "failed_out") && !transfer->options.dry_run && !transfer->options.unsaved_only &&
	    !transfer->options.early)
		record_failed_out(transfer, json_object_get(note, "failed_out"));
	json_object_del(note, "failed_out");
	/* Every early pass would say the same again; `run` tells each thing once. */
	if (!transfer->options.early)
		log_note(transfer, note, failure);
	len = json_dumpb(note, NULL, 0, JSON_COMPACT);
	if (transfer->notes_bytes + len <= (failure ? NOTES_MOST_BYTES : WARNINGS_MOST_BYTES)) {
		transfer->notes_bytes += len;
		json_array_append(transfer->notes, note);
	} else if (lost) {
		json_array_append(transfer->more_lost, json_object_get(note, "source"));
	}
}

static int serve_report(struct rpc *call)
{
	struct transfer *transfer = running(call);
	const struct report_req *req = call->req;
	const uint64_t *counts = req->counts;
	json_t *notes;
	int stop;

	if (!transfer)
		return -ECANCELED;
	if (req->mover != transfer->members[call->from].mover)
		return -ECONNRESET;
	if (req->serial <= transfer->members[call->from].nr_reports)
		return transfer->stop;
	notes = json_loadb(call->in, call->in_len, 0, NULL);
	if (!notes)
		return -EPROTO;
	transfer->members[call->from].nr_reports = req->serial;
	for (size_t i = 0; i < NR_COUNTS; i++)
		transfer->counts[i] += counts[i];
	transfer->members[call->from].bytes += counts[COUNT_BYTES];
	for (size_t i = 0; i < json_array_size(notes); i++)
		transfer_note(transfer, json_array_get(notes, i));
	json_decref(notes);
	if (counts[COUNT_LOSSES])
		transfer_stop(transfer, STOP_AGAIN);

	/* A dry run goes no faster than its reader. */
	transfer->refs++;
	if (json_array_size(transfer->plan))
		waitq_wake_all(&transfer->changed);
	while (json_array_size(transfer->plan) > PLAN_MOST_LINES && !transfer->stop)
		waitq_wait(&transfer->changed, NO_DEADLINE);
	stop = transfer->stop;
	transfer_put(transfer);
	return stop;
}

static int serve_throttle(struct rpc *call)
{
	const struct throttle_req *req = call->req;
	struct number_rep *wait_ns = call->rep;
	struct transfer *transfer = running(call);
	const int64_t now_ns = monotonic_ns();

	if (!transfer || !transfer->options.bytes_per_s || req->bytes > BATCH_MOST_ITEMS * BLOCK_BYTES)
		return -EPROTO;
	transfer->bandwidth_free_ns = MAX(transfer->bandwidth_free_ns, now_ns) +
				      (int64_t)(req->bytes * NS_PER_S / transfer->options.bytes_per_s);
	wait_ns->value = transfer->bandwidth_free_ns - now_ns;
	return 0;
}

static uint32_t least_loaded(const struct transfer_node *members, uint32_t from)
{
	uint32_t least = members[from].lost ? job.self : from;

	for (uint32_t i = 1; i < job.nr_nodes; i++) {
		const uint32_t node = (from + i) % job.nr_nodes;

		if (!members[node].lost && members[node].load < members[least].load)
			least = node;
	}
	return least;
}

/* How far a node may be ahead and still get a file. A small one is much cheaper at its directory's home. */
static uint64_t slack_for(const struct transfer *transfer, uint64_t cost, bool in_crowd)
{
	const uint64_t share = transfer->total_load / job.nr_nodes / SLACK_DIVISOR;

	if (cost < TINY_COST)
		return MAX(share, in_crowd ? CROWD_SLACK : LEAST_SLACK);
	return in_crowd && cost < MIB ? share : 0;
}

static int serve_assign(struct rpc *call)
{
	struct transfer *transfer = running(call);
	const struct assign_req *req = call->req;
	const bool sticks = req->preferred_node < job.nr_nodes;
	const bool in_crowd = call->in_len >= CROWD_FILES * sizeof(uint64_t);
	struct transfer_node *members;
	uint64_t floor, cost;
	uint32_t node;
	int err = 0;

	if (!transfer)
		return -ECANCELED;
	members = transfer->members;
	node = least_loaded(members, transfer->id % job.nr_nodes);
	floor = members[node].load;
	if (sticks)
		node = req->preferred_node;
	for (size_t at = 0; !err && at + sizeof(cost) <= call->in_len; at += sizeof(cost)) {
		memcpy(&cost, (const char *)call->in + at, sizeof(cost));
		if (members[node].load > floor + slack_for(transfer, cost, in_crowd)) {
			node = least_loaded(members, node);
			floor = members[node].load;
		}
		members[node].load += cost;
		transfer->total_load += cost;
		err = rpc_answer(call, &node, sizeof(node));
	}
	return err;
}

static int serve_disconnected(struct rpc *call)
{
	struct transfer *transfer = running(call);

	return transfer && transfer->disconnected ? disconnected_add(transfer->disconnected, call) : -ECANCELED;
}

void serve_init(void)
{
	staging_serve(OP_DISCONNECTED, serve_disconnected);
	staging_serve(OP_JOIN, serve_join);
	staging_serve(OP_REPORT, serve_report);
	staging_serve(OP_THROTTLE, serve_throttle);
	staging_serve(OP_ASSIGN, serve_assign);
}
