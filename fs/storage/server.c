#include "fs/storage/server.h"

#include <fcntl.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "fs/client/grant.h"
#include "fs/client/revoke.h"
#include "fs/cluster/counters.h"
#include "fs/cluster/job.h"
#include "fs/loop/shortage.h"
#include "fs/net/rpc.h"
#include "fs/storage/disk.h"
#include "fs/storage/load.h"
#include "fs/storage/lru.h"
#include "fs/storage/merge.h"
#include "fs/storage/object.h"
#include "fs/storage/reclaim.h"
#include "fs/storage/replicas.h"
#include "fs/storage/tamper.h"
#include "fs/storage/write_error.h"

/* A copy of this size takes long enough to be worth waking another thread. */
#define LONG_BYTES (128 * KIB)
#define FIEMAP_EXTENTS 512

static enum leave leave_for(size_t bytes)
{
	return bytes >= LONG_BYTES ? LEAVE_COPY : LEAVE_BRIEF;
}

/* The next data or hole at or after `offset`, or `end` if there is none before that. */
static int64_t seek(int fd, uint64_t offset, uint64_t end, int whence)
{
	off_t found = fd < 0 ? -1 : lseek(fd, (off_t)offset, whence);

	if (found >= 0)
		return (int64_t)MIN((uint64_t)found, end);
	if (fd >= 0 && errno != ENXIO)
		return -errno;
	return (int64_t)(whence == SEEK_DATA ? end : offset);
}

static int64_t count_data(int fd, uint64_t offset, uint64_t end)
{
	int64_t bytes = 0;

	while (offset < end) {
		int64_t data = seek(fd, offset, end, SEEK_DATA);
		int64_t hole = data < 0 || (uint64_t)data == end ? data : seek(fd, (uint64_t)data, end, SEEK_HOLE);

		if (hole < 0)
			return hole;
		bytes += hole - data;
		offset = MAX((uint64_t)hole, offset + 1);
	}
	return bytes;
}

/* SEEK_DATA passes over blocks that fallocate() has set aside, so FIEMAP is asked first. */
static uint64_t count_allocated(int fd, uint64_t offset, uint64_t end)
{
	union {
		struct fiemap map;
		char room[sizeof(struct fiemap) + FIEMAP_EXTENTS * sizeof(struct fiemap_extent)];
	} ask = { .room = { 0 } };
	const struct fiemap_extent *extents = ask.map.fm_extents;
	uint64_t bytes = 0;
	int64_t data;

	ask.map.fm_start = offset;
	ask.map.fm_length = end - offset;
	ask.map.fm_extent_count = FIEMAP_EXTENTS;
	if (ioctl(fd, FS_IOC_FIEMAP, &ask.map)) {
		data = count_data(fd, offset, end);
		return data <= 0 ? 0 : roundup((uint64_t)data, disk_block_bytes());
	}
	for (uint32_t i = 0; i < ask.map.fm_mapped_extents; i++)
		bytes += MIN(extents[i].fe_logical + extents[i].fe_length, end) - MAX(extents[i].fe_logical, offset);
	return bytes;
}

/* Reserves what filling the range would add to the part. Returns how much that is, or -ENOSPC. */
static int64_t admit(const struct part *part, uint64_t offset, uint64_t len)
{
	uint64_t block = disk_block_bytes(), first = offset / block * block, end = roundup(offset + len, block);
	uint64_t bytes = end - first;

	if (disk_reserve(part->disk, bytes))
		return (int64_t)bytes;
	bytes -= MIN(bytes, count_allocated(part->fd, first, end));
	return disk_reserve(part->disk, bytes) ? (int64_t)bytes : -ENOSPC;
}

static int read_part(struct part *part, const struct part_req *req, struct rpc *call)
{
	size_t len = MIN(req->len, call->out_cap), done = 0;
	int fd = part->fd, err = flaw_check(part, req->offset, len, false);
	const uint64_t least = tamper_least_length(part);
	ssize_t got = 1;

	if (fd < 0 || err)
		return err;
	loop_leave(leave_for(len));
	/* A short read may be an error part of the way, which only the next one tells from the end. */
	while (done < len && (got = pread(fd, (char *)call->out + done, len - done, (off_t)(req->offset + done))) > 0)
		done += (size_t)got;
	loop_enter();
	if (!got && req->offset + done < least)
		return tamper_found_short(part);
	call->out_len = done;
	recency_read(part->ino, part->disk, req->offset, done);
	return got < 0 ? disk_failed(part->disk, -errno) : (int)done;
}

static int check_for_writing(struct part *part, uint64_t offset, uint64_t len)
{
	int err = tamper_check_length(part);

	return err ? err : flaw_check(part, offset, len, true);
}

static int write_part(struct part *part, const struct part_req *req, struct rpc *call)
{
	const struct iovec data = { (void *)call->in, req->action == PART_MERGE ? req->len : call->in_len };
	const struct open_file *file = req->action == PART_MERGE ? open_file_find(part->ino) : NULL;
	const bool is_pinned = file && file->pin;
	int fd = part->fd, result = check_for_writing(part, req->offset, data.iov_len);
	int64_t reserved = result ? result : admit(part, req->offset, data.iov_len);
	ssize_t written;

	if (reserved < 0)
		return (int)reserved;
	tamper_begin_change(part);
	loop_leave(leave_for(data.iov_len));
	if (req->action == PART_MERGE)
		written = merge_write(fd, data.iov_base, data.iov_len, req->offset, is_pinned);
	else if (req->action)
		written = pwritev2(fd, &data, 1, 0, RWF_APPEND);
	else
		written = pwrite(fd, data.iov_base, data.iov_len, (off_t)req->offset);
	loop_enter();
	tamper_end_change(
		part, written > 0 && (!req->action || req->action == PART_MERGE) ? req->offset + (uint64_t)written : 0);
	result = written < 0 ? disk_failed(part->disk, disk_error()) : (int)written;
	recency_wrote(part->ino, part->disk, req->offset, (uint64_t)MAX(result, 0));
	part_changed(part);
	disk_unreserve(part->disk, (uint64_t)reserved);
	return result;
}

/* It reads before it writes, so it trades its share of the part for the lock. */
static int merge_part(struct part *part, const struct part_req *req, struct rpc *call)
{
	int result;

	if (!req->len || call->in_len != 2 * req->len)
		return -EPROTO;
	part_unshare(part);
	part_lock(part);
	do
		result = req->generation < part->generation ? -ESTALE : write_part(part, req, call);
	while (descriptors_make_room(result));
	part->nr_sharing++;
	part_unlock(part);
	return result;
}

static int allocate(struct part *part, const struct part_req *req, int mode)
{
	bool punches = mode & FALLOC_FL_PUNCH_HOLE;
	int64_t reserved = punches ? 0 : admit(part, req->offset, req->len);
	int fd = part->fd, err;
	struct stat file;

	if (reserved < 0 || fd < 0)
		return (int)MIN(reserved, 0);
	if (punches && (err = part_make_writable(part)))
		return err;
	if (punches && req->generation != LOAD_GENERATION)
		room_note_punch();
	if (punches)
		grant_revoke(part->ino);
	else
		recency_wrote(part->ino, part->disk, req->offset, req->len);
	tamper_check_length(part);
	tamper_begin_change(part);
	loop_leave(LEAVE_LONG);
	err = fallocate(fd, mode, (off_t)req->offset, (off_t)req->len) ? disk_error() : 0;
	/* A disk that cannot punch has still nothing to punch beyond the end. */
	if (err && punches && !fstat(fd, &file) && (uint64_t)file.st_size <= req->offset)
		err = 0;
	loop_enter();
	tamper_end_change(part, err || mode ? 0 : req->offset + req->len);
	part_changed(part);
	disk_unreserve(part->disk, (uint64_t)reserved);
	return disk_failed(part->disk, err);
}

static int act_shared(struct part *part, const struct part_req *req, struct rpc *call)
{
	struct part_rep *rep = call->rep;
	int fd = part->fd;
	int64_t found;

	switch (req->action) {
	case PART_ALLOCATE:
		return allocate(part, req, 0);
	case PART_RESERVE:
		return allocate(part, req, FALLOC_FL_KEEP_SIZE);
	case PART_PUNCH:
		return allocate(part, req, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE);
	default:
		/* What was lost looks like a hole. */
		if (tamper_check_length(part) || flaw_lost_writes(part)) {
			rep->value = req->offset + (req->action == PART_SEEK_DATA ? 0 : req->len);
			return 0;
		}
		loop_leave(LEAVE_BRIEF);
		found = seek(fd, req->offset, req->offset + req->len,
			     req->action == PART_SEEK_DATA ? SEEK_DATA : SEEK_HOLE);
		loop_enter();
		rep->value = (uint64_t)found;
		return (int)MIN(found, 0);
	}
}

static int share_once(struct rpc *call, bool create, int (*act)(struct part *, const struct part_req *, struct rpc *))
{
	const struct part_req *req = call->req;
	struct part *part;
	int result;

	if (req->offset > FILE_MAX_BYTES || MAX(req->len, call->in_len) > FILE_MAX_BYTES - req->offset)
		return -EFBIG;
	result = part_get(req->ino, req->disk, create, &part);
	if (result)
		return result;
	result = part_share(part, req->generation);
	if (!result) {
		result = act(part, req, call);
		part_unshare(part);
	}
	part_put(part);
	return result;
}

/* The disk may refuse what was admitted: it has no inode left, or a quota, or another program has filled it. */
static int share(struct rpc *call, bool create, int (*act)(struct part *, const struct part_req *, struct rpc *))
{
	int result;

	while ((result = share_once(call, create, act)) == -ENOSPC && copies_shed(CHUNK_BYTES))
		;
	return result;
}

static int set_length(struct part *part, const struct part_req *req, uint64_t length)
{
	static const struct timespec never_written[2] = { { .tv_nsec = UTIME_OMIT }, { 0 } };
	uint64_t wanted = req->offset;
	int fd = part->fd, err = 0;

	if (req->action != PART_RESIZE)
		wanted = req->action == PART_CUT ? MIN(wanted, length) : MAX(wanted, length);
	tamper_begin_resize(part, wanted);
	loop_leave(leave_for(length - MIN(length, wanted)));
	if (wanted != length || req->action != PART_PIN)
		err = ftruncate(fd, (off_t)wanted) ? disk_error() : 0;
	if (!err && req->action == PART_PIN)
		err = futimens(fd, never_written) ? -errno : 0;
	loop_enter();
	tamper_end_resize(part);
	if (err && part->write_err)
		err = part->write_err;
	if (!err && !wanted)
		flaw_clear(part->ino, part->disk);
	/* A failing disk need not hold up a truncation that has nothing to cut here. */
	return disk_failed(part->disk, err) && (wanted != length || req->action != PART_CUT) ? err : 0;
}

static int act_alone(struct part *part, const struct part_req *req, struct part_rep *rep)
{
	const struct span range = { req->offset / CHUNK_BYTES, chunks_for(req->offset + req->len) };
	int err;

	part_make_writable(part);
	part_lock(part);
	err = req->action == PART_PIN ? 0 : part_fence(part, req->generation);
	if (!err)
		err = part_stat(part, rep);
	if (!err && req->action == PART_FENCE &&
	    (part->is_stray || spans_find(&part->granted, range).first < range.end))
		err = -EBUSY;
	if (!err && req->action == PART_PIN && flaw_is_lost(part))
		err = -EIO;
	if (!err && req->action != PART_FENCE && part->fd >= 0) {
		grant_revoke(part->ino);
		err = set_length(part, req, rep->length);
		err = err ? err : part_stat(part, rep);
	}
	/* More files pass through a cache than its disk may have inodes. */
	if (!err && job.backing_path && req->action == PART_CUT && !req->offset)
		part_discard(part);
	rep->hides_writes = disk_hides_mapped_writes(part->disk);
	part_unlock(part);
	return err;
}

static int look(struct part *part, enum part_action action, struct part_rep *rep)
{
	int fd = part->fd, err = part_stat(part, rep);
	int64_t result;

	if (err || fd < 0 || action == PART_STAT)
		return err;
	if (action == PART_SYNC)
		return flaw_flush(part);
	loop_leave(LEAVE_LONG);
	result = count_data(fd, 0, rep->length);
	loop_enter();
	rep->value = (uint64_t)result;
	return (int)MIN(result, 0);
}

static bool changes_content(const struct part_req *req)
{
	return req->action == PART_CUT || req->action == PART_RESIZE || req->action == PART_ALLOCATE ||
	       req->action == PART_PUNCH;
}

static int serve_part(struct rpc *call)
{
	const struct part_req *req = call->req;
	bool looks = req->action == PART_STAT || req->action == PART_HELD || req->action == PART_SYNC;
	struct part *part;
	int err;

	if (req->action > PART_SEEK_HOLE)
		return -EPROTO;
	if (changes_content(req) && (err = revoke_before_change(req->ino, req->disk)))
		return err;
	if (req->action == PART_CUT || req->action == PART_RESIZE)
		load_void(req->ino, req->disk, 0, FILE_MAX_BYTES);
	if (req->action == PART_PUNCH && req->generation != LOAD_GENERATION)
		load_void(req->ino, req->disk, req->offset, req->len);
	if (req->action >= PART_ALLOCATE)
		return share(call, req->action == PART_ALLOCATE || req->action == PART_RESERVE, act_shared);
	err = part_get(req->ino, req->disk, req->action == PART_PIN || req->action == PART_RESIZE, &part);
	if (err)
		return err;
	err = looks ? look(part, req->action, call->rep) : act_alone(part, req, call->rep);
	part_put(part);
	return err;
}

static int serve_read(struct rpc *call)
{
	int result = share(call, false, read_part);

	counters_served(false, call->from == job.self ? 0 : result);
	return result;
}

static int serve_write(struct rpc *call)
{
	const struct part_req *req = call->req;
	int result = revoke_before_change(req->ino, req->disk);

	if (!result)
		result = share(call, true, req->action == PART_MERGE ? merge_part : write_part);
	counters_served(true, call->from == job.self ? 0 : result);
	return result;
}

static int serve_drop(struct rpc *call)
{
	return part_drop(((const struct part_req *)call->req)->disk, call->in, call->in_len / sizeof(uint64_t));
}

void owner_serve(void)
{
	rpc_serve(OP_PART, serve_part);
	rpc_serve(OP_PART_READ, serve_read);
	rpc_serve(OP_PART_WRITE, serve_write);
	rpc_serve(OP_PART_DROP, serve_drop);
}
