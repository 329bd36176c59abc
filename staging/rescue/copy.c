#include "staging/rescue/copy.h"

#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "fs/fsck/sums.h"
#include "staging/posix/create.h"
#include "staging/posix/diskio.h"
#include "staging/posix/fstype.h"
#include "staging/rescue/stores.h"

/* Where each file waits for a flush of its own; elsewhere threads would only contend for the directory. */
#define MANY_THREADS 16
#define FEW_THREADS 2

struct copying {
	int work_fd;
	bool flushes_each;
	struct slice *slices;
	size_t count;
	atomic_size_t next;
};

atomic_bool copy_interrupted;

struct work_name work_name(uint64_t ino)
{
	struct work_name name;

	snprintf(name.text, sizeof(name.text), "%" PRIx64, ino);
	return name;
}

int work_file_create(int work_fd, uint64_t ino, uint64_t size, struct temp_mark *mark)
{
	const int fd = create_file((struct named){ work_fd, work_name(ino).text }, PRIVATE_FILE);
	const int err = fd < 0 ? 0 : temp_resize(fd, size, mark);

	return err ? close_checked(fd, err) : fd;
}

static int write_at(int fd, char *data, size_t len, uint64_t offset)
{
	const ssize_t put =
		io_now((struct io){ .kind = IO_WRITE, .fd = fd, .data = data, .len = len, .offset = offset });

	return put < 0 ? (int)put : 0;
}

/* What follows a bad sector is still worth having. */
static void copy_run(struct slice *slice, int from, int to, uint64_t at, uint64_t end, char *buffer)
{
	while (at < end && !slice->write_err) {
		size_t len = MIN(end - at, CHUNK_BYTES - at % CHUNK_BYTES);
		ssize_t got = pread(from, buffer, len, (off_t)at);

		if (got <= 0)
			slice->read_err = got ? -errno : -ENODATA;
		else
			slice->write_err = write_at(to, buffer, (size_t)got, at);
		if (copy_interrupted)
			slice->write_err = -EINTR;
		at += got > 0 ? (size_t)got : len;
	}
}

static void copy_slice(struct slice *slice, int to, char *buffer)
{
	uint64_t at = slice->key.second, end = at + slice->len;
	int from = stores_open_object(slice->index, slice->key.first);

	if (from < 0) {
		slice->read_err = from;
		return;
	}
	while (at < end && !slice->write_err) {
		off_t data = lseek(from, (off_t)at, SEEK_DATA), hole;

		if (data < 0 && errno == ENXIO)
			break;
		hole = data < 0 ? -1 : lseek(from, data, SEEK_HOLE);
		/* Where holes cannot be found, all is data. */
		copy_run(slice, from, to, hole > data ? (uint64_t)data : at,
			 hole > data ? MIN((uint64_t)hole, end) : end, buffer);
		at = hole > data ? (uint64_t)hole : end;
	}
	if (!slice->read_err && lseek(from, 0, SEEK_END) < (off_t)end)
		slice->read_err = -ENODATA;
	close(from);
}

static void copy_from_second(struct slice *slice, int to, char *buffer)
{
	uint64_t at = slice->key.second;
	const uint64_t end = at + slice->len;
	struct second_object from;

	slice->read_err = second_object_open(stores_second_fd(slice->index), slice->key.first, O_RDONLY, &from);
	if (slice->read_err)
		return;
	while (!slice->write_err && (at = MAX(at, second_object_seek_data(&from, at))) < end) {
		const ssize_t got =
			second_object_read(&from, buffer, MIN(end - at, CHUNK_BYTES - at % CHUNK_BYTES), at);

		if (got <= 0)
			slice->read_err = got ? (int)got : -ENODATA;
		else
			slice->write_err = write_at(to, buffer, (size_t)got, at);
		if (copy_interrupted)
			slice->write_err = -EINTR;
		at += got > 0 ? (size_t)got : SUMMED_BYTES - at % SUMMED_BYTES;
	}
	second_object_close(&from);
}

static int open_target(int work_fd, const struct slice *slice, struct temp_mark *mark)
{
	int fd;

	if (copy_interrupted)
		return -EINTR;
	if (slice->creates)
		return work_file_create(work_fd, slice->key.first, slice->file_size, mark);
	fd = openat(work_fd, work_name(slice->key.first).text, O_WRONLY | O_NOFOLLOW | O_CLOEXEC);
	return fd < 0 ? -errno : fd;
}

static void copy_file(const struct copying *copying, struct slice *first, char *buffer)
{
	const struct slice *end = copying->slices + copying->count;
	struct temp_mark mark = { 0 };
	int fd = open_target(copying->work_fd, first, &mark), err = MIN(fd, 0);

	for (struct slice *slice = first; !err && slice < end && slice->key.first == first->key.first; slice++) {
		(stores_second_fd(slice->index) < 0 ? copy_slice : copy_from_second)(slice, fd, buffer);
		err = slice->write_err;
	}
	if (!err && first->creates)
		err = temp_finish(fd, first->file_size, &mark);
	/* The file is of no use now, and others may need its room. */
	if (err && fd >= 0 && first->creates)
		unlinkat(copying->work_fd, work_name(first->key.first).text, 0);
	if (!err && copying->flushes_each && fsync(fd))
		err = -errno;
	first->write_err = fd < 0 ? err : close_checked(fd, err);
}

static void *copy_files(void *arg)
{
	struct copying *copying = arg;
	struct slice *slices = copying->slices;
	char *buffer = xmalloc(CHUNK_BYTES);

	for (size_t i; (i = copying->next++) < copying->count;)
		if (!i || slices[i - 1].key.first != slices[i].key.first)
			copy_file(copying, &slices[i], buffer);
	free(buffer);
	return NULL;
}

void copy_slices(int work_fd, struct slice *slices, size_t count)
{
	struct copying copying = { work_fd, !(fs_traits(work_fd) & FS_SYNCS_WHOLE), slices, count, 0 };
	size_t nr_others = 0, most = MIN(count, copying.flushes_each ? MANY_THREADS : FEW_THREADS);
	pthread_t others[MANY_THREADS];
	int err;

	while (nr_others + 1 < most && !pthread_create(&others[nr_others], NULL, copy_files, &copying))
		nr_others++;
	copy_files(&copying);
	while (nr_others)
		pthread_join(others[--nr_others], NULL);
	err = count && !copying.flushes_each && syncfs(work_fd) ? -errno : 0;
	for (size_t i = 0; err && i < count; i++)
		slices[i].write_err = err;
}
