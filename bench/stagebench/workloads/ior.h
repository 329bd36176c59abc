/* Between the ior workload and the interfaces that it can use. */
#ifndef BENCH_IOR_H
#define BENCH_IOR_H

#include "bench/stagebench/core/h5.h"
#include "bench/stagebench/core/io.h"

/* One file during one pass. The workload fills in the first group of fields, and the interface owns the rest. */
struct ior_file {
	struct bench_file file;
	MPI_Comm comm;
	bool writing, collective, direct, existing;
	int64_t segment_bytes, transfer_bytes;

	int fd;
	MPI_File handle;
	hid_t h5_file, h5_dataset, h5_file_space, h5_memory_space, h5_transfer;
	int64_t segment_offset;
};

struct ior_api {
	void (*open)(struct ior_file *f);
	/* Returns where the segment starts in the file. Segments are entered in order, each once. */
	int64_t (*enter_segment)(struct ior_file *f, int64_t segment);
	/* Writes or reads transfer_bytes at an offset in the file. */
	void (*transfer)(struct ior_file *f, int64_t offset, char *data);
	void (*sync)(struct ior_file *f);
	void (*close)(struct ior_file *f);
};

/* In the order of the words of -a. */
enum {
	IOR_POSIX,
	IOR_MPIIO,
	IOR_HDF5
};

extern const struct ior_api ior_apis[];

#endif
