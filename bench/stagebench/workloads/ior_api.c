/* The three interfaces of the ior workload. Each makes the calls that IOR makes between its open and its close. */
#include <fcntl.h>
#include <inttypes.h>

#include "bench/stagebench/workloads/ior.h"

static int64_t plain_segment(struct ior_file *f, int64_t segment)
{
	return segment * f->segment_bytes;
}

static void posix_open(struct ior_file *f)
{
	f->fd = io_open(&f->file, (f->writing ? O_RDWR | O_CREAT : O_RDONLY) | (f->direct ? O_DIRECT : 0));
}

static void posix_transfer(struct ior_file *f, int64_t offset, char *data)
{
	io_seek(&f->file, f->fd, offset);
	if (f->writing)
		io_write(&f->file, f->fd, data, f->transfer_bytes);
	else
		io_read(&f->file, f->fd, offset, data, f->transfer_bytes);
}

static void posix_sync(struct ior_file *f)
{
	io_sync(&f->file, f->fd);
}

static void posix_close(struct ior_file *f)
{
	io_close(&f->file, f->fd, f->writing);
}

static void mpi_open(struct ior_file *f)
{
	int mode = MPI_MODE_UNIQUE_OPEN | (f->writing ? MPI_MODE_WRONLY | MPI_MODE_CREATE : MPI_MODE_RDONLY);

	f->handle = mpiio_open(&f->file, f->comm, mode);
	if (f->writing && !f->existing)
		mpiio_check(&f->file, "truncate", MPI_File_set_size(f->handle, 0));
}

static void mpi_transfer(struct ior_file *f, int64_t offset, char *data)
{
	if (f->writing)
		mpiio_write_at(&f->file, f->handle, offset, data, f->transfer_bytes, f->collective);
	else
		mpiio_read_at(&f->file, f->handle, offset, data, f->transfer_bytes, f->collective);
}

static void mpi_sync(struct ior_file *f)
{
	mpiio_check(&f->file, "flush", MPI_File_sync(f->handle));
}

static void mpi_close(struct ior_file *f)
{
	mpiio_close(&f->file, f->handle, f->writing);
}

static void hdf5_open(struct ior_file *f)
{
	hsize_t segment_items = (hsize_t)f->segment_bytes / 8, transfer_items = (hsize_t)f->transfer_bytes / 8;
	hsize_t zero = 0, one = 1, memory_items = 8 * transfer_items;

	f->h5_file = h5_open(&f->file, f->comm, f->writing);
	f->h5_transfer = h5_transfer(&f->file, f->collective);
	f->h5_file_space = h5_check(&f->file, "set up", H5Screate_simple(1, &segment_items, NULL));
	f->h5_memory_space = h5_check(&f->file, "set up", H5Screate_simple(1, &memory_items, NULL));
	/* As in IOR, the buffer is the start of a larger space. That makes ROMIO read before a collective write. */
	h5_check(&f->file, "set up",
		 H5Sselect_hyperslab(f->h5_memory_space, H5S_SELECT_SET, &zero, NULL, &one, &transfer_items));
	f->h5_dataset = H5I_INVALID_HID;
}

static void hdf5_leave_segment(struct ior_file *f)
{
	if (f->h5_dataset >= 0)
		h5_check(&f->file, "close a dataset of", H5Dclose(f->h5_dataset));
}

/* A segment is a dataset. */
static int64_t hdf5_segment(struct ior_file *f, int64_t segment)
{
	char name[48];

	hdf5_leave_segment(f);
	snprintf(name, sizeof(name), "Dataset-0000.%04" PRId64, segment);
	if (f->writing)
		f->h5_dataset = h5_check(&f->file, "create a dataset in",
					 H5Dcreate2(f->h5_file, name, H5T_NATIVE_LLONG, f->h5_file_space, H5P_DEFAULT,
						    H5P_DEFAULT, H5P_DEFAULT));
	else
		f->h5_dataset = h5_check(&f->file, "open a dataset of", H5Dopen2(f->h5_file, name, H5P_DEFAULT));
	f->segment_offset = h5_offset(&f->file, f->h5_dataset);
	return f->segment_offset;
}

static void hdf5_transfer(struct ior_file *f, int64_t offset, char *data)
{
	hsize_t start = (hsize_t)(offset - f->segment_offset) / 8, items = (hsize_t)f->transfer_bytes / 8, one = 1;

	h5_check(&f->file, "select in",
		 H5Sselect_hyperslab(f->h5_file_space, H5S_SELECT_SET, &start, NULL, &one, &items));
	if (f->writing)
		h5_check(&f->file, "write",
			 H5Dwrite(f->h5_dataset, H5T_NATIVE_LLONG, f->h5_memory_space, f->h5_file_space, f->h5_transfer,
				  data));
	else
		h5_check(&f->file, "read",
			 H5Dread(f->h5_dataset, H5T_NATIVE_LLONG, f->h5_memory_space, f->h5_file_space, f->h5_transfer,
				 data));
}

static void hdf5_sync(struct ior_file *f)
{
	h5_check(&f->file, "flush", H5Fflush(f->h5_file, H5F_SCOPE_LOCAL));
}

static void hdf5_close(struct ior_file *f)
{
	hdf5_leave_segment(f);
	H5Sclose(f->h5_file_space);
	H5Sclose(f->h5_memory_space);
	H5Pclose(f->h5_transfer);
	h5_close(&f->file, f->h5_file, f->writing);
}

const struct ior_api ior_apis[] = {
	[IOR_POSIX] = { posix_open, plain_segment, posix_transfer, posix_sync, posix_close },
	[IOR_MPIIO] = { mpi_open, plain_segment, mpi_transfer, mpi_sync, mpi_close },
	[IOR_HDF5] = { hdf5_open, hdf5_segment, hdf5_transfer, hdf5_sync, hdf5_close },
};
