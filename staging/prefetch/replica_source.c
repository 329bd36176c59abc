#include "staging/prefetch/replica_source.h"

#include <fcntl.h>
#include <unistd.h>

/* A lease means that nobody has written since; a file that is merely open for writing still gets one. */
static bool is_at_rest(const struct found *found)
{
	return found->attr_until_ns || !found->attr.writers;
}

int replica_source_begin(struct replica_source *source, uint64_t ino)
{
	struct found found;
	int err = vfs_getattr(ino, &found);

	*source = (struct replica_source){ .id.ino = ino };
	if (err)
		return err;
	source->size = found.attr.size;
	source->sparse = found.attr.used_bytes < found.attr.size;
	if (!is_at_rest(&found))
		return -EBUSY;
	source->id.version = found.attr.version;
	return 0;
}

int replica_source_open(struct replica_source *source)
{
	return source->handle ? 0 : vfs_open(FROM_DAEMON, source->id.ino, O_RDONLY, &source->handle);
}

void replica_source_end(struct replica_source *source)
{
	if (source->handle)
		vfs_close(source->handle);
	source->handle = NULL;
}

/* Returns the first chunk from this one on that has data, or FILE_MAX_CHUNKS. */
static int64_t skip_holes(struct replica_source *source, uint64_t chunk)
{
	int64_t found = replica_source_open(source);

	if (!found)
		found = vfs_seek(source->handle, chunk * CHUNK_BYTES, SEEK_DATA);
	return found == -ENXIO ? (int64_t)FILE_MAX_CHUNKS : found < 0 ? found : found / (int64_t)CHUNK_BYTES;
}

int replica_source_next(struct replica_source *source, uint64_t *chunk, uint64_t end, uint32_t *volume)
{
	for (end = MIN(end, chunks_for(source->size)); *chunk < end;) {
		int64_t found =
			*chunk < source->extent.end ? 1 : vfs_extents(source->id.ino, *chunk, &source->extent, 1);

		if (found <= 0)
			return (int)found;
		*chunk = MAX(*chunk, source->extent.first);
		*volume = source->extent.volume;
		found = source->sparse && !volume_is_backing(*volume) ? skip_holes(source, *chunk) : (int64_t)*chunk;
		if (found < 0)
			return (int)found;
		if ((uint64_t)found == *chunk)
			return *chunk < end;
		*chunk = (uint64_t)found;
	}
	return 0;
}

size_t replica_source_chunk_len(const struct replica_source *source, uint64_t chunk)
{
	return MIN(source->size - chunk * CHUNK_BYTES, CHUNK_BYTES);
}

int replica_source_read(const struct replica_id *id, uint64_t chunk, void *buffer, size_t len)
{
	struct handle *handle;
	struct found found;
	ssize_t got;
	int err = vfs_open(FROM_DAEMON, id->ino, O_RDONLY, &handle);

	if (err)
		return err;
	got = vfs_read(handle, buffer, len, chunk * CHUNK_BYTES);
	vfs_close(handle);
	if (got != (ssize_t)len)
		return got < 0 ? (int)got : -EBUSY;
	if (!id->version)
		return 0;
	err = vfs_getattr(id->ino, &found);
	return err ? err : is_at_rest(&found) && found.attr.version == id->version ? 0 : -EBUSY;
}
