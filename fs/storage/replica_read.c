/* Reads from copies, and lends them to the preload library. */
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

void (*copies_follower)(const struct handle *handle, uint64_t offset);

/* The file's copy, if a lease shows that it is current. */
static struct copy *usable(uint64_t ino, struct found *found)
{
	struct copy *copy = copy_find(ino);

	if (!copy || !copy->id.version || !cache_get_attr(ino, found))
		return NULL;
	if (copy->id.version < found->attr.version)
		copy_discard(copy);
	return copy->id.version == found->attr.version ? copy : NULL;
}

void copy_renew(uint64_t ino)
{
	struct copy *copy = copy_find(ino);
	struct found found;

	if (!copy || !copy->id.version || cache_get_attr(ino, &found) || monotonic_ns() < copy->paused_until_ns)
		return;
	copy->refs++;
	if (vfs_getattr(ino, &found) || !found.attr_until_ns)
		copy->paused_until_ns = monotonic_ns() + PAUSE_NS;
	copy_unref(copy);
}

bool copy_has(uint64_t ino, uint64_t chunk)
{
	struct found found;
	const struct copy *copy = usable(ino, &found);
	size_t index;

	return copy && copy_holds(copy, chunk, &index);
}

static bool read_fully(const struct copy *copy, void *buffer, size_t len, uint64_t offset)
{
	bool done;
	int fd;

	loop_leave(len >= 128 * KIB ? LEAVE_COPY : LEAVE_BRIEF);
	fd = copy_open(copy, O_RDONLY | O_NOATIME);
	done = fd >= 0 && pread(fd, buffer, len, (off_t)offset) == (ssize_t)len;
	if (fd >= 0)
		close(fd);
	loop_enter();
	return done;
}

size_t copy_read(uint64_t ino, void *buffer, size_t len, uint64_t offset)
{
	struct found found;
	struct copy *copy = usable(ino, &found);
	size_t index, stored;
	uint64_t nr_cuts;
	bool done;

	if (!copy || offset >= found.attr.size || !copy_holds(copy, offset / CHUNK_BYTES, &index))
		return 0;
	len = MIN(MIN(len, found.attr.size - offset), CHUNK_BYTES - offset % CHUNK_BYTES);
	stored = MIN(len, copy->length - MIN(copy->length, offset));
	memset((char *)buffer + stored, 0, len - stored);
	copy_touch(copy);
	nr_cuts = copy->nr_cuts;
	copy->refs++;
	done = read_fully(copy, buffer, stored, offset);
	if (nr_cuts != copy->nr_cuts)
		done = false;
	else if (!done)
		copy_discard(copy);
	copy_unref(copy);
	return done ? len : 0;
}

uint64_t copy_lend(uint64_t ino, struct grant *grant)
{
	struct found found;
	struct copy *copy = usable(ino, &found);
	size_t at, first, last;
	struct stat file;

	if (!copy || !copy_check(copy) || !copy_holds(copy, grant->offset / CHUNK_BYTES, &at) ||
	    !copy_path(copy, grant->store.path, GRANT_PATH_BYTES) || stat(grant->store.path, &file))
		return 0;
	for (first = at; first && at - first < LENT_MOST_CHUNKS; first--)
		if (copy->chunks[first - 1].chunk + 1 != copy->chunks[first].chunk)
			break;
	for (last = at; last + 1 < copy->count && last - at < LENT_MOST_CHUNKS; last++)
		if (copy->chunks[last].chunk + 1 != copy->chunks[last + 1].chunk)
			break;
	copy_touch(copy);
	grant->store.dev = file.st_dev;
	grant->store.ino = file.st_ino;
	grant->first = copy->chunks[first].chunk * CHUNK_BYTES;
	grant->end = MIN((copy->chunks[last].chunk + 1) * CHUNK_BYTES, FILE_MAX_BYTES);
	grant->valid_us = (uint32_t)(MAX(found.attr_until_ns - monotonic_ns(), 0) / NS_PER_US);
	return MAX(MIN(grant->end, found.attr.size), grant->offset + 1) - grant->offset;
}

void copy_end_loans(uint64_t ino)
{
	if (copy_find(ino))
		grant_revoke(ino);
}
