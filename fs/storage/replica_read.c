/* Reads from replicas, and lends them to the preload library. */
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/loop/loop.h"
#include "fs/proto/grant.h"
#include "fs/storage/disk.h"
#include "fs/storage/replica.h"

#define LENT_MOST_CHUNKS 64

/* The file's replica, if it is of the version that the attributes show. */
static struct replica *usable(const struct attr *attr)
{
	struct replica *replica = replica_find(attr->ino);

	if (!replica || !replica->id.version)
		return NULL;
	if (replica->id.version < attr->version)
		replica_discard(replica);
	return replica->id.version == attr->version ? replica : NULL;
}

bool replica_exists(uint64_t ino)
{
	return replica_find(ino) && replica_find(ino)->id.version;
}

bool replica_is_intact(uint64_t ino)
{
	return replica_find(ino) && replica_check(replica_find(ino));
}

bool replica_has(const struct attr *attr, uint64_t chunk)
{
	const struct replica *replica = usable(attr);
	size_t index;

	return replica && replica_holds(replica, chunk, &index);
}

static bool read_fully(const struct replica *replica, void *buffer, size_t len, uint64_t offset)
{
	bool done;
	int fd;

	blocking_begin(disk_blocking_for(len));
	fd = replica_open(replica, O_RDONLY | O_NOATIME);
	done = fd >= 0 && disk_read(fd, buffer, len, offset) == (ssize_t)len;
	if (fd >= 0)
		close(fd);
	blocking_end();
	return done;
}

size_t replica_read(const struct attr *attr, void *buffer, size_t len, uint64_t offset)
{
	struct replica *replica = usable(attr);
	size_t index, stored;
	uint64_t nr_cuts;
	bool done;

	if (!replica || offset >= attr->size || !replica_holds(replica, offset / CHUNK_BYTES, &index))
		return 0;
	len = MIN(MIN(len, attr->size - offset), CHUNK_BYTES - offset % CHUNK_BYTES);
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

bool replica_lend(const struct attr *attr, struct grant *grant)
{
	struct replica *replica = usable(attr);
	size_t at, first, last;
	struct stat file;

	if (!replica || !replica_check(replica) || !replica_holds(replica, grant->offset / CHUNK_BYTES, &at) ||
	    !replica_path(replica, grant->store.path, GRANT_PATH_BYTES) || stat(grant->store.path, &file))
		return false;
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
	return true;
}
