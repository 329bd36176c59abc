/* Runs a transfer: starts the walk at each of its pairs, and then takes all nodes that joined through the phases. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "staging/engine/engine.h"
#include "staging/leader/transfer.h"

#define NODES_AT_ONCE 256

struct run {
	struct transfer *transfer;
	struct share *share;
	bool lost_node; /* what it was copying may not have landed, so nothing is linked to it */
	enum phase phase;
	uint64_t argument, most;
};

static struct batch *batch_for(const struct pair *pair)
{
	const bool out = pair->flags & PAIR_OUT;
	struct folder source = { path_parent(pair->path[SOURCE]), 0, out };
	struct folder target = { path_parent(pair->path[TARGET]), 0, !out };
	struct batch *batch = batch_new(&source, &target);

	batch->top_len = strlen(target.path);
	batch->flags = pair->flags & PAIR_INTO ? 0 : BATCH_TOP;
	batch_add_named(batch, path_name(pair->path[SOURCE]), path_name(pair->path[TARGET]));
	free(source.path);
	free(target.path);
	return batch;
}

static void tighten(struct share *share, struct pair *pair)
{
	struct batch *batch = batch_for(pair);
	const struct item *item = &batch->items[0];
	char *inside_it = path_join(pair->path[TARGET], item->name[SOURCE]);

	side_do(share, batch, SOURCE, DO_STAT, 0, NULL);
	if (!item->err && !S_ISDIR(item->stamp[SOURCE].mode) && path_valid(inside_it)) {
		side_do(share, batch, TARGET, DO_STAT, 0, NULL);
		if ((pair->flags & PAIR_SLASH) || S_ISDIR(item->stamp[TARGET].mode)) {
			free(pair->path[TARGET]);
			pair->path[TARGET] = xstrdup(inside_it);
		}
	}
	free(inside_it);
	batch_free(batch);
}

static bool goes_with(const struct batch *one, const struct batch *other)
{
	return one->count < BATCH_MOST_ITEMS && one->flags == other->flags &&
	       one->dir[SOURCE].inside == other->dir[SOURCE].inside &&
	       !strcmp(one->dir[SOURCE].path, other->dir[SOURCE].path) &&
	       !strcmp(one->dir[TARGET].path, other->dir[TARGET].path);
}

/* A source that is missing makes no directory. */
static void launch(struct share *share, struct walk *walk, struct batch *batch)
{
	bool any = false;

	if (!share->options.dry_run && !share->options.sweep) {
		side_do(share, batch, SOURCE, DO_STAT, 0, NULL);
		batch_for_each(item, batch)
			any |= !item->err;
	}
	batch_for_each(item, batch)
		item->err = 0;
	if (any)
		batch_fail(batch, side_do(share, batch, TARGET, DO_MAKE_PARENTS, 0, NULL));
	drop_failed(share, batch, "making the directory");
	walk_named(walk, batch);
}

static void walk_pairs(struct run *run)
{
	struct walk *walk = walk_begin(run->share);
	struct batch *pending = NULL;
	struct pair pair;

	for (uint64_t serial = 0; !run->share->stop && history_next_pair(KEY_PAIR, run->transfer->id, &serial, &pair);
	     serial++) {
		struct batch *batch;

		if (pair.flags & PAIR_LOOSE)
			tighten(run->share, &pair);
		batch = batch_for(&pair);
		pair_clear(&pair);
		if (pending && goes_with(pending, batch)) {
			batch_add(pending, &batch->items[0]);
			batch_free(batch);
			continue;
		}
		if (pending)
			launch(run->share, walk, pending);
		pending = batch;
	}
	if (pending)
		launch(run->share, walk, pending);
	walk_end(walk);
}

static void find_probes(struct run *run)
{
	struct scout *scout = scout_begin(run->share);
	struct pair pair;

	for (uint64_t serial = 0; job.nr_nodes > 1 && history_next_pair(KEY_PAIR, run->transfer->id, &serial, &pair);
	     serial++) {
		const enum end outer = pair.flags & PAIR_OUT ? TARGET : SOURCE;

		scout_add(scout, outer, pair.path[outer]);
		pair_clear(&pair);
		if (serial % 1024 == 1023)
			fiber_yield();
	}
	json_object_set_new(run->transfer->spec, "probes", scout_end(scout));
	probe_choose_ways(run->share, json_object_get(run->transfer->spec, "probes"));
}

static void node_failed(struct transfer *transfer, uint32_t node, int err)
{
	transfer_fail(transfer,
		      "%s: cannot finish its part of the transfer: %s; see 'stagectl status', then repeat the command",
		      job.nodes[node].host,
		      err == -EHOSTDOWN || err == -ECONNRESET ? "it does not answer, or lost touch" : strerror(-err));
}

static int phase_on(void *arg, size_t node)
{
	struct run *run = arg;
	struct message message = { .kind = MSG_PHASE, .args = { run->phase, run->argument } };
	int result = run->transfer->members[node].joined ? share_send(run->share, node, &message) : 0;

	if (result < 0) {
		node_failed(run->transfer, node, result);
		run->lost_node = true;
		/* The leader's own share is ended whatever happens; others leave when they find the transfer gone. */
		run->transfer->members[node].joined = false;
	}
	run->most = MAX(run->most, (uint64_t)MAX(result, 0));
	return 0;
}

/* Returns the largest of the nodes' results. */
static uint64_t phase(struct run *run, enum phase which, uint64_t argument)
{
	run->phase = which;
	run->argument = argument;
	run->most = 0;
	fiber_each(job.nr_nodes, NODES_AT_ONCE, phase_on, run);
	return run->most;
}

static int sync_on(void *arg, size_t node)
{
	struct message message = { .kind = MSG_SYNC };
	int result = message_send(node, &message);

	if (result)
		node_failed(arg, node, -abs(result));
	return 0;
}

/* Returns whether the files have their names. */
static bool commit(struct run *run)
{
	struct transfer *transfer = run->transfer;

	if (!transfer->stop && !transfer->counts[COUNT_FAILED]) {
		phase(run, PHASE_COMMIT, 0);
		return true;
	}
	phase(run, PHASE_ABANDON, 0);
	if (!transfer->stop) {
		transfer_fail(transfer, "--atomic: no file was replaced, since not all could be copied");
		transfer->counts[COUNT_FAILED]--;
	}
	return false;
}

static void finish(struct run *run)
{
	struct transfer *transfer = run->transfer;

	phase(run, PHASE_SETTLE, 0);
	if ((!transfer->options.atomic || commit(run)) && !transfer->stop && !run->lost_node) {
		phase(run, PHASE_LINKS, 0);
		phase(run, PHASE_SETTLE, 0);
		if (transfer->options.remove)
			phase(run, PHASE_REMOVE, 0);
	}
	for (uint64_t level = 0; !transfer->stop && (level = phase(run, PHASE_DIRS, level));)
		;
	if (transfer->counts[COUNT_UNSYNCED] && !transfer->stop)
		fiber_each(job.nr_nodes, NODES_AT_ONCE, sync_on, transfer);
}

/* Nodes that do not see a path for themselves use the worker of the one that was asked, so that one joins first. */
static bool prepare(struct run *run)
{
	struct transfer *transfer = run->transfer;
	const uint32_t origin = transfer->options.origin;
	struct message join = { .kind = MSG_SEES };
	int err = share_send(run->share, origin, &join);
	char *unseen = err < 0 ? NULL : probe_witnesses(run->share, json_object_get(transfer->spec, "witnesses"));

	if (err < 0)
		node_failed(transfer, origin, err);
	else if (unseen)
		transfer_fail(transfer,
			      "%s: %.700s is not the directory here that it is where stagectl runs; use a file system "
			      "that both see, or run stagectl on one of the job's nodes",
			      job.nodes[origin].host, unseen);
	else
		find_probes(run);
	free(unseen);
	return !transfer->counts[COUNT_FAILED];
}

void transfer_run(struct transfer *transfer)
{
	struct run run = { .transfer = transfer };
	int err = share_get(transfer->id, &run.share);

	if (err) {
		node_failed(transfer, job.self, err);
		return;
	}
	if (prepare(&run)) {
		walk_pairs(&run);
		finish(&run);
	}
	phase(&run, PHASE_END, 0);
	share_end(run.share);
	share_put(run.share);
}
