#include "fs/fuse/padding.h"

#include "fs/base/clock.h"
#include "fs/client/open_file.h"
#include "fs/fuse/grace.h"
#include "fs/fuse/inode_table.h"
#include "fs/fuse/notify.h"

/* Each look has twice the time of the one before. */
#define FIRST_LOOK_NS NS_PER_MS
#define MAX_LOOKS 12
/* Reads that were under way at the first drop may be older than the size. */
#define MAX_DROPS 2
#define GRACE_NS (5 * NS_PER_S)

void padding_add(struct handle *handle, uint64_t end)
{
	struct padding *padding = &handle->file->padding;

	padding->first = MIN(padding->first, end);
	padding->first_since_drop = MIN(padding->first_since_drop, end);
}

bool padding_drop(uint64_t ino, uint64_t size)
{
	struct open_file *file;
	bool in_time = true;

	if (!inode_table_shows_padding(ino, size))
		return true;
	file = open_file_get(ino);
	mutex_lock(&file->padding.dropping);
	for (int drops = 0; drops < MAX_DROPS && in_time && inode_table_shows_padding(ino, size); drops++) {
		file->padding.first_since_drop = NO_PADDING;
		/* read() takes the page first and the size later, and a drop does not wait for one that is between. */
		in_time = notify_drop_pages(ino, file->padding.first, 0) && grace_wait(ino, awake_ns() + GRACE_NS);
		file->padding.first = file->padding.first_since_drop;
	}
	mutex_unlock(&file->padding.dropping);
	open_file_put(file);
	return !in_time || !inode_table_shows_padding(ino, size);
}

static bool may_reach_beyond(uint64_t ino, uint64_t end)
{
	return known_size(ino) && known_size(ino)->peak_bytes > end;
}

/*
 * The kernel lowers its size at a short read only if it has heard nothing of the inode meanwhile, so it must be made to
 * ask. A look that changes the size then waits for our very page, and only a later one comes back.
 */
static void lower_size(uint64_t ino, uint64_t end, unsigned int look)
{
	const int64_t deadline_ns = awake_ns() + (FIRST_LOOK_NS << look);
	uint64_t size;

	known_size(ino)->recent_bytes = 0;
	if (notify_look_at_inode(ino, look, deadline_ns, &size) && known_size(ino))
		known_size(ino)->peak_bytes = MAX(size, known_size(ino)->recent_bytes);
	/* This node's own truncation may have yet to take effect in the kernel. */
	if (look && may_reach_beyond(ino, end) && awake_ns() < deadline_ns)
		fiber_sleep(deadline_ns - awake_ns());
}

bool padding_admit(struct handle *handle, uint64_t end, unsigned int tries)
{
	struct open_file *file = handle->file;

	if (!file->nr_cached)
		return true;
	if (!may_reach_beyond(file->ino, end) || tries > MAX_LOOKS) {
		padding_add(handle, end);
		return true;
	}
	/* Mostly the file has just grown. */
	if (!tries)
		return false;
	mutex_lock(&file->padding.looking);
	if (may_reach_beyond(file->ino, end))
		lower_size(file->ino, end, tries - 1);
	mutex_unlock(&file->padding.looking);
	return false;
}
