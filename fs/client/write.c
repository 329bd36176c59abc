/* Writing, appending, and setting space aside or giving it up. Pieces go in order, so a file grows without gaps. */
#include <fcntl.h>
#include <unistd.h>

#include "fs/client/locate.h"
#include "fs/cluster/counters.h"
#include "fs/storage/disk.h"
#include "fs/storage/load.h"
#include "fs/storage/reclaim.h"
#include "fs/storage/space.h"
#include "fs/storage/write_error.h"

/* Below this size, a preallocation that cannot fit is not worth a question to every node. */
#define CHECKED_ALLOCATION_BYTES (256 * MIB)

/* Others may take the room that was made, but not every time. */
#define MAX_TRIES_IN_VAIN 200
/* A wait that has failed took long, and room elsewhere is of no use to a chunk that may not move. */
#define TRIES_PER_FAILED_WAIT (MAX_TRIES_IN_VAIN / 5)

/* What has been tried for a piece that did not fit. */
enum remedy {
	TRIED_NOTHING,
	TRIED_RECLAIMING_HERE,
	TRIED_SPILLING,
	TRIED_RECLAIMING_EVERYWHERE,
	TRIED_ALL = TRIED_RECLAIMING_EVERYWHERE + 3,
};

static int spill(struct open_file *file, const struct piece *piece)
{
	const struct spill_req req = {
		.ino = file->ino,
		.chunk = piece->req.offset / CHUNK_BYTES,
		/* A cache can wait for room, so it moves no chunk to a node that may have to send it back. */
		.bytes = piece->req.len + (job.backing_path ? CHUNK_BYTES : 0),
		.generation = piece->req.generation,
	};
	int err = rpc_ask(ino_home(file->ino), OP_SPILL, &req, NULL);

	map_forget(&file->map);
	return err;
}

/* With a backing directory: evicts, else spills, else waits. `in_vain` counts the tries that have freed nothing. */
static int evict_or_wait(struct open_file *file, const struct piece *piece, int *in_vain)
{
	const uint64_t bytes = piece->req.offset % disk_block_bytes() + piece->req.len;
	int result = reclaim_ask(piece->node, piece->req.disk, bytes, false);

	if (result == -ENOSPC && !spill(file, piece))
		result = 0;
	if (result == -ENOSPC)
		result = reclaim_ask(piece->node, piece->req.disk, bytes, true);
	if (result == -ENOSPC && reclaim_ask_others(piece->node, CHUNK_BYTES + bytes) >= 0) {
		*in_vain += TRIES_PER_FAILED_WAIT;
		result = spill(file, piece);
	}
	*in_vain = result > 0 ? 0 : *in_vain + 1;
	return *in_vain > MAX_TRIES_IN_VAIN ? -ENOSPC : MIN(result, 0);
}

/* Returns 0 if the piece is worth another try. */
static int make_room(struct open_file *file, const struct piece *piece, enum remedy *tried, int *in_vain)
{
	int err;

	if (job.backing_path) {
		*tried = TRIED_SPILLING;
		return evict_or_wait(file, piece, in_vain);
	}
	if (++*tried == TRIED_RECLAIMING_HERE) {
		space_reclaim_here();
		return 0;
	}
	if (*tried == TRIED_RECLAIMING_EVERYWHERE) {
		space_reclaim_everywhere();
		return 0;
	}
	if (*tried == TRIED_ALL)
		return -ENOSPC;
	err = spill(file, piece);
	return err == -ENOSPC && *tried == TRIED_SPILLING ? 0 : err;
}

/* Writes `data` to the start of the range or, if that is NULL, does `action` to it. Returns how far that went. */
static int fill_piece(struct handle *handle, const void *data, uint64_t offset, uint64_t len, enum object_action action)
{
	struct open_file *file = handle->file;
	enum remedy tried = TRIED_NOTHING;

	for (int remaps = 0, in_vain = 0; remaps <= MAX_REMAPS;) {
		/* A spill moves one chunk, so a piece that did not fit is tried again a chunk at a time. */
		uint64_t most = tried ? CHUNK_BYTES - offset % CHUNK_BYTES : CHUNK_BYTES;
		struct rpc call = { .in = data };
		struct piece piece;
		int result = locate_for_writing(file, offset, tried ? MIN(len, most) : len, &piece);

		if (result)
			return result;
		piece.req.len = MIN(piece.req.len, most);
		piece.req.action = action;
		call.in_len = data ? piece.req.len * (action == OBJECT_MERGE ? 2 : 1) : 0;
		result = piece_call(file, &piece, data ? OP_OBJECT_WRITE : OP_OBJECT, &call);
		counters_piece(handle->from_kernel, true, piece.node != job.self, data ? result : 0);
		if (result >= 0)
			return data ? result : (int)piece.req.len;
		if (result == -ESTALE)
			remaps++;
		else if (result != -ENOSPC || (result = make_room(file, &piece, &tried, &in_vain)))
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

/* Has the file's last chunk loaded, or room made after it. Returns whether anything was freed, or -errno. */
static int ready_end(struct open_file *file, size_t len, int err, int *in_vain)
{
	struct found found;
	struct piece piece;
	int result = vfs_getattr(file->ino, &found);

	if (!result && err == -ENODATA)
		return load_for_writing(file->ino, found.attr.size);
	if (!result)
		result = locate(file, found.attr.size, 1, &piece);
	if (result)
		return result;
	len += 2 * disk_block_bytes();
	if (piece.node < job.nr_nodes && piece.node != job.self)
		result = reclaim_ask(piece.node, piece.req.disk, len, true);
	if (!result)
		result = reclaim_ask(job.self, piece.node == job.self ? piece.req.disk : NO_VOLUME, len, true);
	if (result != -ENOSPC)
		return result;
	*in_vain += TRIES_PER_FAILED_WAIT;
	result = reclaim_ask_others(piece.node % job.nr_nodes, CHUNK_BYTES + len);
	return MIN(result, 0);
}

static int append_with_backing(struct open_file *file, struct rpc *call)
{
	reclaim_make(NO_VOLUME, call->in_len);
	for (int in_vain = 0;;) {
		int ready, result = reclaim_call(ino_home(file->ino), OP_APPEND, call);

		if (result != -ENOSPC && result != -ENODATA)
			return result;
		ready = ready_end(file, call->in_len, result, &in_vain);
		in_vain = ready > 0 ? 0 : in_vain + 1;
		if (ready < 0 || in_vain > MAX_TRIES_IN_VAIN)
			return ready < 0 ? ready : -ENOSPC;
	}
}

static int append_once(struct open_file *file, struct rpc *call)
{
	int err = become_writer(file);

	if (err)
		return err;
	return job.backing_path ? append_with_backing(file, call) : rpc_call(ino_home(file->ino), OP_APPEND, call);
}

static ssize_t append(struct handle *handle, pid_t thread, const void *buffer, size_t len, uint64_t offset)
{
	struct open_file *file = handle->file;
	struct append_req req = { .ino = file->ino };
	struct size_req rep = { 0 };
	struct rpc call = { .req = &req, .rep = &rep, .in = buffer, .in_len = MIN(len, CHUNK_BYTES) };
	int err, result = caller_begin_append(file, thread, offset, len, &req.call);

	if (!result)
		result = append_once(file, &call);
	if (result == -ENOSPC && !job.backing_path) {
		space_reclaim_everywhere();
		result = append_once(file, &call);
	}
	/* Home counts its own appends, since only it knows where they go. */
	if (ino_home(file->ino) != job.self)
		counters_piece(true, true, true, result);
	if (result > 0) {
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
		struct piece piece;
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

	if (len < CHECKED_ALLOCATION_BYTES || job.backing_path || vfs_space(&space) || vfs_getattr(ino, &found))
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

static int advise_object(const struct handle *handle, uint32_t disk, uint64_t offset, uint64_t len, bool drop)
{
	struct object *object;
	int fd, err = object_get(handle->file->ino, disk, false, &object);

	if (err)
		return err;
	err = drop ? write_error_flush(object) : 0;
	fd = err ? -1 : object->fd;
	blocking_begin(BLOCKING_LONG);
	if (fd >= 0 && drop)
		err = -posix_fadvise(fd, (off_t)offset, (off_t)len, POSIX_FADV_DONTNEED);
	else if (fd >= 0)
		err = sync_file_range(fd, (off_t)offset, (off_t)len, SYNC_FILE_RANGE_WRITE) ? -errno : 0;
	blocking_end();
	object_put(object);
	return err;
}

static int advise(const struct handle *handle, uint64_t offset, uint64_t len, bool drop)
{
	int err = 0;

	for (uint32_t disk = 0; disk < job.nr_disks && !err; disk++)
		err = advise_object(handle, disk, offset, len, drop);
	return err;
}

int vfs_flush_range(struct handle *handle, uint64_t offset, uint64_t len)
{
	return advise(handle, offset, len, false);
}

int vfs_drop_cache(struct handle *handle, uint64_t offset, uint64_t len)
{
	return advise(handle, offset, len, true);
}
