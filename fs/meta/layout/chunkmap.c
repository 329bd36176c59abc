#include "fs/meta/layout/chunkmap.h"

#include <string.h>

#include "fs/db/db.h"

#define EXTENTS_PER_CHANGE 512

/* Keyed by the inode and the extent's end, so that one seek finds the extent that holds a chunk. */
struct stored_extent {
	uint64_t first;
	uint32_t volume, unused;
};

_Static_assert(sizeof(struct stored_extent) == 16 && sizeof(struct owner) == 24, "store format");

static bool unpack(uint64_t end, struct db_bytes value, struct extent *extent)
{
	struct stored_extent stored = { .volume = NO_VOLUME };

	memcpy(&stored, value.data, MIN(value.len, sizeof(stored)));
	*extent = (struct extent){ .first = stored.first, .end = end, .volume = stored.volume };
	return true;
}

bool chunkmap_find(const struct inode *inode, uint64_t chunk, struct extent *extent)
{
	struct db_bytes value;
	uint64_t end;

	if (chunk >= FILE_MAX_CHUNKS)
		return false;
	if (inode->flags & INODE_AT_HOME) {
		*extent = (struct extent){ .end = FILE_MAX_CHUNKS, .volume = inode_home_volume(inode) };
		return true;
	}
	return db_seek_within(DB_EXTENTS, inode->attr.ino, chunk + 1, &end, &value) && unpack(end, value, extent);
}

bool chunkmap_find_before(const struct inode *inode, uint64_t chunk, struct extent *extent)
{
	struct db_key start = db_key(inode->attr.ino, chunk);
	struct db_bytes key, value;

	if (!chunk)
		return false;
	if (chunkmap_find(inode, chunk - 1, extent) && extent->first < chunk)
		return true;
	return db_seek_back(DB_EXTENTS, DB_BYTES(start), &key, &value) && db_key_first(key) == inode->attr.ino &&
	       unpack(db_key_second(key), value, extent);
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
	/* Neighbours of the same volume become object of the new extent. */
	if (first && chunkmap_find(inode, first - 1, &extent) && extent.first < first && extent.volume == volume)
		first = extent.first;
	if (chunkmap_find(inode, end, &extent) && extent.first <= end && extent.volume == volume)
		end = extent.end;
	while (chunkmap_find(inode, first, &extent) && extent.first < end)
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

	while (!err && !(inode->flags & INODE_AT_HOME) && chunkmap_find(inode, first, &extent)) {
		err = db_begin(DB_FREES);
		if (err)
			break;
		for (int i = 0; i < EXTENTS_PER_CHANGE && chunkmap_find(inode, first, &extent); i++) {
			if (!is_among(extent.volume, kept, nr_kept))
				carve(inode->attr.ino, &extent, first, FILE_MAX_CHUNKS);
			first = extent.end;
		}
		err = db_commit();
	}
	return err;
}

bool owner_get(uint64_t ino, uint32_t volume, struct owner *owner)
{
	struct db_key key = db_key(ino, volume);

	return db_read(DB_OWNERS, DB_BYTES(key), owner, sizeof(*owner));
}

struct owner *owner_list(uint64_t ino, bool with_vacant, size_t *count)
{
	struct db_key start = db_key(ino, 0);
	struct owner *owners = NULL;
	struct db_bytes key, value;

	*count = 0;
	for (bool more = db_seek(DB_OWNERS, DB_BYTES(start), &key, &value); more && db_key_first(key) == ino;
	     more = db_next(DB_OWNERS, &key, &value)) {
		struct owner owner = { .volume = NO_VOLUME };

		memcpy(&owner, value.data, MIN(value.len, sizeof(owner)));
		if (owner.vacant && !with_vacant)
			continue;
		owners = xrealloc(owners, (*count + 1) * sizeof(owner));
		owners[(*count)++] = owner;
	}
	return owners;
}

void owner_put(uint64_t ino, const struct owner *owner)
{
	struct db_key key = db_key(ino, owner->volume);

	db_put(DB_OWNERS, DB_BYTES(key), DB_BYTES(*owner));
}

void owner_add(uint64_t ino, uint32_t volume)
{
	struct owner owner;

	if (!owner_get(ino, volume, &owner) || owner.vacant)
		owner_put(ino, &(struct owner){ .volume = volume });
}

void owner_delete(uint64_t ino, uint32_t volume)
{
	struct db_key key = db_key(ino, volume);

	db_delete(DB_OWNERS, DB_BYTES(key));
}
