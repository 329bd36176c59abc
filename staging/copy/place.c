/*
 * Picks the node for each file and piece. Data is stored on the node that writes it, so a stage-in goes where --place
 * says, or where the leader has put least so far. A stage-out goes where the data lies.
 */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "fs/client/vfs.h"
#include "staging/copy/engine.h"

/* What a file costs beyond its bytes. */
#define FILE_COST 4096
/* One channel copies a batch, so a heavy one is cut up. */
#define BATCH_MOST_DATA (4 * MIB)
#define RANK_MOST_DIGITS 18

struct delivery {
	struct mover *mover;
	struct batch *batch;
	uint32_t node;
};

/* How much of a name is left without an extension that has a digit of its own. */
static size_t stem_len(const char *name)
{
	static const char *const known[] = { ".h5", ".hdf5", ".nc4", ".bp4", ".bp5", ".grib2", ".bz2", ".lz4" };
	const char *dot = strrchr(name, '.');

	for (size_t i = 0; dot && i < ARRAY_SIZE(known); i++)
		if (!strcasecmp(dot, known[i]))
			return dot - name;
	return strlen(name);
}

/* The node that --place names for a file, or NO_NODE. */
static uint32_t named_node(const struct options *options, const char *name)
{
	size_t end = stem_len(name), start;

	if (options->place != PLACE_BLOCK)
		return options->place == PLACE_NODE ? options->place_number : NO_NODE;
	while (end && !isdigit((unsigned char)name[end - 1]))
		end--;
	for (start = end; start && end - start < RANK_MOST_DIGITS && isdigit((unsigned char)name[start - 1]);)
		start--;
	return end ? strtoull(name + start, NULL, 10) / options->place_number % job.nr_nodes : NO_NODE;
}

/* What was meant for a lost node is spread. */
static uint32_t wanted_node(const struct mover *mover, const char *name)
{
	const uint32_t node = named_node(&mover->options, name);

	return mover_knows_lost(mover, node) ? NO_NODE : node;
}

/* Asks the leader for a node for each cost. Without an answer, the work stays here. */
static void assign(struct mover *mover, uint32_t preferred, const uint64_t *costs, uint32_t *nodes, size_t count)
{
	struct rpc call = { .req = &(struct assign_req){ mover->id, preferred },
			    .in = costs,
			    .in_len = count * sizeof(*costs) };
	bool answered;

	call.out = nodes;
	call.out_cap = count * sizeof(*nodes);
	answered = count && !staging_call_leader(mover->id, OP_ASSIGN, &call) && call.out_len == call.out_cap;
	for (size_t i = 0; i < count; i++)
		if (!answered || nodes[i] >= job.nr_nodes)
			nodes[i] = job.self;
}

/* The node that holds most of a range; `otherwise` if none holds any. */
static uint32_t main_holder(uint64_t ino, uint64_t offset, uint64_t len, uint32_t otherwise)
{
	const uint64_t first = offset / CHUNK_BYTES, end = (offset + len + CHUNK_BYTES - 1) / CHUNK_BYTES;
	struct extent extents[64];
	const int count = vfs_extents(ino, first, extents, MIN(ARRAY_SIZE(extents), end - first));
	uint64_t most = 0;

	for (int i = 0; i < count; i++) {
		uint64_t held = 0;

		for (int j = i; j < count; j++)
			if (volume_node(extents[j].volume) == volume_node(extents[i].volume) && extents[j].first < end)
				held += MIN(extents[j].end, end) - MAX(extents[j].first, first);
		if (held > most && !volume_is_backing(extents[i].volume)) {
			most = held;
			otherwise = volume_node(extents[i].volume);
		}
	}
	return otherwise;
}

static bool in_many_pieces(const struct item *item)
{
	return item->stamp[SOURCE].size > piece_bytes(item->stamp[SOURCE].size);
}

uint32_t place_piece(struct mover *mover, const struct batch *batch, uint64_t offset, uint64_t len)
{
	const struct item *item = &batch->items[0];
	const enum end mount = batch_mount_end(batch);
	uint32_t node;

	if (job.nr_nodes == 1 || !batch->dir[mount].in_mount || !in_many_pieces(item))
		return job.self;
	if (mount == SOURCE || (item->flags & ITEM_CURRENT))
		return mover_living(mover, main_holder(item->stamp[mount].ino, offset, len, job.self));
	/* A piece of a sparse file may be nearly all hole. */
	len = MIN(len, MAX(item->stamp[SOURCE].used_bytes, FILE_COST));
	node = wanted_node(mover, item->name[TARGET]);
	if (node == NO_NODE)
		assign(mover, NO_NODE, &len, &node, 1);
	return node;
}

static void choose_for_in(struct mover *mover, const struct batch *batch, uint32_t *nodes)
{
	uint64_t costs[BATCH_MOST_ITEMS] = { 0 };
	uint32_t assigned[BATCH_MOST_ITEMS];
	size_t count = 0;

	for (size_t i = 0; i < batch->count; i++) {
		const struct item *item = &batch->items[i];

		nodes[i] = wanted_node(mover, item->name[TARGET]);
		if (item->flags & ITEM_CURRENT)
			nodes[i] = MIN(ino_node(item->stamp[TARGET].ino), job.nr_nodes - 1);
		if (nodes[i] == NO_NODE)
			costs[count++] = FILE_COST + (in_many_pieces(item) ? 0 : item->stamp[SOURCE].size);
	}
	/* A file whose directory is on the same node costs no message. */
	assign(mover, job.self, costs, assigned, count);
	count = 0;
	for (size_t i = 0; i < batch->count; i++)
		if (nodes[i] == NO_NODE)
			nodes[i] = assigned[count++];
}

/* Only a file's home knows cheaply where its data lies, so a file goes there first. */
static void choose_for_out(const struct mover *mover, const struct batch *batch, uint32_t *nodes)
{
	for (size_t i = 0; i < batch->count; i++) {
		const struct item *item = &batch->items[i];
		const struct stamp *source = &item->stamp[SOURCE];

		nodes[i] = mover_living(mover, ino_node(source->ino));
		if (nodes[i] == job.self && S_ISREG(source->mode) && source->size && !in_many_pieces(item))
			nodes[i] = mover_living(mover, main_holder(source->ino, 0, source->size, job.self));
	}
}

static void deliver(void *arg)
{
	struct delivery *delivery = arg;
	struct rpc call = { .req = &(struct pass_req){ delivery->mover->id } };

	if (delivery->node == job.self) {
		copy_here(delivery->mover, delivery->batch);
	} else {
		batch_fail(delivery->batch, mover_call_with_batch(delivery->mover, delivery->node, OP_COPY_BATCH, &call,
								  delivery->batch));
		drop_failed(delivery->mover, delivery->batch, "reading");
	}
	batch_free(delivery->batch);
	free(delivery);
}

/* Takes, from item `first` on, as many for its node as one channel should copy. A large file goes alone. */
static struct delivery *gather(struct mover *mover, const struct batch *batch, uint32_t *nodes, size_t first)
{
	struct delivery *delivery = xmalloc(sizeof(*delivery));
	uint64_t bytes = 0;

	*delivery = (struct delivery){ mover, batch_like(batch), nodes[first] };
	if (!batch->dir[SOURCE].in_mount || home_is_here(batch->items[first].stamp[SOURCE].ino))
		delivery->batch->flags |= BATCH_ROUTED;
	for (size_t i = first; i < batch->count && bytes < BATCH_MOST_DATA; i++) {
		const uint64_t size = batch->items[i].stamp[SOURCE].size;

		if (nodes[i] != delivery->node || (size > SMALL_BYTES && i != first))
			continue;
		batch_add(delivery->batch, &batch->items[i]);
		nodes[i] = NO_NODE;
		bytes += size > SMALL_BYTES ? BATCH_MOST_DATA : size;
	}
	return delivery;
}

/* `limit` may be NULL. */
static void distribute(struct mover *mover, struct batch *batch, struct semaphore *limit)
{
	uint32_t nodes[BATCH_MOST_ITEMS];
	struct wait_group group = { 0 };

	for (size_t i = 0; i < BATCH_MOST_ITEMS; i++)
		nodes[i] = job.self;
	if (job.nr_nodes > 1 && batch->dir[TARGET].in_mount)
		choose_for_in(mover, batch, nodes);
	else if (job.nr_nodes > 1 && batch->dir[SOURCE].in_mount)
		choose_for_out(mover, batch, nodes);
	for (size_t i = 0; i < batch->count; i++)
		if (nodes[i] != NO_NODE)
			wait_group_start(&group, limit, deliver, gather(mover, batch, nodes, i));
	batch_free(batch);
	wait_group_wait(&group);
}

void place_and_copy(struct mover *mover, struct batch *batch)
{
	if (batch)
		distribute(mover, batch, &mover->senders);
}

static int run_copy(struct mover *mover, struct batch *batch, struct rpc *call)
{
	(void)call;
	/* The sender holds its semaphore for this batch; to take ours could deadlock two nodes. */
	if (!(batch->flags & BATCH_ROUTED)) {
		distribute(mover, batch, NULL);
		return 0;
	}
	copy_here(mover, batch);
	batch_free(batch);
	return 0;
}

static int serve_copy(struct rpc *call)
{
	const struct pass_req *req = call->req;

	return mover_serve_batch(call, req->pass, 0, run_copy);
}

void place_init(void)
{
	staging_serve(OP_COPY_BATCH, serve_copy);
}
