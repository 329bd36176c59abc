/*
 * --replicate. The engine stages each file in once, as ever, and the node that took a block from the source passes it
 * on at once, as a draft. When files have landed, they are offered to all nodes: drafts become copies, and whatever
 * is lacking then is sent. That is also the way of small files, and of those that needed no copying.
 */
#include "staging/prefetch/replicate.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "staging/copy/engine.h"
#include "staging/prefetch/relay.h"
#include "staging/prefetch/source.h"

#define BLOCKS_AT_ONCE 24
#define LOAD_CHUNKS 8

enum {
	WARNED_FULL = 1 << 16,
	WARNED_FAILING = 1 << 17,
	WARNED_LOST = 1 << 18,
};

struct cargo {
	struct share *share;
	struct copies_rep trouble;
	struct copy_segment *segments;
	size_t count;
};

struct block {
	struct share *share;
	struct source source;
	uint64_t first, end;
};

static struct slots blocks = { .free = BLOCKS_AT_ONCE };

/* The same for all pieces of one attempt at a file, through an interruption too. */
static uint64_t draft_of(const struct share *share, const struct item *item)
{
	return item->nonce ? item->nonce : (share->id * MOST_ATTEMPTS * 2 + item->attempts) * 2;
}

static void warn(struct share *share, const struct copies_rep *trouble)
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

	for (size_t i = 0; i < ARRAY_SIZE(kinds) && !share->stop; i++)
		if (kinds[i].node && kinds[i].node <= job.nr_nodes)
			note_once(share, kinds[i].bit, "--replicate: node %u (%s) %s; %s", kinds[i].node - 1,
				  job.nodes[kinds[i].node - 1].host, kinds[i].cause, kinds[i].advice);
}

static void ship(struct cargo *cargo)
{
	struct replica_id *ids = xcalloc(cargo->count, sizeof(*ids));
	size_t nr_ids = 0;

	for (size_t i = 0; i < cargo->count; i++)
		if (!nr_ids || ids[nr_ids - 1].ino != cargo->segments[i].id.ino)
			ids[nr_ids++] = cargo->segments[i].id;
	if (nr_ids && ids[0].version)
		cargo->count = relay_offer(cargo->share, cargo->segments, cargo->count, &cargo->trouble);
	relay_data(cargo->share, cargo->segments, cargo->count, &cargo->trouble);
	/* Last, so that home withdraws whatever a change has overtaken. */
	replicas_announce(ids, nr_ids, NO_NODE);
	warn(cargo->share, &cargo->trouble);
	cargo->count = 0;
	free(ids);
}

/* What is loaded here needs no copy here. If it cannot be, sending it will find out why. */
static void load(struct source *source, uint64_t chunk, uint64_t end, uint32_t *volume)
{
	const uint64_t count = MIN(MIN(source->extent.end, end) - chunk, LOAD_CHUNKS);
	struct extent extent;

	if (source_open(source) || vfs_load(source->handle, chunk * CHUNK_BYTES, count * CHUNK_BYTES) < 0 ||
	    vfs_extents(source->id.ino, chunk, &extent, 1) <= 0 || extent.first > chunk)
		return;
	source->extent = extent;
	*volume = extent.volume;
}

static void add_chunks(struct cargo *cargo, struct source *source, uint64_t chunk, uint64_t end)
{
	uint32_t volume;
	int found = 0;

	for (; !cargo->share->stop && (found = source_next(source, &chunk, end, &volume)) > 0; chunk++) {
		if (volume_is_backing(volume))
			load(source, chunk, end, &volume);
		cargo->segments[cargo->count++] = (struct copy_segment){
			.id = source->id,
			.chunk = chunk,
			.len = (uint32_t)source_chunk_len(source, chunk),
			.owner = volume_is_backing(volume) ? NO_NODE : volume_node(volume),
			.sparse = source->sparse,
		};
		if (cargo->count == PACKET_MOST_SEGMENTS)
			ship(cargo);
	}
	if (found < 0 && found != -ESTALE)
		cargo->trouble.lost = ino_node(source->id.ino) + 1;
}

static void send_block(void *arg)
{
	struct block *block = arg;
	struct copy_segment segments[BLOCK_BYTES / CHUNK_BYTES];
	struct cargo cargo = { .share = block->share, .segments = segments };

	add_chunks(&cargo, &block->source, block->first, block->end);
	ship(&cargo);
	source_end(&block->source);
	free(block);
}

static void written(struct share *share, struct crew *crew, const struct item *item, uint64_t offset, uint64_t len)
{
	const struct stamp *from = &item->stamp[SOURCE];
	struct block *block;

	if (job.nr_nodes == 1)
		return;
	block = xmalloc(sizeof(*block));
	*block = (struct block){
		.share = share,
		.source = { { item->stamp[TARGET].ino, 0, draft_of(share, item) },
			    from->size,
			    from->used_bytes < from->size },
		.first = offset / CHUNK_BYTES,
		.end = chunks_for(offset + MIN(len, BLOCK_BYTES)),
	};
	crew_start(crew, &blocks, send_block, block);
}

static void add_file(struct cargo *cargo, const struct batch *batch, const struct item *item)
{
	const struct stamp *target = &item->stamp[TARGET];
	struct source source;
	struct handle *handle;
	int err;

	/* An open finds out whether the backing directory has a later version. */
	if (item->flags & ITEM_BACKED && !vfs_open(FROM_DAEMON, target->ino, O_RDONLY, &handle))
		vfs_close(handle);
	err = source_begin(&source, target->ino);
	if (err == -EBUSY)
		note_warning(cargo->share, batch, item, "is being written on the mount: not replicated");
	else if (err && err != -ESTALE)
		cargo->trouble.lost = ino_node(target->ino) + 1;
	if (err)
		return;
	if (source.id.version == target->version)
		source.id.draft = draft_of(cargo->share, item);
	add_chunks(cargo, &source, 0, FILE_MAX_CHUNKS);
	source_end(&source);
}

static void landed(struct share *share, const struct batch *batch)
{
	struct cargo cargo = { .share = share };

	if (job.nr_nodes == 1)
		return;
	cargo.segments = xmalloc(PACKET_MOST_SEGMENTS * sizeof(*cargo.segments));
	batch_for_each(item, batch)
		if (!share->stop && S_ISREG(item->stamp[SOURCE].mode) && item->stamp[SOURCE].size)
			add_file(&cargo, batch, item);
	ship(&cargo);
	free(cargo.segments);
}

void replicate_init(void)
{
	static const struct replicator hooks = { written, landed };

	relay_serve();
	replicator = &hooks;
}
