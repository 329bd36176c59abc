/* Adds chunks to copies. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/loop/loop.h"
#include "fs/storage/disk.h"
#include "fs/storage/replica.h"

/* The length of the run of blocks from `at` that are all holes, or all not. */
static size_t run_of(const struct copy_chunk *chunk, size_t at, bool holes)
{
	const char *data = chunk->data;
	size_t end = at;

	if (!chunk->sparse)
		return holes ? 0 : chunk->len - at;
	for (size_t len; (len = MIN(disk_block_bytes(), chunk->len - end)); end += len)
		if ((!data[end] && !memcmp(data + end, data + end + 1, len - 1)) != holes)
			break;
	return end - at;
}

static struct held_chunk measure(const struct copy_chunk *chunk)
{
	struct held_chunk held = { .chunk = chunk->chunk };

	for (size_t at = 0, len; (at += run_of(chunk, at, true)) < chunk->len; at += len) {
		len = run_of(chunk, at, false);
		held.bytes += (uint32_t)len;
	}
	held.used_bytes = (uint32_t)roundup(MAX(held.bytes, 1), disk_block_bytes());
	return held;
}

/* Without the node lock. Sets `end` to the end of the last byte that it wrote. */
static int write_chunk(const struct copy *copy, const struct copy_chunk *chunk, uint64_t *end)
{
	const uint64_t offset = chunk->chunk * CHUNK_BYTES;
	int fd = copy_open(copy, O_WRONLY | O_CREAT), err = MIN(fd, 0);

	for (size_t at = 0, len; !err && (at += run_of(chunk, at, true)) < chunk->len; at += len) {
		ssize_t written;

		len = run_of(chunk, at, false);
		written = pwrite(fd, (const char *)chunk->data + at, len, (off_t)(offset + at));
		err = written < 0 ? -errno : (size_t)written < len ? -ENOSPC : 0;
		*end = offset + at + len;
	}
	if (fd >= 0 && close(fd) && !err)
		err = -errno;
	return err == -EDQUOT ? -ENOSPC : err;
}

static void record(struct copy *copy, struct held_chunk held, uint64_t end)
{
	size_t index;

	/* Two may have written the same bytes side by side. */
	if (copy_holds(copy, held.chunk, &index)) {
		copy_count(copy, -(int64_t)held.used_bytes);
		return;
	}
	if (copy->count == copy->cap) {
		copy->cap = 2 * copy->cap + 1;
		copy->chunks = xrealloc(copy->chunks, copy->cap * sizeof(held));
	}
	memmove(&copy->chunks[index + 1], &copy->chunks[index], (copy->count++ - index) * sizeof(held));
	copy->chunks[index] = held;
	copy->length = MAX(copy->length, end);
}

static int fill(struct copy *copy, const struct copy_chunk *chunk, struct held_chunk held)
{
	uint64_t end = 0;
	int err;

	copy_count(copy, held.used_bytes);
	copy->nr_writing++;
	loop_leave(chunk->len >= 128 * KIB ? LEAVE_COPY : LEAVE_BRIEF);
	err = write_chunk(copy, chunk, &end);
	loop_enter();
	copy->nr_writing--;
	copy->stamp = 0;
	if (copy->removed) {
		/* The write may have made the file again. */
		copy_shorten(copy, 0);
		return -ENOSPC;
	}
	if (err) {
		copy_discard(copy);
		return err;
	}
	record(copy, held, end);
	copy_check(copy);
	return 0;
}

int copy_put(const struct copy_id *id, const struct copy_chunk *chunk, int64_t since_ns)
{
	const struct held_chunk held = measure(chunk);
	struct copy *copy = copy_find(id->ino);
	int err = -ENOSPC;

	/* A write would make a hole of what has been cut off. */
	if (copy && !copy_check(copy))
		copy = NULL;
	/* What comes late, when the file has changed since, is of no use. */
	if (copy_keep(id, chunk->chunk) || (copy && copy->id.version > id->version))
		return 0;
	copy = copy_find_exactly(id);
	copy = copy ? copy : copy_make(id);
	if (!copy)
		return -ESHUTDOWN;
	copy_touch(copy);
	copy->refs++;
	if (copies_find_room(copy->disk, held.used_bytes, MIN(since_ns, copy->used_ns)))
		err = fill(copy, chunk, held);
	else if (!copy->used_bytes)
		copy_discard(copy);
	copy_unref(copy);
	return err;
}
