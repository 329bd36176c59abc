/*
 * athena: the outputs of Athena++ for 3D MHD. This file has the mesh, the order of outputs and the two stdio formats:
 * vtk, a file for each block, and hst, a line for each output.
 */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "bench/stagebench/workloads/athena.h"

#define MAX_BLOCKS 50000000 /* the restart file's list must fit one MPI call */
#define DEFAULT_BLOCKS_PER_RANK 4
#define VTK_TEXT_BYTES 350
#define HST_LINE_BYTES 170

/* In the order of the words of --formats. */
enum {
	ATHDF = 1,
	XDMF = 2,
	RST = 4,
	FINAL = 8,
	VTK = 16,
	HST = 32
};

static struct mesh mesh = { .id = "Blast", .side = 32 };
static int formats = ATHDF | XDMF | RST | FINAL | VTK | HST;
static int64_t blocks_per_rank, restart_ranks;
static struct athena_share written, read_back, restarted;

static const struct setting settings[] = {
	OPT_WORD(SET_LIST, "formats", 0, &formats, "athdf|xdmf|rst|final|vtk|hst",
		 "a list; final is the rst that ends a run"),
	OPT_COUNT("block-size", 0, &mesh.side, 4, 256, "cells along a block"),
	OPT_COUNT("blocks-per-rank", 0, &blocks_per_rank, 1, MAX_BLOCKS,
		  "blocks of each rank, if no mesh is given (4)"),
	OPT_TRIPLE("mesh", 0, mesh.root, 1, 1 << 20, "cells of the root grid"),
	OPT_COUNT("blocks", 0, &mesh.nr_blocks, 1, MAX_BLOCKS, "blocks in all; refining a block of --mesh adds 7"),
	OPT_COUNT("restart-ranks", 0, &restart_ranks, 1, INT_MAX, "read the rst files with only this many ranks"),
	OPT_COUNT("restart", 0, &app.first_output, 0, 99999,
		  "this many outputs exist: read the last one's rst, and write the rest anew"),
	OPT_WORD(SET_NAME, "id", 0, &mesh.id, "NAME", "the problem's name, which starts every file's"),
	{ 0 },
};

static const struct preset presets[] = {
	{ "reference", "--block-size 64 --blocks-per-rank 1 --formats vtk,athdf,rst",
	  "the weak-scaling I/O benchmark of Athena++: one block of 64^3 a rank" },
	{ "blast", "--block-size 16 --mesh 32 --blocks 15", "a small blast problem with one refined block" },
	{ 0 },
};

static struct athena_share share_of(int rank, int nr_ranks, MPI_Comm comm)
{
	int64_t fewest = mesh.nr_blocks / nr_ranks, first_with_more = nr_ranks - mesh.nr_blocks % nr_ranks;

	/* Athena++ gives the odd blocks to the last ranks. */
	return (struct athena_share){
		.comm = comm,
		.first = rank * fewest + (rank > first_with_more ? rank - first_with_more : 0),
		.count = fewest + (rank >= first_with_more),
		.fewest = fewest,
	};
}

static void note_writers(const struct athena_share *share)
{
	bool overlap = false;

	for (int rank = 0; rank < run.nr_ranks && !overlap; rank++) {
		struct athena_share theirs = share_of(rank, run.nr_ranks, MPI_COMM_NULL);

		overlap = run_same_node(rank, run.rank) && theirs.first < share->first + share->count &&
			  share->first < theirs.first + theirs.count;
	}
	results_note_cache(run.read_only ? CACHE_EARLIER_RUN : overlap ? CACHE_SAME_NODE : CACHE_OTHER_NODE);
}

static void plan_given_mesh(void)
{
	double root_blocks = 1;

	for (int i = 0; i < 3; i++) {
		int64_t along = mesh.root[i] / mesh.side;

		if (mesh.root[i] % mesh.side)
			run_refuse("--mesh has a side of %" PRId64 " cells, no multiple of --block-size %" PRId64,
				   mesh.root[i], mesh.side);
		root_blocks *= (double)along;
	}
	if (!mesh.nr_blocks)
		mesh.nr_blocks = (int64_t)root_blocks;
	if ((double)mesh.nr_blocks < root_blocks || (mesh.nr_blocks - (int64_t)root_blocks) % 7)
		run_refuse("--blocks must be the %.0f of --mesh, plus 7 for each refined block", root_blocks);
	mesh.refined = (double)mesh.nr_blocks > root_blocks;
}

/* An earlier run may have had other ranks, so its files know better than a count for each rank. */
static int64_t count_blocks(void)
{
	int64_t found = 0;

	if (!(run.read_only || app.first_output) || !(formats & (RST | ATHDF)))
		return (blocks_per_rank ? blocks_per_rank : DEFAULT_BLOCKS_PER_RANK) * run.nr_ranks;
	if (run.rank == 0)
		found = formats & RST ? rst_blocks_in_file(&mesh) : athdf_blocks_in_file(&mesh);
	return run_max(found);
}

static void plan_mesh(void)
{
	int sides[3] = { 0, 0, 0 };

	if (mesh.root[0])
		plan_given_mesh();
	else if (!mesh.nr_blocks)
		mesh.nr_blocks = count_blocks();
	if (mesh.nr_blocks > MAX_BLOCKS)
		run_refuse("the mesh has %" PRId64 " blocks, and the limit is %d", mesh.nr_blocks, MAX_BLOCKS);
	if (mesh.nr_blocks < run.nr_ranks)
		run_refuse("%d ranks need a block each, and the mesh has %" PRId64, run.nr_ranks, mesh.nr_blocks);
	if (mesh.root[0])
		return;
	MPI_Dims_create((int)mesh.nr_blocks, 3, sides);
	for (int i = 0; i < 3; i++)
		mesh.root[i] = sides[i] * mesh.side;
}

static void plan_shares(void)
{
	MPI_Comm comm;

	written = share_of(run.rank, run.nr_ranks, MPI_COMM_WORLD);
	restarted = read_back = share_of(run_source_rank(), run.nr_ranks, MPI_COMM_WORLD);
	if (!restart_ranks || restart_ranks == run.nr_ranks)
		return;
	if (restart_ranks > run.nr_ranks)
		run_refuse("--restart-ranks is more than the job's %d; use --keep, then --read-only in a larger job",
			   run.nr_ranks);
	MPI_Comm_split(MPI_COMM_WORLD, run.rank < restart_ranks ? 0 : MPI_UNDEFINED, run.rank, &comm);
	restarted = comm == MPI_COMM_NULL ? (struct athena_share){ .comm = comm }
					  : share_of(run.rank, (int)restart_ranks, comm);
}

static void plan(void)
{
	int64_t most;

	mesh.xdmf = formats & XDMF;
	if (mesh.xdmf && !(formats & ATHDF))
		run_refuse("xdmf describes an athdf file; add athdf to --formats");
	if (app.first_output && (!(formats & RST) || app.first_output >= app.outputs))
		run_refuse("--restart needs rst among --formats, and must be less than --outputs");
	if (app.first_output && (run.read_only || run.repeats > 1))
		run_refuse("--restart goes on with one run, so it cannot have --read-only or --repeat");
	run.overwrite |= app.first_output > 0;
	if (formats & (ATHDF | RST | FINAL))
		mpiio_check_names(mesh.id);
	plan_mesh();
	plan_shares();
	most = restarted.count > written.fewest ? restarted.count
						: written.fewest + (mesh.nr_blocks % run.nr_ranks > 0);
	/* A block is largest in the restart file, whose list of all blocks is read too. */
	mesh.buffer = run_buffer((double)most * (double)rst_block_bytes(&mesh) + 40.0 * (double)mesh.nr_blocks);
}

static void name_vtk(struct bench_file *file, int64_t block, int64_t number)
{
	file_name(file, number, "%s.block%" PRId64 ".out3.%05" PRId64 ".vtk", mesh.id, block, number);
}

static int64_t vtk_bytes(void)
{
	return VTK_TEXT_BYTES + 12 * (mesh.side + 1) + 32 * mesh.side * mesh.side * mesh.side;
}

/* One fwrite() for each row of cells, so the file system sees only stdio's buffer. */
static void vtk_write_block(const struct bench_file *file, const char *data)
{
	static const int64_t components[] = { 1, 1, 3, 3 }; /* rho, press, vel, Bcc */
	int64_t head_bytes = VTK_TEXT_BYTES + 12 * (mesh.side + 1);
	FILE *stream = stream_open(file, "w");

	stream_write(file, stream, data, head_bytes);
	data += head_bytes;
	for (size_t i = 0; i < COUNT_OF(components); i++) {
		int64_t row_bytes = 4 * components[i] * mesh.side;

		for (int64_t row = 0; row < mesh.side * mesh.side; row++, data += row_bytes)
			stream_write(file, stream, data, row_bytes);
	}
	stream_close(file, stream, true);
}

static double vtk_write(int64_t number)
{
	struct bench_file file;

	for (int64_t i = 0; i < written.count; i++) {
		name_vtk(&file, written.first + i, number);
		file_fill(&file, 0, mesh.buffer + i * vtk_bytes(), vtk_bytes());
	}
	phase_start();
	for (int64_t i = 0; i < written.count; i++) {
		name_vtk(&file, written.first + i, number);
		vtk_write_block(&file, mesh.buffer + i * vtk_bytes());
	}
	return phase_end("vtk write", written.count * vtk_bytes(), written.count);
}

static void vtk_read(int64_t number)
{
	struct bench_file file;

	memset(mesh.buffer, 0, (size_t)(read_back.count * vtk_bytes()));
	phase_start();
	for (int64_t i = 0; i < read_back.count; i++) {
		int fd;

		name_vtk(&file, read_back.first + i, number);
		fd = io_open(&file, O_RDONLY);
		io_read(&file, fd, 0, mesh.buffer + i * vtk_bytes(), vtk_bytes());
		io_close(&file, fd, false);
	}
	phase_end("vtk read", read_back.count * vtk_bytes(), read_back.count);
	for (int64_t i = 0; i < read_back.count; i++) {
		name_vtk(&file, read_back.first + i, number);
		file_check(&file, 0, mesh.buffer + i * vtk_bytes(), vtk_bytes());
		file_check_size(&file, vtk_bytes());
	}
}

static void name_hst(struct bench_file *file)
{
	file_name(file, 0, "%s.hst", mesh.id);
}

static double hst_write(int64_t number)
{
	char line[HST_LINE_BYTES];
	struct bench_file file;

	name_hst(&file);
	file_fill(&file, number * HST_LINE_BYTES, line, HST_LINE_BYTES);
	phase_start();
	if (run.rank == 0) {
		FILE *stream = stream_open(&file, "a");

		stream_write(&file, stream, line, HST_LINE_BYTES);
		stream_close(&file, stream, true);
	}
	return phase_end_operations("hst write", run.rank == 0 ? HST_LINE_BYTES : 0, run.rank == 0);
}

static void claim_all(void)
{
	struct bench_file file;

	for (int64_t number = app.first_output; number < app.outputs; number++) {
		for (int64_t i = 0; formats & VTK && i < written.count; i++) {
			name_vtk(&file, written.first + i, number);
			file_claim(&file);
		}
		if (run.rank == 0 && formats & ATHDF)
			athdf_claim(&mesh, number);
		if (run.rank == 0 && formats & RST)
			rst_claim(&mesh, number);
	}
	if (run.rank == 0 && formats & FINAL)
		rst_claim(&mesh, RST_FINAL);
	name_hst(&file);
	if (run.rank == 0 && formats & HST && !app.first_output)
		file_claim(&file);
	else if (run.rank == 0 && formats & HST && truncate(file.path, app.first_output * HST_LINE_BYTES))
		run_fail_errno("truncate", file.path);
	run_agree();
}

static double write_output(int64_t number)
{
	double seconds = 0;

	if (formats & HST)
		seconds += hst_write(number);
	if (formats & VTK)
		seconds += vtk_write(number);
	if (formats & ATHDF)
		seconds += athdf_write(&mesh, &written, number);
	if (formats & RST)
		seconds += rst_write(&mesh, &written, number);
	if (formats & FINAL && number == app.outputs - 1)
		seconds += rst_write(&mesh, &written, RST_FINAL);
	return seconds;
}

static void read_all(void)
{
	struct bench_file file;

	if (formats & ATHDF) /* aggregators read it where they wrote it, whichever rank asks */
		results_note_read(run.rank);
	if (formats & VTK)
		note_writers(&read_back);
	if (formats & (RST | FINAL))
		note_writers(&restarted);
	for (int64_t number = 0; number < app.outputs; number++) {
		if (formats & VTK)
			vtk_read(number);
		if (formats & ATHDF)
			athdf_read(&mesh, &read_back, number);
		if (formats & RST)
			rst_read(&mesh, &restarted, number);
	}
	if (formats & FINAL)
		rst_read(&mesh, &restarted, RST_FINAL);
	name_hst(&file);
	if (formats & HST && run_source_rank() == 0) {
		io_read_small(&file, O_RDONLY, app.outputs * HST_LINE_BYTES, 4096);
		file_check_size(&file, app.outputs * HST_LINE_BYTES);
	}
}

static void repeat(void)
{
	if (app.first_output)
		rst_read(&mesh, &restarted, app.first_output - 1);
	if (!run.read_only) {
		claim_all();
		app_write_outputs(write_output);
	}
	if (!run.write_only)
		read_all();
}

const struct workload athena_workload = {
	.summary = "Athena++: athdf through parallel HDF5, rst through MPI-IO, vtk and hst through stdio",
	.settings = settings,
	.presets = presets,
	.application = true,
	.plan = plan,
	.repeat = repeat,
};
