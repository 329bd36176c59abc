/* Checked I/O. A wrapper makes the one call that its name says and no other, since the calls are the workload. */
#include "bench/stagebench/core/io.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#define SMALL_BYTES 65536

static _Noreturn void fail_short(const struct bench_file *file, int64_t offset)
{
	run_fail("%s ends early: there is no data at offset %" PRId64, file->path, offset);
}

int io_open(const struct bench_file *file, int flags)
{
	int fd = open(file->path, flags, 0664);

	if (fd < 0)
		run_fail_errno(flags & O_DIRECT ? "open, with O_DIRECT," : "open", file->path);
	return fd;
}

void io_seek(const struct bench_file *file, int fd, int64_t offset)
{
	if (lseek(fd, offset, SEEK_SET) < 0)
		run_fail_errno("seek in", file->path);
}

void io_write(const struct bench_file *file, int fd, const void *data, int64_t bytes)
{
	for (int64_t done = 0; done < bytes;) {
		ssize_t moved = write(fd, (const char *)data + done, (size_t)(bytes - done));

		if (moved > 0)
			done += moved;
		else if (moved == 0)
			run_fail("cannot write %s: it takes no more bytes", file->path);
		else if (errno != EINTR)
			run_fail_errno("write", file->path);
	}
}

static void read_all(const struct bench_file *file, int fd, int64_t offset, char *data, int64_t bytes, bool positioned)
{
	for (int64_t done = 0; done < bytes;) {
		size_t left = (size_t)(bytes - done);
		ssize_t moved = positioned ? pread(fd, data + done, left, offset + done) : read(fd, data + done, left);

		if (moved > 0)
			done += moved;
		else if (moved == 0)
			fail_short(file, offset + done);
		else if (errno != EINTR)
			run_fail_errno("read", file->path);
	}
}

void io_read(const struct bench_file *file, int fd, int64_t offset, void *data, int64_t bytes)
{
	read_all(file, fd, offset, data, bytes, false);
}

void io_pread(const struct bench_file *file, int fd, int64_t offset, void *data, int64_t bytes)
{
	read_all(file, fd, offset, data, bytes, true);
}

void io_sync(const struct bench_file *file, int fd)
{
	if (fsync(fd))
		run_fail_errno("flush", file->path);
}

void io_close(const struct bench_file *file, int fd, bool written)
{
	if (written && run.fsync)
		io_sync(file, fd);
	if (close(fd))
		run_fail_errno("close", file->path);
}

static void write_pieces(const struct bench_file *file, int fd, int64_t bytes, int64_t call_bytes)
{
	char piece[SMALL_BYTES];

	assert(call_bytes <= SMALL_BYTES);
	for (int64_t done = 0; done < bytes; done += call_bytes) {
		int64_t size = bytes - done < call_bytes ? bytes - done : call_bytes;

		file_fill(file, done, piece, size);
		io_write(file, fd, piece, size);
	}
	io_close(file, fd, true);
}

void io_write_small(const struct bench_file *file, int flags, int64_t bytes, int64_t call_bytes)
{
	write_pieces(file, io_open(file, flags | O_CREAT), bytes, call_bytes);
}

void io_read_small(const struct bench_file *file, int flags, int64_t bytes, int64_t call_bytes)
{
	int fd = io_open(file, flags);
	char piece[SMALL_BYTES];

	assert(call_bytes <= SMALL_BYTES);
	for (int64_t done = 0; done < bytes; done += call_bytes) {
		int64_t size = bytes - done < call_bytes ? bytes - done : call_bytes;

		io_read(file, fd, done, piece, size);
		file_check(file, done, piece, size);
	}
	io_close(file, fd, false);
}

static void make_if_missing(const struct bench_file *file, int64_t bytes)
{
	int fd = open(file->path, O_WRONLY | O_CREAT | O_EXCL, 0664);

	if (fd >= 0)
		write_pieces(file, fd, bytes, SMALL_BYTES);
	else if (errno != EEXIST)
		run_fail_errno("create", file->path);
}

/* Rank 0 goes first: a client that saw the file half made might cache its size, which no real run would meet. */
void io_make_input(const struct bench_file *file, int64_t bytes)
{
	if (run.rank == 0)
		make_if_missing(file, bytes);
	run_barrier();
	if (run.rank != 0)
		make_if_missing(file, bytes);
	run_barrier();
}

FILE *stream_open(const struct bench_file *file, const char *mode)
{
	FILE *stream = fopen(file->path, mode);

	if (!stream)
		run_fail_errno("open", file->path);
	return stream;
}

void stream_seek(const struct bench_file *file, FILE *stream, int64_t offset, int whence)
{
	if (fseeko(stream, offset, whence))
		run_fail_errno("write or seek in", file->path);
}

void stream_write(const struct bench_file *file, FILE *stream, const void *data, int64_t bytes)
{
	if (fwrite(data, 1, (size_t)bytes, stream) != (size_t)bytes)
		run_fail_errno("write", file->path);
}

void stream_read(const struct bench_file *file, FILE *stream, void *data, int64_t bytes)
{
	if (fread(data, 1, (size_t)bytes, stream) == (size_t)bytes)
		return;
	if (feof(stream))
		fail_short(file, ftello(stream));
	run_fail_errno("read", file->path);
}

void stream_flush(const struct bench_file *file, FILE *stream)
{
	if (fflush(stream))
		run_fail_errno("write", file->path);
	if (run.fsync)
		io_sync(file, fileno(stream));
}

void stream_close(const struct bench_file *file, FILE *stream, bool written)
{
	if (written)
		stream_flush(file, stream);
	if (fclose(stream))
		run_fail_errno("close", file->path);
}

void mpiio_check(const struct bench_file *file, const char *action, int error)
{
	char cause[MPI_MAX_ERROR_STRING];
	int length;

	if (error == MPI_SUCCESS)
		return;
	MPI_Error_string(error, cause, &length);
	for (char *at = cause; (at = strchr(at, '\n'));)
		*at = ' ';
	run_fail("cannot %s %s: %s", action, file->path, cause);
}

void mpiio_check_moved(const struct bench_file *file, const char *action, int error, const MPI_Status *status,
		       MPI_Datatype type, int count)
{
	int moved;

	mpiio_check(file, action, error);
	MPI_Get_count(status, type, &moved);
	if (moved != count)
		run_fail("cannot %s %s: MPI-IO moved only a part of the data", action, file->path);
}

void mpiio_check_names(const char *name)
{
	if (run_max(strchr(run.dir, ':') || strchr(name, ':')))
		run_refuse("MPI-IO takes what stands before a ':' for a driver's name; use a path with no colon");
}

MPI_File mpiio_open(const struct bench_file *file, MPI_Comm comm, int mode)
{
	MPI_File handle;

	mpiio_check(file, "open", MPI_File_open(comm, file->path, mode, MPI_INFO_NULL, &handle));
	return handle;
}

void mpiio_write_at(const struct bench_file *file, MPI_File handle, int64_t offset, const void *data, int64_t bytes,
		    bool collective)
{
	MPI_Status status;
	int error;

	assert(bytes <= INT_MAX);
	error = (collective ? MPI_File_write_at_all : MPI_File_write_at)(handle, offset, data, (int)bytes, MPI_BYTE,
									 &status);
	mpiio_check_moved(file, "write", error, &status, MPI_BYTE, (int)bytes);
}

void mpiio_read_at(const struct bench_file *file, MPI_File handle, int64_t offset, void *data, int64_t bytes,
		   bool collective)
{
	MPI_Status status;
	int moved;

	assert(bytes <= INT_MAX);
	mpiio_check(file, "read",
		    (collective ? MPI_File_read_at_all : MPI_File_read_at)(handle, offset, data, (int)bytes, MPI_BYTE,
									   &status));
	MPI_Get_count(&status, MPI_BYTE, &moved);
	if (moved != bytes)
		fail_short(file, offset + moved);
}

void mpiio_close(const struct bench_file *file, MPI_File handle, bool written)
{
	if (written && run.fsync)
		mpiio_check(file, "flush", MPI_File_sync(handle));
	mpiio_check(file, "close", MPI_File_close(&handle));
}
