#include "fs/fuse/kept_pages.h"

#include "fs/client/open_file.h"
#include "fs/fuse/inode_table.h"
#include "fs/fuse/notify.h"
#include "fs/fuse/padding.h"
#include "fs/proto/local.h"

#define LARGE_BYTES (4 * MIB)
#define MAX_UNPROVEN_BYTES (64 * MIB)

/* Of the large files that have been opened for a first time since one was last opened to be read again. */
static uint64_t unproven_bytes;

struct kept_pages kept_pages_of(uint64_t ino)
{
	return known_pages(ino) ? *known_pages(ino) : (struct kept_pages){ 0 };
}

/*
 * The kernel would drop them by itself, but only after our reply, and a second open that keeps them could overtake
 * that. Pages that come during the drop count as new ones.
 */
static bool drop(uint64_t ino)
{
	bool done;

	*known_pages(ino) = (struct kept_pages){ 0 };
	done = notify_drop_pages(ino, 0, 0);
	if (!done)
		kept_pages_fill(ino);
	return done && known_pages(ino);
}

bool kept_pages_open(struct handle *handle)
{
	const uint64_t ino = handle->file->ino;
	struct kept_pages *pages = known_pages(ino);

	/* A dirty page that could not be written back differs from the file in any version. */
	if (pages && handle->writable)
		pages->has_version = false;
	if (!pages || !handle->is_quiet)
		return false;
	handle->kept_pages = pages->exist && pages->has_version && pages->version == handle->version;
	if (pages->exist && !handle->kept_pages && !drop(ino))
		return false;
	pages = known_pages(ino);
	if (pages->version != handle->version)
		pages->read_bytes = 0;
	pages->has_version = true;
	pages->version = handle->version;
	if (handle->kept_pages)
		padding_add(handle, handle->size);
	/* We may see none of its reads. */
	for (uint32_t disk = 0; handle->kept_pages && disk < job.nr_disks; disk++)
		lru_read(ino, disk, 0, FILE_MAX_BYTES);
	return true;
}

/*
 * Filling the cache costs more than twice what a direct read does. So on a node that reads large files only once, as a
 * restart does, the next one goes past the cache until it is mapped or read again.
 */
bool kept_pages_will_pay(const struct handle *handle)
{
	const struct kept_pages pages = kept_pages_of(handle->file->ino);
	const bool is_hopeful = unproven_bytes < MAX_UNPROVEN_BYTES;

	if (handle->size <= LARGE_BYTES)
		return true;
	if (pages.read_bytes >= handle->size / 2)
		unproven_bytes = 0;
	else if (!pages.exist && is_hopeful)
		unproven_bytes += handle->size;
	return is_hopeful || pages.exist || !unproven_bytes;
}

void kept_pages_count_read(uint64_t ino, size_t len)
{
	if (known_pages(ino))
		known_pages(ino)->read_bytes += len;
}

void kept_pages_fill(uint64_t ino)
{
	if (known_pages(ino))
		known_pages(ino)->exist = true;
}

void kept_pages_release(const struct handle *handle)
{
	struct kept_pages *pages = known_pages(handle->file->ino);

	if (pages && handle->is_quiet && vfs_is_stored(handle)) {
		pages->was_stored = true;
		pages->stored_generation = handle->file->map.generation;
	}
}
