/*
 * Large files outside the mount, a block at a time. Aligned data bypasses the page cache, which belongs to the
 * application; the rest, and everything on a file system that refuses O_DIRECT, goes through it.
 *
 * The daemon has one request at a time on each handle, so only the table needs a lock.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>
#include <unistd.h>

#include "fs/base/table.h"
#include "staging/worker/worker.h"

#define IO_BYTES MIB

struct block_file {
	struct table_link link; /* its key is the handle */
	int fd, direct_fd;	/* the second may be -1 */
	bool writing;
	unsigned int refs;  /* requests at work on it, and one for the table; under files_lock */
	struct stamp stamp; /* when it was opened */
	struct hole_finder holes;
};

static pthread_mutex_t files_lock = PTHREAD_MUTEX_INITIALIZER;
static struct table files;
static uint64_t last_handle;

static bool is_cached(int fd, uint64_t offset)
{
	char byte;

	return preadv2(fd, &(struct iovec){ &byte, 1 }, 1, (off_t)offset, RWF_NOWAIT) == 1;
}

static void file_free(struct block_file *file)
{
	if (file->fd >= 0)
		close(file->fd);
	if (file->direct_fd >= 0)
		close(file->direct_fd);
	free(file);
}

/* A cached name may lead to another file, which was made in the same tick of the clock. */
static bool is_expected(const struct block_file *file, const struct stamp *expected)
{
	return stamp_same(&file->stamp, expected, false) &&
	       (file->stamp.ino == expected->ino || !expected->ino ||
		(fs_traits(file->fd) & (FS_CACHES_NAMES | FS_OWN_NUMBERS)) != FS_CACHES_NAMES);
}

static bool has_only_grown(const struct block_file *file, const struct stamp *expected)
{
	struct stamp now = file->stamp;

	now.ino = fs_traits(file->fd) & FS_OWN_NUMBERS ? expected->ino : now.ino;
	return stamp_extends(&now, expected);
}

static int open_both(struct task *task, struct block_file *file)
{
	const struct request *request = task->request;
	const struct item *item = &task->batch->items[0];
	const int access = file->writing ? O_WRONLY : O_RDONLY;
	const bool is_temp = request->end == TARGET && (item->flags & ITEM_TEMP);
	const struct stamp *expected =
		request->end == TARGET && item->old.mode ? &item->old : &item->stamp[request->end];
	struct stat st, direct;
	int err = 0;

	file->fd = file_open(task, item, access);
	if (file->fd < 0)
		return file->fd;
	if (fstat(file->fd, &st) || fcntl(file->fd, F_SETFL, 0))
		return -errno;
	file->stamp = stamp_of(&st);
	file->holes = (struct hole_finder){ .seek = fd_seek, .file = &file->fd };
	if (!(item->flags & ITEM_HOLED))
		hole_finder_assume(&file->holes, &file->stamp, BLOCK_BYTES);
	if (is_temp)
		err = temp_check(file->fd, &file->stamp, &item->temp);
	else if (request->flags & WITH_GROWTH)
		err = has_only_grown(file, expected) ? 0 : -E_CHANGED;
	else if (!S_ISREG(st.st_mode) || !(request->flags & WITH_ANY_STAMP || is_expected(file, expected)))
		err = -E_CHANGED;
	if (err)
		return err;
	if (request->flags & WITH_NO_CACHE)
		posix_fadvise(file->fd, (off_t)request->offset, (off_t)request->len, POSIX_FADV_DONTNEED);
	else if (!file->writing && (!request->len || is_cached(file->fd, request->offset)))
		return 0;
	file->direct_fd = file_open(task, item, access | O_DIRECT);
	if (file->direct_fd >= 0 && (fstat(file->direct_fd, &direct) || direct.st_ino != st.st_ino ||
				     fcntl(file->direct_fd, F_SETFL, O_DIRECT)))
		return -E_CHANGED;
	return 0;
}

int block_open(struct task *task)
{
	struct block_file *file = xcalloc(1, sizeof(*file));
	int err;

	*file = (struct block_file){
		.fd = -1, .direct_fd = -1, .refs = 1, .writing = task->request->flags & WITH_WRITING
	};
	err = open_both(task, file);
	pthread_mutex_lock(&files_lock);
	if (!err && files.count >= worker_limits.open_files)
		err = -E_NO_ROOM;
	if (!err) {
		/* A handle from an earlier worker must not name a file of this one. */
		last_handle = MAX(last_handle + 1, (uint64_t)monotonic_ns());
		task->request->handle = last_handle;
		table_insert(&files, &file->link, last_handle, 0);
	}
	pthread_mutex_unlock(&files_lock);
	if (err)
		file_free(file);
	return err;
}

/* With `last`, the handle ends. */
static struct block_file *file_get(uint64_t handle, bool last)
{
	struct block_file *file;

	pthread_mutex_lock(&files_lock);
	file = table_find(&files, handle, 0, struct block_file, link);
	if (file && last)
		table_remove(&files, &file->link);
	else if (file)
		file->refs++;
	pthread_mutex_unlock(&files_lock);
	return file;
}

static void file_put(struct block_file *file)
{
	bool unused;

	pthread_mutex_lock(&files_lock);
	unused = file && !--file->refs;
	pthread_mutex_unlock(&files_lock);
	if (unused)
		file_free(file);
}

/* Cuts the segments into reads or writes. Returns how many. */
static size_t plan_ios(const struct request *request, const struct block_file *file, char *buffer, struct io *ios)
{
	size_t count = 0;

	for (uint32_t i = 0; i < request->nr_segments; i++) {
		const size_t end = request->segments[i].at + request->segments[i].len;

		for (size_t at = request->segments[i].at, len; at < end; at += len) {
			bool direct = file->direct_fd >= 0 && at % DIRECT_ALIGN == 0 && end - at >= DIRECT_ALIGN &&
				      request->offset % DIRECT_ALIGN == 0;

			len = direct ? MIN((end - at) / DIRECT_ALIGN * DIRECT_ALIGN, IO_BYTES) : end - at;
			ios[count++] = (struct io){
				.kind = file->writing ? IO_WRITE : IO_READ,
				.fd = direct ? file->direct_fd : file->fd,
				.data = buffer + at,
				.len = len,
				.offset = request->offset + at,
			};
		}
	}
	return count;
}

static int run_ios(const struct request *request, const struct block_file *file, char *buffer)
{
	struct io ios[MOST_SEGMENTS * (BLOCK_BYTES / IO_BYTES + 1)];
	size_t count = plan_ios(request, file, buffer, ios);

	io_run(ios, count);
	for (size_t i = 0; i < count; i++) {
		if (ios[i].result == -EINVAL && ios[i].fd != file->fd) {
			ios[i].fd = file->fd;
			ios[i].result = io_now(ios[i]);
		}
		if (ios[i].result != (ssize_t)ios[i].len)
			return ios[i].result < 0 ? (int)ios[i].result : -E_CHANGED;
	}
	return 0;
}

/* This thread's, or NULL. Shared memory, like the channel's, seldom gets huge pages. */
static char *huge_page(void)
{
	static _Thread_local void *page;

	if (!page && !posix_memalign(&page, BLOCK_BYTES, BLOCK_BYTES))
		madvise(page, BLOCK_BYTES, MADV_HUGEPAGE);
	return page;
}

/* A block device may move one stretch of memory twice as fast as hundreds of scattered pages. That repays a copy. */
static int move_segments(struct task *task, struct block_file *file)
{
	const struct request *request = task->request;
	const bool is_whole = request->nr_segments == 1 && request->segments[0].len == BLOCK_BYTES;
	char *page = is_whole && file->direct_fd >= 0 && major(file->stamp.dev) ? huge_page() : NULL;
	int err;

	if (page && file->writing)
		memcpy(page, task->buffer, BLOCK_BYTES);
	err = run_ios(request, file, page ? page : task->buffer);
	if (page && !file->writing && !err)
		memcpy(task->buffer, page, BLOCK_BYTES);
	return err;
}

static int check_same(const struct block_file *file)
{
	struct stamp after;
	const int err = stamp_now(file->fd, "", &after);

	return err || stamp_same(&file->stamp, &after, false) ? err : -E_CHANGED;
}

static int seek(struct request *request, struct block_file *file)
{
	int64_t hole;

	request->len = 0;
	if (!(request->flags & WITH_HOLE))
		return request_find_segments(request, &file->holes);
	hole = hole_finder_seek(&file->holes, request->offset, SEEK_HOLE);
	request->next = hole == -ENXIO ? request->offset : (uint64_t)hole;
	return hole == -ENXIO ? 0 : (int)MIN(hole, 0);
}

/* Each call on a parallel file system takes its time, so a reader who waits for a small dense file is spared two. */
static int read_block(struct task *task, struct block_file *file)
{
	struct request *request = task->request;
	int err;

	if (request->flags & WITH_SAME_STAMP)
		hole_finder_assume(&file->holes, &file->stamp, 0);
	err = file->writing ? -EBADF : request_find_segments(request, &file->holes);
	request->data_out = request->len;
	return err ? err : move_segments(task, file);
}

static int clear_range(struct task *task, struct block_file *file)
{
	const uint64_t end = MIN(task->request->next, file->stamp.size);
	int64_t at = (int64_t)task->request->offset;

	if ((uint64_t)at >= end ||
	    !fallocate(file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, at, (off_t)end - at))
		return 0;
	memset(task->buffer, 0, BLOCK_BYTES);
	while ((at = fd_seek(&file->fd, (uint64_t)at, SEEK_DATA)) >= 0 && (uint64_t)at < end) {
		const size_t len = MIN(BLOCK_BYTES, end - (uint64_t)at);
		ssize_t put = io_now((struct io){ IO_WRITE, file->fd, task->buffer, len, (uint64_t)at, 0 });

		if (put < 0)
			return (int)put;
		at += (int64_t)len;
	}
	return at == -ENXIO ? 0 : (int)MIN(at, 0);
}

static int clone_block(const struct request *request, const struct block_file *file, const struct block_file *old)
{
	off_t from = (off_t)request->offset, to = from;

	if (!old || !(fs_traits(file->fd) & FS_COPIES_ITSELF))
		return -EOPNOTSUPP;
	if (copy_file_range(old->fd, &from, file->fd, &to, request->len, 0) != (ssize_t)request->len)
		return -EOPNOTSUPP;
	return check_same(old);
}

static int close_file(struct block_file *file)
{
	struct io flush = { .kind = IO_FLUSH, .fd = file->fd };
	int err;

	if (file->writing)
		io_run(&flush, 1);
	err = (int)flush.result;
	if (file->direct_fd >= 0 && close(file->direct_fd) && !err)
		err = -errno;
	if (close(file->fd) && !err)
		err = -errno;
	file->fd = file->direct_fd = -1;
	return err;
}

static int run_on_file(struct task *task, struct block_file *file)
{
	struct request *request = task->request;
	struct block_file *old;
	int err;

	switch (request->op) {
	case DO_SEEK:
	case DO_READ_BLOCK:
		err = request->op == DO_SEEK ? seek(request, file) : read_block(task, file);
		return err || !(request->flags & WITH_SAME_STAMP) ? err : check_same(file);
	case DO_CLEAR_RANGE:
		return file->writing ? clear_range(task, file) : -EBADF;
	case DO_WRITE_BLOCK:
		return file->writing ? move_segments(task, file) : -EBADF;
	case DO_CLONE_BLOCK:
		old = file_get(request->other_handle, false);
		err = clone_block(request, file, old);
		file_put(old);
		return err;
	default:
		return close_file(file);
	}
}

int block_request(struct task *task)
{
	struct block_file *file = file_get(task->request->handle, task->request->op == DO_CLOSE);
	int err = file ? run_on_file(task, file) : -E_WORKER;

	file_put(file);
	return err;
}
