/* Requests on the job's own file system: content. */
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "fs/base/table.h"
#include "staging/copy/mount_ops.h"

/* No file system has smaller holes. */
#define PAGE_BYTES 4096

struct request_file {
	struct table_link link; /* its key is the request's handle */
	struct handle *handle;
	struct hole_finder holes;
};

static struct table files;
static uint64_t last_handle;

static int read_link(struct mount_task *task, struct item *item)
{
	int len;

	if (item->data_at + PATH_MAX > BLOCK_BYTES)
		return -E_NO_ROOM;
	len = vfs_readlink(item->stamp[SOURCE].ino, task->buffer + item->data_at);
	item->data_len = MAX(len + 1, 0);
	return MIN(len, 0);
}

static int read_open(struct mount_task *task, struct item *item, struct handle *handle)
{
	const struct stamp *stamp = &item->stamp[SOURCE];
	char *data = task->buffer + item->data_at;
	ssize_t got;

	if (stamp->size > PAGE_BYTES && (uint64_t)vfs_seek(handle, 0, SEEK_HOLE) < stamp->size)
		return -E_LARGE;
	got = vfs_read(handle, data, stamp->size, 0);
	if ((uint64_t)got != stamp->size)
		return got < 0 ? (int)got : -E_CHANGED;
	item->data_len = got;
	return 0;
}

static int read_content(struct mount_task *task, struct item *item)
{
	const struct stamp *stamp = &item->stamp[SOURCE];
	struct handle *handle;
	struct stamp after;
	int err;

	if (stamp->size > SMALL_BYTES)
		return -E_LARGE;
	if (item->data_at + stamp->size > BLOCK_BYTES)
		return -E_NO_ROOM;
	if (stamp->size) {
		err = vfs_open(FROM_DAEMON, stamp->ino, O_RDONLY, &handle);
		if (err)
			return err;
		err = read_open(task, item, handle);
		vfs_close(handle);
		if (err)
			return err;
	}
	err = mount_restamp(stamp->ino, &after);
	if (err || !stamp_same(stamp, &after, true))
		return err ? err : -E_CHANGED;
	item->stamp[SOURCE].writers |= after.writers;
	if (task->request->flags & WITH_SUMS)
		item->sum = XXH3_64bits(task->buffer + item->data_at, item->data_len);
	return 0;
}

int mount_read(struct mount_task *task, struct item *item)
{
	const struct stamp *stamp = &item->stamp[SOURCE];
	int err = 0;

	item->data_at = task->request->data_out;
	item->data_len = item->xattrs_len = 0;
	if (!(task->request->flags & WITH_ATTRS_ONLY))
		err = S_ISLNK(stamp->mode) ? read_link(task, item) : read_content(task, item);
	if (!err)
		err = mount_load_xattrs(task, item);
	/* Another file may have the name by now. */
	return err == -ESTALE && !(task->request->flags & WITH_ATTRS_ONLY) ? -E_CHANGED : err;
}

static int close_checked(struct handle *handle, int err)
{
	int closed = vfs_close(handle);

	return err ? err : closed;
}

static int flush_file(const struct stamp *stamp)
{
	struct handle *handle;
	int err;

	if (!S_ISREG(stamp->mode))
		return S_ISDIR(stamp->mode) ? vfs_fsync_dir(stamp->ino) : 0;
	err = vfs_open(FROM_DAEMON, stamp->ino, O_RDONLY, &handle);
	return err ? err : close_checked(handle, vfs_fsync(handle));
}

int mount_set_attrs(struct mount_task *task, struct item *item)
{
	int err = mount_copy_attrs(task, item);

	return err || (task->request->flags & WITH_TICKET) ? err : flush_file(&item->stamp[TARGET]);
}

/* A symbolic link to `text`, or else a file, which stays open if there is a place for its handle. */
static int make_temp(struct mount_task *task, struct item *item, const char *text, struct handle **handle)
{
	struct new_inode what = mount_new_inode(&item->stamp[SOURCE], text ? S_IFLNK | ACCESSPERMS : S_IFREG | 0600);
	struct found found;
	struct name temp;
	int err = -EEXIST;

	what.target = text;
	item->flags |= ITEM_TEMP;
	temp = request_name(task->request, item);
	for (int tries = 0; tries < 2 && err == -EEXIST; tries++) {
		if (tries && mount_discard(task, item) == -EIO)
			return -EIO;
		err = text || !handle ? vfs_make(FROM_DAEMON, task->dir, temp.text, &what, &found)
				      : vfs_create(FROM_DAEMON, task->dir, temp.text, &what, O_WRONLY, &found, handle);
	}
	if (!err)
		item->stamp[TARGET] = (struct stamp){ .ino = found.attr.ino, .mode = found.attr.mode };
	return err;
}

static int write_all(struct handle *handle, const char *data, size_t len, uint64_t offset)
{
	for (size_t done = 0; done < len;) {
		ssize_t put = vfs_write(handle, data + done, len - done, offset + done);

		if (put <= 0)
			return put ? (int)put : -EIO;
		done += put;
	}
	return 0;
}

static int begin_write(struct mount_task *task, struct item *item)
{
	struct fill *fill = &task->fills[item - task->batch->items];
	const char *data = task->buffer + item->data_at;
	int err = make_temp(task, item, S_ISLNK(item->stamp[SOURCE].mode) ? data : NULL,
			    item->data_len ? &fill->handle : NULL);

	if (!err && fill->handle) {
		fill->data = data;
		fill->len = item->data_len;
	}
	return err;
}

static int end_write(struct mount_task *task, struct item *item)
{
	const struct fill *fill = &task->fills[item - task->batch->items];
	int err = fill->len ? close_checked(fill->handle,
					    fill->done ? 0 : write_all(fill->handle, fill->data, fill->len, 0))
			    : 0;

	return err ? err : mount_set_attrs(task, item);
}

void mount_write(struct mount_task *task)
{
	task->fills = xcalloc(task->batch->count, sizeof(*task->fills));
	mount_each(task, begin_write, false);
	vfs_fill(task->fills, task->batch->count);
	mount_each(task, end_write, false);
	free(task->fills);
}

int mount_verify(struct mount_task *task, struct item *item)
{
	const size_t len = item->stamp[SOURCE].size;
	struct handle *handle;
	ssize_t got;
	int err;

	if (!S_ISREG(item->stamp[SOURCE].mode) || (item->flags & (ITEM_IN_PIECES | ITEM_OTHER_NAME)))
		return 0;
	err = vfs_open(FROM_DAEMON, item->stamp[TARGET].ino, O_RDONLY, &handle);
	if (err)
		return err;
	got = vfs_drop_cache(handle, 0, SMALL_BYTES);
	if (!got)
		got = vfs_read(handle, task->buffer, MIN(len + 1, BLOCK_BYTES), 0);
	vfs_close(handle);
	if (got < 0)
		return (int)got;
	return (size_t)got == len && XXH3_64bits(task->buffer, len) == item->sum ? 0 : -E_MISMATCH;
}

int mount_create(struct mount_task *task, struct item *item)
{
	const struct attr_change size = { .what = SET_SIZE, .size = item->stamp[SOURCE].size };
	struct handle *handle = NULL;
	struct found found;
	int err;

	if (task->request->flags & WITH_RESUME) {
		item->flags |= ITEM_TEMP;
		err = vfs_lookup(task->dir, request_name(task->request, item).text, &found);
		return err || (found.attr.ino == item->stamp[TARGET].ino && found.attr.size == size.size) ? err
													  : -ENOENT;
	}
	err = make_temp(task, item, NULL, &handle);
	return err ? err : close_checked(handle, vfs_setattr(FROM_DAEMON, item->stamp[TARGET].ino, &size, NULL));
}

static int64_t seek(void *handle, uint64_t offset, int whence)
{
	return vfs_seek(handle, offset, whence);
}

static int64_t seek_around_gaps(void *handle, uint64_t offset, int whence)
{
	for (;;) {
		const int64_t found = vfs_seek(handle, offset, whence);
		struct gap gap;
		int err;

		if (found < 0)
			return found;
		err = whence == SEEK_DATA ? vfs_find_gap(handle, found, found + 1, &gap)
					  : vfs_find_gap(handle, offset, found, &gap);
		if (err)
			return err == -ENXIO ? found : err;
		if (whence == SEEK_HOLE)
			return (int64_t)gap.first;
		offset = gap.end;
	}
}

int mount_measure_remains(struct stamp *stamp)
{
	struct gap gap, last = { 0 };
	struct handle *handle;
	int err = vfs_open(FROM_DAEMON, stamp->ino, O_RDONLY, &handle);

	if (err)
		return err;
	while (!(err = vfs_find_gap(handle, last.end, stamp->size, &gap)))
		last = (struct gap){ gap.first == last.end ? last.first : gap.first, gap.end };
	vfs_close(handle);
	if (err != -ENXIO || !last.end)
		return err == -ENXIO ? -E_CHANGED : err;
	stamp->size = last.end >= stamp->size ? last.first : stamp->size;
	return 0;
}

int mount_open(struct mount_task *task)
{
	struct request *request = task->request;
	struct request_file *file;
	struct handle *handle;
	int err = vfs_open(FROM_DAEMON, task->batch->items[0].stamp[request->end].ino,
			   request->flags & WITH_WRITING ? O_WRONLY : O_RDONLY, &handle);

	if (err)
		return err == -ESTALE && request->end == SOURCE ? -E_CHANGED : err;
	if ((request->flags & WITH_NO_CACHE) && (err = vfs_drop_cache(handle, request->offset, request->len)))
		return close_checked(handle, err);
	file = xcalloc(1, sizeof(*file));
	file->handle = handle;
	file->holes = (struct hole_finder){ .seek = seek, .file = handle };
	if (request->end == SOURCE && task->batch->items[0].flags & ITEM_REMAINS)
		file->holes.seek = seek_around_gaps;
	else if (request->end == SOURCE && !(task->batch->items[0].flags & ITEM_HOLED))
		hole_finder_assume(&file->holes, &task->batch->items[0].stamp[SOURCE], BLOCK_BYTES);
	request->handle = ++last_handle;
	table_insert(&files, &file->link, request->handle, 0);
	return 0;
}

static int read_block(struct request *request, struct request_file *file, char *buffer)
{
	struct handle *handle = file->handle;
	int err = request_find_segments(request, &file->holes);

	for (uint32_t i = 0; !err && i < request->nr_segments; i++) {
		const struct segment *segment = &request->segments[i];
		ssize_t got = vfs_read(handle, buffer + segment->at, segment->len, request->offset + segment->at);

		if (got != (ssize_t)segment->len)
			err = got < 0 ? (int)got : -E_CHANGED;
	}
	return err;
}

/* A stand-in finds a wrong sum only when it reads, and has a new gap from then on. */
static int read_around_gaps(struct request *request, struct request_file *file, char *buffer)
{
	for (;;) {
		int err = read_block(request, file, buffer), found = -ENXIO;
		struct gap gap;

		for (uint32_t i = 0; err == -EIO && found && i < MIN(request->nr_segments, MOST_SEGMENTS - 1); i++) {
			const uint64_t first = request->offset + request->segments[i].at;

			found = vfs_find_gap(file->handle, first, first + request->segments[i].len, &gap);
		}
		if (found)
			return err;
		file->holes.data_end = 0;
	}
}

/* The file is flushed once, when it is whole; until then the disk is only kept busy. */
static int write_block(const struct request *request, struct handle *handle, const char *buffer)
{
	int err = 0;

	for (uint32_t i = 0; !err && i < request->nr_segments; i++) {
		const struct segment *segment = &request->segments[i];

		err = write_all(handle, buffer + segment->at, segment->len, request->offset + segment->at);
	}
	return err ? err : vfs_flush_range(handle, request->offset, request->len);
}

int mount_block_request(struct request *request, char *buffer)
{
	struct request_file *file = table_find(&files, request->handle, 0, struct request_file, link);
	struct handle *handle = file->handle;

	switch (request->op) {
	case DO_SEEK:
		request->len = 0;
		return request_find_segments(request, &file->holes);
	case DO_READ_BLOCK:
		return (file->holes.seek == seek ? read_block : read_around_gaps)(request, file, buffer);
	case DO_WRITE_BLOCK:
		return write_block(request, handle, buffer);
	case DO_CLOSE:
		table_remove(&files, &file->link);
		free(file);
		return vfs_close(handle);
	default:
		return -EOPNOTSUPP;
	}
}
