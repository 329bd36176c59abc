/*
 * Writes many new, small files at once. Making a store file and its first page is nearly half the cost of such a file,
 * and too short a step to hand to another thread. A whole batch of them is not, and meanwhile the node lock is free.
 */
#include <pthread.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/client/locate.h"
#include "fs/cluster/counters.h"
#include "fs/storage/disk.h"
#include "fs/storage/lru.h"
#include "fs/storage/object.h"

/* Several fibers may each have a group's descriptors open. */
#define SHARE_OF_DESCRIPTORS 64

struct slot {
	struct piece piece;
	struct object *object; /* locked, with room reserved; or NULL if the file is left to vfs_write() */
	uint64_t reserved_bytes, used_bytes;
	int fd;
};

static void take_object(const struct fill *fill, struct slot *slot)
{
	const struct object_req *req = &slot->piece.req;
	struct object *object;

	if (slot->piece.node != job.self || req->len != fill->len || req->disk >= job.nr_disks)
		return;
	object = object_take(req->ino, req->disk);
	slot->reserved_bytes = roundup(fill->len, disk_block_bytes());
	if (object->fd >= 0 || object->doubted || object->refs > 1 || req->generation < object->generation ||
	    !disk_reserve(req->disk, slot->reserved_bytes)) {
		object_put(object);
		return;
	}
	object_lock(object);
	slot->object = object;
}

/* Without the node lock. */
static void write_file(struct fill *fill, struct slot *slot)
{
	struct stat file;

	slot->fd = disk_create_file(slot->piece.req.disk, slot->piece.req.ino);
	if (slot->fd < 0)
		return;
	fill->done = pwrite(slot->fd, fill->data, fill->len, 0) == (ssize_t)fill->len;
	slot->used_bytes = fstat(slot->fd, &file) ? 0 : (uint64_t)file.st_blocks * S_BLKSIZE;
}

static void put_object(const struct slot *slot)
{
	struct object *object = slot->object;

	if (slot->fd >= 0) {
		object->fd = slot->fd;
		object->used_bytes = slot->used_bytes;
		disk_count_new_file(object->disk, object->ino, slot->used_bytes);
		lru_wrote(object->ino, object->disk, 0, slot->piece.req.len);
	}
	disk_unreserve(object->disk, slot->reserved_bytes);
	object_unlock(object);
	object_put(object);
}

static void fill_group(struct fill *fills, size_t count)
{
	/* New files share a folder, and threads that wait for its lock in the kernel spin. */
	static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
	struct slot *slots = xcalloc(count, sizeof(*slots));

	for (size_t i = 0; i < count; i++)
		if (!fills[i].len || locate_for_writing(fills[i].handle->file, 0, fills[i].len, &slots[i].piece))
			slots[i].piece.node = NO_NODE;
	for (size_t i = 0; i < count; i++)
		take_object(&fills[i], &slots[i]);

	blocking_begin(BLOCKING_LONG);
	pthread_mutex_lock(&one_at_a_time);
	for (size_t i = 0; i < count; i++)
		if (slots[i].object)
			write_file(&fills[i], &slots[i]);
	pthread_mutex_unlock(&one_at_a_time);
	blocking_end();

	for (size_t i = 0; i < count; i++)
		if (slots[i].object)
			put_object(&slots[i]);
	for (size_t i = 0; i < count; i++) {
		fills[i].done = fills[i].done && !open_file_wrote(fills[i].handle->file, 0, fills[i].len, false) &&
				!growth_wrote(fills[i].handle->file,
					      (struct extension){ fills[i].len, slots[i].piece.req.generation, false });
		counters_piece(false, true, false, fills[i].done ? (int64_t)fills[i].len : 0);
	}
	free(slots);
}

void vfs_fill(struct fill *fills, size_t count)
{
	struct rlimit files = { 0 };
	size_t most;

	getrlimit(RLIMIT_NOFILE, &files);
	most = MAX(files.rlim_cur / SHARE_OF_DESCRIPTORS, 1);
	for (size_t at = 0; at < count; at += MIN(count - at, most))
		fill_group(fills + at, MIN(count - at, most));
}
