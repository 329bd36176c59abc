/* Writing, appending, and setting space aside or giving it up. Pieces go in order, so a file grows without gaps. */
#include <fcntl.h>
#include <unistd.h>

#include "fs/client/caller.h"
#include "fs/client/growth.h"
#include "fs/client/locate.h"
#include "fs/client/pages.h"
#include "fs/client/room.h"
#include "fs/client/secure.h"
#include "fs/client/write.h"
#include "fs/cluster/counters.h"
#include "fs/proto/backing.h"
#include "fs/proto/local.h"
#include "fs/proto/reclaim.h"

/* Below this size, a preallocation that cannot fit is not worth a question to every node. */
#define CHECKED_ALLOCATION_BYTES (256 * MIB)

/* Writes `data` to the start of the range or, if that is NULL, does `action` to it. Returns how far that went. */
static int fill_piece(struct handle *handle, const void *data, uint64_t offset, uint64_t len, enum object_action action)
{
	struct open_file *file = handle->file;
	struct room_tries tries = { 0 };

	for (int remaps = 0; remaps <= MAX_REMAPS;) {
		/* A spill moves one chunk, so a piece that did not fit is tried again a chunk at a time. */
		uint64_t most = tries.nr_tries ? CHUNK_BYTES - offset % CHUNK_BYTES : CHUNK_BYTES;
		struct rpc call = { .in = data };
		struct located_range piece;
		int result = locate_for_writing(handle, offset, tries.nr_tries ? MIN(len, most) : len, &piece);

		if (result)
			return result;
		piece.req.len = MIN(piece.req.len, most);
		piece.req.action = action;
		call.in_len = data ? piece.req.len * (action == OBJECT_MERGE ? 2 : 1) : 0;
		result = piece_call(file, &piece, data ? OP_OBJECT_WRITE : OP_OBJECT, &call);
		counters_piece(handle->from_kernel, true, piece.node != job.self, data ? result : 0);
		if (result >= 0) {
			secure_later(file, volume_of(piece.node, piece.req.disk));
			return data ? result : (int)piece.req.len;
		}
		if (result == -ESTALE)
			remaps++;
		else if (result != -ENOSPC || (result = room_for_piece(file, &piece, &tries)))
			return result;
	}
	return -EIO;
}

static int check_range(const struct handle *handle, uint64_t offset, uint64_t len)
{
	if (!handle->writable)
		return -EBADF;
	return offset > FILE_MAX_BYTES || len > FILE_MAX_BYTES - offset ? -EFBIG : 0;
}

ssize_t vfs_write(struct handle *handle, const void *buffer, size_t len, uint64_t offset)
{
	const uint32_t generation = growth_generation(handle->file);
	int result = check_range(handle, offset, len);
	size_t done = 0;

	while (done < len && result >= 0) {
		result = fill_piece(handle, (const char *)buffer + done, offset + done, len - done, 0);
		done += (size_t)MAX(result, 0);
		if (!result)
			result = -EIO;
	}
	if (!done)
		return result;
	result = open_file_wrote(handle->file, offset, done, false);
	if (!result)
		result = growth_wrote(handle->file,
				      (struct extension){ offset + done, generation, handle->from_kernel });
	return result ? result : (ssize_t)done;
}

int handle_merge(struct handle *handle, const char *data, size_t len, uint64_t offset)
{
	int result = fill_piece(handle, data, offset, len, OBJECT_MERGE);

	return result < 0 ? result : open_file_wrote(handle->file, offset, len, true);
}

static int append_at_home(struct open_file *file, struct rpc *call)
{
	struct room_tries tries = { 0 };
	int result;

	room_before_append(call->in_len);
	do {
		result = become_writer(file);
		result = result ? result : reclaim_call(ino_node(file->ino), OP_APPEND, call);
	} while ((result == -ENOSPC || result == -ENODATA) &&
		 !(result = room_for_append(file, call->in_len, result, &tries)));
	return result;
}

static ssize_t append(struct handle *handle, pid_t thread, const void *buffer, size_t len, uint64_t offset)
{
	struct open_file *file = handle->file;
	struct append_req req = { .ino = file->ino };
	struct append_rep rep = { 0 };
	struct rpc call = { .req = &req, .rep = &rep, .in = buffer, .in_len = MIN(len, CHUNK_BYTES) };
	int err, result = caller_begin_append(file, thread, offset, len, &req.call);

	if (!result)
		result = append_at_home(file, &call);

	/* Home counts its own appends, since only it knows where they go. */
	if (!home_is_here(file->ino))
		counters_piece(true, true, true, result);
	if (result > 0) {
		secure_later(file, rep.volumes[0]);
		secure_later(file, rep.volumes[1]);
		file->written_ns = realtime_ns();
		handle->append_offset = offset + (uint64_t)result;
		handle->append_end = rep.size;
		err = growth_wrote(file,
				   (struct extension){ rep.size, rep.generation, rep.size == handle->append_offset });
		result = err ? err : result;
	}
	caller_end_append(file, len, result);
	return result;
}

ssize_t vfs_write_for(pid_t thread, int flags, struct handle *handle, const void *buffer, size_t len, uint64_t offset)
{
	struct open_file *file = handle->file;
	bool is_unshared;
	ssize_t result;

	if (!handle->writable)
		return -EBADF;
	if (caller_appends(handle, thread, offset, len, flags)) {
		mutex_lock(&file->appending);
		result = append(handle, thread, buffer, len, offset);
		mutex_unlock(&file->appending);
	} else {
		stride_note(&handle->stride, offset, len);
		is_unshared = !growth_is_shared(file);
		file->nr_unshared_writes += is_unshared;
		result = vfs_write(handle, buffer, len, offset);
		file->nr_unshared_writes -= is_unshared;
	}
	file->growth.append_floor = MAX(file->growth.append_floor, file->growth.raised);
	return result;
}

static int punch(struct open_file *file, uint64_t offset, uint64_t len)
{
	for (int remaps = 0; len;) {
		struct located_range piece;
		int err = locate(file, offset, len, &piece);

		if (err)
			return err;
		piece.req.action = OBJECT_PUNCH;
		if (piece.node == BACKING_NODE && !(err = load_for_writing(file->ino, offset)))
			continue;
		if (!err && piece.node != NO_NODE)
			err = piece_call(file, &piece, OP_OBJECT, &(struct rpc){ 0 });
		if (err && (err != -ESTALE || ++remaps > MAX_REMAPS))
			return err;
		offset += err ? 0 : piece.req.len;
		len -= err ? 0 : piece.req.len;
	}
	return 0;
}

/* Refuses at once what would fill every store and then fail. */
static int check_could_fit(uint64_t ino, uint64_t len)
{
	struct space space;
	struct found found;

	if (len < CHECKED_ALLOCATION_BYTES || has_backing() || vfs_space(&space) || vfs_getattr(ino, &found))
		return 0;
	return len > space.free_bytes + found.attr.used_bytes ? -ENOSPC : 0;
}

static int allocate(struct handle *handle, uint64_t offset, uint64_t len, enum object_action action)
{
	for (uint64_t done = 0; done < len;) {
		int result = fill_piece(handle, NULL, offset + done, len - done, action);

		if (result < 0)
			return result;
		done += (uint64_t)result;
	}
	return 0;
}

int vfs_fallocate(struct handle *handle, int mode, uint64_t offset, uint64_t len)
{
	struct open_file *file = handle->file;
	const uint32_t generation = growth_generation(file);
	int reported, err = check_range(handle, offset, len);

	if (mode & ~(FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE))
		return -EOPNOTSUPP;
	if (!err && !(mode & FALLOC_FL_PUNCH_HOLE))
		err = check_could_fit(file->ino, len);
	if (!err)
		err = become_writer(file);
	if (err)
		return err;
	if (mode & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE))
		err = punch(file, offset, len);
	if (!err && !(mode & FALLOC_FL_PUNCH_HOLE))
		err = allocate(handle, offset, len, mode & FALLOC_FL_KEEP_SIZE ? OBJECT_RESERVE : OBJECT_ALLOCATE);
	reported = open_file_wrote(file, offset, len, false);
	if (!err && !reported && !(mode & FALLOC_FL_KEEP_SIZE))
		reported = growth_wrote(file, (struct extension){ offset + len, generation, handle->from_kernel });
	return err ? err : reported;
}

int vfs_flush_range(struct handle *handle, uint64_t offset, uint64_t len)
{
	return object_advise(handle->file->ino, offset, len, false);
}

int vfs_drop_cache(struct handle *handle, uint64_t offset, uint64_t len)
{
	return object_advise(handle->file->ino, offset, len, true);
}
