#include "fs/client/backing_readahead.h"

#include <stdlib.h>

#include "fs/client/cache.h"
#include "fs/client/locate.h"
#include "fs/client/spread.h"
#include "fs/proto/backing.h"
#include "fs/proto/local.h"

#define MAX_WINDOW_CHUNKS 48
/* One reader looks ahead by at most this share of the node, and all of them by twice that. */
#define WINDOW_SHARE 8
/* A reader that has not come this far may only want the header. */
#define MIN_RUN_BYTES (256 * KIB)
#define MAX_RUNNING 32
#define LOAD_WIDTH 4

struct load_run {
	struct open_file *file;
	uint64_t first, end;
};

static size_t nr_running;
static uint64_t running_chunks;

static int load_range(struct open_file *file, uint64_t first, uint64_t end)
{
	for (int tries = 0; first < end;) {
		struct located_range piece;
		int err = locate(file, first * CHUNK_BYTES, (end - first) * CHUNK_BYTES, &piece);

		if (!err && piece.node == BACKING_NODE)
			err = ++tries > MAX_REMAPS ? -EIO
						   : load_chunks(file->ino, first, first + chunks_for(piece.req.len));
		else if (!err)
			first += chunks_for(piece.req.len);
		if (err)
			return err;
	}
	return 0;
}

static void load_ahead(void *arg)
{
	struct load_run *run = arg;

	load_range(run->file, run->first, run->end);
	nr_running--;
	running_chunks -= run->end - run->first;
	open_file_put(run->file);
	free(run);
}

static uint64_t window_chunks(void)
{
	return MIN(disk_total_bytes() / CHUNK_BYTES / WINDOW_SHARE, MAX_WINDOW_CHUNKS);
}

static uint64_t step_chunks(uint64_t window)
{
	return MIN(MAX(window / LOAD_WIDTH, 1), MAX_LOAD_CHUNKS);
}

static void start_run(struct open_file *file, uint64_t first, uint64_t end)
{
	struct load_run *run = xmalloc(sizeof(*run));

	*run = (struct load_run){ file, first, end };
	file->refs++;
	nr_running++;
	running_chunks += end - first;
	fiber_spawn(load_ahead, run);
}

/* As far as can be told without a message. */
static bool is_all_in_stores(const struct open_file *file, uint64_t first, uint64_t end)
{
	struct extent extent;
	struct found found;

	if (cache_get_attr(file->ino, &found))
		end = MIN(end, chunks_for(found.attr.size));
	while (first < end && map_find(&file->map, first, &extent))
		first = extent.end;
	return first >= end;
}

void backing_readahead_follow(struct handle *handle, uint64_t offset, uint64_t len)
{
	struct backing_readahead *ahead = &handle->backing_readahead;
	const uint64_t chunk = offset / CHUNK_BYTES, next = chunks_for(offset + len);
	uint64_t window, step;

	if (!has_backing() || !len || offset + len > FILE_MAX_BYTES - MAX_WINDOW_CHUNKS * CHUNK_BYTES)
		return;
	/* Home loads what is spread. */
	if (spread_is_likely(handle->file))
		return;
	/* Under a grant, a process reads what has been loaded without a word to us. */
	if (offset != ahead->next_offset && (offset < ahead->next_offset || !ahead->end || chunk > ahead->end))
		*ahead = (struct backing_readahead){ .next_offset = offset + len, .run_first = chunk };
	else
		ahead->next_offset = offset + len;
	if (offset + len < ahead->run_first * CHUNK_BYTES + MIN_RUN_BYTES ||
	    (ahead->run_first && chunk == ahead->run_first))
		return;
	window = MIN(2 * (next - ahead->run_first) + 2, window_chunks());
	step = step_chunks(window);
	ahead->end = MAX(ahead->end, next);
	for (; ahead->end + step <= next + window && nr_running < MAX_RUNNING && running_chunks < 2 * window_chunks();
	     ahead->end += step)
		if (!is_all_in_stores(handle->file, ahead->end, ahead->end + step))
			start_run(handle->file, ahead->end, ahead->end + step);
}

static int load_step(void *arg, size_t i)
{
	const struct load_run *all = arg;
	const uint64_t step = step_chunks(window_chunks()), first = all->first + i * step;

	return load_range(all->file, first, MIN(first + step, all->end));
}

int vfs_load(struct handle *handle, uint64_t offset, uint64_t len)
{
	const uint64_t step = step_chunks(window_chunks());
	struct load_run all = { handle->file, offset / CHUNK_BYTES, 0 };
	struct found found;
	int err = has_backing() ? vfs_getattr(handle->file->ino, &found) : 1;

	if (err || offset >= found.attr.size)
		return MIN(err, 0);
	for (uint32_t disk = 0; disk < job.nr_disks; disk++)
		lru_read(handle->file->ino, disk, offset, MIN(len, found.attr.size - offset));
	all.end = chunks_for(offset + MIN(len, found.attr.size - offset));
	return fiber_each((all.end - all.first + step - 1) / step, LOAD_WIDTH, load_step, &all);
}
