/* Brings chunks here: out of the backing directory, or as replicas of what other nodes hold. */
#include <stdlib.h>
#include <string.h>

#include "fs/loop/buffer.h"
#include "fs/storage/disk.h"
#include "fs/storage/space.h"
#include "staging/prefetch/prefetch.h"
#include "staging/prefetch/replica_source.h"

/* The first files should not share the bandwidth with many later ones, so each fetch that ends lets one more run. */
#define FIRST_WIDTH 4

/* A cache evicts loaded chunks before it drops any replica, so those that the reader is done with must go first. */
static void drop_old_replicas(const struct prefetch *prefetch, uint64_t bytes)
{
	const uint64_t wanted = bytes * prefetch->nr_fetching,
		       room = replicas_bytes() ? store_space().free_bytes : wanted;

	if (room < wanted)
		replicas_shed_before(wanted - room, window_oldest_ns(prefetch));
}

static int keep(const struct fetch_task *fetch, const struct replica_id *id, const struct replica_chunk *chunk)
{
	const struct prefetch *prefetch = fetch->prefetch;
	int err;

	if (job.backing_path) {
		drop_old_replicas(prefetch, chunk->len);
		reclaim_make(NO_VOLUME, chunk->len);
	}
	/* Without a reader, to push out what this run has fetched would gain nothing. */
	if (!prefetch->ordered)
		return replica_put(id, chunk, prefetch->began_ns);
	/* One file may be larger than the node. */
	while ((err = replica_put(id, chunk, monotonic_ns())) == -ENOSPC &&
	       replica_forget_before(id->ino, window_passed_chunks(prefetch, fetch->item)))
		;
	return err;
}

static int copy(const struct fetch_task *fetch, struct replica_source *source, uint64_t chunk)
{
	const size_t len = replica_source_chunk_len(source, chunk);
	void *data = buffer_get(len);
	int err = replica_source_open(source);

	if (!err)
		err = replica_source_read(&source->id, chunk, data, len);
	if (!err)
		err = keep(fetch, &source->id, &(struct replica_chunk){ chunk, data, len, source->sparse });
	buffer_put(data, len);
	return err;
}

static bool is_hopeless(const struct fetch_task *fetch, uint64_t chunk)
{
	const struct prefetch *prefetch = fetch->prefetch;
	const uint64_t position = fetch->item->start + MIN(chunk * CHUNK_BYTES, fetch->item->bytes);

	if (prefetch->ordered)
		return false;
	return job.backing_path ? position > prefetch->room_bytes / 5 * 4 : prefetch->unfit_bytes != 0;
}

static bool is_elsewhere(uint32_t volume)
{
	return !volume_is_backing(volume) && volume_node(volume) != job.self;
}

static bool needs_loading(const struct replica_source *source, uint64_t chunk, uint32_t volume)
{
	return !is_elsewhere(volume) && !(source->id.version && replica_keep(&source->id, chunk));
}

/* Loads runs of chunks from the backing directory. For those that are here already, that counts as a use. */
static int load(const struct fetch_task *fetch, struct replica_source *source)
{
	uint64_t chunk = fetch->first, end;
	uint32_t volume;
	int result;

	for (; (result = replica_source_next(source, &chunk, fetch->end, &volume)) > 0 && !fetch->prefetch->ended;
	     chunk = end) {
		end = chunk + 1;
		if (!needs_loading(source, chunk, volume) || is_hopeless(fetch, chunk))
			continue;
		while (end < MIN(fetch->end, source->extent.end) && needs_loading(source, end, volume))
			end++;
		drop_old_replicas(fetch->prefetch, MIN((end - chunk) * CHUNK_BYTES, fetch->item->bytes));
		result = replica_source_open(source);
		if (!result)
			result = vfs_load(source->handle, chunk * CHUNK_BYTES, (end - chunk) * CHUNK_BYTES);
		if (result < 0 && result != -ENOSPC)
			break;
	}
	/* Another node may have been quicker, and then has what we need a replica of. */
	source->extent = (struct extent){ 0 };
	return MIN(result, 0);
}

static int copy_rest(const struct fetch_task *fetch, struct replica_source *source)
{
	struct prefetch *prefetch = fetch->prefetch;
	bool copied = false;
	uint32_t volume;
	int result = 0;

	for (uint64_t chunk = fetch->first; !result && !prefetch->ended; chunk++) {
		result = replica_source_next(source, &chunk, fetch->end, &volume);
		if (result <= 0)
			break;
		if ((!volume_is_backing(volume) && !is_elsewhere(volume)) ||
		    (source->id.version && replica_keep(&source->id, chunk)))
			result = 0;
		else if (volume_is_backing(volume) || is_hopeless(fetch, chunk))
			result = -ENOSPC;
		else if (!(result = source->id.version ? copy(fetch, source, chunk) : -EBUSY))
			copied = true;
		if (result == -ENOSPC) {
			prefetch->unfit_bytes += replica_source_chunk_len(source, chunk);
			result = 0;
		}
	}
	if (copied)
		replicas_announce(&source->id, 1, job.self);
	return result;
}

static void run_fetch(void *arg)
{
	struct fetch_task *fetch = arg;
	struct prefetch *prefetch = fetch->prefetch;
	struct list_item *item = fetch->item;
	struct replica_source source;
	int err = replica_source_begin(&source, fetch->ino);

	while (source.id.version && fetch->first < fetch->end && replica_keep(&source.id, fetch->first))
		fetch->first++;
	if (!err || err == -EBUSY)
		err = job.backing_path ? load(fetch, &source) : 0;
	if (!err)
		err = copy_rest(fetch, &source);
	replica_source_end(&source);
	if (err == -EBUSY && !item->failed)
		prefetch_note(prefetch, "warning", item->name, "it is being written, so it stays where it is");
	else if (err && !item->failed)
		prefetch_note(prefetch, "failure", item->name, strerror(err == -ESTALE ? ENOENT : -err));
	item->failed |= err != 0;
	item->nr_fetching--;
	prefetch->nr_fetching--;
	prefetch->width++;
	free(fetch);
	fetch_more(prefetch);
	prefetch_put(prefetch);
}

void fetch_more(struct prefetch *prefetch)
{
	const size_t nr_waiting = prefetch->nr_waiting;
	struct fetch_task fetch;

	while (prefetch->nr_fetching < MIN(FIRST_WIDTH + prefetch->width, prefetch->most_fetching) &&
	       prefetch_is_wanted(prefetch) && window_take(prefetch, &fetch)) {
		fetch.item->nr_fetching++;
		prefetch->nr_fetching++;
		prefetch->refs++;
		fiber_spawn(run_fetch, memcpy(xmalloc(sizeof(fetch)), &fetch, sizeof(fetch)));
	}
	if (nr_waiting != prefetch->nr_waiting || (!prefetch->next && !prefetch->nr_fetching))
		waitq_wake_all(&prefetch->changed);
}
