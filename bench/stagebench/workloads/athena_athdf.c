/*
 * Athena++'s athdf output: one shared HDF5 file with 13 attributes and 10 datasets, and a text companion.
 *
 * The order of creation and the default properties decide where everything lies, so a file has the layout and the
 * size of a real one. Attributes hold real values; datasets hold the pattern.
 */
#include <fcntl.h>
#include <string.h>

#include "bench/stagebench/core/h5.h"
#include "bench/stagebench/workloads/athena.h"

#define NR_DATASETS 10
#define NR_ATTRIBUTES 13
#define STRING_BYTES 21
#define XDMF_BLOCK_BYTES 3600
#define XDMF_CALL_BYTES 8192

struct dataset {
	const char *name;
	hid_t file_type, memory_type;
	int nr_axes, block_axis;
	hsize_t shape[5];
	int64_t variables, block_bytes; /* a rank has one run of blocks in each variable */
	char *data;
	int64_t offset;
	hid_t id;
};

enum kind {
	INTEGERS,
	FLOATS,
	STRINGS
};

struct h5_attribute {
	const char *name;
	enum kind kind;
	hsize_t count; /* 1 is a scalar */
	union {
		int integers[3];
		float floats[3];
		char strings[8][STRING_BYTES];
	} value;
};

static void name_athdf(struct bench_file *file, const struct mesh *mesh, int64_t number, const char *suffix)
{
	file_name(file, number, "%s.out2.%05" PRId64 ".athdf%s", mesh->id, number, suffix);
}

void athdf_claim(const struct mesh *mesh, int64_t number)
{
	struct bench_file file;

	name_athdf(&file, mesh, number, "");
	file_claim(&file);
	name_athdf(&file, mesh, number, ".xdmf");
	if (mesh->xdmf)
		file_claim(&file);
}

static void describe_attributes(struct h5_attribute *out, const struct mesh *mesh, int64_t number)
{
	int n = (int)mesh->side;
	const struct h5_attribute all[NR_ATTRIBUTES] = {
		{ "NumCycles", INTEGERS, 1, { .integers = { (int)number } } },
		{ "Time", FLOATS, 1, { .floats = { (float)number } } },
		{ "Coordinates", STRINGS, 1, { .strings = { "cartesian" } } },
		{ "RootGridX1", FLOATS, 3, { .floats = { -1, 1, 1 } } },
		{ "RootGridX2", FLOATS, 3, { .floats = { -1, 1, 1 } } },
		{ "RootGridX3", FLOATS, 3, { .floats = { -1, 1, 1 } } },
		{ "RootGridSize",
		  INTEGERS,
		  3,
		  { .integers = { (int)mesh->root[0], (int)mesh->root[1], (int)mesh->root[2] } } },
		{ "NumMeshBlocks", INTEGERS, 1, { .integers = { (int)mesh->nr_blocks } } },
		{ "MeshBlockSize", INTEGERS, 3, { .integers = { n, n, n } } },
		{ "MaxLevel", INTEGERS, 1, { .integers = { mesh->refined } } },
		{ "NumVariables", INTEGERS, 2, { .integers = { 5, 3 } } },
		{ "DatasetNames", STRINGS, 2, { .strings = { "prim", "B" } } },
		{ "VariableNames",
		  STRINGS,
		  8,
		  { .strings = { "rho", "press", "vel1", "vel2", "vel3", "Bcc1", "Bcc2", "Bcc3" } } },
	};

	memcpy(out, all, sizeof(all));
}

/* The caller closes the type. */
static hid_t attribute_type(enum kind kind, bool in_file)
{
	hid_t type;

	if (kind == INTEGERS)
		return H5Tcopy(in_file ? H5T_STD_I32BE : H5T_NATIVE_INT);
	if (kind == FLOATS)
		return H5Tcopy(H5T_NATIVE_FLOAT);
	type = H5Tcopy(H5T_C_S1);
	H5Tset_size(type, STRING_BYTES);
	return type;
}

static void write_attribute(const struct bench_file *file, hid_t handle, const struct h5_attribute *a)
{
	hid_t file_type = attribute_type(a->kind, true), memory_type = attribute_type(a->kind, false);
	hid_t space = a->count == 1 ? H5Screate(H5S_SCALAR) : H5Screate_simple(1, &a->count, NULL);
	hid_t id = h5_check(file, "create an attribute in",
			    H5Acreate2(handle, a->name, file_type, space, H5P_DEFAULT, H5P_DEFAULT));

	h5_check(file, "write an attribute of", H5Awrite(id, memory_type, &a->value));
	h5_check(file, "close an attribute of", H5Aclose(id));
	H5Sclose(space);
	H5Tclose(memory_type);
	H5Tclose(file_type);
}

/* Replaces the value in `a` with the file's, and returns its size. */
static size_t read_attribute(const struct bench_file *file, hid_t handle, struct h5_attribute *a)
{
	hid_t id = h5_check(file, "open an attribute of", H5Aopen(handle, a->name, H5P_DEFAULT));
	hid_t space = H5Aget_space(id), type = attribute_type(a->kind, false);
	size_t bytes = H5Tget_size(type) * a->count;

	if (H5Sget_simple_extent_npoints(space) != (hssize_t)a->count)
		run_fail("wrong data in %s: the attribute %s has another shape", file->path, a->name);
	h5_check(file, "read an attribute of", H5Aread(id, type, &a->value));
	H5Tclose(type);
	H5Sclose(space);
	H5Aclose(id);
	return bytes;
}

static void check_attribute(const struct bench_file *file, hid_t handle, const struct h5_attribute *expected)
{
	struct h5_attribute found = { .name = expected->name, .kind = expected->kind, .count = expected->count };
	size_t bytes = read_attribute(file, handle, &found);

	if (memcmp(found.value.strings, expected->value.strings, bytes) != 0)
		run_fail("wrong data in %s: the attribute %s differs", file->path, expected->name);
}

int64_t athdf_blocks_in_file(const struct mesh *mesh)
{
	struct h5_attribute blocks = { .name = "NumMeshBlocks", .kind = INTEGERS, .count = 1 };
	struct bench_file file;
	hid_t handle;

	name_athdf(&file, mesh, 0, "");
	handle = h5_open(&file, MPI_COMM_SELF, false);
	read_attribute(&file, handle, &blocks);
	h5_close(&file, handle, false);
	return blocks.value.integers[0];
}

/* Lays the share out in the mesh's buffer, and returns its size. */
static int64_t describe_datasets(struct dataset *out, const struct mesh *mesh, const struct athena_share *share)
{
	hsize_t nb = (hsize_t)mesh->nr_blocks, n = (hsize_t)mesh->side;
	hid_t f32 = H5T_NATIVE_FLOAT;
	const struct {
		const char *name;
		hid_t file_type, memory_type;
		int nr_axes;
		hsize_t shape[5];
	} all[NR_DATASETS] = {
		{ "Levels", H5T_STD_I32BE, H5T_NATIVE_INT32, 1, { nb } },
		{ "LogicalLocations", H5T_STD_I64BE, H5T_NATIVE_INT64, 2, { nb, 3 } },
		{ "x1f", f32, f32, 2, { nb, n + 1 } },
		{ "x2f", f32, f32, 2, { nb, n + 1 } },
		{ "x3f", f32, f32, 2, { nb, n + 1 } },
		{ "x1v", f32, f32, 2, { nb, n } },
		{ "x2v", f32, f32, 2, { nb, n } },
		{ "x3v", f32, f32, 2, { nb, n } },
		{ "prim", f32, f32, 5, { 5, nb, n, n, n } },
		{ "B", f32, f32, 5, { 3, nb, n, n, n } },
	};
	int64_t used = 0;

	for (int i = 0; i < NR_DATASETS; i++) {
		struct dataset *d = &out[i];

		*d = (struct dataset){ .name = all[i].name,
				       .file_type = all[i].file_type,
				       .memory_type = all[i].memory_type,
				       .nr_axes = all[i].nr_axes,
				       .block_axis = all[i].nr_axes == 5,
				       .data = mesh->buffer + used };
		memcpy(d->shape, all[i].shape, sizeof(d->shape));
		d->variables = d->block_axis ? (int64_t)d->shape[0] : 1;
		d->block_bytes = (int64_t)H5Tget_size(d->file_type);
		for (int axis = d->block_axis + 1; axis < d->nr_axes; axis++)
			d->block_bytes *= (int64_t)d->shape[axis];
		used += d->variables * share->count * d->block_bytes;
	}
	return used;
}

static void transfer_dataset(const struct bench_file *file, const struct dataset *d, const struct athena_share *share,
			     bool writing)
{
	hsize_t start[5] = { 0 }, count[5];
	hid_t file_space = H5Screate_simple(d->nr_axes, d->shape, NULL), memory_space,
	      transfer = h5_transfer(file, true);

	memcpy(count, d->shape, sizeof(count));
	start[d->block_axis] = (hsize_t)share->first;
	count[d->block_axis] = (hsize_t)share->count;
	memory_space = H5Screate_simple(d->nr_axes, count, NULL);
	h5_check(file, "select in", H5Sselect_hyperslab(file_space, H5S_SELECT_SET, start, NULL, count, NULL));
	if (writing)
		h5_check(file, "write", H5Dwrite(d->id, d->memory_type, memory_space, file_space, transfer, d->data));
	else
		h5_check(file, "read", H5Dread(d->id, d->file_type, memory_space, file_space, transfer, d->data));
	H5Pclose(transfer);
	H5Sclose(memory_space);
	H5Sclose(file_space);
}

/*
 * A dataset's place is not known before the timed part creates it, so its pattern counts from its own start, with a
 * key of its own.
 */
static uint64_t dataset_key(const struct bench_file *file, const struct dataset *d)
{
	return pattern_key(d->name, file->key);
}

static int64_t run_start(const struct dataset *d, const struct athena_share *share, int64_t variable)
{
	return (variable * (int64_t)d->shape[d->block_axis] + share->first) * d->block_bytes;
}

static void fill_dataset(const struct bench_file *file, const struct dataset *d, const struct athena_share *share)
{
	int64_t bytes = share->count * d->block_bytes;

	for (int64_t v = 0; v < d->variables; v++)
		pattern_fill(dataset_key(file, d), run_start(d, share, v), d->data + v * bytes, (size_t)bytes);
	/* Athena++ has HDF5 convert its integers, which makes those writes independent. Undo that in advance. */
	h5_check(file, "convert data for",
		 H5Tconvert(d->file_type, d->memory_type, (size_t)bytes / H5Tget_size(d->file_type), d->data, NULL,
			    H5P_DEFAULT));
}

static void check_dataset(const struct bench_file *file, const struct dataset *d, const struct athena_share *share)
{
	int64_t bytes = share->count * d->block_bytes;

	for (int64_t v = 0; v < d->variables; v++)
		file_check_part(file, dataset_key(file, d), d->offset, run_start(d, share, v), d->data + v * bytes,
				bytes);
}

static int64_t xdmf_bytes(const struct mesh *mesh)
{
	return mesh->xdmf && run.rank == 0 ? XDMF_BLOCK_BYTES * mesh->nr_blocks : 0;
}

static void create_dataset(const struct bench_file *file, hid_t handle, struct dataset *d)
{
	hid_t space = H5Screate_simple(d->nr_axes, d->shape, NULL);

	d->id = h5_check(file, "create a dataset in",
			 H5Dcreate2(handle, d->name, d->file_type, space, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT));
	H5Sclose(space);
}

double athdf_write(const struct mesh *mesh, const struct athena_share *share, int64_t number)
{
	struct h5_attribute attributes[NR_ATTRIBUTES];
	struct dataset datasets[NR_DATASETS];
	int64_t bytes = describe_datasets(datasets, mesh, share);
	struct bench_file file, xdmf;
	hid_t handle;

	name_athdf(&file, mesh, number, "");
	name_athdf(&xdmf, mesh, number, ".xdmf");
	describe_attributes(attributes, mesh, number);
	for (int i = 0; i < NR_DATASETS; i++)
		fill_dataset(&file, &datasets[i], share);

	phase_start();
	handle = h5_open(&file, share->comm, true);
	for (int i = 0; i < NR_ATTRIBUTES; i++)
		write_attribute(&file, handle, &attributes[i]);
	for (int i = 0; i < NR_DATASETS; i++)
		create_dataset(&file, handle, &datasets[i]);
	for (int i = 0; i < NR_DATASETS; i++)
		transfer_dataset(&file, &datasets[i], share, true);
	for (int i = 0; i < NR_DATASETS; i++)
		h5_check(&file, "close a dataset of", H5Dclose(datasets[i].id));
	h5_close(&file, handle, true);
	if (xdmf_bytes(mesh))
		io_write_small(&xdmf, O_WRONLY | O_TRUNC, xdmf_bytes(mesh), XDMF_CALL_BYTES);
	return phase_end("athdf write", bytes + xdmf_bytes(mesh), run.rank == 0);
}

void athdf_read(const struct mesh *mesh, const struct athena_share *share, int64_t number)
{
	struct h5_attribute attributes[NR_ATTRIBUTES];
	struct dataset datasets[NR_DATASETS];
	int64_t bytes = describe_datasets(datasets, mesh, share);
	struct bench_file file, xdmf;
	hid_t handle;

	name_athdf(&file, mesh, number, "");
	name_athdf(&xdmf, mesh, number, ".xdmf");
	describe_attributes(attributes, mesh, number);
	memset(mesh->buffer, 0, (size_t)bytes);

	phase_start();
	handle = h5_open(&file, share->comm, false);
	for (int i = 0; i < NR_ATTRIBUTES; i++)
		check_attribute(&file, handle, &attributes[i]);
	for (struct dataset *d = datasets; d < datasets + NR_DATASETS; d++) {
		d->id = h5_check(&file, "open a dataset of", H5Dopen2(handle, d->name, H5P_DEFAULT));
		d->offset = h5_offset(&file, d->id);
		transfer_dataset(&file, d, share, false);
		H5Dclose(d->id);
	}
	h5_close(&file, handle, false);
	phase_end("athdf read", bytes, run.rank == 0);

	for (int i = 0; i < NR_DATASETS; i++)
		check_dataset(&file, &datasets[i], share);
	if (xdmf_bytes(mesh))
		io_read_small(&xdmf, O_RDONLY, xdmf_bytes(mesh), XDMF_CALL_BYTES);
}
