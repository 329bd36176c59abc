/* Checked HDF5 calls. */
#include "bench/stagebench/core/h5.h"

#include <stdio.h>
#include <string.h>

#define CAUSE_BYTES 512

/* The walk starts at the innermost error, which is the one that names the cause. */
static herr_t keep_innermost(unsigned depth, const H5E_error2_t *error, void *cause)
{
	if (depth == 0 && error->desc)
		snprintf(cause, CAUSE_BYTES, "%s", error->desc);
	return 0;
}

hid_t h5_check(const struct bench_file *file, const char *action, hid_t result)
{
	char cause[CAUSE_BYTES] = "it gave no reason";

	if (result >= 0)
		return result;
	H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep_innermost, cause);
	for (char *at = cause; (at = strchr(at, '\n'));)
		*at = ' ';
	run_fail("HDF5 cannot %s %s: %s", action, file->path, cause);
}

hid_t h5_open(const struct bench_file *file, MPI_Comm comm, bool create)
{
	hid_t access, handle;

	H5Eset_auto2(H5E_DEFAULT, NULL, NULL);
	access = h5_check(file, "set up", H5Pcreate(H5P_FILE_ACCESS));
	h5_check(file, "set up", H5Pset_fapl_mpio(access, comm, MPI_INFO_NULL));
	if (create)
		handle = h5_check(file, "create", H5Fcreate(file->path, H5F_ACC_TRUNC, H5P_DEFAULT, access));
	else
		handle = h5_check(file, "open", H5Fopen(file->path, H5F_ACC_RDONLY, access));
	H5Pclose(access);
	return handle;
}

hid_t h5_transfer(const struct bench_file *file, bool collective)
{
	hid_t transfer = h5_check(file, "set up", H5Pcreate(H5P_DATASET_XFER));

	h5_check(file, "set up", H5Pset_dxpl_mpio(transfer, collective ? H5FD_MPIO_COLLECTIVE : H5FD_MPIO_INDEPENDENT));
	return transfer;
}

int64_t h5_offset(const struct bench_file *file, hid_t dataset)
{
	haddr_t offset = H5Dget_offset(dataset);

	if (offset == HADDR_UNDEF)
		run_fail("a dataset of %s has no place in the file", file->path);
	return (int64_t)offset;
}

void h5_close(const struct bench_file *file, hid_t handle, bool written)
{
	if (written && run.fsync)
		h5_check(file, "flush", H5Fflush(handle, H5F_SCOPE_LOCAL));
	h5_check(file, "close", H5Fclose(handle));
}
