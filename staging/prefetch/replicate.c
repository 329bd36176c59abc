/*
 * --replicate. The engine stages each file in once, as ever, and the node that took a block from the source passes it
 * on at once, as a draft. When files have been committed, they are offered to all nodes: drafts become replicas, and
 * whatever is lacking then is sent. That is also the way of small files, and of those that needed no copying.
 */
#include "staging/prefetch/replicate.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "staging/copy/engine.h"
#include "staging/prefetch/relay.h"
#include "staging/prefetch/replica_source.h"

#define BLOCKS_AT_ONCE 24
#define LOAD_CHUNKS 8

enum {
	WARNED_FULL = 1 << 16,
	WARNED_FAILING = 1 << 17,
	WARNED_LOST = 1 << 18,
};

struct segment_list {
	struct mover *mover;
	struct relay_rep trouble;
	struct relay_segment *segments;
	size_t count;
};

struct block_task {
	struct mover *mover;
	struct replica_source source;
	uint64_t first, end;
};

static struct semaphore blocks = { .free = BLOCKS_AT_ONCE };

/* The same for all pieces of one attempt at a file, through an interruption too. */
static uint64_t draft_of(const struct mover *mover, const struct item *item)
{
	return item->nonce ? item->nonce : (mover->id * MOST_ATTEMPTS * 2 + item->attempts) * 2;
}

static void warn(struct mover *mover, const struct relay_rep *trouble)
{
	const struct {
		uint32_t node, bit;
		const char *cause, *advice;
	} kinds[] = {
		{ trouble->full, WARNED_FULL, "has no room for all copies", "it reads the rest from other nodes" },
		{ trouble->failing, WARNED_FAILING, "could not read or keep some data, so copies are missing",
		  "see its log, then repeat the command" },
		{ trouble->lost, WARNED_LOST, "does not answer, and lacks copies",
		  "see 'stagectl status', then repeat the command" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(kinds) && !mover->stop; i++)
		if (kinds[i].node && kinds[i].node <= job.nr_nodes)
			note_once(mover, kinds[i].bit, "--replicate: node %u (%s) %s; %s", kinds[i].node - 1,
				  job.nodes[kinds[i].node - 1].host, kinds[i].cause, kinds[i].advice);
}

static void send_list(struct segment_list *list)
{
	struct replica_id *ids = xcalloc(list->count, sizeof(*ids));
	size_t nr_ids = 0;

	for (size_t i = 0; i < list->count; i++)
		if (!nr_ids || ids[nr_ids - 1].ino != list->segments[i].id.ino)
			ids[nr_ids++] = list->segments[i].id;
	if (nr_ids && ids[0].version)
		list->count = relay_offer(list->mover, list->segments, list->count, &list->trouble);
	relay_data(list->mover, list->segments, list->count, &list->trouble);
	/* Last, so that home withdraws whatever a change has overtaken. */
	replicas_announce(ids, nr_ids, NO_NODE);
	warn(list->mover, &list->trouble);
	list->count = 0;
	free(ids);
}

/* What is loaded here needs no replica here. If it cannot be, sending it will find out why. */
static void load(struct replica_source *source, uint64_t chunk, uint64_t end, uint32_t *volume)
{
	const uint64_t count = MIN(MIN(source->extent.end, end) - chunk, LOAD_CHUNKS);
	struct extent extent;

	if (replica_source_open(source) || vfs_load(source->handle, chunk * CHUNK_BYTES, count * CHUNK_BYTES) < 0 ||
	    vfs_extents(source->id.ino, chunk, &extent, 1) <= 0 || extent.first > chunk)
		return;
	source->extent = extent;
	*volume = extent.volume;
}

static void add_chunks(struct segment_list *list, struct replica_source *source, uint64_t chunk, uint64_t end)
{
	uint32_t volume;
	int found = 0;

	for (; !list->mover->stop && (found = replica_source_next(source, &chunk, end, &volume)) > 0; chunk++) {
		if (volume_is_backing(volume))
			load(source, chunk, end, &volume);
		list->segments[list->count++] = (struct relay_segment){
			.id = source->id,
			.chunk = chunk,
			.len = (uint32_t)replica_source_chunk_len(source, chunk),
			.owner = volume_is_backing(volume) ? NO_NODE : volume_node(volume),
			.sparse = source->sparse,
		};
		if (list->count == PACKET_MOST_SEGMENTS)
			send_list(list);
	}
	if (found < 0 && found != -ESTALE)
		list->trouble.lost = ino_node(source->id.ino) + 1;
}

static void send_block(void *arg)
{
	struct block_task *block = arg;
	struct relay_segment segments[BLOCK_BYTES / CHUNK_BYTES];
	struct segment_list list = { .mover = block->mover, .segments = segments };

	add_chunks(&list, &block->source, block->first, block->end);
	send_list(&list);
	replica_source_end(&block->source);
	free(block);
}

static void written(struct mover *mover, struct wait_group *group, const struct item *item, uint64_t offset,
		    uint64_t len)
{
	const struct stamp *from = &item->stamp[SOURCE];
	struct block_task *block;

	if (job.nr_nodes == 1)
		return;
	block = xmalloc(sizeof(*block));
	*block = (struct block_task){
		.mover = mover,
		.source = { { item->stamp[TARGET].ino, 0, draft_of(mover, item) },
			    from->size,
			    from->used_bytes < from->size },
		.first = offset / CHUNK_BYTES,
		.end = chunks_for(offset + MIN(len, BLOCK_BYTES)),
	};
	wait_group_start(group, &blocks, send_block, block);
}

static void add_file(struct segment_list *list, const struct batch *batch, const struct item *item)
{
	const struct stamp *target = &item->stamp[TARGET];
	struct replica_source source;
	struct handle *handle;
	int err;

	/* An open finds out whether the backing directory has a later version. */
	if (item->flags & ITEM_BACKED && !vfs_open(FROM_DAEMON, target->ino, O_RDONLY, &handle))
		vfs_close(handle);
	err = replica_source_begin(&source, target->ino);
	if (err == -EBUSY)
		note_warning(list->mover, batch, item, "is being written on the mount: not replicated");
	else if (err && err != -ESTALE)
		list->trouble.lost = ino_node(target->ino) + 1;
	if (err)
		return;
	if (source.id.version == target->version)
		source.id.draft = draft_of(list->mover, item);
	add_chunks(list, &source, 0, FILE_MAX_CHUNKS);
	replica_source_end(&source);
}

static void committed(struct mover *mover, const struct batch *batch)
{
	struct segment_list list = { .mover = mover };

	if (job.nr_nodes == 1)
		return;
	list.segments = xmalloc(PACKET_MOST_SEGMENTS * sizeof(*list.segments));
	batch_for_each(item, batch)
		if (!mover->stop && S_ISREG(item->stamp[SOURCE].mode) && item->stamp[SOURCE].size)
			add_file(&list, batch, item);
	send_list(&list);
	free(list.segments);
}

void replicate_init(void)
{
	static const struct replicator hooks = { written, committed };

	relay_serve();
	replicator = &hooks;
}
