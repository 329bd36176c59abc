/*
 * argot: the ARGOT radiative-transfer code's I/O. Each rank has a file in each output: a header, then one fwrite() for
 * every cell, so the file system sees only stdio's buffer. Each output is read back straight away.
 */
#include <fcntl.h>
#include <string.h>

#include "bench/stagebench/core/workload.h"

#define HEADER_BYTES 808
#define PARAMETER_BYTES 256
#define LOG_LINE_BYTES 80
#define DUMPS_PER_OUTPUT 5
#define INITIAL (-1) /* in place of an output's number */

static struct {
	int64_t cells[3], grid[3];
	const char *model;
	bool single;
} opt = { .cells = { 128, 128, 128 }, .model = "argot" };

static int64_t nr_cells, cell_bytes, file_bytes; /* of a rank */
static double write_seconds;
static char *buffer;

static const struct setting settings[] = {
	OPT_TRIPLE("cells", 0, opt.cells, 1, 1 << 20, "cells of all ranks together"),
	OPT_TRIPLE("grid", 0, opt.grid, 1, 65536, "ranks along each axis (as even as can be)"),
	OPT_WORD(SET_NAME, "model", 0, &opt.model, "NAME", "the model's name, which starts every file's"),
	OPT_FLAG("single", 0, &opt.single, "the one-process variant: five rewrites of dmp0 before each output"),
	{ 0 },
};

static const struct preset presets[] = {
	{ "kernel", "--cells 128 --grid 2,2,2 --outputs 10", "ARGOT-IO's default, for 8 ranks" },
	{ "single", "--single --cells 128 --outputs 10 --compute 1s",
	  "ARGOT-IO's one-process variant; takes over a minute" },
	{ 0 },
};

static void plan(void)
{
	if (opt.single && run.nr_ranks > 1)
		run_refuse("--single is for one rank");
	app_rank_grid(opt.grid);
	nr_cells = 1;
	for (int i = 0; i < 3; i++) {
		if (opt.cells[i] % opt.grid[i])
			run_refuse("%" PRId64 " ranks along %c cannot share %" PRId64
				   " cells equally; change --cells or --grid",
				   opt.grid[i], 'x' + i, opt.cells[i]);
		nr_cells *= opt.cells[i] / opt.grid[i];
	}
	cell_bytes = opt.single ? 48 : 52;
	buffer = run_buffer(HEADER_BYTES + (double)nr_cells * (double)cell_bytes);
	file_bytes = HEADER_BYTES + nr_cells * cell_bytes;
}

/* z runs fastest through the ranks. */
static const char *coordinates(int rank)
{
	static char text[64];

	snprintf(text, sizeof(text), "%03d_%03d_%03d", (int)(rank / opt.grid[2] / opt.grid[1]),
		 (int)(rank / opt.grid[2] % opt.grid[1]), (int)(rank % opt.grid[2]));
	return text;
}

static void name_output(struct bench_file *file, int owner, int64_t number)
{
	if (opt.single)
		file_name(file, number, "output%02d", (int)number);
	else if (number == INITIAL)
		file_name(file, number, "%s-init/%s-init_%s", opt.model, opt.model, coordinates(owner));
	else
		file_name(file, number, "%s-%02d/%s-%02d_%s", opt.model, (int)number, opt.model, (int)number,
			  coordinates(owner));
}

static void name_dump(struct bench_file *file, int64_t number, int round)
{
	file_name(file, number * DUMPS_PER_OUTPUT + round, "dmp0");
}

static void name_log(struct bench_file *file, int owner)
{
	file_name(file, 0, "%s-out/out_%s", opt.model, coordinates(owner));
}

static void name_parameters(struct bench_file *file)
{
	file_name(file, 0, "%s.param", opt.model);
}

static void write_cells(const struct bench_file *file)
{
	FILE *stream = stream_open(file, "w");

	stream_write(file, stream, buffer, HEADER_BYTES);
	for (int64_t i = 0; i < nr_cells; i++)
		stream_write(file, stream, buffer + HEADER_BYTES + i * cell_bytes, cell_bytes);
	stream_close(file, stream, true);
}

/* The file is opened three times: twice for the header alone, once for everything. */
static void read_cells(const struct bench_file *file, const char *phase)
{
	results_note_read(run_source_rank());
	memset(buffer, 0, (size_t)file_bytes);
	phase_start();
	for (int round = 0; round < 3; round++) {
		FILE *stream = stream_open(file, "r");

		stream_read(file, stream, buffer, HEADER_BYTES);
		for (int64_t i = 0; round == 2 && i < nr_cells; i++)
			stream_read(file, stream, buffer + HEADER_BYTES + i * cell_bytes, cell_bytes);
		stream_close(file, stream, false);
	}
	phase_end(phase, file_bytes, 1);
	file_check(file, 0, buffer, file_bytes);
	file_check_size(file, file_bytes);
}

static void read_output(int64_t number)
{
	struct bench_file file;

	name_output(&file, run_source_rank(), number);
	read_cells(&file, number == INITIAL ? "init read" : "read");
}

static double timed_write(const struct bench_file *file, int64_t number)
{
	double seconds;

	file_fill(file, 0, buffer, file_bytes);
	phase_start();
	if (!opt.single)
		files_mkdir("%s-%02d", opt.model, (int)number);
	write_cells(file);
	seconds = phase_end("write", file_bytes, 1);
	write_seconds += seconds;
	return seconds;
}

static void append_to_log(int64_t number)
{
	char line[LOG_LINE_BYTES];
	struct bench_file log;
	FILE *stream;

	name_log(&log, run.rank);
	file_fill(&log, number * LOG_LINE_BYTES, line, LOG_LINE_BYTES);
	stream = stream_open(&log, "a");
	stream_write(&log, stream, line, LOG_LINE_BYTES);
	stream_close(&log, stream, true);
}

static double write_output(int64_t number)
{
	double seconds = 0;
	struct bench_file file;

	for (int round = 0; opt.single && round < DUMPS_PER_OUTPUT; round++) {
		name_dump(&file, number, round);
		seconds += timed_write(&file, number);
		app_compute();
	}
	name_output(&file, run.rank, number);
	seconds += timed_write(&file, number);
	if (!opt.single)
		append_to_log(number);
	if (!run.write_only)
		read_output(number);
	return seconds;
}

static void claim_all(void)
{
	struct bench_file file;

	for (int64_t number = opt.single ? 0 : INITIAL; number < app.outputs; number++) {
		name_output(&file, run.rank, number);
		file_claim(&file);
	}
	if (opt.single) {
		name_dump(&file, 0, 0);
	} else {
		name_parameters(&file);
		file_claim(&file);
		name_log(&file, run.rank);
	}
	file_claim(&file);
	run_agree();
}

/* Makes, untimed, what a real run would find. */
static void make_inputs(void)
{
	struct bench_file file;
	int fd;

	files_mkdir("%s-init", opt.model);
	files_mkdir("%s-out", opt.model);
	name_parameters(&file);
	io_make_input(&file, PARAMETER_BYTES);
	name_output(&file, run.rank, INITIAL);
	file_fill(&file, 0, buffer, file_bytes);
	fd = io_open(&file, O_WRONLY | O_CREAT);
	io_write(&file, fd, buffer, file_bytes);
	io_close(&file, fd, true);
}

static void check_side_file(void)
{
	struct bench_file file;

	if (opt.single) {
		name_dump(&file, app.outputs - 1, DUMPS_PER_OUTPUT - 1);
		read_cells(&file, "read");
		return;
	}
	run_barrier();
	name_log(&file, run_source_rank());
	io_read_small(&file, O_RDONLY, app.outputs * LOG_LINE_BYTES, 4096);
}

static void repeat(void)
{
	double files = (double)app.outputs * (opt.single ? DUMPS_PER_OUTPUT + 1 : run.nr_ranks);
	struct bench_file parameters;

	claim_all();
	if (!opt.single && !run.read_only)
		make_inputs();
	if (!opt.single) {
		name_parameters(&parameters);
		io_read_small(&parameters, O_RDONLY, PARAMETER_BYTES, PARAMETER_BYTES);
		read_output(INITIAL);
	}
	for (int64_t number = 0; run.read_only && number < app.outputs; number++)
		read_output(number);
	if (!run.read_only) {
		write_seconds = 0;
		app_write_outputs(write_output);
		results_metric("argot_gb_per_second", "ARGOT-IO's result, in 10^9 bytes a second",
			       files * (double)file_bytes / write_seconds / 1e9);
	}
	if (!run.write_only)
		check_side_file();
}

const struct workload argot_workload = {
	.summary = "ARGOT-IO: a file for each rank, with one fwrite() for every cell",
	.settings = settings,
	.presets = presets,
	.application = true,
	.plan = plan,
	.repeat = repeat,
};
