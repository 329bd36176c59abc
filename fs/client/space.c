/*
 * MPI-IO calls statfs on every rank at every open. So the first node that is up asks the others on behalf of all, and
 * one round of questions serves everyone who was waiting when it began; while many nodes ask, also those who come just
 * after, and each node then repeats the answer to its own programs.
 */
#include "fs/client/space.h"

#include "fs/client/vfs.h"
#include "fs/net/broadcast.h"
#include "fs/proto/backing.h"
#include "fs/proto/reclaim.h"

#define EXACT_UP_TO_NODES 16
#define MAX_LAG_NS NS_PER_S

/* For all programs of this node. */
struct shared_answer {
	struct space_req req;
	struct group_commit asking;
	struct space space;
	int64_t until_ns;
};

static struct group_commit tallies, dirty_tallies;
static uint64_t last_dirty_bytes;
static struct space last_total;
static int64_t last_total_ns, last_dirty_ns;

/* A node that does not answer adds nothing: its space is of no use to anyone. */
static struct space sum_replies(const struct broadcast *broadcast)
{
	struct space total = { 0 };

	for (uint32_t node = 0; node < job.nr_nodes; node++) {
		const struct space *space = broadcast->nodes[node].reply;

		if (!space)
			continue;
		total.used_bytes += space->used_bytes;
		total.free_bytes += space->free_bytes;
		total.used_inodes += space->used_inodes;
		total.free_inodes += space->free_inodes;
	}
	return total;
}

static int take_tally(void *arg)
{
	/* A close on one node lets a second purge, which frees space on a third. */
	static const uint32_t ops[] = { OP_DRAIN, OP_PURGE, OP_ROOM };
	struct broadcast broadcast = broadcast_begin();

	(void)arg;
	for (size_t i = 0; i < ARRAY_SIZE(ops); i++) {
		for (uint32_t node = 0; node < job.nr_nodes; node++)
			broadcast.nodes[node].lost = node_is_lost(node);
		broadcast_call(&broadcast, &(struct broadcast_call){ .op = ops[i], .end = job.nr_nodes });
	}
	last_total = sum_replies(&broadcast);
	last_total_ns = monotonic_ns();
	broadcast_end(&broadcast);
	return 0;
}

static int tally_dirty(void *arg)
{
	struct broadcast broadcast = broadcast_begin();

	(void)arg;
	for (uint32_t node = 0; node < job.nr_nodes; node++)
		broadcast.nodes[node].lost = node_is_lost(node);
	broadcast_call(&broadcast, &(struct broadcast_call){ .op = OP_DIRTY_SPACE, .end = job.nr_nodes });
	last_dirty_bytes = sum_replies(&broadcast).used_bytes;
	last_dirty_ns = monotonic_ns();
	broadcast_end(&broadcast);
	return 0;
}

/* Whether more than a few nodes have asked within the same second. */
static bool is_one_of_many(uint32_t node)
{
	static uint32_t askers[EXACT_UP_TO_NODES], nr_askers;
	static int64_t first_ns;

	if (monotonic_ns() - first_ns > MAX_LAG_NS) {
		first_ns = monotonic_ns();
		nr_askers = 0;
	}
	for (uint32_t i = 0; i < nr_askers && nr_askers < EXACT_UP_TO_NODES; i++)
		if (askers[i] == node)
			return false;
	if (nr_askers == EXACT_UP_TO_NODES)
		return true;
	askers[nr_askers++] = node;
	return false;
}

static int serve_job_space(struct rpc *call)
{
	const struct space_req *req = call->req;
	const bool lags = req->may_lag && is_one_of_many(call->from);
	struct space *space = call->rep;
	int64_t taken_ns;

	if (!lags || monotonic_ns() - last_total_ns > MAX_LAG_NS)
		group_commit_join(&tallies, take_tally, NULL);
	if (req->clean_is_free && (!lags || monotonic_ns() - last_dirty_ns > MAX_LAG_NS))
		group_commit_join(&dirty_tallies, tally_dirty, NULL);
	*space = last_total;
	if (req->clean_is_free && last_dirty_bytes < space->used_bytes) {
		space->free_bytes += space->used_bytes - last_dirty_bytes;
		space->used_bytes = last_dirty_bytes;
	}
	taken_ns = req->clean_is_free ? MIN(last_total_ns, last_dirty_ns) : last_total_ns;
	return lags ? (int)(MAX(taken_ns + MAX_LAG_NS - monotonic_ns(), 0) / NS_PER_MS) : 0;
}

static int ask_for_all(void *arg)
{
	struct shared_answer *answer = arg;
	const int64_t asked_ns = monotonic_ns();
	int result;

	if (asked_ns < answer->until_ns)
		return 0;
	result = reclaim_ask_space(&answer->req, &answer->space);
	answer->until_ns = asked_ns + MAX(result, 0) * NS_PER_MS;
	return MIN(result, 0);
}

static int ask(bool clean_is_free, struct space *space)
{
	static struct shared_answer answers[] = { { .req = { .may_lag = true } },
						  { .req = { .may_lag = true, .clean_is_free = true } } };
	struct shared_answer *answer = &answers[clean_is_free];
	int err;

	if (job.nr_nodes <= EXACT_UP_TO_NODES)
		return reclaim_ask_space(&(struct space_req){ .clean_is_free = clean_is_free }, space);
	err = group_commit_join(&answer->asking, ask_for_all, answer);
	*space = answer->space;
	return err;
}

int vfs_space(struct space *space)
{
	return ask(false, space);
}

int vfs_statfs(struct space *space)
{
	return ask(has_backing(), space);
}

void job_space_serve(void)
{
	rpc_serve(OP_JOB_SPACE, serve_job_space);
}
