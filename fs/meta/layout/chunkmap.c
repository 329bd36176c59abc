#include "fs/meta/layout/chunkmap.h"

#include <stdlib.h>
#include <string.h>

#include "fs/db/db.h"
#include "fs/net/multicast.h"
#include "fs/proto/backing.h"
#include "fs/proto/protocol.h"

#define EXTENTS_PER_CHANGE 512
#define ASK_WIDTH 64

/* Keyed by the inode and the extent's end, so that one seek finds the extent that holds a chunk. */
struct stored_extent {
	uint64_t first;
	uint32_t volume, unused;
};

_Static_assert(sizeof(struct stored_extent) == 16 && sizeof(struct owner) == 24, "store format");

static int unpack(uint64_t end, struct db_bytes value, struct extent *extent)
{
	struct stored_extent stored = { .volume = NO_VOLUME };

	memcpy(&stored, value.data, MIN(value.len, sizeof(stored)));
	*extent = (struct extent){ .first = stored.first, .end = end, .volume = stored.volume };
	return 0;
}

int chunkmap_find(const struct inode *inode, uint64_t chunk, struct extent *extent)
{
	struct db_bytes value;
	uint64_t end;
	int err;

	if (chunk >= FILE_MAX_CHUNKS)
		return -ENOENT;
	if (inode->flags & INODE_AT_HOME) {
		*extent = (struct extent){ .end = FILE_MAX_CHUNKS, .volume = inode_home_volume(inode) };
		return 0;
	}
	err = db_seek_within(DB_EXTENTS, inode->attr.ino, chunk + 1, &end, &value);
	return err ? err : unpack(end, value, extent);
}

int chunkmap_find_before(const struct inode *inode, uint64_t chunk, struct extent *extent)
{
	struct db_key start = db_key(inode->attr.ino, chunk);
	struct db_bytes key, value;
	int err;

	if (!chunk)
		return -ENOENT;
	err = chunkmap_find_at(inode, chunk - 1, extent);
	if (err != -ENOENT)
		return err;
	err = db_seek_back(DB_EXTENTS, DB_BYTES(start), &key, &value);
	if (err || db_key_first(key) != inode->attr.ino)
		return err ? err : -ENOENT;
	return unpack(db_key_second(key), value, extent);
}

int chunkmap_find_at(const struct inode *inode, uint64_t chunk, struct extent *extent)
{
	const int err = chunkmap_find(inode, chunk, extent);

	return !err && extent->first > chunk ? -ENOENT : err;
}

bool chunkmap_find_holes(const struct inode *inode, uint64_t first, uint64_t end, struct extent *holes)
{
	struct extent next;
	bool found;

	while ((found = first < end && !chunkmap_find(inode, first, &next)) && next.first <= first)
		first = next.end;
	*holes = (struct extent){ .first = first, .end = found ? MIN(next.first, end) : end };
	return first < end;
}

int64_t chunkmap_backing_bytes(const struct inode *inode)
{
	struct extent extent = { 0 };
	uint64_t chunks = 0;
	int err = 0;

	while (has_backing() && !(err = chunkmap_find(inode, extent.end, &extent)))
		chunks += volume_is_backing(extent.volume) ? extent.end - extent.first : 0;
	return unless_absent(err) ? err : (int64_t)MIN(chunks * CHUNK_BYTES, FILE_MAX_BYTES);
}

static void put(uint64_t ino, uint64_t first, uint64_t end, uint32_t volume)
{
	struct stored_extent stored = { .first = first, .volume = volume };
	struct db_key key = db_key(ino, end);

	db_put(DB_EXTENTS, DB_BYTES(key), DB_BYTES(stored));
}

/* Takes chunks first to end - 1 out of `extent`. */
static void carve(uint64_t ino, const struct extent *extent, uint64_t first, uint64_t end)
{
	struct db_key key = db_key(ino, extent->end);

	if (extent->end > end)
		put(ino, end, extent->end, extent->volume);
	else
		db_delete(DB_EXTENTS, DB_BYTES(key));
	if (extent->first < first)
		put(ino, extent->first, first, extent->volume);
}

void chunkmap_set(const struct inode *inode, uint64_t first, uint64_t end, uint32_t volume)
{
	uint64_t ino = inode->attr.ino;
	struct extent extent;

	if (inode->flags & INODE_AT_HOME || first >= end)
		return;
	/* Neighbours of the same volume become part of the new extent. */
	if (first && !chunkmap_find_at(inode, first - 1, &extent) && extent.volume == volume)
		first = extent.first;
	if (!chunkmap_find_at(inode, end, &extent) && extent.volume == volume)
		end = extent.end;
	while (!chunkmap_find(inode, first, &extent) && extent.first < end)
		carve(ino, &extent, first, end);
	if (volume != NO_VOLUME)
		put(ino, first, end, volume);
}

static bool is_among(uint32_t volume, const uint32_t *volumes, size_t count)
{
	while (count--)
		if (volumes[count] == volume)
			return true;
	return false;
}

int chunkmap_cut(const struct inode *inode, uint64_t first, const uint32_t *kept, size_t nr_kept)
{
	struct extent extent;
	int err = 0;

	while (!err && !(inode->flags & INODE_AT_HOME) && !(err = chunkmap_find(inode, first, &extent))) {
		err = db_begin(DB_FREES);
		if (err)
			break;
		for (int i = 0; i < EXTENTS_PER_CHANGE && !chunkmap_find(inode, first, &extent); i++) {
			if (!is_among(extent.volume, kept, nr_kept))
				carve(inode->attr.ino, &extent, first, FILE_MAX_CHUNKS);
			first = extent.end;
		}
		err = db_commit();
	}
	return unless_absent(err);
}

int owner_get(uint64_t ino, uint32_t volume, struct owner *owner)
{
	struct db_key key = db_key(ino, volume);

	return db_read(DB_OWNERS, DB_BYTES(key), owner, sizeof(*owner));
}

int owners_list(uint64_t ino, bool with_vacant, struct owners *owners)
{
	struct db_key start = db_key(ino, 0);
	struct db_bytes key, value;
	int err = db_seek(DB_OWNERS, DB_BYTES(start), &key, &value);

	*owners = (struct owners){ 0 };
	for (; !err && db_key_first(key) == ino; err = db_next(DB_OWNERS, &key, &value)) {
		struct owner owner = { .volume = NO_VOLUME };

		memcpy(&owner, value.data, MIN(value.len, sizeof(owner)));
		if (owner.vacant && !with_vacant)
			continue;
		owners->rows = xrealloc(owners->rows, (owners->count + 1) * sizeof(owner));
		owners->rows[owners->count++] = owner;
	}
	return unless_absent(err);
}

struct asking {
	const struct object_req *req;
	struct owners *owners;
};

static int ask_owner(void *arg, size_t i)
{
	const struct asking *asking = arg;

	return volume_ask(asking->owners->rows[i].volume, *asking->req, &asking->owners->reps[i]);
}

static int ask_owners_on_disk(void *arg, size_t disk)
{
	const struct asking *asking = arg;
	const struct owners *owners = asking->owners;
	struct object_rep *reps = xcalloc(owners->count, sizeof(*reps));
	uint32_t *nodes = xcalloc(owners->count, sizeof(*nodes));
	int err, *results = xcalloc(owners->count, sizeof(*results));
	struct object_req req = *asking->req;
	size_t count = 0;

	req.disk = (uint16_t)disk;
	for (size_t i = 0; i < owners->count; i++)
		if (volume_disk(owners->rows[i].volume) == disk)
			nodes[count++] = volume_node(owners->rows[i].volume);
	err = multicast_ask(nodes, count, OP_OBJECT, &req, results, reps);
	for (size_t i = 0, asked = 0; i < owners->count; i++)
		if (volume_disk(owners->rows[i].volume) == disk)
			owners->reps[i] = reps[asked++];
	free(results);
	free(nodes);
	free(reps);
	return err;
}

/* A cut that a relay delivered late would take later writes with it. */
static bool may_be_relayed(const struct object_req *req, const struct owners *owners)
{
	for (size_t i = 0; i < owners->count; i++)
		if (volume_disk(owners->rows[i].volume) >= job.nr_disks)
			return false;
	return owners->count > job.nr_disks && (req->action == OBJECT_STAT || req->action == OBJECT_HELD ||
						req->action == OBJECT_SETTLE || req->action == OBJECT_SYNC);
}

int owners_ask(const struct object_req *req, struct owners *owners)
{
	const int err = owners_list(req->ino, false, owners);

	owners->reps = xcalloc(owners->count, sizeof(*owners->reps));
	if (!err && may_be_relayed(req, owners))
		return fiber_each(job.nr_disks, ASK_WIDTH, ask_owners_on_disk, &(struct asking){ req, owners });
	return err ? err : fiber_each(owners->count, ASK_WIDTH, ask_owner, &(struct asking){ req, owners });
}

bool owners_answer(uint64_t ino)
{
	struct owners owners = { 0 };
	bool all = !owners_list(ino, false, &owners);
	uint32_t *nodes = xcalloc(owners.count + 1, sizeof(*nodes));

	for (size_t i = 0; i < owners.count; i++)
		nodes[i] = volume_node(owners.rows[i].volume);
	all = all && nodes_answer(nodes, owners.count);
	free(nodes);
	owners_free(&owners);
	return all;
}

bool owner_has_gaps(uint64_t ino, uint32_t volume)
{
	struct object_rep rep;

	return job_is_mirrored() &&
	       !volume_ask(volume, (struct object_req){ .ino = ino, .action = OBJECT_STAT }, &rep) && rep.has_gaps;
}

void owners_free(struct owners *owners)
{
	free(owners->rows);
	free(owners->reps);
}

void owner_put(uint64_t ino, const struct owner *owner)
{
	struct db_key key = db_key(ino, owner->volume);

	db_put(DB_OWNERS, DB_BYTES(key), DB_BYTES(*owner));
}

bool owner_is_stale(uint64_t ino, uint32_t volume)
{
	struct owner owner;
	const int err = job.backing_path && volume_node(volume) != job.self ? owner_get(ino, volume, &owner) : -ENOENT;

	return err ? err != -ENOENT : owner.vacant == OWNER_STALE;
}

void owner_add(uint64_t ino, uint32_t volume)
{
	struct owner owner;

	if (owner_get(ino, volume, &owner) || owner.vacant)
		owner_put(ino, &(struct owner){ .volume = volume });
}

void owner_delete(uint64_t ino, uint32_t volume)
{
	struct db_key key = db_key(ino, volume);

	db_delete(DB_OWNERS, DB_BYTES(key));
}

int chunkmap_find_own(const struct inode *inode, struct extent range, struct extent *own)
{
	int err = 0;

	for (uint64_t at = range.first; at < range.end && !(err = chunkmap_find(inode, at, own)); at = own->end) {
		own->first = MAX(own->first, at);
		own->end = MIN(own->end, range.end);
		if (own->volume == range.volume && own->first < own->end)
			return 0;
	}
	return err ? err : -ENOENT;
}

int chunkmap_give_to_backing(const struct inode *inode, struct extent range)
{
	const uint64_t end = chunks_for(inode->attr.size);
	struct extent own;
	int err = 0;

	while (!err && !(err = chunkmap_find_own(inode, range, &own)) && !(err = db_begin(DB_FREES))) {
		for (int i = 0; i < EXTENTS_PER_CHANGE && !chunkmap_find_own(inode, range, &own); i++) {
			chunkmap_set(inode, own.first, MIN(own.end, end), backing_volume(0));
			chunkmap_set(inode, MAX(own.first, end), own.end, NO_VOLUME);
			range.first = own.end;
		}
		err = db_commit();
	}
	return unless_absent(err);
}

int owner_record(uint64_t ino, const struct owner *owner)
{
	int err = db_begin(DB_FREES);

	if (err)
		return err;
	owner_put(ino, owner);
	return db_commit();
}

int owner_empty(const struct inode *inode, uint32_t volume)
{
	const struct object_req req = { .ino = inode->attr.ino,
					.generation = inode->attr.generation,
					.action = OBJECT_CUT };
	const int err = volume_ask(volume, req, NULL);

	return err ? err : owner_record(inode->attr.ino, &(struct owner){ .volume = volume, .vacant = true });
}

/* The record never says that the object is longer than it is, nor that one with data is vacant. */
int owner_vacate(const struct inode *inode, uint32_t volume)
{
	const int err = owner_record(inode->attr.ino, &(struct owner){ .volume = volume });

	return err ? err : owner_empty(inode, volume);
}
