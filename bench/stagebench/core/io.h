/* POSIX, stdio and MPI-IO calls that move all their bytes or end the run. Closing flushes first under --fsync. */
#ifndef BENCH_IO_H
#define BENCH_IO_H

#include <mpi.h>
#include <stdio.h>

#include "bench/stagebench/core/files.h"

int io_open(const struct bench_file *file, int flags);
void io_seek(const struct bench_file *file, int fd, int64_t offset);
void io_write(const struct bench_file *file, int fd, const void *data, int64_t bytes);
/* Both read at the descriptor's position; `offset` is what a message calls it. */
void io_read(const struct bench_file *file, int fd, int64_t offset, void *data, int64_t bytes);
void io_pread(const struct bench_file *file, int fd, int64_t offset, void *data, int64_t bytes);
void io_sync(const struct bench_file *file, int fd);
void io_close(const struct bench_file *file, int fd, bool written);

/* Writes, or reads and checks, a whole small file in calls of `call_bytes`, at most 64 KiB. */
void io_write_small(const struct bench_file *file, int flags, int64_t bytes, int64_t call_bytes);
void io_read_small(const struct bench_file *file, int flags, int64_t bytes, int64_t call_bytes);
/* Collective: makes a small input that all ranks have claimed, once in each directory if they have several. */
void io_make_input(const struct bench_file *file, int64_t bytes);

FILE *stream_open(const struct bench_file *file, const char *mode);
void stream_seek(const struct bench_file *file, FILE *stream, int64_t offset, int whence);
void stream_write(const struct bench_file *file, FILE *stream, const void *data, int64_t bytes);
void stream_read(const struct bench_file *file, FILE *stream, void *data, int64_t bytes);
void stream_flush(const struct bench_file *file, FILE *stream);
void stream_close(const struct bench_file *file, FILE *stream, bool written);

void mpiio_check(const struct bench_file *file, const char *action, int error);
/* Also ends the run unless `status` tells of `count` items of `type`. */
void mpiio_check_moved(const struct bench_file *file, const char *action, int error, const MPI_Status *status,
		       MPI_Datatype type, int count);
/* Collective: refuses a directory, or the user's part of the names in it, that MPI-IO would misread. */
void mpiio_check_names(const char *name);
MPI_File mpiio_open(const struct bench_file *file, MPI_Comm comm, int mode);
void mpiio_write_at(const struct bench_file *file, MPI_File handle, int64_t offset, const void *data, int64_t bytes,
		    bool collective);
void mpiio_read_at(const struct bench_file *file, MPI_File handle, int64_t offset, void *data, int64_t bytes,
		   bool collective);
void mpiio_close(const struct bench_file *file, MPI_File handle, bool written);

#endif
