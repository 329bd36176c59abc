/* Adds chunks to replicas. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/loop/loop.h"
#include "fs/storage/disk.h"
#include "fs/storage/replica.h"

/* The length of the run of blocks from `at` that are all holes, or all not. */
static size_t run_of(const struct replica_chunk *chunk, size_t at, bool holes)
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

static struct held_chunk measure(const struct replica_chunk *chunk)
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
static int write_chunk(const struct replica *replica, const struct replica_chunk *chunk, uint64_t *end)
{
	const uint64_t offset = chunk->chunk * CHUNK_BYTES;
	int fd = replica_open(replica, O_WRONLY | O_CREAT), err = MIN(fd, 0);

	if (!err && offset && disk_speculates(replica->disk))
		disk_mark_end(fd);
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

static void record(struct replica *replica, struct held_chunk held, uint64_t end)
{
	size_t index;

	/* Two may have written the same bytes side by side. */
	if (replica_holds(replica, held.chunk, &index)) {
		replica_count(replica, -(int64_t)held.used_bytes);
		return;
	}
	if (replica->count == replica->cap) {
		replica->cap = 2 * replica->cap + 1;
		replica->chunks = xrealloc(replica->chunks, replica->cap * sizeof(held));
	}
	memmove(&replica->chunks[index + 1], &replica->chunks[index], (replica->count++ - index) * sizeof(held));
	replica->chunks[index] = held;
	replica->length = MAX(replica->length, end);
}

static int fill(struct replica *replica, const struct replica_chunk *chunk, struct held_chunk held)
{
	uint64_t end = 0;
	int err;

	replica_count(replica, held.used_bytes);
	replica->nr_writing++;
	blocking_begin(disk_blocking_for(chunk->len));
	err = write_chunk(replica, chunk, &end);
	blocking_end();
	replica->nr_writing--;
	replica->stamp = 0;
	if (replica->removed) {
		/* The write may have made the file again. */
		replica_shorten(replica, 0);
		return -ENOSPC;
	}
	if (err) {
		replica_discard(replica);
		return err;
	}
	record(replica, held, end);
	replica_check(replica);
	return 0;
}

int replica_put(const struct replica_id *id, const struct replica_chunk *chunk, int64_t since_ns)
{
	const struct held_chunk held = measure(chunk);
	struct replica *replica = replica_find(id->ino);
	int err = -ENOSPC;

	/* A write would make a hole of what has been cut off. */
	if (replica && !replica_check(replica))
		replica = NULL;
	/* What comes late, when the file has changed since, is of no use. */
	if (replica_keep(id, chunk->chunk) || (replica && replica->id.version > id->version))
		return 0;
	replica = replica_find_exactly(id);
	replica = replica ? replica : replica_make(id);
	if (!replica)
		return -ESHUTDOWN;
	replica_touch(replica);
	replica->refs++;
	if (replicas_find_room(replica->disk, held.used_bytes, MIN(since_ns, replica->used_ns)))
		err = fill(replica, chunk, held);
	else if (!replica->used_bytes)
		replica_discard(replica);
	replica_unref(replica);
	return err;
}

bool replica_put_unasked(const struct attr *attr, uint64_t chunk, const void *data, size_t len)
{
	const struct replica_id id = { attr->ino, attr->version, 0 };
	const struct replica_chunk whole = { chunk, data, len, attr->used_bytes < attr->size };
	const struct held_chunk held = measure(&whole);
	struct replica *replica = replica_find(id.ino);
	bool is_new;
	size_t index;

	if (replica && !replica_check(replica))
		replica = NULL;
	if (!replicas_take_unasked() || (replica && (!replica->id.version || replica->id.version > id.version)))
		return false;
	replica = replica_find_exactly(&id);
	is_new = !replica;
	if (replica && replica_holds(replica, chunk, &index))
		return false;
	if (is_new)
		replica = replica_make(&id);
	replica_set_unasked(replica, is_new || replica->unasked);
	replica->refs++;
	if (replicas_have_room(replica->disk, held.used_bytes))
		fill(replica, &whole, held);
	else if (!replica->used_bytes)
		replica_discard(replica);
	is_new &= !replica->withdrawn;
	replica_unref(replica);
	return is_new;
}
