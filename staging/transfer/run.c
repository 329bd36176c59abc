/*
 * Runs a transfer. A pass starts the walk at each of its pairs, and then takes all nodes that joined through the
 * phases. A pass that loses a node is followed by another, among the nodes that are left.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "staging/copy/engine.h"
#include "staging/transfer/early/early.h"

#define MOST_PASSES 64
/* Passes that began with no more nodes lost than the one before: two nodes may reach the leader, but not each other. */
#define MOST_VAIN_PASSES 6
/* Daemons often die together, and then a resume does better than a salvage. */
#define PAUSE_NS (500 * NS_PER_MS)
#define MOST_NODES_NAMED 8

struct pass {
	struct transfer *transfer;
	struct mover *mover;
	bool lost_node; /* what it was copying may not have been committed, so nothing is linked to it */
	enum phase phase;
	uint64_t nr_phases, most;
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

static bool is_a_file(struct pass *pass, struct batch *batch, const char *path)
{
	const struct item *item = &batch->items[0];
	const struct options *options = &pass->mover->options;
	uint32_t mode;

	dispatch_op(pass->mover, batch, SOURCE, DO_STAT, 0, NULL);
	mode = item->stamp[SOURCE].mode;
	if (item->err == -E_LOST && !mode && !pass->mover->stop)
		mode = salvage_mode_of(pass->transfer, pass->mover, path);
	return mode ? !S_ISDIR(mode) : item->err == -ENOENT && options->again && options->remove;
}

static void resolve_loose_pair(struct pass *pass, struct pair *pair)
{
	struct mover *mover = pass->mover;
	struct batch *batch = batch_for(pair);
	struct item *item = &batch->items[0];
	char *inside_it = path_join(pair->path[TARGET], item->name[SOURCE]);

	if (is_a_file(pass, batch, pair->path[SOURCE]) && path_valid(inside_it)) {
		item->err = 0;
		dispatch_op(mover, batch, TARGET, DO_STAT, 0, NULL);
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
	       one->dir[SOURCE].in_mount == other->dir[SOURCE].in_mount &&
	       !strcmp(one->dir[SOURCE].path, other->dir[SOURCE].path) &&
	       !strcmp(one->dir[TARGET].path, other->dir[TARGET].path);
}

/* stagectl follows the links that it can read. To copy one that it could not would pass for saving what it leads to. */
static bool refuse_link(struct pass *pass, const struct batch *batch, const struct item *item)
{
	char *path;

	if (item->err || !batch->dir[SOURCE].in_mount || !S_ISLNK(item->stamp[SOURCE].mode))
		return false;
	path = note_path(pass->mover, batch, item, SOURCE);
	transfer_fail(pass->transfer,
		      "cannot stage out %.800s: it is a link that was out of reach when the command was given; repeat "
		      "the command",
		      path);
	free(path);
	return true;
}

/* A source that is missing makes no directory. */
static void launch(struct pass *pass, struct tree_walk *walk, struct batch *batch)
{
	struct mover *mover = pass->mover;
	bool any = false;

	if (!mover->options.dry_run && !mover->options.sweep) {
		dispatch_op(mover, batch, SOURCE, DO_STAT, 0, NULL);
		batch_for_each(item, batch)
			any |= !item->err;
	}
	batch_for_each(item, batch)
		item->err = refuse_link(pass, batch, item) ? -E_DONE_WITH : 0;
	if (any)
		batch_fail(batch, dispatch_op(mover, batch, TARGET, DO_MAKE_PARENTS, 0, NULL));
	drop_failed(mover, batch, "making the directory");
	walk_named(walk, batch);
}

static void walk_pairs(struct pass *pass)
{
	struct tree_walk *walk = walk_begin(pass->mover);
	struct batch *pending = NULL;
	uint64_t count = 0;
	struct pair pair;

	for (uint64_t serial = 0;
	     !pass->mover->stop && !history_next_pair(KEY_PAIR, pass->transfer->id, &serial, &pair); serial++) {
		struct batch *batch;

		count++;
		if (pair.flags & PAIR_LOOSE)
			resolve_loose_pair(pass, &pair);
		batch = batch_for(&pair);
		pair_clear(&pair);
		if (pending && goes_with(pending, batch)) {
			batch_add(pending, &batch->items[0]);
			batch_free(batch);
			continue;
		}
		if (pending)
			launch(pass, walk, pending);
		pending = batch;
	}
	if (pending)
		launch(pass, walk, pending);
	walk_end(walk);
	if (count < pass->transfer->nr_pairs && !pass->mover->stop)
		transfer_fail(pass->transfer, "%s: cannot read the transfer's list of files back from the store",
			      job.nodes[job.self].host);
}

static void find_probes(struct pass *pass)
{
	struct options *options = &pass->transfer->options;
	struct probe_set *probes = probe_set_begin(pass->mover);
	struct pair pair;
	int err = 0;

	for (uint64_t serial = 0;
	     job.nr_nodes > 1 && !(err = history_next_pair(KEY_PAIR, pass->transfer->id, &serial, &pair)); serial++) {
		const enum end external = pair.flags & PAIR_OUT ? TARGET : SOURCE;

		probe_set_add(probes, external, pair.path[external]);
		pair_clear(&pair);
		if (serial % 1024 == 1023)
			fiber_yield();
	}
	options->probes = probe_set_end(probes);
	/* A file system may have been missed. Without probes, no node trusts its own view. */
	if (unless_absent(err))
		json_array_clear(options->probes);
	probe_choose_ways(pass->mover, options->probes, options->origin);
}

static void node_failed(struct transfer *transfer, uint32_t node, int err)
{
	transfer_fail(transfer,
		      "%s: cannot finish its part of the transfer: %s; see 'stagectl status', then repeat the command",
		      job.nodes[node].host,
		      err == -EHOSTDOWN || err == -ECONNRESET ? "it does not answer, or lost touch" : strerror(-err));
}

static void lose_member(struct pass *pass, uint32_t node, int err)
{
	struct transfer *transfer = pass->transfer;

	if (transfer->stop <= STOP_AGAIN && !transfer->options.last_pass &&
	    (err == -EHOSTDOWN || err == -ECONNRESET || err == -ECANCELED))
		transfer_stop(transfer, STOP_AGAIN);
	else
		node_failed(transfer, node, err);
}

static bool has_joined(void *pass, uint32_t node)
{
	return ((const struct pass *)pass)->transfer->members[node].joined;
}

static void end_phase_on(void *arg, uint32_t node, int result)
{
	struct pass *pass = arg;

	if (result < 0 && pass->phase != PHASE_END) {
		lose_member(pass, node, result);
		pass->lost_node = true;
		/* The leader's own mover is ended whatever happens; others leave when they find the transfer gone. */
		pass->transfer->members[node].joined = false;
	}
	pass->most = MAX(pass->most, (uint64_t)MAX(result, 0));
}

/* Returns the largest of the nodes' results. */
static uint64_t phase(struct pass *pass, enum phase which, uint64_t level)
{
	const struct phase_req req = { pass->mover->id, which, level, ++pass->nr_phases };

	pass->phase = which;
	pass->most = 0;
	staging_call_all(OP_PHASE, (struct rpc){ .req = &req },
			 (struct staging_round){ has_joined, end_phase_on, pass });
	return pass->most;
}

static bool is_living(void *pass, uint32_t node)
{
	return !((const struct pass *)pass)->transfer->members[node].lost;
}

static void end_sync_on(void *pass, uint32_t node, int result)
{
	if (result)
		lose_member(pass, node, -abs(result));
}

/* Returns whether the files have their names. */
static bool commit(struct pass *pass)
{
	struct transfer *transfer = pass->transfer;

	if (!transfer->stop && !transfer->counts[COUNT_FAILED]) {
		transfer->began_commit = true;
		phase(pass, PHASE_COMMIT, 0);
		return true;
	}
	phase(pass, PHASE_ABANDON, 0);
	if (!transfer->stop) {
		if (transfer->began_commit)
			transfer_fail(transfer,
				      "--atomic: a node was lost while files were being renamed, so the target is "
				      "a mixture of old and new; repeat the command when it is back");
		else
			transfer_fail(transfer, "--atomic: no file was replaced, since not all could be copied%s",
				      transfer->options.lost ? "; leave it out to save what survives" : "");
		transfer->counts[COUNT_FAILED]--;
	}
	return false;
}

static void settle(void *pass)
{
	phase(pass, PHASE_SETTLE, 0);
}

/* Nobody can say what else the lost directories held, so the stage-out has failed whatever is saved. */
static void salvage(struct pass *pass)
{
	struct transfer *transfer = pass->transfer;

	transfer->all_in_doubt = true;
	salvage_run(transfer, pass->mover, settle, pass);
	if (!transfer->counts[COUNT_FAILED] && !transfer->stop)
		transfer_fail(transfer,
			      "a name on the way to the source is on a node that does not answer; what was copied "
			      "was found by the names that the others record");
}

/* Both go by what the mount has, so --remove comes after them. */
static void tidy(struct pass *pass)
{
	if (pass->transfer->stop || pass->lost_node)
		return;
	early_settle(pass->transfer, pass->mover);
	mover_report(pass->mover);
	delete_run(pass->transfer, pass->mover);
}

static void finish(struct pass *pass)
{
	struct transfer *transfer = pass->transfer;

	settle(pass);
	if (json_array_size(transfer->unreachable) && !transfer->stop)
		salvage(pass);
	if ((!transfer->options.atomic || commit(pass)) && !transfer->stop && !pass->lost_node) {
		phase(pass, PHASE_LINKS, 0);
		phase(pass, PHASE_SETTLE, 0);
		tidy(pass);
		if (transfer->options.remove)
			phase(pass, PHASE_REMOVE, 0);
	} else {
		tidy(pass);
	}
	for (uint64_t level = 0; !transfer->stop && (level = phase(pass, PHASE_DIRS, level));)
		;
	if (transfer->counts[COUNT_UNSYNCED] && !transfer->stop)
		staging_call_all(OP_SYNC_STORE, (struct rpc){ 0 },
				 (struct staging_round){ is_living, end_sync_on, pass });
}

/* Nodes that do not see a path for themselves use the worker of the one that was asked, so that one joins first. */
static bool prepare(struct pass *pass)
{
	struct transfer *transfer = pass->transfer;
	const uint32_t origin = transfer->options.origin;
	struct rpc join = { .req = &(struct pass_req){ pass->mover->id } };
	const json_t *witnesses = transfer->options.same_view ? NULL : transfer->options.witnesses;
	int err = mover_call(pass->mover, origin, OP_SEES, &join);
	char *unseen = err < 0 ? NULL : probe_witnesses(pass->mover, witnesses);
	const bool ready = err >= 0 && !unseen;

	if (err < 0)
		lose_member(pass, origin, err);
	else if (unseen && !pass->mover->stop)
		transfer_fail(transfer,
			      "%s: %.700s is not the directory here that it is where stagectl runs; use a file system "
			      "that both see, or run stagectl on one of the job's nodes",
			      job.nodes[origin].host, unseen);
	else if (!unseen)
		find_probes(pass);
	free(unseen);
	return ready;
}

static void run_pass(struct transfer *transfer)
{
	struct pass pass = { .transfer = transfer };
	int err = mover_get(transfer->pass, &pass.mover);
	bool ready;

	if (err) {
		node_failed(transfer, job.self, err);
		return;
	}
	ready = prepare(&pass);
	if (ready && transfer->early) {
		early_copy(transfer, pass.mover);
		settle(&pass);
		early_commit(transfer, pass.mover);
		settle(&pass);
	} else if (ready) {
		early_make_way(transfer, pass.mover);
		walk_pairs(&pass);
		finish(&pass);
	}
	/* A mover that has stopped drops work in silence. */
	if (pass.mover->stop && !transfer->stop && !transfer->all_in_doubt)
		lose_member(&pass, job.self, -ECONNRESET);
	phase(&pass, PHASE_END, 0);
	mover_end(pass.mover);
	mover_put(pass.mover);
}

/* Returns how many they are. */
static size_t warn_of_lost(struct transfer *transfer)
{
	size_t count = 0;

	for (uint32_t node = 0; transfer->options.lost && node < job.nr_nodes; node++)
		if (transfer->options.lost[node] && count++ < MOST_NODES_NAMED)
			transfer_warn(transfer, "node %u (%s) does not answer: going on without it", node,
				      job.nodes[node].host);
	if (count > MOST_NODES_NAMED)
		transfer_warn(transfer, "nor do %zu more nodes", count - MOST_NODES_NAMED);
	return count;
}

/* Tells the pass which nodes are lost. Returns how many. */
static size_t plan_pass(struct transfer *transfer, bool last)
{
	struct options *options = &transfer->options;

	roll_call(transfer);
	if (transfer->members[options->origin].lost) {
		options->origin = job.self;
		recheck_view(options);
	}
	options->last_pass = last;
	return warn_of_lost(transfer);
}

/* What has arrived, or has failed, stays counted. */
static void forget_pass(struct transfer *transfer)
{
	uint64_t *counts = transfer->counts;

	transfer->stop = STOP_NONE;
	transfer->committed_before = counts[COUNT_FILES] - MIN(counts[COUNT_FILES], counts[COUNT_REMOVED]);
	counts[COUNT_TOTAL_FILES] = counts[COUNT_FILES];
	counts[COUNT_TOTAL_BYTES] = counts[COUNT_DONE_BYTES] = counts[COUNT_COMMITTED_BYTES];
	counts[COUNT_DIRECTORIES] = counts[COUNT_UNCHANGED] = counts[COUNT_SKIPPED] = 0;
	memset(transfer->nr_joiners, 0, sizeof(transfer->nr_joiners));
	for (uint32_t node = 0; node < job.nr_nodes; node++) {
		transfer->members[node].joined = false;
		transfer->members[node].mover = 0;
	}
	json_decref(transfer->options.probes);
	transfer->options.probes = NULL;
	transfer->options.again = true;
}

/* It is tried once, and gives no node up: that is for the stage-out at the end. */
static void run_early(struct transfer *transfer)
{
	if (early_plan(transfer)) {
		turn_take(transfer);
		transfer->pass = transfer->id;
		if (!transfer->stop)
			run_pass(transfer);
		transfer->pass = 0;
		turn_give(transfer);
	}
	early_end(transfer);
}

void transfer_run(struct transfer *transfer)
{
	uint64_t *unchanged = &transfer->counts[COUNT_UNCHANGED];

	if (transfer->options.early) {
		run_early(transfer);
		return;
	}
	for (size_t count = 1, vain = 0, most_lost = 0;; count++) {
		/* Other nodes may still be in a pass of the daemon before this one. */
		const uint64_t number = job.incarnation * (uint64_t)MOST_PASSES + count;
		const uint64_t pass_id = transfer->id | (number << PASS_SHIFT & INT64_MAX);
		size_t nr_lost;

		turn_take(transfer);
		nr_lost = plan_pass(transfer, count == MOST_PASSES || vain == MOST_VAIN_PASSES);
		early_look(transfer);
		transfer->pass = pass_id;
		if (!transfer->stop)
			run_pass(transfer);
		transfer->pass = 0;
		turn_give(transfer);
		salvage_end(transfer);
		history_drop_rows(KEY_LINK, pass_id);
		if (transfer->stop != STOP_AGAIN)
			break;
		forget_pass(transfer);
		vain = nr_lost > most_lost ? 0 : vain + 1;
		most_lost = MAX(most_lost, nr_lost);
		fiber_sleep(PAUSE_NS);
	}
	*unchanged -= MIN(*unchanged, transfer->committed_before);
}
