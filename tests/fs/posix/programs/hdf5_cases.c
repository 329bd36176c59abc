/* The ways in which parallel HDF5 makes one rank depend on another's write, with only MPI messages in between. */
#include <hdf5.h>
#include <stdio.h>
#include <stdlib.h>

#include "ranks.h"

#define SHARE 150001L
#define NR_GROUPS 1500

static hid_t checked(hid_t id)
{
	CHECK(id >= 0);
	return id;
}

/* Without times, so that two runs give the same bytes. */
static hid_t creation_list(hid_t class)
{
	hid_t list = checked(H5Pcreate(class));

	OK(H5Pset_obj_track_times(list, 0));
	return list;
}

/* The metadata cache is small, so that ranks soon read what the others flushed. */
static hid_t create_file(const char *name)
{
	hid_t access = checked(H5Pcreate(H5P_FILE_ACCESS)), creation = creation_list(H5P_FILE_CREATE), file;
	H5AC_cache_config_t cache = { .version = H5AC__CURR_CACHE_CONFIG_VERSION };

	OK(H5Pset_fapl_mpio(access, MPI_COMM_WORLD, MPI_INFO_NULL));
	OK(H5Pget_mdc_config(access, &cache));
	cache.set_initial_size = 1;
	cache.initial_size = cache.min_size = cache.max_size = 64 << 10;
	cache.dirty_bytes_threshold = 32 << 10;
	OK(H5Pset_mdc_config(access, &cache));
	file = checked(H5Fcreate(name, H5F_ACC_TRUNC, creation, access));
	OK(H5Pclose(access));
	OK(H5Pclose(creation));
	return file;
}

static void select_share(hid_t space, int owner)
{
	const hsize_t start = owner * SHARE, count = SHARE;

	OK(H5Sselect_hyperslab(space, H5S_SELECT_SET, &start, NULL, &count, NULL));
}

/* Each rank writes its share of one dataset, and reads the next rank's. Closes `creation`. */
static void one_dataset(const char *name, hid_t creation, H5FD_mpio_xfer_t mode)
{
	const hsize_t all = nr_ranks * SHARE, share = SHARE;
	hid_t file = create_file(name), transfer = checked(H5Pcreate(H5P_DATASET_XFER));
	hid_t space = checked(H5Screate_simple(1, &all, NULL)), memory = checked(H5Screate_simple(1, &share, NULL));
	hid_t set = checked(H5Dcreate2(file, "data", H5T_NATIVE_INT, space, H5P_DEFAULT, creation, H5P_DEFAULT));
	int *values = make_values(rank * SHARE, 1, SHARE);

	OK(H5Pset_dxpl_mpio(transfer, mode));
	select_share(space, rank);
	OK(H5Dwrite(set, H5T_NATIVE_INT, memory, space, transfer, values));
	MPI_Barrier(MPI_COMM_WORLD);
	select_share(space, next_rank());
	OK(H5Dread(set, H5T_NATIVE_INT, memory, space, transfer, values));
	check_values(values, next_rank() * SHARE, 1, SHARE);
	OK(H5Dclose(set) | H5Sclose(space) | H5Sclose(memory) | H5Pclose(transfer) | H5Pclose(creation));
	OK(H5Fclose(file));
	free(values);
}

/* Chunks straddle the ranks' shares. Some ranks fill them when the dataset is made, and others overwrite that. */
static hid_t chunked(void)
{
	const hsize_t chunk = 65536;
	hid_t creation = creation_list(H5P_DATASET_CREATE);

	OK(H5Pset_chunk(creation, 1, &chunk));
	return creation;
}

static hid_t filled(void)
{
	const int fill = -1;
	hid_t creation = creation_list(H5P_DATASET_CREATE);

	OK(H5Pset_fill_value(creation, H5T_NATIVE_INT, &fill));
	return creation;
}

static hid_t compressed(void)
{
	hid_t creation = chunked();

	OK(H5Pset_deflate(creation, 1));
	return creation;
}

static void much_metadata(void)
{
	hid_t file = create_file("groups.h5"), creation = creation_list(H5P_GROUP_CREATE);
	char name[32];

	for (int i = 0; i < NR_GROUPS; i++) {
		snprintf(name, sizeof(name), "group %d", value_at(i));
		OK(H5Gclose(checked(H5Gcreate2(file, name, H5P_DEFAULT, creation, H5P_DEFAULT))));
		if (i == NR_GROUPS / 2)
			OK(H5Fflush(file, H5F_SCOPE_GLOBAL));
	}
	for (int i = 0; i < NR_GROUPS; i += 7) {
		snprintf(name, sizeof(name), "group %d", value_at(i));
		OK(H5Gclose(checked(H5Gopen2(file, name, H5P_DEFAULT))));
	}
	OK(H5Pclose(creation) | H5Fclose(file));
}

/* Nobody writes the dataset, so at close the file is shorter than what was allocated, and one rank extends it. */
static void short_at_close(void)
{
	const hsize_t all = nr_ranks * SHARE;
	hid_t file = create_file("unwritten.h5"), creation = creation_list(H5P_DATASET_CREATE);
	hid_t space = checked(H5Screate_simple(1, &all, NULL));

	OK(H5Dclose(checked(H5Dcreate2(file, "data", H5T_NATIVE_INT, space, H5P_DEFAULT, creation, H5P_DEFAULT))));
	OK(H5Sclose(space) | H5Pclose(creation) | H5Fclose(file));
}

void run_cases(void)
{
	one_dataset("contiguous.h5", creation_list(H5P_DATASET_CREATE), H5FD_MPIO_COLLECTIVE);
	one_dataset("chunked.h5", chunked(), H5FD_MPIO_COLLECTIVE);
	one_dataset("chunked-independent.h5", chunked(), H5FD_MPIO_INDEPENDENT);
	one_dataset("filled.h5", filled(), H5FD_MPIO_INDEPENDENT);
	one_dataset("compressed.h5", compressed(), H5FD_MPIO_COLLECTIVE);
	/* One rank truncates an existing file while all hold it open. */
	one_dataset("replaced.h5", filled(), H5FD_MPIO_INDEPENDENT);
	one_dataset("replaced.h5", compressed(), H5FD_MPIO_COLLECTIVE);
	much_metadata();
	short_at_close();
}
