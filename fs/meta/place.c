#include "fs/meta/place.h"

#include "fs/base/loop.h"
#include "fs/job/job.h"
#include "fs/net/rpc.h"

/* A large job is asked in batches, and only until one node has room. */
#define BATCH_NODES 16
#define GUESS_NS (100 * NS_PER_MS)

struct search {
	uint32_t first, except;
	uint32_t best;
	uint64_t best_bytes;
};

static struct {
	uint32_t node;
	uint64_t budget_bytes;
	int64_t until_ns;
} guess;

static int ask_room(void *arg, size_t i)
{
	struct search *search = arg;
	uint32_t node = (uint32_t)((search->first + i) % job.nr_nodes);
	struct space space;

	if (node != search->except && !rpc_ask(node, OP_ROOM, NULL, &space) && space.free_inodes &&
	    space.free_bytes > search->best_bytes) {
		search->best = node;
		search->best_bytes = space.free_bytes;
	}
	return 0;
}

uint32_t place_find_room(uint64_t bytes, uint32_t except)
{
	static uint32_t turn;
	struct search search = { .first = job.self + turn, .except = except, .best = NO_NODE };

	turn = (turn + BATCH_NODES) % job.nr_nodes;
	for (uint32_t asked = 0; asked < job.nr_nodes && search.best_bytes < bytes; asked += BATCH_NODES) {
		fiber_each(MIN(BATCH_NODES, job.nr_nodes - asked), BATCH_NODES, ask_room, &search);
		search.first += BATCH_NODES;
	}
	if (search.best_bytes < bytes)
		return NO_NODE;
	guess.node = search.best;
	guess.budget_bytes = search.best_bytes / 8;
	guess.until_ns = monotonic_ns() + GUESS_NS;
	return search.best;
}

uint32_t place_guess_room(uint64_t bytes)
{
	if (guess.budget_bytes < bytes || guess.until_ns < monotonic_ns())
		return place_find_room(1, NO_NODE);
	guess.budget_bytes -= bytes;
	return guess.node;
}
