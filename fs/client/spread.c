#include "fs/client/spread.h"

#include <stdlib.h>

#include "fs/client/cache.h"
#include "fs/client/parcel.h"
#include "fs/client/reread.h"
#include "fs/cluster/tree.h"

/* After a read that others shared, so many files of up to that size are presumed to be shared too. */
#define PRESUMED_FILES 4
#define PRESUMED_FILE_BYTES (256 * KIB)
/* Likewise so many of the chunks that follow, for each that was shared. */
#define PRESUMED_CHUNKS 4
#define PRESUMED_MOST_CHUNKS 256
/* How many reads go the ordinary way after a first refusal, and after each further one. */
#define FIRST_PAUSE 4
#define PAUSE_FACTOR 8
#define LONGEST_PAUSE 256

static struct {
	struct spread_pause pause;
	unsigned int nr_presumed;
} small_files;

static struct spread_pause *pause_of(struct open_file *file, const struct attr *attr)
{
	return attr->size < SPREAD_LARGE_BYTES ? &small_files.pause : &file->spread.pause;
}

static bool is_leased(const struct open_file *file, struct found *found)
{
	return tree_is_used() && file->session && !file->nr_writable && !file->pin &&
	       cache_get_attr(file->ino, found) && !found->attr.writers && !found->attr.torn;
}

static bool is_worth_a_try(struct open_file *file, const struct found *found)
{
	return tree_is_forced() ||
	       ((found->is_popular || file->spread.has_read) && !pause_of(file, &found->attr)->left);
}

bool spread_is_likely(struct open_file *file)
{
	struct found found;

	return is_leased(file, &found) && is_worth_a_try(file, &found);
}

/* Whether no node has more than twice an even share. */
static bool lies_evenly(const struct extent *extents, size_t count)
{
	uint64_t *shares = xcalloc(job.nr_nodes, sizeof(*shares)), most = 0, total = 0;

	for (const struct extent *extent = extents; extent < extents + count; extent++) {
		uint64_t *share =
			&shares[volume_is_backing(extent->volume) ? 0 : volume_node(extent->volume) % job.nr_nodes];

		*share += extent->end - extent->first;
		total += extent->end - extent->first;
		most = MAX(most, *share);
	}
	free(shares);
	return most * job.nr_nodes <= 2 * total;
}

static bool learn_map(struct open_file *file)
{
	struct found before, after;
	struct extent *extents;
	uint32_t generation;
	bool has_learnt;
	int count;

	if (file->spread.has_asked_map || !is_leased(file, &before) || !before.attr.size)
		return false;
	count = parcel_map(&before.attr, &generation, &extents);
	/* If an owner refuses this map, the tree would only give it again. */
	file->spread.has_asked_map = true;
	/* An eviction leaves the version as it is. */
	has_learnt = count >= 0 && is_leased(file, &after) && after.attr.version == before.attr.version &&
		     generation >= after.attr.generation &&
		     map_learn(&file->map, generation, extents, (size_t)count, false);
	file->spread.lies_evenly =
		has_learnt && before.attr.size >= SPREAD_LARGE_BYTES && lies_evenly(extents, (size_t)count);
	free(extents);
	return has_learnt;
}

bool spread_learn_map(struct open_file *file)
{
	struct found found;

	/* All want the same map, whichever part of a large file they read. */
	return is_leased(file, &found) &&
	       (is_worth_a_try(file, &found) || (found.is_popular && found.attr.size >= SPREAD_LARGE_BYTES)) &&
	       learn_map(file);
}

static bool lies_here(const struct open_file *file, uint64_t chunk)
{
	struct extent extent;

	return map_find(&file->map, chunk, &extent) && volume_node(extent.volume) == job.self;
}

static void begin_pause(struct spread_pause *pause)
{
	if (!pause->left)
		pause->left = pause->last = MIN(MAX(pause->last * PAUSE_FACTOR, FIRST_PAUSE), LONGEST_PAUSE);
}

void spread_note_company(void)
{
	small_files.pause = (struct spread_pause){ 0 };
	small_files.nr_presumed = PRESUMED_FILES;
}

bool spread_prepare_open(struct open_file *file, enum pin wanted)
{
	struct found found;

	if (!is_leased(file, &found))
		return false;
	if (!is_worth_a_try(file, &found)) {
		small_files.pause.left -= small_files.pause.left != 0;
		return false;
	}
	if (!found.attr.size)
		return true;
	if (!learn_map(file))
		return false;
	/* No refusal would ever stop a node that reads its own files. */
	if (lies_here(file, 0) && found.attr.size < SPREAD_LARGE_BYTES)
		begin_pause(&small_files.pause);
	return !wanted || !lies_here(file, 0);
}

int64_t spread_extend_lease(struct open_file *file)
{
	struct found found;

	if (!is_leased(file, &found) || !(found.is_popular || file->spread.has_read || tree_is_forced()))
		return 0;
	vfs_keep_lease(file->ino);
	return is_leased(file, &found) ? found.attr_until_ns : 0;
}

static bool is_presumed(const struct spread *spread, uint64_t chunk)
{
	return tree_is_forced() || (chunk >= spread->presumed_first && chunk < spread->presumed_end);
}

static void note_shared(struct spread *spread, uint64_t chunk)
{
	if (chunk < spread->presumed_first || chunk >= spread->presumed_end + PRESUMED_CHUNKS)
		spread->presumed_first = spread->presumed_end = chunk;
	spread->presumed_end =
		MAX(spread->presumed_end,
		    chunk + MIN((chunk + 1 - spread->presumed_first) * PRESUMED_CHUNKS, PRESUMED_MOST_CHUNKS));
	small_files.nr_presumed = PRESUMED_FILES;
}

/* A reader that is ahead of all others would be refused again and again. */
static void look_back(struct spread *spread, const struct attr *attr, uint64_t chunk)
{
	const uint64_t offset = spread->refused_offset;
	bool is_shared;
	char byte;

	if (!spread->pause.last || spread->lies_evenly || offset / CHUNK_BYTES >= chunk ||
	    parcel_read(attr, &byte, 1, offset, false, &is_shared) < 0)
		return;
	spread->presumed_first = spread->presumed_end = chunk - MIN(chunk, FIRST_PAUSE);
	note_shared(spread, chunk - 1);
}

static size_t ask(struct open_file *file, const struct attr *attr, void *buffer, size_t len, uint64_t offset)
{
	struct spread_pause *pause = pause_of(file, attr);
	bool presumes = is_presumed(&file->spread, offset / CHUNK_BYTES), is_shared;
	int got;

	if (!presumes && attr->size >= SPREAD_LARGE_BYTES) {
		look_back(&file->spread, attr, offset / CHUNK_BYTES);
		presumes = is_presumed(&file->spread, offset / CHUNK_BYTES);
	}
	if (!presumes && attr->size <= PRESUMED_FILE_BYTES && small_files.nr_presumed) {
		small_files.nr_presumed--;
		file->spread.presumed_end = 1;
		presumes = true;
	}
	got = parcel_read(attr, buffer, len, offset, presumes, &is_shared);
	if (got == -ENODATA) {
		file->spread.refused_offset = offset;
		begin_pause(pause);
	}
	if (got < 0)
		return 0;
	file->spread.has_read = true;
	if (is_shared || !presumes) {
		note_shared(&file->spread, offset / CHUNK_BYTES);
		*pause = (struct spread_pause){ 0 };
	}
	return (size_t)got;
}

/* A read that touches no mark is taken for one of its neighbours, which is wrong where ranks interleave. */
static bool should_ask(struct open_file *file, const struct found *found, size_t len, uint64_t offset)
{
	struct spread_pause *pause = pause_of(file, &found->attr);
	const uint64_t chunk = offset / CHUNK_BYTES;

	if (is_presumed(&file->spread, chunk) || parcel_is_here(&found->attr, chunk))
		return true;
	/* All nodes have written such a file, and each most likely reads the header and then a part of its own. */
	if (file->spread.lies_evenly && !pause->last && chunk >= file->spread.presumed_end + PRESUMED_CHUNKS)
		*pause = (struct spread_pause){ LONGEST_PAUSE, LONGEST_PAUSE };
	if (is_worth_a_try(file, found))
		return reread_marks(offset, len) || (file->spread.has_read && !file->spread.lies_evenly);
	pause->left -= pause->left != 0;
	return false;
}

size_t spread_read(struct open_file *file, void *buffer, size_t len, uint64_t offset)
{
	const uint64_t chunk = offset / CHUNK_BYTES;
	struct spread *spread = &file->spread;
	bool is_trial = false;
	struct found found;
	size_t got = 0;

	/* One trial at a time, since its outcome settles the reads that wait. It needs the map, to spare own chunks. */
	if (!is_presumed(spread, chunk) && spread_is_likely(file)) {
		mutex_lock(&spread->trial);
		if (is_leased(file, &found) && found.attr.size > PRESUMED_FILE_BYTES)
			learn_map(file);
		is_trial = !is_presumed(spread, chunk);
		if (!is_trial)
			mutex_unlock(&spread->trial);
	}
	if (is_leased(file, &found) && offset < found.attr.size && !lies_here(file, chunk)) {
		len = MIN(MIN(len, found.attr.size - offset), CHUNK_BYTES - offset % CHUNK_BYTES);
		if (should_ask(file, &found, len, offset))
			got = ask(file, &found.attr, buffer, len, offset);
	}
	if (is_trial)
		mutex_unlock(&spread->trial);
	return got;
}
