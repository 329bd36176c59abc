/*
 * dl: training of a neural network. Ranks write a data set, then read it for some epochs, each in a new order.
 *
 * All ranks share one shuffle and take turns in it, so an epoch reads every sample exactly once. A rank reads a batch,
 * then computes; it is stalled while it reads. It reads nothing ahead itself, but can tell a command the order.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/stagebench/core/workload.h"

#define FILES_PER_DIR 1000
#define MAX_OPEN_FILES 256
#define MAX_REPORTED_EPOCHS 10

static struct {
	int64_t files, per_file, sample_bytes, batch, epochs;
	double compute_seconds;
	const char *prefetch;
} opt = { .files = 2000, .per_file = 1, .sample_bytes = 110 << 10, .batch = 32, .epochs = 2 };

/* Files of many samples stay open through an epoch, each in the slot of its number. */
static struct slot {
	bool open;
	int fd;
	int64_t number;
} slots[MAX_OPEN_FILES];

static char *buffer;

static const struct setting settings[] = {
	OPT_COUNT("files", 0, &opt.files, 1, INT_MAX, "files in the data set, for all ranks together"),
	OPT_COUNT("samples-per-file", 0, &opt.per_file, 1, INT_MAX, "samples in a file"),
	OPT_SIZE("sample-size", 0, &opt.sample_bytes, 1, 1 << 30, "bytes in a sample"),
	OPT_COUNT("batch", 0, &opt.batch, 1, 1 << 20, "samples in a rank's batch"),
	OPT_COUNT("epochs", 0, &opt.epochs, 1, 100000, "times to read the data set"),
	OPT_SECONDS("compute", 0, &opt.compute_seconds, "time spent computing on each batch"),
	OPT_FLAG("spin", 0, &app.spin, "keep the cores busy in that time, instead of sleeping"),
	OPT_WORD(SET_TEXT, "prefetch", 0, &opt.prefetch, "COMMAND",
		 "run beside each epoch on each rank, with that rank's files in order as its input"),
	{ 0 },
};

static const struct preset presets[] = {
	{ "small-files", "--files 2000 --samples-per-file 1 --sample-size 110k",
	  "a file for each sample, as with photographs" },
	{ "large-files", "--files 8 --samples-per-file 250 --sample-size 110k",
	  "the same samples packed into a few files" },
	{ 0 },
};

static int64_t nr_samples(void)
{
	return opt.files * opt.per_file;
}

static void plan(void)
{
	if (nr_samples() < run.nr_ranks)
		run_refuse("%d ranks need a sample each, and the data set has %" PRId64, run.nr_ranks, nr_samples());
	if ((double)nr_samples() * (double)opt.sample_bytes > 0x1p62)
		run_refuse("the data set is larger than any file system");
	buffer = run_buffer((double)opt.batch * (double)opt.sample_bytes);
}

static void name_data(struct bench_file *file, int64_t number)
{
	file_name(file, 0, "train/%06" PRId64 "/%010" PRId64 ".dat", number / FILES_PER_DIR, number);
}

static void write_data(const struct bench_file *file)
{
	int fd = io_open(file, O_WRONLY | O_CREAT);

	for (int64_t sample = 0; sample < opt.per_file; sample++) {
		file_fill(file, sample * opt.sample_bytes, buffer, opt.sample_bytes);
		io_write(file, fd, buffer, opt.sample_bytes);
	}
	io_close(file, fd, true);
}

static void write_data_set(void)
{
	int64_t count = 0, dir = -1;
	struct bench_file file;

	for (int64_t number = run.rank; number < opt.files; number += run.nr_ranks) {
		name_data(&file, number);
		file_claim(&file);
	}
	run_agree();
	phase_start();
	for (int64_t number = run.rank; number < opt.files; number += run.nr_ranks, count++) {
		if (dir < 0)
			files_mkdir("train");
		if (number / FILES_PER_DIR != dir) {
			dir = number / FILES_PER_DIR;
			files_mkdir("train/%06" PRId64, dir);
		}
		name_data(&file, number);
		write_data(&file);
	}
	phase_end("data set write", count * opt.per_file * opt.sample_bytes, count * opt.per_file);
}

static void close_slot(struct slot *slot)
{
	struct bench_file file;

	if (!slot->open)
		return;
	name_data(&file, slot->number);
	io_close(&file, slot->fd, false);
	slot->open = false;
}

static void read_sample(int64_t sample, char *data)
{
	int64_t number = sample / opt.per_file;
	struct slot *slot = &slots[number % MAX_OPEN_FILES];
	struct bench_file file;

	name_data(&file, number);
	if (!slot->open || slot->number != number) {
		close_slot(slot);
		*slot = (struct slot){ true, io_open(&file, O_RDONLY), number };
	}
	io_pread(&file, slot->fd, sample % opt.per_file * opt.sample_bytes, data, opt.sample_bytes);
	if (opt.per_file == 1)
		close_slot(slot);
}

static void check_sample(int64_t sample, char *data)
{
	struct bench_file file;

	name_data(&file, sample / opt.per_file);
	file_check(&file, sample % opt.per_file * opt.sample_bytes, data, opt.sample_bytes);
	data[0] = (char)~data[0]; /* a later read that fills in nothing must not pass */
}

/* The sample that this rank takes in its turn number `turn`. */
static int64_t sample_at(int64_t epoch, int64_t turn)
{
	uint64_t order = pattern_mix(pattern_key("epoch", (uint64_t)run.seed) + (uint64_t)epoch);

	return pattern_shuffle(order, turn * run.nr_ranks + run.rank, nr_samples());
}

/* This rank's files, one a line, in the order of their first use. */
static FILE *list_files(int64_t epoch, int64_t turns)
{
	bool *listed = run_alloc((size_t)opt.files, sizeof(*listed));
	FILE *list = tmpfile();

	for (int64_t turn = 0; list && turn < turns; turn++) {
		int64_t number = sample_at(epoch, turn) / opt.per_file;
		struct bench_file file;

		name_data(&file, number);
		if (!listed[number])
			fprintf(list, "%s\n", file.path);
		listed[number] = true;
	}
	free(listed);
	if (!list || fflush(list) || ferror(list) || fseek(list, 0, SEEK_SET))
		run_fail_errno("write", "the list of files for --prefetch");
	return list;
}

/* Sets *seconds to the epoch's time, and returns the time for which this rank was stalled. */
static double run_epoch(int64_t epoch, double *seconds)
{
	int64_t turns = (nr_samples() - run.rank + run.nr_ranks - 1) / run.nr_ranks;
	FILE *list = opt.prefetch ? list_files(epoch, turns) : NULL;
	double stalled = 0;
	pid_t prefetch;

	phase_start();
	prefetch = list ? app_start_command(opt.prefetch, fileno(list)) : 0;
	for (int64_t first = 0; first < turns; first += opt.batch) {
		int64_t count = turns - first < opt.batch ? turns - first : opt.batch;
		double started = run_now(), loaded;

		for (int64_t i = 0; i < count; i++)
			read_sample(sample_at(epoch, first + i), buffer + i * opt.sample_bytes);
		loaded = run_now();
		stalled += loaded - started;
		for (int64_t i = 0; i < count; i++) /* as a part of the compute time */
			check_sample(sample_at(epoch, first + i), buffer + i * opt.sample_bytes);
		app_compute_until(loaded + opt.compute_seconds);
	}
	for (size_t i = 0; i < COUNT_OF(slots); i++)
		close_slot(&slots[i]);
	*seconds = phase_end(epoch == 0 ? "first epoch" : "later epochs", turns * opt.sample_bytes, turns);
	if (list) {
		app_await_command(prefetch, opt.prefetch, "in epoch", epoch + 1);
		fclose(list);
	}
	return stalled;
}

static void report_epoch(int64_t epoch, double stalled, double seconds)
{
	static char texts[MAX_REPORTED_EPOCHS][4][48];
	char(*text)[48];

	if (epoch >= MAX_REPORTED_EPOCHS)
		return;
	text = texts[epoch];
	snprintf(text[0], sizeof(*text), "epoch_%d_stalled_seconds", (int)epoch + 1);
	snprintf(text[1], sizeof(*text), "Seconds stalled in epoch %d", (int)epoch + 1);
	results_metric(text[0], text[1], stalled);
	snprintf(text[2], sizeof(*text), "epoch_%d_stalled_share", (int)epoch + 1);
	snprintf(text[3], sizeof(*text), "Share of epoch %d stalled", (int)epoch + 1);
	results_metric(text[2], text[3], stalled / seconds);
}

static void repeat(void)
{
	double stalled = 0, seconds = 0;

	if (!run.read_only)
		write_data_set();
	if (run.write_only)
		return;
	results_note_read(run.rank); /* a shuffle leaves some samples with their writer */
	for (int64_t epoch = 0; epoch < opt.epochs; epoch++) {
		double epoch_seconds, epoch_stalled = run_max_seconds(run_epoch(epoch, &epoch_seconds));

		report_epoch(epoch, epoch_stalled, epoch_seconds);
		stalled += epoch_stalled;
		seconds += epoch_seconds;
	}
	results_metric("stalled_seconds", "Seconds stalled on reads", stalled);
	results_metric("stalled_share", "Share of the epochs stalled", stalled / seconds);
	results_metric("samples_per_second", "Samples a second", (double)nr_samples() * (double)opt.epochs / seconds);
}

const struct workload dl_workload = {
	.summary = "Deep learning: epochs of shuffled reads of many small files or a few large ones",
	.settings = settings,
	.presets = presets,
	.plan = plan,
	.repeat = repeat,
};
