#include "fs/storage/lru.h"

#include <stdlib.h>

#include "fs/base/table.h"
#include "fs/cluster/job.h"
#include "fs/proto/backing.h"
#include "fs/proto/protocol.h"
#include "fs/storage/disk.h"

#define UNITS_PER_NODE 512
#define MAX_UNIT_CHUNKS 64
#define DISK_SHIFT 56

/* An object's unit 0 exists for as long as any other does, and heads their list. */
struct unit {
	struct table_link by_place;
	struct list by_use; /* unless it holds nothing */
	struct list siblings;
	uint32_t bytes;
	bool offered;
};

static struct {
	struct table units;
	struct list by_use, refused; /* the oldest first */
	bool recalled;
} lru;

static uint64_t unit_bytes(void)
{
	static uint64_t chunks;

	if (!chunks)
		chunks = MIN(MAX(disk_total_bytes() / CHUNK_BYTES / UNITS_PER_NODE, 1), MAX_UNIT_CHUNKS);
	return chunks * CHUNK_BYTES;
}

static struct unit *find(uint64_t ino, uint32_t disk, uint64_t index)
{
	return table_find(&lru.units, ino, (uint64_t)disk << DISK_SHIFT | index, struct unit, by_place);
}

static uint64_t index_of(const struct unit *unit)
{
	return unit->by_place.subkey & ((1ULL << DISK_SHIFT) - 1);
}

static struct unit *make(uint64_t ino, uint32_t disk, uint64_t index)
{
	struct unit *unit = xcalloc(1, sizeof(*unit));

	table_insert(&lru.units, &unit->by_place, ino, (uint64_t)disk << DISK_SHIFT | index);
	return unit;
}

static struct unit *get(uint64_t ino, uint32_t disk, uint64_t index)
{
	struct unit *unit = find(ino, disk, index), *head;

	if (unit || !index)
		return unit ? unit : make(ino, disk, 0);
	head = find(ino, disk, 0);
	unit = make(ino, disk, index);
	list_append(&(head ? head : make(ino, disk, 0))->siblings, &unit->siblings);
	return unit;
}

static void destroy(struct unit *unit)
{
	list_remove(&unit->by_use);
	list_remove(&unit->siblings);
	table_remove(&lru.units, &unit->by_place);
	free(unit);
}

static void put_last(struct unit *unit, struct list *list)
{
	list_remove(&unit->by_use);
	list_append(list, &unit->by_use);
	unit->offered = list == &lru.refused;
}

static void note_data(uint64_t ino, uint32_t disk, uint64_t offset, uint64_t end, struct list *list)
{
	for (uint64_t index = offset / unit_bytes(); index * unit_bytes() < end; index++) {
		struct unit *unit = get(ino, disk, index);

		unit->bytes = (uint32_t)MAX(unit->bytes, MIN(end - index * unit_bytes(), unit_bytes()));
		if (list == &lru.by_use || !list_linked(&unit->by_use))
			put_last(unit, list);
	}
}

void lru_wrote(uint64_t ino, uint32_t disk, uint64_t offset, uint64_t len)
{
	if (has_backing() && len)
		note_data(ino, disk, offset, offset + len, &lru.by_use);
}

static void touch_within(struct unit *unit, uint64_t first, uint64_t last)
{
	if (unit && list_linked(&unit->by_use) && index_of(unit) >= first && index_of(unit) <= last)
		put_last(unit, &lru.by_use);
}

void lru_read(uint64_t ino, uint32_t disk, uint64_t offset, uint64_t len)
{
	struct unit *head = has_backing() && len ? find(ino, disk, 0) : NULL;
	uint64_t first, last;

	if (!head)
		return;
	first = offset / unit_bytes();
	last = (offset + len - 1) / unit_bytes();
	if (last - first < MAX_UNIT_CHUNKS) {
		for (uint64_t index = first; index <= last; index++)
			touch_within(find(ino, disk, index), first, last);
		return;
	}
	touch_within(head, first, last);
	list_for_each(unit, &head->siblings, struct unit, siblings)
		touch_within(unit, first, last);
}

void lru_forget(uint64_t ino, uint32_t disk)
{
	struct unit *head = find(ino, disk, 0);

	if (!head)
		return;
	list_for_each(unit, &head->siblings, struct unit, siblings) {
		list_remove_first(&head->siblings);
		destroy(unit);
	}
	destroy(head);
}

static void recall_object(uint32_t disk, uint64_t ino)
{
	struct object_req req = { .ino = ino, .len = FILE_MAX_BYTES, .generation = UINT32_MAX };
	const uint32_t volume = volume_of(job.self, disk);
	struct object_rep data, hole;

	for (;; req.offset = roundup(hole.value, unit_bytes())) {
		req.len = FILE_MAX_BYTES - req.offset;
		req.action = OBJECT_SEEK_DATA;
		if (volume_ask(volume, req, &data) || data.value >= FILE_MAX_BYTES)
			return;
		req.offset = data.value;
		req.len = FILE_MAX_BYTES - req.offset;
		req.action = OBJECT_SEEK_HOLE;
		if (volume_ask(volume, req, &hole) || hole.value <= data.value)
			return;
		note_data(ino, disk, data.value, hole.value, &lru.refused);
	}
}

void lru_recall(void)
{

	if (lru.recalled || job.incarnation <= 1)
		return;
	lru.recalled = true;
	for (uint32_t disk = 0; disk < job.nr_disks; disk++)
		disk_each_file(disk, recall_object);
	lru_offer_again();
}

bool lru_offer(struct evict_req *req, uint64_t *bytes)
{
	struct unit *unit = list_first(&lru.by_use, struct unit, by_use);
	const uint64_t chunks = unit_bytes() / CHUNK_BYTES;

	if (!unit)
		return false;
	*req = (struct evict_req){
		.ino = unit->by_place.key,
		.first = index_of(unit) * chunks,
		.end = MIN((index_of(unit) + 1) * chunks, FILE_MAX_CHUNKS),
		.disk = (uint32_t)(unit->by_place.subkey >> DISK_SHIFT),
	};
	*bytes = unit->bytes;
	put_last(unit, &lru.refused);
	return true;
}

void lru_evicted(const struct evict_req *req)
{
	struct unit *unit = find(req->ino, req->disk, req->first * CHUNK_BYTES / unit_bytes());
	struct unit *head = find(req->ino, req->disk, 0);

	if (!unit || !head || !unit->offered)
		return;
	list_remove(&unit->by_use);
	unit->bytes = 0;
	if (unit != head)
		destroy(unit);
	if (!list_linked(&head->by_use) && list_empty(&head->siblings))
		destroy(head);
}

bool lru_offer_again(void)
{
	struct unit *first = list_first(&lru.by_use, struct unit, by_use);
	bool any = !list_empty(&lru.refused);

	list_for_each(unit, &lru.refused, struct unit, by_use)
		put_last(unit, first ? &first->by_use : &lru.by_use);
	return any;
}
