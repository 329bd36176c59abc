#include "fs/mirror/second_data.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/table.h"
#include "fs/db/dbfile.h"
#include "fs/loop/buffer.h"
#include "fs/loop/shortage.h"
#include "fs/mirror/protocol.h"
#include "fs/mirror/second.h"
#include "fs/proto/records.h"
#include "fs/storage/replicas.h"

#define NR_TURNS 256

/* A request, taken apart. */
struct put {
	const struct put_req *req;
	const uint64_t *sums;
	const char *data;
	size_t data_len;
	bool has_room;
	struct second_object object;
	uint64_t file_bytes; /* the length of its data file */
	int64_t more_bytes;  /* that it takes afterwards */
};

static struct mutex *turn_of(uint64_t ino, uint32_t disk)
{
	static struct mutex turns[NR_TURNS];

	return &turns[table_hash(ino, disk) % NR_TURNS];
}

static int check_disk(uint32_t disk)
{
	return second_check() ? second_check() : disk < job.nr_disks ? 0 : -EPROTO;
}

/*
 * Without the node lock. The kernel tells once of a write-back that has failed, and then takes the pages for clean. So
 * such an object loses its state, and is sent anew.
 */
static int open_object(int dir_fd, uint64_t ino, int flags, struct second_object *object)
{
	const int err = second_object_open(dir_fd, ino, flags, object);

	if (err || !object->has_state ||
	    !(db_failed_writes(object->sums_fd) || (object->data_fd >= 0 && db_failed_writes(object->data_fd))))
		return err;
	second_object_close(object);
	return second_object_forget(dir_fd, ino) ? -EIO : second_object_open(dir_fd, ino, flags, object);
}

static int write_fully(int fd, const void *data, size_t len, uint64_t offset)
{
	for (size_t done = 0; done < len;) {
		const ssize_t written = pwrite(fd, (const char *)data + done, len - done, (off_t)(offset + done));

		if (written < 0)
			return disk_error();
		done += (size_t)written;
	}
	return 0;
}

/* Makes zeros of what the file has from `first` to before `end`. */
static int clear(int fd, uint64_t first, uint64_t end)
{
	static const char zeros[SUMMED_BYTES];
	const off_t length = lseek(fd, 0, SEEK_END);
	int err = 0;

	if (length < 0)
		return -errno;
	end = MIN(end, (uint64_t)length);
	if (first >= end ||
	    !fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)first, (off_t)(end - first)))
		return 0;
	if (errno != EOPNOTSUPP)
		return disk_error();
	for (off_t at = (off_t)first; !err && (at = lseek(fd, at, SEEK_DATA)) >= 0 && (uint64_t)at < end;) {
		const size_t len = MIN(sizeof(zeros), end - (uint64_t)at);

		err = write_fully(fd, zeros, len, (uint64_t)at);
		at += (off_t)len;
	}
	return err;
}

/* The block that is cut in two gets a new sum only if its old one was right. */
static int resize(struct put *put, uint64_t length)
{
	const uint64_t first = length / SUMMED_BYTES * SUMMED_BYTES;
	struct second_object whole = put->object;
	const bool shortens = length < put->file_bytes;
	char block[SUMMED_BYTES];
	bool is_right;
	uint64_t sum;

	if (length == put->file_bytes)
		return 0;
	whole.state.length = length;
	is_right = shortens && first < length && second_object_read(&whole, block, length - first, first) > 0;
	if (ftruncate(whole.data_fd, (off_t)length) ||
	    (shortens && ftruncate(whole.sums_fd, (off_t)sum_position(length + SUMMED_BYTES - 1))))
		return disk_error();
	put->file_bytes = length;
	if (!is_right)
		return 0;
	sums_compute(block, length - first, first, &sum);
	return write_fully(whole.sums_fd, &sum, sizeof(sum), sum_position(first));
}

static int cut(struct put *put)
{
	const struct second_state state = put->object.state;
	const uint64_t length = put->req->cut_to;
	int err = 0;

	if (length < state.length)
		err = second_object_set_state(&put->object, (struct second_state){ length, 0, state.is_open });
	return err ? err : resize(put, MIN(length, put->file_bytes));
}

/* Blocks of zeros become holes. */
static int write_blocks(struct put *put)
{
	const struct put_req *req = put->req;
	const int fd = put->object.data_fd;
	const size_t count = howmany(put->data_len, SUMMED_BYTES);
	const uint64_t rest = req->offset + count * SUMMED_BYTES, end = roundup(req->offset + req->len, SUMMED_BYTES);
	int err = 0;

	if (rest > put->file_bytes && MAX(req->offset, put->file_bytes) >= SPECULATION_BYTES &&
	    disk_speculates(req->disk))
		disk_mark_end(fd);
	for (size_t first = 0, next = 0; first < count && !err; first = next) {
		const size_t at = first * SUMMED_BYTES;

		while (next < count && !put->sums[next] == !put->sums[first])
			next++;
		if (put->sums[first])
			err = write_fully(fd, put->data + at, MIN(next * SUMMED_BYTES, put->data_len) - at,
					  req->offset + at);
		else
			err = clear(fd, req->offset + at, req->offset + next * SUMMED_BYTES);
	}
	if (!err)
		err = write_fully(put->object.sums_fd, put->sums, count * sizeof(*put->sums),
				  sum_position(req->offset));
	if (!err && rest < end)
		err = clear(fd, rest, end);
	if (!err && rest < end)
		err = clear(put->object.sums_fd, sum_position(rest), sum_position(end));
	return err;
}

static int look_at_data(struct put *put, int sign)
{
	struct stat file;

	if (fstat(put->object.data_fd, &file))
		return -errno;
	put->file_bytes = (uint64_t)file.st_size;
	put->more_bytes += sign * (int64_t)file.st_blocks * S_BLKSIZE;
	return 0;
}

/* Without the node lock. */
static int change(struct put *put)
{
	const struct put_req *req = put->req;
	int err = look_at_data(put, -1);

	if (err)
		return err;
	if (req->flags & PUT_CUT)
		err = cut(put);
	if (!err && req->len)
		err = put->has_room ? write_blocks(put) : -ENOSPC;
	if (!err && req->flags & PUT_STATE) {
		err = look_at_data(put, 0);
		if (!err && (!req->state.is_open || put->file_bytes < req->state.length))
			err = resize(put, req->state.length);
		err = err ? err : second_object_set_state(&put->object, req->state);
	}
	look_at_data(put, 1);
	return err;
}

static int put_once(struct put *put)
{
	const struct put_req *req = put->req;
	const int dir_fd = second_dir_fd(req->disk);
	int err;

	put->has_room = !put->data_len || disk_takes_second(req->disk, put->data_len);
	put->more_bytes = 0;
	mutex_lock(turn_of(req->ino, req->disk));
	blocking_begin(disk_blocking_for(put->data_len));
	err = open_object(dir_fd, req->ino, O_RDWR | O_CREAT, &put->object);
	/* It has been lost here, and the owner would take a part for the whole. */
	if (!err && req->flags & PUT_KNOWN && !put->object.has_state)
		err = -EUCLEAN;
	err = err ? err : change(put);
	second_object_close(&put->object);
	blocking_end();
	mutex_unlock(turn_of(req->ino, req->disk));
	disk_count_second(req->disk, put->more_bytes);
	return err == -EDQUOT ? -ENOSPC : err;
}

static bool is_valid_range(uint64_t offset, uint64_t len)
{
	return !(offset % SUMMED_BYTES) && offset <= FILE_MAX_BYTES && len <= FILE_MAX_BYTES - offset;
}

static int serve_put(struct rpc *call)
{
	const struct put_req *req = call->req;
	const size_t sums_len = req->nr_sums * sizeof(uint64_t);
	struct put put = { .req = req, .sums = call->in, .data_len = call->in_len - sums_len };
	struct put_rep *rep = call->rep;
	int err = check_disk(req->disk);

	if (err)
		return err;
	if (sums_len > call->in_len || put.data_len > MIN(req->len, req->nr_sums * SUMMED_BYTES) ||
	    !is_valid_range(req->offset, req->len) || MAX(req->cut_to, req->state.length) > FILE_MAX_BYTES)
		return -EPROTO;
	put.data = (const char *)call->in + sums_len;
	if (req->len || req->flags & (PUT_CUT | PUT_STATE))
		while (((err = put_once(&put)) == -ENOSPC && replicas_shed(CHUNK_BYTES)) || descriptors_make_room(err))
			continue;
	rep->is_full = err == -ENOSPC;
	rep->shares = disk_shares_for_ward();
	return rep->is_full ? 0 : err;
}

static int serve_compare(struct rpc *call)
{
	const struct compare_req *req = call->req;
	uint64_t sums[CHUNK_BYTES / SUMMED_BYTES];
	struct second_object object;
	const int err = check_disk(req->disk);
	int dir_fd;
	bool is_same;
	char *data;

	if (err || req->len > CHUNK_BYTES || !is_valid_range(req->offset, req->len))
		return err ? err : -EPROTO;
	dir_fd = second_dir_fd(req->disk);
	data = buffer_get(CHUNK_BYTES);
	blocking_begin(BLOCKING_LONG);
	is_same = !second_object_open(dir_fd, req->ino, O_RDONLY, &object);
	object.state.length = FILE_MAX_BYTES;
	is_same = is_same && second_object_read(&object, data, req->len, req->offset) == (ssize_t)req->len;
	if (is_same) {
		sums_compute(data, req->len, req->offset, sums);
		is_same = sums_digest(sums, howmany(req->len, SUMMED_BYTES)) == req->digest;
	}
	second_object_close(&object);
	blocking_end();
	buffer_put(data, CHUNK_BYTES);
	return is_same;
}

/* Without the node lock. Returns whether it has a state. One whose data is not as that says gets no time. */
static bool describe(int dir_fd, uint64_t ino, struct listed_object *row, uint64_t *used_bytes)
{
	struct second_object object;
	struct stat file;

	*row = (struct listed_object){ .ino = ino };
	if (open_object(dir_fd, ino, O_RDONLY, &object))
		return false;
	row->length = object.state.length;
	if (!fstat(object.data_fd, &file)) {
		*used_bytes += (uint64_t)file.st_blocks * S_BLKSIZE;
		row->mtime_ns =
			(uint64_t)file.st_size == row->length && !object.state.is_open ? object.state.mtime_ns : 0;
	}
	second_object_close(&object);
	return object.has_state;
}

static int serve_describe(struct rpc *call)
{
	const struct list_objects_req *req = call->req;
	int result = check_disk(req->disk);
	int dir_fd;

	if (result)
		return result;
	dir_fd = second_dir_fd(req->disk);
	blocking_begin(BLOCKING_BRIEF);
	result = describe(dir_fd, req->ino, call->rep, &(uint64_t){ 0 });
	blocking_end();
	return result;
}

static int serve_list(struct rpc *call)
{
	const struct list_objects_req *req = call->req;
	struct listed_object *rows = call->out;
	uint64_t *inos = NULL, *next_folder = &((struct number_rep *)call->rep)->value;
	size_t count = 0, nr_rows = 0;
	int dir_fd, err = check_disk(req->disk);

	if (err)
		return err;
	dir_fd = second_dir_fd(req->disk);
	blocking_begin(BLOCKING_LONG);
	for (*next_folder = req->folder; *next_folder < OBJECT_FOLDERS; ++*next_folder) {
		err = objects_list(dir_fd, NULL, (unsigned int)*next_folder, &inos, &count);
		if (err || count)
			break;
	}
	for (size_t i = 0; *next_folder == req->folder && i < count && nr_rows < call->out_cap / sizeof(*rows); i++)
		if (inos[i] >= req->ino)
			describe(dir_fd, inos[i], &rows[nr_rows++], &(uint64_t){ 0 });
	blocking_end();
	free(inos);
	call->out_len = nr_rows * sizeof(*rows);
	return err;
}

static int serve_drop(struct rpc *call)
{
	const uint32_t disk = ((const struct list_objects_req *)call->req)->disk;
	const uint64_t *inos = call->in;
	uint64_t freed_bytes = 0;
	int dir_fd, err = check_disk(disk);

	if (err)
		return err;
	dir_fd = second_dir_fd(disk);
	blocking_begin(BLOCKING_LONG);
	for (size_t i = 0; i < call->in_len / sizeof(*inos) && !err; i++)
		err = second_object_remove(dir_fd, inos[i], &freed_bytes);
	blocking_end();
	disk_count_second(disk, -(int64_t)freed_bytes);
	((struct put_rep *)call->rep)->shares = disk_shares_for_ward();
	return err;
}

void second_data_count(void)
{
	for (uint32_t disk = 0; disk < job.nr_disks; disk++) {
		uint64_t used_bytes = 0, *inos;
		struct listed_object row;
		size_t count;

		for (unsigned int folder = 0; folder < OBJECT_FOLDERS; folder++) {
			objects_list(second_dir_fd(disk), DATA_FOLDER, folder, &inos, &count);
			for (size_t i = 0; i < count; i++)
				describe(second_dir_fd(disk), inos[i], &row, &used_bytes);
			free(inos);
		}
		disk_count_second(disk, (int64_t)used_bytes);
	}
}

static int flush_disks(void)
{
	int err = 0;

	for (uint32_t disk = 0; disk < job.nr_disks && !err; disk++)
		err = disk_sync(disk);
	return err;
}

/* See rpc_order(). A drop names many objects, so the key is the same for all. */
static uint64_t any_object(const void *req)
{
	(void)req;
	return UINT64_MAX;
}

void second_data_serve(void)
{
	second_flush_data = flush_disks;
	rpc_order(OP_SECOND_PUT, any_object);
	rpc_order(OP_SECOND_COMPARE, any_object);
	rpc_order(OP_SECOND_DESCRIBE, any_object);
	rpc_order(OP_SECOND_LIST, any_object);
	rpc_order(OP_SECOND_DROP, any_object);
	rpc_serve(OP_SECOND_PUT, serve_put);
	rpc_serve(OP_SECOND_COMPARE, serve_compare);
	rpc_serve(OP_SECOND_DESCRIBE, serve_describe);
	rpc_serve(OP_SECOND_LIST, serve_list);
	rpc_serve(OP_SECOND_DROP, serve_drop);
}
