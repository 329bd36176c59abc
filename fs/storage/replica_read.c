/* Reads from replicas, and lends them to the preload library. */
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/client/cache.h"
#include "fs/client/grant.h"
#include "fs/proto/grant.h"
#include "fs/storage/replica.h"

/* How long a file that had no lease is left alone. */
#define PAUSE_NS (100 * NS_PER_MS)
#define LENT_MOST_CHUNKS 64

void (*replicas_follower)(const struct handle *handle, uint64_t offset);

/* The file's replica, if a lease shows that it is current. */
static struct replica *usable(uint64_t ino, struct found *found)
{
	struct replica *replica = replica_find(ino);

	if (!replica || !replica->id.version || !cache_get_attr(ino, found))
		return NULL;
	if (replica->id.version < found->attr.version)
		replica_discard(replica);
	return replica->id.version == found->attr.version ? replica : NULL;
}

void replica_renew(uint64_t ino)
{
	struct replica *replica = replica_find(ino);
	struct found found;

	if (!replica || !replica->id.version || cache_get_attr(ino, &found) ||
	    monotonic_ns() < replica->paused_until_ns)
		return;
	replica->refs++;
	if (vfs_getattr(ino, &found) || !found.attr_until_ns)
		replica->paused_until_ns = monotonic_ns() + PAUSE_NS;
	replica_unref(replica);
}

bool replica_has(uint64_t ino, uint64_t chunk)
{
	struct found found;
	const struct replica *replica = usable(ino, &found);
	size_t index;

	return replica && replica_holds(replica, chunk, &index);
}

static bool read_fully(const struct replica *replica, void *buffer, size_t len, uint64_t offset)
{
	bool done;
	int fd;

	blocking_begin(len >= 128 * KIB ? BLOCKING_COPY : BLOCKING_BRIEF);
	fd = replica_open(replica, O_RDONLY | O_NOATIME);
	done = fd >= 0 && pread(fd, buffer, len, (off_t)offset) == (ssize_t)len;
	if (fd >= 0)
		close(fd);
	blocking_end();
	return done;
}

size_t replica_read(uint64_t ino, void *buffer, size_t len, uint64_t offset)
{
	struct found found;
	struct replica *replica = usable(ino, &found);
	size_t index, stored;
	uint64_t nr_cuts;
	bool done;

	if (!replica || offset >= found.attr.size || !replica_holds(replica, offset / CHUNK_BYTES, &index))
		return 0;
	len = MIN(MIN(len, found.attr.size - offset), CHUNK_BYTES - offset % CHUNK_BYTES);
	stored = MIN(len, replica->length - MIN(replica->length, offset));
	memset((char *)buffer + stored, 0, len - stored);
	replica_touch(replica);
	nr_cuts = replica->nr_cuts;
	replica->refs++;
	done = read_fully(replica, buffer, stored, offset);
	if (nr_cuts != replica->nr_cuts)
		done = false;
	else if (!done)
		replica_discard(replica);
	replica_unref(replica);
	return done ? len : 0;
}

uint64_t replica_lend(uint64_t ino, struct grant *grant)
{
	struct found found;
	struct replica *replica = usable(ino, &found);
	size_t at, first, last;
	struct stat file;

	if (!replica || !replica_check(replica) || !replica_holds(replica, grant->offset / CHUNK_BYTES, &at) ||
	    !replica_path(replica, grant->store.path, GRANT_PATH_BYTES) || stat(grant->store.path, &file))
		return 0;
	for (first = at; first && at - first < LENT_MOST_CHUNKS; first--)
		if (replica->chunks[first - 1].chunk + 1 != replica->chunks[first].chunk)
			break;
	for (last = at; last + 1 < replica->count && last - at < LENT_MOST_CHUNKS; last++)
		if (replica->chunks[last].chunk + 1 != replica->chunks[last + 1].chunk)
			break;
	replica_touch(replica);
	grant->store.dev = file.st_dev;
	grant->store.ino = file.st_ino;
	grant->first = replica->chunks[first].chunk * CHUNK_BYTES;
	grant->end = MIN((replica->chunks[last].chunk + 1) * CHUNK_BYTES, FILE_MAX_BYTES);
	grant->valid_us = (uint32_t)(MAX(found.attr_until_ns - monotonic_ns(), 0) / NS_PER_US);
	return MAX(MIN(grant->end, found.attr.size), grant->offset + 1) - grant->offset;
}

void replica_end_loans(uint64_t ino)
{
	if (replica_find(ino))
		grant_revoke(ino);
}
