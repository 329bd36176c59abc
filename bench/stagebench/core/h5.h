/* Parallel HDF5 with default properties, and errors that end the run with one line. */
#ifndef BENCH_H5_H
#define BENCH_H5_H

#include <hdf5.h>

#include "bench/stagebench/core/files.h"

/* Returns `result`, a status or an identifier, unless it is negative. */
hid_t h5_check(const struct bench_file *file, const char *action, hid_t result);
hid_t h5_open(const struct bench_file *file, MPI_Comm comm, bool create);
/* A transfer property list that the caller closes. */
hid_t h5_transfer(const struct bench_file *file, bool collective);
/* Where a contiguous dataset starts in its file. */
int64_t h5_offset(const struct bench_file *file, hid_t dataset);
/* Flushes first under --fsync. */
void h5_close(const struct bench_file *file, hid_t handle, bool written);

#endif
