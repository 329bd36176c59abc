#include "fs/client/twins.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "fs/base/table.h"
#include "fs/cluster/job.h"
#include "fs/proto/local.h"

#define MEMORY_BLOCKS (64 * MIB / TWIN_BLOCK_BYTES)
#define EXCESS_BLOCKS (MEMORY_BLOCKS / 4)
#define MAX_PICKED_BLOCKS 32
/* Twins go to the store only while it has this many times their size free, and this much more. */
#define ROOM_FACTOR 8
#define SPARE_ROOM_BYTES (1024 * MIB)
/* Their files take at most one in so many of the daemon's descriptors. */
#define DESCRIPTOR_SHARE 16

struct block {
	struct table_link by_place; /* inode, and offset in blocks */
	struct list file_link, age_link;
	char *memory;
	bool is_stored, is_picked;
};

static struct {
	struct table blocks;
	struct list by_age;
	size_t nr_in_memory, nr_stored, nr_files;
} all;

static struct block *find(uint64_t ino, uint64_t offset)
{
	return table_find(&all.blocks, ino, offset / TWIN_BLOCK_BYTES, struct block, by_place);
}

static uint64_t offset_of(const struct block *block)
{
	return block->by_place.subkey * TWIN_BLOCK_BYTES;
}

static void make_newest(struct block *block, bool is_picked)
{
	list_remove(&block->age_link);
	list_append(&all.by_age, &block->age_link);
	block->is_picked = is_picked;
}

static struct block *get(struct twins *twins, uint64_t offset)
{
	struct block *block = find(twins->ino, offset);

	if (!block) {
		block = xcalloc(1, sizeof(*block));
		table_insert(&all.blocks, &block->by_place, twins->ino, offset / TWIN_BLOCK_BYTES);
		list_append(&twins->blocks, &block->file_link);
		make_newest(block, false);
	}
	return block;
}

static void destroy(struct block *block)
{
	all.nr_in_memory -= block->memory != NULL;
	all.nr_stored -= block->is_stored;
	table_remove(&all.blocks, &block->by_place);
	list_remove(&block->file_link);
	list_remove(&block->age_link);
	free(block->memory);
	free(block);
}

static bool may_store(struct twins *twins)
{
	struct rlimit files;

	if (job.capacity_bytes || disk_room(0) < ROOM_FACTOR * all.nr_stored * TWIN_BLOCK_BYTES + SPARE_ROOM_BYTES)
		return false;
	if (!twins->has_file && !getrlimit(RLIMIT_NOFILE, &files) && all.nr_files < files.rlim_cur / DESCRIPTOR_SHARE) {
		all.nr_files++;
		blocking_begin(BLOCKING_BRIEF);
		twins->fd = open(job.store_path, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
		blocking_end();
		twins->has_file = twins->fd >= 0;
		all.nr_files -= !twins->has_file;
	}
	return twins->has_file;
}

static int read_block(const struct twins *twins, const struct block *block, char *data, size_t len, uint64_t offset)
{
	ssize_t got = 1;
	size_t done = 0;

	if (block->memory) {
		memcpy(data, block->memory + offset % TWIN_BLOCK_BYTES, len);
		return 0;
	}
	if (block->is_stored) {
		blocking_begin(BLOCKING_COPY);
		while (done < len && (got = pread(twins->fd, data + done, len - done, (off_t)(offset + done))) > 0)
			done += (size_t)got;
		blocking_end();
	}
	memset(data + done, 0, len - done);
	return got < 0 ? -EIO : 0;
}

static int move_to_memory(const struct twins *twins, struct block *block)
{
	char *memory = xmalloc(TWIN_BLOCK_BYTES);
	int err = read_block(twins, block, memory, TWIN_BLOCK_BYTES, offset_of(block));

	if (err) {
		free(memory);
		return err;
	}
	all.nr_stored -= block->is_stored;
	all.nr_in_memory++;
	block->is_stored = false;
	block->memory = memory;
	return 0;
}

static bool store(const struct twins *twins, struct block *block, const char *data, size_t len, uint64_t offset)
{
	ssize_t written;

	all.nr_stored += !block->is_stored;
	block->is_stored = true;
	blocking_begin(BLOCKING_COPY);
	written = pwrite(twins->fd, data, len, (off_t)offset);
	blocking_end();
	return written == (ssize_t)len;
}

static int write_block(struct twins *twins, struct block *block, const char *data, size_t len, uint64_t offset)
{
	static char zeros[TWIN_BLOCK_BYTES];
	const bool is_zeros = !block->memory && !block->is_stored;
	int err;

	data = data ? data : zeros;
	if (is_zeros && !memcmp(data, zeros, len))
		return 0;
	if ((block->is_stored || (is_zeros && all.nr_in_memory >= MEMORY_BLOCKS && may_store(twins))) &&
	    store(twins, block, data, len, offset))
		return 0;
	err = block->memory ? 0 : move_to_memory(twins, block);
	if (!err)
		memcpy(block->memory + offset % TWIN_BLOCK_BYTES, data, len);
	return err;
}

int twins_put(struct twins *twins, const char *data, size_t len, uint64_t offset, bool is_new)
{
	int err = 0;

	for (size_t done = 0, part; done < len && !err; done += part) {
		struct block *block = get(twins, offset + done);

		part = MIN(len - done, TWIN_BLOCK_BYTES - (offset + done) % TWIN_BLOCK_BYTES);
		if (is_new)
			make_newest(block, false);
		err = write_block(twins, block, data ? data + done : NULL, part, offset + done);
	}
	return err;
}

int twins_get(struct twins *twins, char *data, size_t len, uint64_t offset)
{
	const struct block *block = find(twins->ino, offset);

	return block ? read_block(twins, block, data, len, offset) : -ENOENT;
}

void twins_clear(struct twins *twins)
{
	list_for_each(block, &twins->blocks, struct block, file_link)
		destroy(block);
	if (!twins->has_file)
		return;
	twins->has_file = false;
	all.nr_files--;
	blocking_begin(BLOCKING_LONG);
	close(twins->fd);
	blocking_end();
}

/* The kernel cannot hold more pages than the host has memory. */
static size_t most_blocks(void)
{
	static size_t most;

	if (!most)
		most = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)getpagesize() / TWIN_BLOCK_BYTES;
	return most;
}

bool twins_exist(void)
{
	return all.blocks.count != 0;
}

bool twins_are_too_many(bool by_far)
{
	const size_t excess = by_far ? EXCESS_BLOCKS : 0;

	return all.nr_in_memory > MEMORY_BLOCKS + excess || all.blocks.count > most_blocks() + excess;
}

uint64_t twins_pick(uint64_t *ino, uint64_t *offset)
{
	struct block *block = list_first(&all.by_age, struct block, age_link);
	uint64_t len = 0;

	*ino = block->by_place.key;
	*offset = offset_of(block);
	do {
		make_newest(block, true);
		len += TWIN_BLOCK_BYTES;
		block = list_first(&all.by_age, struct block, age_link);
	} while (len < MAX_PICKED_BLOCKS * TWIN_BLOCK_BYTES && block == find(*ino, *offset + len));
	return len;
}

void twins_drop_picked(struct twins *twins, uint64_t offset, uint64_t len)
{
	for (uint64_t at = offset; at < offset + len; at += TWIN_BLOCK_BYTES) {
		struct block *block = find(twins->ino, at);

		if (!block || !block->is_picked)
			continue;
		if (block->is_stored) {
			blocking_begin(BLOCKING_BRIEF);
			fallocate(twins->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)at, TWIN_BLOCK_BYTES);
			blocking_end();
		}
		destroy(block);
	}
}
