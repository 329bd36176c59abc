#include "fs/cluster/inputs.h"

#include <string.h>

#include "fs/base/table.h"

#define BLOCK_INODES 32

struct opened {
	struct table_link by_first;
	struct inode_block block;
};

static struct table by_first;
static struct opened **opened;
static struct input *staged;
static size_t nr_staged;

void inputs_note_staged(uint64_t ino, uint64_t bytes, const char *dir, const char *name)
{
	const char *last_dir = nr_staged ? staged[nr_staged - 1].dir : "";

	if (!(nr_staged & (nr_staged + 1)))
		staged = xrealloc(staged, 2 * (nr_staged + 1) * sizeof(*staged));
	staged[nr_staged++] = (struct input){ ino, bytes, realtime_ns(),
					      strcmp(dir, last_dir) ? xstrdup(dir) : last_dir, xstrdup(name) };
}

static struct inode_block block_of(uint64_t ino)
{
	return (struct inode_block){ ino - ino % BLOCK_INODES, 1U << ino % BLOCK_INODES };
}

void inputs_merge(struct inode_block block)
{
	struct opened *found = table_find(&by_first, block.first, 0, struct opened, by_first);
	const size_t count = by_first.count;

	if (!found) {
		if (!(count & (count + 1)))
			opened = xrealloc(opened, 2 * (count + 1) * sizeof(struct opened *));
		found = opened[count] = xcalloc(1, sizeof(*found));
		found->block.first = block.first;
		table_insert(&by_first, &found->by_first, block.first, 0);
	}
	found->block.bits |= block.bits;
}

void inputs_note_opened(uint64_t ino)
{
	inputs_merge(block_of(ino));
}

bool inputs_was_opened(uint64_t ino)
{
	const struct inode_block block = block_of(ino);
	const struct opened *found = table_find(&by_first, block.first, 0, struct opened, by_first);

	return found && found->block.bits & block.bits;
}

const struct inode_block *inputs_opened(size_t index)
{
	return index < by_first.count ? &opened[index]->block : NULL;
}

const struct input *inputs_staged(size_t index)
{
	return index < nr_staged ? &staged[index] : NULL;
}
