/*
 * nicam: the files of the NICAM atmosphere model, in its PaNDa format, through stdio. Each rank has its own.
 *
 * A file is a header and a row of records, each a header and data. Before every record the file's header is written
 * again, with the new count. Headers hold real, big-endian values; data is the pattern of its offset.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "bench/stagebench/core/workload.h"

#define RECORD_HEADER_BYTES 404
#define GRID_RECORDS 9
#define LOG_BYTES 41000
#define INPUT_BYTES 2000
#define STDIO_BYTES 4096
#define STEP_SECONDS 1200

static struct {
	int64_t glevel, rlevel, layers, tracers, history_3d, history_2d, restart_every;
	bool history_double;
} opt = { .glevel = 5, .rlevel = -1, .layers = 40, .tracers = 1, .history_3d = 5, .history_2d = 5 };

enum kind {
	GRID,
	RESTART,
	HISTORY
};

struct nicam_record {
	char name[32];
	int64_t bytes, layers, step;
	bool is_double;
};

struct panda {
	struct bench_file file;
	enum kind kind;
	int owner;
	FILE *stream;
	int64_t nr_records, bytes; /* written so far */
};

static const char *const inputs[] = { "nhm_driver.cnf", "vgrid.dat", "regions.info" };
static int64_t regions, points; /* of a rank; of a region */
static char *buffer, *header, *header_read;
static struct panda history;

static const struct setting settings[] = {
	OPT_COUNT("glevel", 0, &opt.glevel, 0, 20, "the grid has 10 * 4^glevel points"),
	OPT_COUNT("rlevel", 0, &opt.rlevel, 0, 10, "in 10 * 4^rlevel regions (the fewest that suit the ranks)"),
	OPT_COUNT("layers", 0, &opt.layers, 1, 10000, "vertical layers"),
	OPT_COUNT("tracers", 0, &opt.tracers, 0, 1000, "restart records beyond the six variables"),
	OPT_COUNT("history-3d", 0, &opt.history_3d, 0, 1000, "3D history records in each output"),
	OPT_COUNT("history-2d", 0, &opt.history_2d, 0, 1000, "2D history records in each output"),
	OPT_FLAG("history-double", 0, &opt.history_double, "history in 8-byte numbers, not 4"),
	OPT_COUNT("restart-every", 0, &opt.restart_every, 1, INT_MAX,
		  "outputs between restart files (only at the end)"),
	{ 0 },
};

static const struct preset presets[] = {
	{ "gl5", "--glevel 5 --rlevel 0 --layers 40", "the small baroclinic-wave case, for 1, 2, 5 or 10 ranks" },
	{ "gl7", "--glevel 7 --rlevel 1 --layers 94", "a larger case, for 40 ranks or a divisor of that" },
	{ 0 },
};

static int64_t header_bytes(void)
{
	return 348 + 4 * regions;
}

static int64_t records_per_step(enum kind kind)
{
	return kind == GRID ? GRID_RECORDS : kind == RESTART ? 6 + opt.tracers : opt.history_3d + opt.history_2d;
}

static struct nicam_record describe_record(enum kind kind, int64_t index)
{
	static const char *const variables[] = { "pre", "tem", "vx", "vy", "vz", "w" };
	int64_t within = index % records_per_step(kind);
	struct nicam_record r = { .layers = 1, .step = 1 + index / records_per_step(kind), .is_double = true };

	if (kind == GRID) {
		snprintf(r.name, sizeof(r.name), "grd%" PRId64, within);
	} else if (kind == HISTORY) {
		r.layers = within < opt.history_3d ? opt.layers : 1;
		r.is_double = opt.history_double;
		snprintf(r.name, sizeof(r.name), "%s_%" PRId64, within < opt.history_3d ? "ml" : "sl", within);
	} else {
		r.layers = opt.layers + 2;
		if (within < 6)
			snprintf(r.name, sizeof(r.name), "%s", variables[within]);
		else
			snprintf(r.name, sizeof(r.name), "passive%03" PRId64, within - 6);
	}
	r.bytes = (r.is_double ? 8 : 4) * points * r.layers * regions;
	return r;
}

/* The records of one step, headers included. */
static int64_t step_bytes(enum kind kind)
{
	int64_t bytes = 0;

	for (int64_t i = 0; i < records_per_step(kind); i++)
		bytes += RECORD_HEADER_BYTES + describe_record(kind, i).bytes;
	return bytes;
}

static int64_t all_regions(int64_t rlevel)
{
	return 10LL << (2 * rlevel);
}

static void plan(void)
{
	int64_t side, most = 0;

	if (opt.rlevel < 0)
		for (opt.rlevel = 0; opt.rlevel < opt.glevel && opt.rlevel < 10; opt.rlevel++)
			if (all_regions(opt.rlevel) % run.nr_ranks == 0)
				break;
	if (opt.rlevel > opt.glevel)
		run_refuse("--rlevel must not exceed --glevel");
	if (all_regions(opt.rlevel) % run.nr_ranks)
		run_refuse("%d ranks cannot share 10 * 4^rlevel regions (%" PRId64
			   ") equally; use 2^k or 5 * 2^k ranks, and an rlevel to suit",
			   run.nr_ranks, all_regions(opt.rlevel));
	regions = all_regions(opt.rlevel) / run.nr_ranks;
	side = (1LL << (opt.glevel - opt.rlevel)) + 2;
	points = side * side;
	if ((double)points * (double)regions * (double)(opt.layers + 2) > 0x1p44)
		run_refuse("--glevel and --layers give a rank more data than any memory holds");
	for (enum kind kind = GRID; kind <= HISTORY; kind++)
		if (step_bytes(kind) > most)
			most = step_bytes(kind);
	buffer = run_buffer((double)most);
	header = run_alloc((size_t)header_bytes(), 1);
	header_read = run_alloc((size_t)header_bytes(), 1);
}

static char *put_text(char *at, const char *text, size_t width)
{
	memset(at, 0, width);
	memcpy(at, text, strnlen(text, width));
	return at + width;
}

static char *put_number(char *at, int64_t value, int width)
{
	while (width--)
		*at++ = (char)(value >> (8 * width));
	return at;
}

static void format_header(const struct panda *p, int64_t nr_records)
{
	static const char *const descriptions[] = { "grid", "restart", "history" };
	const int64_t fields[] = { 0, 2, 0, opt.glevel, opt.rlevel, regions }; /* mode, big-endian, topology */
	char *at = put_text(put_text(header, descriptions[p->kind], 64), "", 256);

	for (size_t i = 0; i < COUNT_OF(fields); i++)
		at = put_number(at, fields[i], 4);
	for (int64_t i = 0; i < regions; i++)
		at = put_number(at, p->owner * regions + i, 4);
	put_number(at, nr_records, 4);
}

static void format_record_header(char *at, const struct nicam_record *r)
{
	at = put_text(put_text(at, r->name, 16), "", 64 + 16 + 16 + 256);
	at = put_number(at, r->bytes, 8);
	at = put_number(put_number(put_number(at, r->is_double, 4), r->layers, 4), r->step, 4);
	put_number(put_number(at, (r->step - 1) * STEP_SECONDS, 8), r->step * STEP_SECONDS, 8);
}

static void name_panda(struct panda *p, enum kind kind, int owner, int64_t number)
{
	*p = (struct panda){ .kind = kind, .owner = owner };
	if (kind == GRID)
		file_name(&p->file, 0, "boundary_GL%02dRL%02d.pe%06d", (int)opt.glevel, (int)opt.rlevel, owner);
	else if (kind == RESTART)
		file_name(&p->file, number, "restart%05" PRId64 ".pe%06d", number, owner);
	else
		file_name(&p->file, 0, "history.pe%06d", owner);
}

static void panda_append(struct panda *p, const char *data)
{
	struct nicam_record r = describe_record(p->kind, p->nr_records);
	char record_header[RECORD_HEADER_BYTES];

	format_header(p, ++p->nr_records);
	stream_seek(&p->file, p->stream, 0, SEEK_SET);
	stream_write(&p->file, p->stream, header, header_bytes());
	format_record_header(record_header, &r);
	stream_seek(&p->file, p->stream, 0, SEEK_END);
	stream_write(&p->file, p->stream, record_header, RECORD_HEADER_BYTES);
	stream_seek(&p->file, p->stream, 0, SEEK_END);
	stream_write(&p->file, p->stream, data + RECORD_HEADER_BYTES, r.bytes);
	p->bytes += RECORD_HEADER_BYTES + r.bytes;
}

/* Adds one step's records, opening the file for the first. With no phase's name it is untimed. */
static double panda_write_step(struct panda *p, const char *phase, bool last)
{
	int64_t before = p->bytes, start = p->stream ? p->bytes : header_bytes();

	file_fill(&p->file, start, buffer, step_bytes(p->kind));
	phase_start();
	if (!p->stream) {
		p->stream = stream_open(&p->file, "wb");
		format_header(p, 0);
		stream_write(&p->file, p->stream, header, header_bytes());
		p->bytes = start;
	}
	for (int64_t i = 0; i < records_per_step(p->kind); i++)
		panda_append(p, buffer + (p->bytes - start));
	/* NICAM leaves this to its exit; a time without it would leave out the file system's share. */
	if (last)
		stream_close(&p->file, p->stream, true);
	else
		stream_flush(&p->file, p->stream);
	return phase ? phase_end(phase, p->bytes - before, records_per_step(p->kind)) : 0;
}

/* Opens the file, and reads its header and every record's, as NICAM does before it reads any data. */
static void panda_scan(struct panda *p, int64_t nr_records)
{
	char found[RECORD_HEADER_BYTES], expected[RECORD_HEADER_BYTES];
	int64_t offset = header_bytes();

	p->stream = stream_open(&p->file, "rb");
	format_header(p, nr_records);
	stream_read(&p->file, p->stream, header_read, header_bytes());
	file_check_equal(&p->file, 0, header_read, header, header_bytes());
	for (int64_t i = 0; i < nr_records; i++) {
		struct nicam_record r = describe_record(p->kind, i);

		format_record_header(expected, &r);
		stream_read(&p->file, p->stream, found, RECORD_HEADER_BYTES);
		file_check_equal(&p->file, offset, found, expected, RECORD_HEADER_BYTES);
		stream_seek(&p->file, p->stream, r.bytes, SEEK_CUR);
		offset += RECORD_HEADER_BYTES + r.bytes;
	}
}

/* Reads the data of the step that begins at `start` into the buffer, or checks what was read. */
static void panda_visit_step(const struct panda *p, int64_t start, bool checking)
{
	int64_t at = RECORD_HEADER_BYTES;

	for (int64_t i = 0; i < records_per_step(p->kind); i++) {
		int64_t bytes = describe_record(p->kind, i).bytes;

		if (checking) {
			file_check(&p->file, start + at, buffer + at, bytes);
		} else {
			stream_seek(&p->file, p->stream, start + at, SEEK_SET);
			stream_read(&p->file, p->stream, buffer + at, bytes);
		}
		at += bytes + RECORD_HEADER_BYTES;
	}
}

static void panda_read(enum kind kind, int64_t number, int64_t steps, const char *phase)
{
	int64_t each = step_bytes(kind);
	struct panda p;

	name_panda(&p, kind, run_source_rank(), number);
	results_note_read(p.owner);
	for (int64_t step = 0; step < steps; step++) {
		memset(buffer, 0, (size_t)each);
		phase_start();
		if (step == 0)
			panda_scan(&p, steps * records_per_step(kind));
		panda_visit_step(&p, header_bytes() + step * each, false);
		if (step == steps - 1)
			stream_close(&p.file, p.stream, false);
		phase_end(phase, each + (step == 0 ? header_bytes() : 0), records_per_step(kind));
		panda_visit_step(&p, header_bytes() + step * each, true);
	}
	file_check_size(&p.file, header_bytes() + steps * each);
}

static bool has_restart(int64_t number)
{
	return number == app.outputs - 1 || (opt.restart_every && (number + 1) % opt.restart_every == 0);
}

static double write_output(int64_t number)
{
	struct panda restart;
	double seconds = 0;

	if (records_per_step(HISTORY))
		seconds += panda_write_step(&history, "history write", number == app.outputs - 1);
	name_panda(&restart, RESTART, run.rank, number);
	if (has_restart(number))
		seconds += panda_write_step(&restart, "restart write", true);
	return seconds;
}

static void name_log(struct bench_file *file, int owner)
{
	file_name(file, 0, "msg.pe%06d", owner);
}

/* Claims all names, and makes the inputs that a real run would find. */
static void prepare(void)
{
	struct panda grid, restart;
	struct bench_file file;

	name_panda(&grid, GRID, run.rank, 0);
	file_claim(&grid.file);
	name_panda(&history, HISTORY, run.rank, 0);
	if (records_per_step(HISTORY))
		file_claim(&history.file);
	for (int64_t number = 0; number < app.outputs; number++) {
		name_panda(&restart, RESTART, run.rank, number);
		if (has_restart(number))
			file_claim(&restart.file);
	}
	name_log(&file, run.rank);
	file_claim(&file);
	for (size_t i = 0; i < COUNT_OF(inputs); i++) {
		file_name(&file, 0, "%s", inputs[i]);
		file_claim(&file);
	}
	run_agree();
	for (size_t i = 0; i < COUNT_OF(inputs); i++) {
		file_name(&file, 0, "%s", inputs[i]);
		io_make_input(&file, INPUT_BYTES);
	}
	panda_write_step(&grid, NULL, true);
}

/* Fortran opens even inputs for writing. */
static void start_up(void)
{
	struct bench_file file;

	phase_start();
	for (size_t i = 0; i < COUNT_OF(inputs); i++) {
		file_name(&file, 0, "%s", inputs[i]);
		io_read_small(&file, run.read_only ? O_RDONLY : O_RDWR, INPUT_BYTES, STDIO_BYTES);
	}
	name_log(&file, run.rank);
	if (!run.read_only)
		io_write_small(&file, O_RDWR, LOG_BYTES, STDIO_BYTES);
	phase_end_operations("start", (int64_t)COUNT_OF(inputs) * INPUT_BYTES + (run.read_only ? 0 : LOG_BYTES),
			     (int64_t)COUNT_OF(inputs) + !run.read_only);
	panda_read(GRID, 0, 1, "grid read");
}

static void repeat(void)
{
	struct bench_file log;

	if (!run.read_only)
		prepare();
	start_up();
	if (!run.read_only)
		app_write_outputs(write_output);
	if (run.write_only)
		return;
	for (int64_t number = 0; number < app.outputs; number++)
		if (has_restart(number))
			panda_read(RESTART, number, 1, "restart read");
	if (records_per_step(HISTORY))
		panda_read(HISTORY, 0, app.outputs, "history read");
	name_log(&log, run_source_rank());
	io_read_small(&log, O_RDONLY, LOG_BYTES, LOG_BYTES);
}

const struct workload nicam_workload = {
	.summary = "NICAM: restart and history files for each rank, with header rewrites",
	.settings = settings,
	.presets = presets,
	.application = true,
	.plan = plan,
	.repeat = repeat,
};
