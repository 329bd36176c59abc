#include "fs/storage/server.h"

#include <fcntl.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/cluster/counters.h"
#include "fs/cluster/job.h"
#include "fs/loop/shortage.h"
#include "fs/net/gate.h"
#include "fs/net/rpc.h"
#include "fs/proto/backing.h"
#include "fs/proto/protocol.h"
#include "fs/storage/disk.h"
#include "fs/storage/gaps.h"
#include "fs/storage/load.h"
#include "fs/storage/lru.h"
#include "fs/storage/merge.h"
#include "fs/storage/object.h"
#include "fs/storage/object_index.h"
#include "fs/storage/object_table.h"
#include "fs/storage/page_cache.h"
#include "fs/storage/reclaim.h"
#include "fs/storage/replicas.h"
#include "fs/storage/second_copy.h"
#include "fs/storage/space.h"
#include "fs/storage/tamper.h"
#include "fs/storage/write_error.h"

#define FIEMAP_EXTENTS 512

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

/* Reserves what filling the range would add to the object. Returns how much that is, or -ENOSPC. */
static int64_t admit(const struct object *object, uint64_t offset, uint64_t len)
{
	uint64_t block = disk_block_bytes(), first = offset / block * block, end = roundup(offset + len, block);
	uint64_t bytes = end - first;

	if (space_reserve(object->disk, bytes))
		return (int64_t)bytes;
	bytes -= MIN(bytes, count_allocated(object->fd, first, end));
	return space_reserve(object->disk, bytes) ? (int64_t)bytes : -ENOSPC;
}

static bool meets_gap(const struct object *object, uint64_t offset, uint64_t len)
{
	return gaps_find(object->ino, object->disk, (struct span){ offset, offset + len }).first < offset + len;
}

/* A load has no writer, and so home would never settle an end that was lost during one. */
static void note_change(struct object *object, const struct object_req *req, enum object_change change, uint64_t offset,
			uint64_t len)
{
	if (second_copy)
		second_copy->changed(object, req->generation == LOAD_GENERATION ? CHANGE_RANGE : change,
				     (struct span){ offset, offset + len });
}

/* Returns `result`, unless the partner lacks what it must have of the change. */
static int pass_on(struct object *object, int result)
{
	const int err = second_copy ? second_copy->pass_on(object) : 0;

	return result < 0 || !err ? result : err;
}

static int read_object(struct object *object, const struct object_req *req, struct rpc *call)
{
	const size_t len = MIN(req->len, call->out_cap);
	const int fd = object->fd, err = write_error_check(object, req->offset, len, false);
	const uint64_t least = tamper_least_length(object);
	ssize_t got;

	if (meets_gap(object, req->offset, len))
		return -EIO;
	if (stand_in_read && !err) {
		got = stand_in_read(object->ino, object->disk, call->out, len, req->offset);
		call->out_len = (size_t)MAX(got, 0);
		return (int)got;
	}
	if (fd < 0 || err)
		return err;
	blocking_begin(disk_blocking_for(len));
	got = disk_read(fd, call->out, len, req->offset);
	blocking_end();
	if (got < 0)
		return disk_failed(object->disk, (int)got);
	if ((size_t)got < len && req->offset + (size_t)got < least)
		return tamper_found_short(object);
	call->out_len = (size_t)got;
	lru_read(object->ino, object->disk, req->offset, call->out_len);
	return (int)got;
}

static int check_for_writing(struct object *object, uint64_t offset, uint64_t len)
{
	int err = tamper_check_length(object);

	return err ? err : write_error_check(object, offset, len, true);
}

static int write_object(struct object *object, const struct object_req *req, struct rpc *call)
{
	const struct iovec data = { (void *)call->in, req->action == OBJECT_MERGE ? req->len : call->in_len };
	const bool is_pinned = req->action == OBJECT_MERGE && local_client->pin_of(object->ino);
	int fd = object->fd, result = check_for_writing(object, req->offset, data.iov_len);
	int64_t reserved = result ? result : admit(object, req->offset, data.iov_len);
	const bool appends = req->action && req->action != OBJECT_MERGE;
	const uint64_t least = tamper_least_length(object);
	ssize_t written;

	if (reserved < 0)
		return (int)reserved;
	if (MAX(req->offset, tamper_least_length(object)) >= SPECULATION_BYTES)
		object_mark_end(object);
	tamper_begin_change(object);
	blocking_begin(disk_blocking_for(data.iov_len));
	if (req->action == OBJECT_MERGE)
		written = merge_write(fd, data.iov_base, data.iov_len, req->offset, is_pinned);
	else if (appends)
		written = pwritev2(fd, &data, 1, 0, RWF_APPEND);
	else
		written = pwrite(fd, data.iov_base, data.iov_len, (off_t)req->offset);
	blocking_end();
	result = written < 0 ? disk_failed(object->disk, disk_error()) : (int)written;
	/* A write that fails may have changed some of its range. */
	note_change(object, req, CHANGE_WRITE, appends ? least : req->offset,
		    appends ? FILE_MAX_BYTES - least : data.iov_len);
	tamper_end_change(object, written > 0 && !appends ? req->offset + (uint64_t)written : 0);
	lru_wrote(object->ino, object->disk, req->offset, (uint64_t)MAX(result, 0));
	object->written_bytes += (uint64_t)MAX(result, 0);
	object_changed(object);
	disk_unreserve(object->disk, (uint64_t)reserved);
	return result;
}

/* It reads before it writes, so it trades its share of the object for the lock. */
static int merge_object(struct object *object, const struct object_req *req, struct rpc *call)
{
	int result;

	if (!req->len || call->in_len != 2 * req->len)
		return -EPROTO;
	if (meets_gap(object, req->offset, req->len))
		return -EIO;
	object_unshare(object);
	object_lock(object);
	do
		result = req->generation < object->generation ? -ESTALE : write_object(object, req, call);
	while (descriptors_make_room(result));
	object->nr_sharing++;
	object_unlock(object);
	return result;
}

static int allocate(struct object *object, const struct object_req *req, int mode)
{
	bool punches = mode & FALLOC_FL_PUNCH_HOLE;
	int64_t reserved = punches ? 0 : admit(object, req->offset, req->len);
	int fd = object->fd, err;
	struct stat file;

	if (reserved < 0 || fd < 0)
		return (int)MIN(reserved, 0);
	if (punches && (err = object_make_writable(object)))
		return err;
	if (punches && req->generation != LOAD_GENERATION)
		reclaim_note_punch();
	if (punches)
		local_client->revoke_grants(object->ino);
	else
		lru_wrote(object->ino, object->disk, req->offset, req->len);
	tamper_check_length(object);
	tamper_begin_change(object);
	blocking_begin(BLOCKING_LONG);
	err = fallocate(fd, mode, (off_t)req->offset, (off_t)req->len) ? disk_error() : 0;
	/* A disk that cannot punch has still nothing to punch beyond the end. */
	if (err && punches && !fstat(fd, &file) && (uint64_t)file.st_size <= req->offset)
		err = 0;
	blocking_end();
	if (punches)
		note_change(object, req, CHANGE_RANGE, req->offset, req->len);
	else if (!mode)
		note_change(object, req, CHANGE_WRITE, req->offset + req->len, 0);
	tamper_end_change(object, err || mode ? 0 : req->offset + req->len);
	object_changed(object);
	disk_unreserve(object->disk, (uint64_t)reserved);
	return disk_failed(object->disk, err);
}

static int act_shared(struct object *object, const struct object_req *req, struct rpc *call)
{
	struct object_rep *rep = call->rep;
	int fd = object->fd;
	int64_t found;

	switch (req->action) {
	case OBJECT_ALLOCATE:
		return allocate(object, req, 0);
	case OBJECT_RESERVE:
		return allocate(object, req, FALLOC_FL_KEEP_SIZE);
	case OBJECT_PUNCH:
		return allocate(object, req, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE);
	default:
		/* What was lost looks like a hole. */
		if (tamper_check_length(object) || write_error_lost_writes(object) ||
		    meets_gap(object, req->offset, req->len)) {
			rep->value = req->offset + (req->action == OBJECT_SEEK_DATA ? 0 : req->len);
			return 0;
		}
		blocking_begin(BLOCKING_BRIEF);
		found = seek(fd, req->offset, req->offset + req->len,
			     req->action == OBJECT_SEEK_DATA ? SEEK_DATA : SEEK_HOLE);
		blocking_end();
		rep->value = (uint64_t)found;
		return (int)MIN(found, 0);
	}
}

/* The partner has the new bytes before it hears that they are lost no more. */
static int finish_change(struct object *object, const struct object_req *req, bool writes, int result)
{
	const uint64_t filled = writes ? (uint64_t)result : req->action == OBJECT_PUNCH ? req->len : 0;
	int err;

	result = pass_on(object, result);
	err = result < 0 ? 0 : gaps_fill(object->ino, object->disk, (struct span){ req->offset, req->offset + filled });
	return err ? err : result;
}

static int share_once(struct rpc *call, bool create,
		      int (*act)(struct object *, const struct object_req *, struct rpc *))
{
	const struct object_req *req = call->req;
	struct object *object;
	int result;

	if (req->offset > FILE_MAX_BYTES || MAX(req->len, call->in_len) > FILE_MAX_BYTES - req->offset)
		return -EFBIG;
	result = object_get(req->ino, req->disk, create, &object);
	if (result)
		return result;
	result = object_share(object, req->generation);
	if (!result) {
		result = act(object, req, call);
		object_unshare(object);
		if (second_copy && act != read_object && (act != act_shared || req->action <= OBJECT_PUNCH))
			result = finish_change(object, req, act != act_shared, result);
	}
	object_put(object);
	return result;
}

/* The disk may refuse what was admitted: it has no inode left, or a quota, or another program has filled it. */
static int share(struct rpc *call, bool create, int (*act)(struct object *, const struct object_req *, struct rpc *))
{
	int result;

	page_cache_await();
	while ((result = share_once(call, create, act)) == -ENOSPC && replicas_shed(CHUNK_BYTES))
		;
	return result;
}

static int set_length(struct object *object, const struct object_req *req, uint64_t length)
{
	static const struct timespec never_written[2] = { { .tv_nsec = UTIME_OMIT }, { 0 } };
	uint64_t wanted = req->offset;
	int fd = object->fd, err = 0;

	if (req->action != OBJECT_RESIZE)
		wanted = req->action == OBJECT_CUT ? MIN(wanted, length) : MAX(wanted, length);
	tamper_begin_resize(object, wanted);
	blocking_begin(disk_blocking_for(length - MIN(length, wanted)));
	if (wanted != length || req->action != OBJECT_PIN)
		err = ftruncate(fd, (off_t)wanted) ? disk_error() : 0;
	if (!err && req->action == OBJECT_PIN)
		err = futimens(fd, never_written) ? -errno : 0;
	blocking_end();
	if (!err && (wanted != length || (!wanted && req->action == OBJECT_CUT)))
		note_change(object, req, CHANGE_LENGTH, wanted, 0);
	tamper_end_resize(object);
	object->has_end_mark = false;
	if (err && object->write_err)
		err = object->write_err;
	if (!err && !wanted)
		write_error_clear(object->ino, object->disk);
	/* A failing disk need not hold up a truncation that has nothing to cut here. */
	return disk_failed(object->disk, err) && (wanted != length || req->action != OBJECT_CUT) ? err : 0;
}

static int act_alone(struct object *object, const struct object_req *req, struct object_rep *rep)
{
	const struct span range = { req->offset / CHUNK_BYTES, chunks_for(req->offset + req->len) };
	int passed, err;

	object_make_writable(object);
	object_lock(object);
	err = req->action == OBJECT_PIN ? 0 : object_fence(object, req->generation);
	if (!err)
		err = object_stat(object, rep);
	if (!err && req->action == OBJECT_FENCE &&
	    (object->is_stray || spans_find(&object->granted, range).first < range.end))
		err = -EBUSY;
	if (!err && req->action == OBJECT_PIN && write_error_is_lost(object))
		err = -EIO;
	if (!err && req->action != OBJECT_FENCE && object->fd >= 0) {
		local_client->revoke_grants(object->ino);
		err = set_length(object, req, rep->length);
		err = err ? err : object_stat(object, rep);
	}
	if (!err && (req->action == OBJECT_CUT || req->action == OBJECT_RESIZE))
		err = gaps_fill(object->ino, object->disk, (struct span){ req->offset, FILE_MAX_BYTES });
	/* More files pass through a cache than its disk may have inodes. */
	if (!err && has_backing() && req->action == OBJECT_CUT && !req->offset)
		object_discard(object);
	rep->hides_writes = disk_hides_mapped_writes(object->disk);
	object_unlock(object);
	if (req->action == OBJECT_FENCE)
		return err;
	/* The cut itself needs no room, and reaches the partner first. */
	passed = pass_on(object, 0);
	return err || passed == -ENOSPC ? err : passed;
}

static int flush_or_secure(void *object, size_t is_second)
{
	return is_second ? second_copy->secure(object) : write_error_flush(object);
}

static int count_held(const struct object *object, struct object_rep *rep)
{
	const uint64_t secured = MIN(second_copy ? second_copy->secured_end(object) : 0, rep->length);
	const int fd = object->fd;
	int64_t before, after;

	blocking_begin(BLOCKING_LONG);
	before = count_data(fd, 0, secured);
	after = count_data(fd, secured, rep->length);
	blocking_end();
	rep->second_bytes = (uint64_t)before;
	rep->value = (uint64_t)(before + after);
	return (int)MIN(MIN(before, after), 0);
}

/* What has gaps is better taken from the backing directory again. */
static int adopt(struct object *object)
{
	if (gaps_exist(object->ino, object->disk))
		return -EIO;
	load_void(object->ino, object->disk, 0, FILE_MAX_BYTES);
	if (object_index_is_cached(object->disk, object->ino))
		second_copy->changed(object, CHANGE_WRITE, (struct span){ 0 });
	return second_copy->secure(object);
}

static int look(struct object *object, const struct object_req *req, struct object_rep *rep)
{
	int err = object_stat(object, rep);

	if (req->action == OBJECT_SEEK_GAP) {
		const struct span gap =
			gaps_find(object->ino, object->disk, (struct span){ req->offset, req->offset + req->len });

		rep->value = gap.first;
		rep->gap_end = gap.end;
	}
	if (err || req->action == OBJECT_STAT || req->action == OBJECT_SEEK_GAP)
		return err;
	if (req->action == OBJECT_HELD)
		return count_held(object, rep);
	/* Nothing is to be recorded of an object whose rest may yet come back with its node. */
	if (job.stands_in)
		return rep->has_lost_end || req->action == OBJECT_ADOPT ? -EIO : 0;
	if (req->action == OBJECT_SYNC)
		return fiber_each(second_copy ? 2 : 1, 2, flush_or_secure, object);
	if (!second_copy)
		return 0;
	if (req->action == OBJECT_ADOPT)
		return adopt(object);
	err = second_copy->secure(object);
	return req->action == OBJECT_SECURE ? err : 0;
}

static int check_strays(uint64_t ino, uint32_t disk)
{
	static uint64_t last_refused;

	if (!object_is_locked_by_stray(ino, disk))
		return 0;
	if (last_refused != ino)
		log_warning("inode %llu cannot be changed until the process that locked it on the old mount closes it",
			    (unsigned long long)ino);
	last_refused = ino;
	return -EIO;
}

static int before_change(uint64_t ino, uint32_t disk)
{
	const int err = job.stands_in ? -EIO : check_strays(ino, disk);

	return err ? err : local_client->before_change(ino);
}

/* See rpc_order(). */
static uint64_t written_ino(const void *req)
{
	return ((const struct object_req *)req)->ino;
}

static uint64_t changed_ino(const void *req)
{
	const uint16_t action = ((const struct object_req *)req)->action;

	return action >= OBJECT_CUT && action <= OBJECT_PUNCH && action != OBJECT_SYNC ? written_ino(req) : 0;
}

static bool changes_content(const struct object_req *req)
{
	return req->action == OBJECT_CUT || req->action == OBJECT_RESIZE || req->action == OBJECT_ALLOCATE ||
	       req->action == OBJECT_PUNCH;
}

/* Home's record of why the bytes may go must not be lost with this node, if it is home. */
static bool frees_data(const struct object_req *req)
{
	return req->action == OBJECT_CUT || req->action == OBJECT_RESIZE || req->action == OBJECT_PUNCH;
}

static int serve_object(struct rpc *call)
{
	const struct object_req *req = call->req;
	bool looks = req->action < OBJECT_FENCE || req->action == OBJECT_SYNC;
	struct object *object;
	int err;

	if (req->action > OBJECT_SEEK_HOLE)
		return -EPROTO;
	if (job.stands_in && changed_ino(req))
		return -EIO;
	if (frees_data(req) && (err = gate_pass()))
		return err;
	if (changes_content(req) && (err = before_change(req->ino, req->disk)))
		return err;
	if (req->action == OBJECT_CUT || req->action == OBJECT_RESIZE)
		load_void(req->ino, req->disk, 0, FILE_MAX_BYTES);
	if (req->action == OBJECT_PUNCH && req->generation != LOAD_GENERATION)
		load_void(req->ino, req->disk, req->offset, req->len);
	if (req->action >= OBJECT_ALLOCATE)
		return share(call, req->action == OBJECT_ALLOCATE || req->action == OBJECT_RESERVE, act_shared);
	err = object_get(req->ino, req->disk, req->action == OBJECT_PIN || req->action == OBJECT_RESIZE, &object);
	if (err)
		return err;
	err = looks ? look(object, req, call->rep) : act_alone(object, req, call->rep);
	object_put(object);
	return err;
}

static int serve_read(struct rpc *call)
{
	int result = share(call, false, read_object);

	if (result > 0 && call->from != job.self)
		local_client->note_served(call->req, call->from);
	counters_served(false, call->from == job.self ? 0 : result);
	return result;
}

static int serve_write(struct rpc *call)
{
	const struct object_req *req = call->req;
	int result = before_change(req->ino, req->disk);

	if (!result)
		result = share(call, true, req->action == OBJECT_MERGE ? merge_object : write_object);
	counters_served(true, call->from == job.self ? 0 : result);
	return result;
}

static int serve_drop(struct rpc *call)
{
	const int err = job.stands_in ? -EIO : gate_pass();

	return err ? err
		   : object_drop(((const struct object_req *)call->req)->disk, call->in,
				 call->in_len / sizeof(uint64_t));
}

void storage_serve(void)
{
	loads_serve();
	reclaim_serve();
	replicas_serve();
	space_serve();
	rpc_order(OP_OBJECT, changed_ino);
	rpc_order(OP_OBJECT_WRITE, written_ino);
	rpc_serve(OP_OBJECT, serve_object);
	rpc_serve(OP_OBJECT_READ, serve_read);
	rpc_serve(OP_OBJECT_WRITE, serve_write);
	rpc_serve(OP_OBJECT_DROP, serve_drop);
}
