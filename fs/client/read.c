/*
 * Reading, and finding data and holes.
 *
 * What an owner does not have is either a hole or beyond the end, and only the size tells which. The size must be
 * known before the read that comes up short: else a write between the two would be read as zeros.
 */
#include <string.h>
#include <unistd.h>

#include "fs/client/cache.h"
#include "fs/client/locate.h"
#include "fs/client/read.h"
#include "fs/client/spread.h"
#include "fs/cluster/counters.h"
#include "fs/proto/backing.h"
#include "fs/proto/local.h"

#define SPARE_LOADS 4
/* How long the replica of a file that had no lease is left alone. */
#define PAUSE_NS (100 * NS_PER_MS)

/* A size, and the generation in which it holds. */
struct size_hint {
	bool valid;
	uint64_t bytes;
	uint32_t generation;
};

static struct size_hint take_size(struct open_file *file, const struct attr *attr)
{
	map_learn(&file->map, attr->generation, NULL, 0, false);
	return (struct size_hint){ true, attr->size, attr->generation };
}

static int ask_size(struct open_file *file, struct size_hint *size)
{
	struct found found;
	int err = vfs_getattr(file->ino, &found);

	/* A spill raises the generation without a recall, and leaves the size as it is. */
	if (!err && found.attr.generation < file->map.generation) {
		cache_doubt_attr(file->ino);
		err = vfs_getattr(file->ino, &found);
	}
	if (!err)
		*size = take_size(file, &found.attr);
	return err;
}

/* Gives -ESTALE when the piece is to be located again. `loads_left` bounds the race with eviction. */
static int read_from_backing(struct located_range *piece, void *buffer, int *loads_left)
{
	const uint64_t chunk = piece->req.offset / CHUNK_BYTES;
	int err = (*loads_left)-- > 0 ? load_chunks(piece->req.ino, chunk, chunk + 1) : -ENOSPC;

	/* A store that is full, failing or held to `ulimit -f` need not keep anyone from reading. */
	if (err != -ENOSPC && err != -EROFS && err != -EFBIG)
		return err ? err : -ESTALE;
	*loads_left = 0;
	piece->req.len = MIN(piece->req.len, CHUNK_BYTES - piece->req.offset % CHUNK_BYTES);
	return load_past_store(piece->req.ino, buffer, piece->req.len, piece->req.offset, false);
}

/* The owner has not answered, or has been rebuilt. Home lets this through only if the backing directory holds the file
 * as it is. */
static int read_past_owner(struct open_file *file, struct located_range *piece, void *buffer)
{
	struct located_range now;
	int result;

	piece->req.len = MIN(piece->req.len, CHUNK_BYTES - piece->req.offset % CHUNK_BYTES);
	result = load_past_store(piece->req.ino, buffer, piece->req.len, piece->req.offset, true);
	if (result != -ESTALE)
		return result;
	map_forget(&file->map);
	return locate(file, piece->req.offset, piece->req.len, &now) || now.node == piece->node ? -EIO : -ESTALE;
}

bool replica_is_leased(uint64_t ino, struct found *found)
{
	return replica_exists(ino) && cache_get_attr(ino, found);
}

void replica_renew(struct open_file *file)
{
	struct found found;

	if ((!replica_exists(file->ino) && !file->spread.has_read) || cache_get_attr(file->ino, &found) ||
	    monotonic_ns() < file->replica_pause_ns)
		return;
	if (vfs_getattr(file->ino, &found) || !found.attr_until_ns)
		file->replica_pause_ns = monotonic_ns() + PAUSE_NS;
}

/* Home lets a change in the backing directory through to an open file only if nobody has read any of it. */
static bool may_read_copies(const struct open_file *file)
{
	return !has_backing() || file->is_known_reader;
}

bool replica_may_serve(const struct open_file *file, struct found *found)
{
	return may_read_copies(file) && replica_is_leased(file->ino, found);
}

static size_t read_copy(struct open_file *file, bool from_kernel, bool may_spread, void *buffer, size_t len,
			uint64_t offset)
{
	struct found found;
	size_t got;

	if (!may_read_copies(file))
		return 0;
	got = replica_is_leased(file->ino, &found) ? replica_read(&found.attr, buffer, len, offset) : 0;
	if (got)
		counters_piece(from_kernel, false, false, (ssize_t)got);
	else if (may_spread && (got = spread_read(file, buffer, len, offset)))
		counters_piece(from_kernel, false, true, (ssize_t)got);
	return got;
}

static ssize_t read_range(struct open_file *file, bool from_kernel, void *buffer, size_t len, uint64_t offset,
			  int loads_left)
{
	struct size_hint size = { 0 };
	struct found found;
	size_t done = 0;

	if (offset >= FILE_MAX_BYTES)
		return 0;
	len = MIN(len, FILE_MAX_BYTES - offset);
	replica_renew(file);
	if (cache_get_attr(file->ino, &found))
		size = take_size(file, &found.attr);
	for (int remaps = 0; done < len && (!size.valid || offset + done < size.bytes);) {
		uint64_t at = offset + done, want = MIN(len - done, size.valid ? size.bytes - at : len);
		struct rpc call = { .out = (char *)buffer + done };
		struct located_range piece;
		int got = (int)read_copy(file, from_kernel, loads_left > 0 && !remaps, call.out, want, at);

		if (got) {
			done += (size_t)got;
			continue;
		}
		got = locate(file, at, MIN(want, CHUNK_BYTES), &piece);
		call.out_cap = got ? 0 : piece.req.len;
		if (!got && piece.node == BACKING_NODE)
			got = read_from_backing(&piece, call.out, &loads_left);
		else if (!got && piece.node != NO_NODE)
			got = piece_call(file, &piece, OP_OBJECT_READ, &call);
		if (got == -EIO && has_backing() && (call.delivery != RPC_ANSWERED || (job_is_mirrored() && call.req)))
			got = read_past_owner(file, &piece, call.out);
		if (got < 0 && (got != -ESTALE || !call.out_cap || ++remaps > MAX_REMAPS))
			return got;
		counters_piece(from_kernel, false, piece.node != job.self, got);
		file->is_known_reader |= got > 0 && file->nr_handles;
		size.valid &= got >= 0 && size.generation == piece.req.generation;
		done += (size_t)MAX(got, 0);
		if (got < 0 || (size_t)got == piece.req.len)
			continue;
		if (size.valid) {
			memset((char *)buffer + done, 0, piece.req.len - (size_t)got);
			done += piece.req.len - (size_t)got;
		} else if ((got = ask_size(file, &size))) {
			return got;
		}
	}
	return (ssize_t)done;
}

ssize_t open_file_read(struct open_file *file, bool from_kernel, void *buffer, size_t len, uint64_t offset)
{
	return read_range(file, from_kernel, buffer, len, offset,
			  SPARE_LOADS + (int)MIN(chunks_for(len), MAX_REMAPS / 2));
}

ssize_t vfs_read_in_passing(struct handle *handle, void *buffer, size_t len, uint64_t offset)
{
	return read_range(handle->file, false, buffer, len, offset, 0);
}

ssize_t vfs_read(struct handle *handle, void *buffer, size_t len, uint64_t offset)
{
	return open_file_read(handle->file, handle->from_kernel, buffer, len, offset);
}

int vfs_find_gap(struct handle *handle, uint64_t offset, uint64_t end, struct gap *gap)
{
	gap->first = offset;
	for (int remaps = 0; gap->first < end;) {
		struct object_rep found = { .value = FILE_MAX_BYTES };
		struct located_range piece;
		int err = locate(handle->file, gap->first, FILE_MAX_BYTES - gap->first, &piece);

		if (err)
			return err;
		piece.req.action = OBJECT_SEEK_GAP;
		if (piece.node < job.nr_nodes)
			err = piece_call(handle->file, &piece, OP_OBJECT, &(struct rpc){ .rep = &found });
		if (err && (err != -ESTALE || ++remaps > MAX_REMAPS))
			return err;
		if (!err && found.value < MIN(end, gap->first + piece.req.len)) {
			*gap = (struct gap){ MAX(found.value, gap->first), MAX(found.gap_end, gap->first + 1) };
			return 0;
		}
		gap->first = err ? gap->first : MIN(end, gap->first + piece.req.len);
	}
	return -ENXIO;
}

size_t vfs_readable(struct handle *handle, uint64_t offset, size_t len)
{
	struct gap gap;

	if (!job_is_mirrored() || offset >= FILE_MAX_BYTES ||
	    vfs_find_gap(handle, offset, offset + MIN(len, FILE_MAX_BYTES - offset), &gap))
		return 0;
	return gap.first - offset;
}

static int seek_in_backing(const struct located_range *piece, int whence, uint64_t *found)
{
	int64_t result =
		backing_hooks ? backing_hooks->seek(piece->req.ino, piece->revision, piece->req.offset, whence) : -EIO;

	*found = (uint64_t)result;
	return result == -EAGAIN ? -ESTALE : (int)MIN(result, 0);
}

int64_t vfs_seek(struct handle *handle, uint64_t offset, int whence)
{
	struct open_file *file = handle->file;
	struct size_hint size;
	int err = whence == SEEK_DATA || whence == SEEK_HOLE ? ask_size(file, &size) : -EINVAL;

	if (err || offset >= size.bytes)
		return err ? err : -ENXIO;
	for (int remaps = 0; offset < size.bytes;) {
		struct object_rep found = { 0 };
		struct rpc call = { .rep = &found };
		struct located_range piece;
		uint64_t end;

		err = locate(file, offset, size.bytes - offset, &piece);
		if (err)
			return err;
		end = offset + piece.req.len;
		piece.req.action = whence == SEEK_DATA ? OBJECT_SEEK_DATA : OBJECT_SEEK_HOLE;
		if (piece.node == NO_NODE)
			found.value = whence == SEEK_DATA ? end : offset;
		else if (piece.node == BACKING_NODE)
			err = seek_in_backing(&piece, whence, &found.value);
		else
			err = piece_call(file, &piece, OP_OBJECT, &call);
		/* It may still be readable, and to take a hole for data is safe. */
		if (err == -EIO && call.delivery != RPC_ANSWERED && has_backing()) {
			found.value = whence == SEEK_DATA ? offset : end;
			err = 0;
		}
		if (err && (err != -ESTALE || ++remaps > MAX_REMAPS))
			return err;
		if (!err && found.value < end)
			return (int64_t)found.value;
		offset = err ? offset : end;
	}
	return whence == SEEK_DATA ? -ENXIO : (int64_t)size.bytes;
}

int vfs_extents(uint64_t ino, uint64_t first, struct extent *extents, size_t most)
{
	const struct map_req req = { ino, first };
	struct rpc call = { .req = &req, .out = extents, .out_cap = MIN(most * sizeof(*extents), CHUNK_BYTES) };
	struct found found;
	size_t count = 0;
	int err = vfs_getattr(ino, &found);

	if (!err)
		err = home_call(ino, OP_MAP, &call);
	if (err)
		return err;
	/* Claims can reach beyond the end of the file. */
	for (; count < call.out_len / sizeof(*extents); count++) {
		extents[count].end = MIN(extents[count].end, chunks_for(found.attr.size));
		if (extents[count].end <= MAX(first, extents[count].first))
			break;
	}
	return (int)count;
}

int vfs_where(uint64_t ino, struct held_bytes *held)
{
	const struct ino_req req = { ino };
	struct rpc call = { .req = &req, .out = held, .out_cap = job.nr_nodes * sizeof(*held) };

	return home_call(ino, OP_WHERE, &call);
}
