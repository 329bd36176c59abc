#include "fs/storage/space.h"

#include "fs/db/db.h"
#include "fs/net/rpc.h"
#include "fs/proto/protocol.h"
#include "fs/storage/disk.h"
#include "fs/storage/object_table.h"
#include "fs/storage/replicas.h"
#include "fs/storage/second_copy.h"

struct store_space store_space(void)
{
	struct space space;

	object_count_all();
	space = disk_space();
	return (struct store_space){ space.used_bytes, space.free_bytes, db_count(DB_INODES), space.free_inodes };
}

bool space_reserve(uint32_t disk, uint64_t bytes)
{
	while (!disk_reserve(disk, bytes))
		if (!replicas_shed(bytes))
			return false;
	return true;
}

uint32_t space_next_disk(uint64_t bytes)
{
	uint32_t failing = NO_VOLUME, disk;

	while ((disk = disk_next(bytes, &failing)) == NO_VOLUME && replicas_shed(bytes))
		continue;
	/* Its error tells the writer more than chunks that go elsewhere without a word. */
	return disk == NO_VOLUME ? failing : disk;
}

static int serve_room(struct rpc *call)
{
	struct store_space here;
	uint64_t droppable;

	if (second_copy)
		second_copy->ask_room();
	here = store_space();
	/* Replicas are dropped for any write, so their room counts as free. */
	droppable = MIN(replicas_bytes(), here.used_bytes);
	*(struct space *)call->rep = (struct space){ here.used_bytes - droppable, here.free_bytes + droppable,
						     here.used_inodes, here.free_inodes };
	return 0;
}

static int serve_disk_room(struct rpc *call)
{
	const struct disk_room *req = call->req;
	struct disk_room *rep = call->rep;

	object_count_all();
	for (uint32_t disk = 0; disk < job.nr_disks; disk++) {
		uint64_t bytes = disk == req->disk ? 0 : disk_room(disk) + replicas_bytes_on(disk);

		if (bytes > rep->bytes)
			*rep = (struct disk_room){ .bytes = bytes, .disk = disk };
	}
	return 0;
}

void space_serve(void)
{

	rpc_serve(OP_ROOM, serve_room);
	rpc_serve(OP_DISK_ROOM, serve_disk_room);
}
