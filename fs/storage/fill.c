/*
 * Writes many new, small files at once. Making a store file and its first page is nearly half the cost of such a file,
 * and too short a step to hand to another thread. A whole batch of them is not, and meanwhile the node lock is free.
 */
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/proto/protocol.h"
#include "fs/storage/disk.h"
#include "fs/storage/lru.h"
#include "fs/storage/object_table.h"
#include "fs/storage/second_copy.h"
#include "fs/storage/space.h"

#define SECURE_WIDTH 16

struct fill_slot {
	struct object *object; /* locked, with room reserved; or NULL if the file is left undone */
	uint64_t reserved_bytes, used_bytes;
	int fd;
};

static void take_object(const struct object_req *req, struct fill_slot *slot)
{
	struct object *object;

	if (!req->len || job.stands_in || req->disk >= job.nr_disks)
		return;
	object = object_take(req->ino, req->disk);
	slot->reserved_bytes = roundup(req->len, disk_block_bytes());
	if (object->fd >= 0 || object->doubted || object->refs > 1 || req->generation < object->generation ||
	    !space_reserve(req->disk, slot->reserved_bytes)) {
		object_put(object);
		return;
	}
	object_lock(object);
	slot->object = object;
}

/* Without the node lock. */
static void write_file(struct object_fill *fill, struct fill_slot *slot)
{
	struct stat file;

	slot->fd = disk_create_file(fill->req.disk, fill->req.ino);
	if (slot->fd < 0)
		return;
	fill->done = pwrite(slot->fd, fill->data, fill->req.len, 0) == (ssize_t)fill->req.len;
	slot->used_bytes = fstat(slot->fd, &file) ? 0 : (uint64_t)file.st_blocks * S_BLKSIZE;
}

static void put_object(const struct fill_slot *slot, uint64_t len)
{
	struct object *object = slot->object;

	if (slot->fd >= 0) {
		object->fd = slot->fd;
		object->used_bytes = slot->used_bytes;
		disk_count_new_file(object->disk, object->ino, slot->used_bytes);
		if (second_copy)
			second_copy->changed(object, CHANGE_WRITE, (struct span){ 0, len });
		lru_wrote(object->ino, object->disk, 0, len);
	}
	disk_unreserve(object->disk, slot->reserved_bytes);
	object_unlock(object);
	object_put(object);
}

/* Side by side, since they are about to be closed one after the other. A failure shows then. */
static int secure_filled(void *fills, size_t i)
{
	const struct object_fill *fill = (const struct object_fill *)fills + i;

	if (fill->done)
		volume_ask(volume_of(job.self, fill->req.disk),
			   (struct object_req){ .ino = fill->req.ino, .action = OBJECT_SECURE }, NULL);
	return 0;
}

void objects_fill(struct object_fill *fills, size_t count)
{
	/* New files share a folder, and threads that wait for its lock in the kernel spin. */
	static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
	struct fill_slot *slots = xcalloc(count, sizeof(*slots));

	for (size_t i = 0; i < count; i++)
		take_object(&fills[i].req, &slots[i]);
	blocking_begin(BLOCKING_LONG);
	pthread_mutex_lock(&one_at_a_time);
	for (size_t i = 0; i < count; i++)
		if (slots[i].object)
			write_file(&fills[i], &slots[i]);
	pthread_mutex_unlock(&one_at_a_time);
	blocking_end();
	for (size_t i = 0; i < count; i++)
		if (slots[i].object)
			put_object(&slots[i], fills[i].req.len);
	free(slots);
	if (second_copy)
		fiber_each(count, SECURE_WIDTH, secure_filled, fills);
}
