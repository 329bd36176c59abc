/*
 * r2d2: checkpoints and analysis ("remap") output of the R2D2 solar code.
 *
 * A checkpoint is a file for each rank, written as gfortran writes a stream, or one file through an MPI-IO subarray
 * view. Views include ghost cells, so neighbours write some bytes twice; the data is the pattern of the offset in the
 * file, so they agree on them.
 */
#include <fcntl.h>
#include <string.h>

#include "bench/stagebench/core/workload.h"

#define VARIABLES 9
#define GHOST_CELLS 4
#define REMAP_FIELDS 12
#define REMAP_MIN_WIDTH 24
#define FORTRAN_BUFFER_BYTES 131072
#define PARAMETER_BYTES 2000
#define COPY_EVERY 10

static struct {
	int64_t cells[3], grid[3];
	bool shared, independent, no_remap;
} opt = { .cells = { 64, 32, 32 } };

enum kind {
	CHECKPOINT,
	COPY,
	REMAP
};

/* What one rank writes in one output. */
struct r2d2_piece {
	struct bench_file file;
	enum kind kind;
	int owner;
	bool shared;
	int64_t row_bytes, nr_rows;
};

static const char *const top_dirs[] = { "data",		 "data/param",	  "data/qq",	  "data/remap",
					"data/remap/qq", "data/remap/vl", "data/slice",	  "data/tau",
					"data/time",	 "data/time/mhd", "data/time/tau" };
static const char *const parameter_files[] = { "data/param/params.dac", "data/param/back.dac" };
static int64_t whole[3], remap_columns, remap_rows;
static char *buffer;

static const struct setting settings[] = {
	OPT_TRIPLE("cells", 0, opt.cells, 1, 16000, "cells of each rank"),
	OPT_TRIPLE("grid", 0, opt.grid, 1, 65536, "ranks along each axis (as even as can be)"),
	OPT_FLAG("shared", 0, &opt.shared, "checkpoint into one file, through an MPI-IO subarray"),
	OPT_FLAG("independent", 0, &opt.independent, "with --shared: independent, not collective, calls"),
	OPT_FLAG("no-remap", 0, &opt.no_remap, "leave out the analysis output"),
	{ 0 },
};

static const struct preset presets[] = {
	{ "kernel", "--cells 256,128,128", "a rank's share in R2D2's I/O kernel: 311 MiB a checkpoint" },
	{ "production", "--cells 128,192,192", "a rank's share in the largest production run" },
	{ 0 },
};

/* The first parts get one more each, until nothing is left over. */
static int64_t part_of(int64_t total, int64_t parts, int64_t index)
{
	return total / parts + (index < total % parts);
}

static bool has_remap(int rank)
{
	return !opt.no_remap && rank < remap_columns * remap_rows;
}

static void describe_piece(struct r2d2_piece *p, enum kind kind, int owner, int64_t number)
{
	char label[24];

	*p = (struct r2d2_piece){ .kind = kind, .owner = owner, .shared = opt.shared && kind != REMAP };
	if (kind == CHECKPOINT)
		snprintf(label, sizeof(label), "%c", number % 2 ? 'o' : 'e');
	else
		snprintf(label, sizeof(label), "%08" PRId64, number);
	if (p->shared)
		file_name(&p->file, number, "data/qq/qq.dac.%s", label);
	else
		file_name(&p->file, number, "data/%sqq/%05d/%08d/qq.dac.%s.%08d", kind == REMAP ? "remap/" : "",
			  owner / 1000, owner, label, owner);
	if (kind != REMAP) {
		p->row_bytes = 8 * (opt.cells[0] + GHOST_CELLS);
		p->nr_rows = VARIABLES * (opt.cells[1] + GHOST_CELLS) * (opt.cells[2] + GHOST_CELLS);
	} else if (has_remap(owner)) {
		p->row_bytes = 4 * part_of(whole[0], remap_columns, owner % remap_columns);
		p->nr_rows = REMAP_FIELDS * part_of(whole[1], remap_rows, owner / remap_columns) * whole[2];
	}
}

static int64_t piece_bytes(const struct r2d2_piece *p)
{
	return p->row_bytes * p->nr_rows;
}

static void plan_remap(void)
{
	remap_columns = whole[0] / REMAP_MIN_WIDTH < run.nr_ranks ? whole[0] / REMAP_MIN_WIDTH : run.nr_ranks;
	if (!remap_columns)
		run_refuse("the remap needs at least %d cells along x in all; add cells, or use --no-remap",
			   REMAP_MIN_WIDTH);
	remap_rows = run.nr_ranks / remap_columns;
	if (remap_rows > whole[1])
		run_refuse("the remap needs at least %" PRId64 " cells along y in all; add cells, or use --no-remap",
			   remap_rows);
}

static void plan(void)
{
	struct r2d2_piece checkpoint, remap;

	app_rank_grid(opt.grid);
	for (int i = 0; i < 3; i++)
		whole[i] = opt.cells[i] * opt.grid[i];
	if (opt.independent && !opt.shared)
		run_refuse("--independent needs --shared");
	if (opt.shared)
		mpiio_check_names("");
	if (!opt.no_remap)
		plan_remap();
	describe_piece(&checkpoint, CHECKPOINT, 0, 0);
	describe_piece(&remap, REMAP, 0, 0); /* rank 0's is the largest */
	if (opt.shared && piece_bytes(&checkpoint) > INT_MAX)
		run_refuse("--shared writes a rank's checkpoint in one call, so it must be under 2 GiB");
	buffer = run_buffer((double)(piece_bytes(&remap) > piece_bytes(&checkpoint) ? piece_bytes(&remap)
										    : piece_bytes(&checkpoint)));
}

/* Where the rank's cells start along an axis; x runs fastest through the ranks. */
static int64_t origin(int rank, int axis)
{
	int64_t index = rank;

	for (int i = 0; i < axis; i++)
		index /= opt.grid[i];
	return index % opt.grid[axis] * opt.cells[axis];
}

static int64_t shared_row_offset(int owner, int64_t row)
{
	int64_t ny = opt.cells[1] + GHOST_CELLS, nz = opt.cells[2] + GHOST_CELLS;
	int64_t y = origin(owner, 1) + row % ny, z = origin(owner, 2) + row / ny % nz, variable = row / ny / nz;

	return 8 *
	       (((variable * (whole[2] + GHOST_CELLS) + z) * (whole[1] + GHOST_CELLS) + y) * (whole[0] + GHOST_CELLS) +
		origin(owner, 0));
}

static void fill_or_check(const struct r2d2_piece *p, bool checking)
{
	int64_t runs = p->shared ? p->nr_rows : 1, bytes = p->shared ? p->row_bytes : piece_bytes(p);

	for (int64_t i = 0; i < runs; i++) {
		int64_t offset = p->shared ? shared_row_offset(p->owner, i) : 0;

		if (checking)
			file_check(&p->file, offset, buffer + i * bytes, bytes);
		else
			file_fill(&p->file, offset, buffer + i * bytes, bytes);
	}
}

static void transfer_shared(const struct r2d2_piece *p, bool writing)
{
	int sizes[4] = { [3] = VARIABLES }, subsizes[4] = { [3] = VARIABLES }, starts[4] = { 0 };
	int count = (int)(piece_bytes(p) / 8), error;
	MPI_Datatype view;
	MPI_Status status;
	MPI_File handle;

	for (int i = 0; i < 3; i++) {
		sizes[i] = (int)whole[i] + GHOST_CELLS;
		subsizes[i] = (int)opt.cells[i] + GHOST_CELLS;
		starts[i] = (int)origin(p->owner, i);
	}
	MPI_Type_create_subarray(4, sizes, subsizes, starts, MPI_ORDER_FORTRAN, MPI_DOUBLE, &view);
	MPI_Type_commit(&view);
	handle = mpiio_open(&p->file, MPI_COMM_WORLD, writing ? MPI_MODE_WRONLY | MPI_MODE_CREATE : MPI_MODE_RDONLY);
	mpiio_check(&p->file, "set a view of", MPI_File_set_view(handle, 0, MPI_DOUBLE, view, "native", MPI_INFO_NULL));
	if (writing)
		error = (opt.independent ? MPI_File_write : MPI_File_write_all)(handle, buffer, count, MPI_DOUBLE,
										&status);
	else
		error = (opt.independent ? MPI_File_read : MPI_File_read_all)(handle, buffer, count, MPI_DOUBLE,
									      &status);
	mpiio_check_moved(&p->file, writing ? "write" : "read", error, &status, MPI_DOUBLE, count);
	mpiio_close(&p->file, handle, writing);
	MPI_Type_free(&view);
}

/* gfortran does not truncate, sends as many whole rows as its buffer holds, and reads a full buffer at a time. */
static void transfer_stream(const struct r2d2_piece *p, bool writing)
{
	int64_t rows_per_call = p->row_bytes < FORTRAN_BUFFER_BYTES ? FORTRAN_BUFFER_BYTES / p->row_bytes : 1;
	int64_t call = writing ? rows_per_call * p->row_bytes : FORTRAN_BUFFER_BYTES, bytes = piece_bytes(p);
	int fd = io_open(&p->file, writing ? O_RDWR | O_CREAT : O_RDONLY);

	for (int64_t done = 0; done < bytes; done += call) {
		int64_t size = bytes - done < call ? bytes - done : call;

		if (writing)
			io_write(&p->file, fd, buffer + done, size);
		else
			io_read(&p->file, fd, done, buffer + done, size);
	}
	io_close(&p->file, fd, writing);
}

static double timed_transfer(const struct r2d2_piece *p, bool writing)
{
	char phase[32];

	snprintf(phase, sizeof(phase), "%s %s", p->kind == REMAP ? "remap" : "checkpoint", writing ? "write" : "read");
	phase_start();
	if (p->shared)
		transfer_shared(p, writing);
	else if (p->nr_rows)
		transfer_stream(p, writing);
	return phase_end(phase, piece_bytes(p), p->shared ? run.rank == 0 : p->nr_rows > 0);
}

static bool is_written(enum kind kind, int64_t number)
{
	return kind == CHECKPOINT || (kind == COPY ? number % COPY_EVERY == 0 : !opt.no_remap);
}

static double write_output(int64_t number)
{
	double seconds = 0;
	struct r2d2_piece p;

	for (enum kind kind = CHECKPOINT; kind <= REMAP; kind++) {
		if (!is_written(kind, number))
			continue;
		describe_piece(&p, kind, run.rank, number);
		fill_or_check(&p, false);
		seconds += timed_transfer(&p, true);
	}
	return seconds;
}

static void read_piece(enum kind kind, int64_t number)
{
	struct r2d2_piece p;

	describe_piece(&p, kind, run_source_rank(), number);
	/* Aggregators read a shared file where they wrote it, whichever rank asks. */
	results_note_read(p.shared && !opt.independent ? run.rank : p.owner);
	memset(buffer, 0, (size_t)piece_bytes(&p));
	timed_transfer(&p, false);
	fill_or_check(&p, true);
	if (p.shared && run.rank == 0)
		file_check_size(&p.file, shared_row_offset(run.nr_ranks - 1, p.nr_rows - 1) + p.row_bytes);
	else if (!p.shared && p.nr_rows)
		file_check_size(&p.file, piece_bytes(&p));
}

static void read_all(void)
{
	struct bench_file file;

	for (int64_t number = 0; number < app.outputs; number++)
		for (enum kind kind = CHECKPOINT; kind <= REMAP; kind++)
			if (is_written(kind, number) && (kind != CHECKPOINT || number >= app.outputs - 2))
				read_piece(kind, number);
	for (size_t i = 0; run_source_rank() == 0 && i < COUNT_OF(parameter_files); i++) {
		file_name(&file, 0, "%s", parameter_files[i]);
		io_read_small(&file, O_RDONLY, PARAMETER_BYTES, PARAMETER_BYTES);
	}
}

static void claim_all(void)
{
	struct bench_file file;
	struct r2d2_piece p;

	for (int64_t number = 0; number < app.outputs; number++) {
		for (enum kind kind = CHECKPOINT; kind <= REMAP; kind++) {
			describe_piece(&p, kind, run.rank, number);
			if (is_written(kind, number) && (kind != CHECKPOINT || number < 2) &&
			    (p.shared ? run.rank == 0 : p.nr_rows > 0))
				file_claim(&p.file);
		}
	}
	for (size_t i = 0; run.rank == 0 && i < COUNT_OF(parameter_files); i++) {
		file_name(&file, 0, "%s", parameter_files[i]);
		file_claim(&file);
	}
	run_agree();
}

/* What `mkdir -p` does: up to 1000 ranks race for the same parent. */
static void make_own_dir(const char *top)
{
	files_mkdir("data");
	if (strcmp(top, "data/qq") != 0)
		files_mkdir("data/remap");
	files_mkdir("%s", top);
	files_mkdir("%s/%05d", top, run.rank / 1000);
	files_mkdir("%s/%05d/%08d", top, run.rank / 1000, run.rank);
}

static void start_up(void)
{
	struct bench_file file;

	phase_start();
	for (size_t i = 0; run.rank == 0 && i < COUNT_OF(top_dirs); i++)
		files_mkdir("%s", top_dirs[i]);
	for (size_t i = 0; run.rank == 0 && i < COUNT_OF(parameter_files); i++) {
		file_name(&file, 0, "%s", parameter_files[i]);
		io_write_small(&file, O_RDWR, PARAMETER_BYTES, PARAMETER_BYTES);
	}
	if (!opt.shared)
		make_own_dir("data/qq");
	if (has_remap(run.rank))
		make_own_dir("data/remap/qq");
	phase_end_operations("start", run.rank == 0 ? (int64_t)COUNT_OF(parameter_files) * PARAMETER_BYTES : 0,
			     !opt.shared + has_remap(run.rank) +
				     (run.rank == 0 ? (int64_t)(COUNT_OF(top_dirs) + COUNT_OF(parameter_files)) : 0));
}

static void repeat(void)
{
	if (!run.read_only) {
		claim_all();
		start_up();
		app_write_outputs(write_output);
	}
	if (!run.write_only)
		read_all();
}

const struct workload r2d2_workload = {
	.summary = "R2D2: checkpoints for each rank or in a shared subarray, and remapped analysis output",
	.settings = settings,
	.presets = presets,
	.application = true,
	.plan = plan,
	.repeat = repeat,
};
