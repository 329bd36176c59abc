#include "fs/meta/layout/place.h"

#include "fs/cluster/job.h"
#include "fs/loop/loop.h"
#include "fs/net/rpc.h"
#include "fs/proto/local.h"
#include "fs/proto/protocol.h"

/* A large job is asked in batches, and only until one node has room. */
#define BATCH_NODES 16
#define GUESS_NS (100 * NS_PER_MS)

struct search {
	uint32_t first, except;
	uint32_t best;
	uint64_t best_bytes;
};

static struct {
	uint32_t volume;
	uint64_t budget_bytes;
	int64_t until_ns;
} guess;

static int ask_room(void *arg, size_t i)
{
	struct search *search = arg;
	uint32_t node = (uint32_t)((search->first + i) % job.nr_nodes);
	struct disk_room req = { .disk = NO_VOLUME }, room;

	if (search->except != NO_VOLUME && node == volume_node(search->except))
		req.disk = volume_disk(search->except);
	if (!node_is_lost(node) && !rpc_ask(node, OP_DISK_ROOM, &req, &room) && room.bytes > search->best_bytes) {
		search->best = volume_of(node, room.disk);
		search->best_bytes = room.bytes;
	}
	return 0;
}

uint32_t place_find_room(uint64_t bytes, uint32_t except)
{
	static uint32_t turn;
	struct search search = { .first = volume_node(except), .except = except, .best = NO_VOLUME };

	if (except != NO_VOLUME && job.nr_disks > 1)
		ask_room(&search, 0);
	if (search.best_bytes >= bytes)
		return search.best;
	search.first = job.self + turn;
	turn = (turn + BATCH_NODES) % job.nr_nodes;
	for (uint32_t asked = 0; asked < job.nr_nodes && search.best_bytes < bytes; asked += BATCH_NODES) {
		fiber_each(MIN(BATCH_NODES, job.nr_nodes - asked), BATCH_NODES, ask_room, &search);
		search.first += BATCH_NODES;
	}
	if (search.best_bytes < bytes)
		return NO_VOLUME;
	guess.volume = search.best;
	guess.budget_bytes = search.best_bytes / 8;
	guess.until_ns = monotonic_ns() + GUESS_NS;
	return search.best;
}

uint32_t place_guess_room(uint64_t bytes)
{
	if (guess.budget_bytes < bytes || guess.until_ns < monotonic_ns() || node_is_lost(volume_node(guess.volume)))
		return place_find_room(1, NO_VOLUME);
	guess.budget_bytes -= bytes;
	return guess.volume;
}
