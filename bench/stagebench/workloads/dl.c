/*
 * dl: training of a neural network. Ranks write a data set, then read it for some epochs, each in a new order.
 *
 * All ranks share one shuffle and take turns in it, so an epoch reads every sample exactly once. A rank reads a batch,
 * then computes; it is stalled while it waits for a batch. With --readers, threads read the next batches meanwhile, as
 * a data loader's workers do. It can also tell a command the order.
 */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/stagebench/core/workload.h"

#define FILES_PER_DIR 1000
#define MAX_OPEN_FILES 256
#define MAX_REPORTED_EPOCHS 10
#define MAX_READERS 64
#define BATCHES_AHEAD 2 /* of each reader, as in PyTorch */

static struct {
	int64_t files, per_file, sample_bytes, spread, batch, epochs, readers;
	double compute_seconds;
	bool sequential;
	const char *prefetch;
} opt = { .files = 2000, .per_file = 1, .sample_bytes = 110 << 10, .batch = 32, .epochs = 2 };

/* Files of many samples stay open through an epoch, each in the slot of its number. */
struct slot {
	bool open;
	int fd;
	int64_t number;
};

/* One epoch's reading by the rank itself, or by one of its threads. */
struct reader {
	int64_t epoch;
	struct slot slots[MAX_OPEN_FILES];

	/* Of a thread, which takes every opt.readers-th batch. */
	int64_t number;
	pthread_t thread;
	sem_t ready, room;
};

/* A rank's seconds in one epoch or several. */
struct epoch_times {
	double all, stalled;
	double steady, steady_stalled; /* from when an epoch's first batch is there */
};

static char *buffer;

static const struct setting settings[] = {
	OPT_COUNT("files", 0, &opt.files, 1, INT_MAX, "files in the data set, for all ranks together"),
	OPT_COUNT("samples-per-file", 0, &opt.per_file, 1, INT_MAX, "samples in a file"),
	OPT_SIZE("sample-size", 0, &opt.sample_bytes, 1, 1 << 30, "bytes in a sample"),
	OPT_SIZE("size-spread", 0, &opt.spread, 0, 1 << 30, "a file's samples are up to this much larger or smaller"),
	OPT_FLAG("sequential", 0, &opt.sequential, "shuffle only the files, and read each from start to end"),
	OPT_COUNT("readers", 0, &opt.readers, 0, MAX_READERS, "threads of a rank that read batches while it computes"),
	OPT_COUNT("batch", 0, &opt.batch, 1, 1 << 20, "samples in a rank's batch"),
	OPT_COUNT("epochs", 0, &opt.epochs, 1, 100000, "times to read the data set"),
	OPT_SECONDS("compute", 0, &opt.compute_seconds, "time spent computing on each batch"),
	OPT_FLAG("spin", 0, &app.spin, "keep the cores busy in that time, instead of sleeping"),
	OPT_WORD(SET_TEXT, "prefetch", 0, &opt.prefetch, "COMMAND",
		 "run beside each epoch on each rank, with that rank's files in order as its input"),
	{ 0 },
};

/*
 * The MLPerf shapes are those of its configuration files for an H100, but for resnet50's and cosmoflow's counts of
 * files. Sizes vary evenly, with the standard deviation that it gives.
 */
static const struct preset presets[] = {
	{ "small-files", "--files 2000 --samples-per-file 1 --sample-size 110k",
	  "a file for each sample, as with photographs" },
	{ "large-files", "--files 8 --samples-per-file 250 --sample-size 110k",
	  "the same samples packed into a few files" },
	{ "unet3d",
	  "--files 168 --sample-size 146600628 --size-spread 118371484 --batch 7 --readers 4 --compute 323ms --epochs "
	  "5",
	  "the shape of MLPerf Storage's unet3d; no official score" },
	{ "resnet50",
	  "--files 64 --samples-per-file 1251 --sample-size 114660 --sequential --batch 400 --readers 8 "
	  "--compute 224ms --epochs 5",
	  "the shape of MLPerf Storage's resnet50; no official score" },
	{ "cosmoflow",
	  "--files 4096 --sample-size 2828486 --size-spread 123514 --batch 1 --readers 4 --compute 3.5ms --epochs 5",
	  "the shape of MLPerf Storage's cosmoflow; no official score" },
	{ 0 },
};

static int64_t nr_samples(void)
{
	return opt.files * opt.per_file;
}

static int64_t largest_sample(void)
{
	return opt.sample_bytes + opt.spread;
}

/* Of each sample in file `number`. */
static int64_t sample_bytes(int64_t number)
{
	return largest_sample() - (int64_t)(pattern_mix((uint64_t)number + 1) % (uint64_t)(2 * opt.spread + 1));
}

static void plan(void)
{
	if (opt.spread >= opt.sample_bytes)
		run_refuse("--size-spread (%" PRId64 ") must be less than --sample-size", opt.spread);
	if (opt.sequential && opt.files < run.nr_ranks)
		run_refuse("with --sequential, %d ranks need a file each", run.nr_ranks);
	if (nr_samples() < run.nr_ranks)
		run_refuse("%d ranks need a sample each, and the data set has %" PRId64, run.nr_ranks, nr_samples());
	if ((double)nr_samples() * (double)largest_sample() > 0x1p62)
		run_refuse("the data set is larger than any file system");
	buffer = run_buffer((double)(opt.readers ? opt.readers : opt.batch) * (double)largest_sample());
}

static void name_data(struct bench_file *file, int64_t number)
{
	file_name(file, 0, "train/%06" PRId64 "/%010" PRId64 ".dat", number / FILES_PER_DIR, number);
}

static void write_data(const struct bench_file *file, int64_t bytes)
{
	int fd = io_open(file, O_WRONLY | O_CREAT);

	for (int64_t sample = 0; sample < opt.per_file; sample++) {
		file_fill(file, sample * bytes, buffer, bytes);
		io_write(file, fd, buffer, bytes);
	}
	io_close(file, fd, true);
}

static void write_data_set(void)
{
	int64_t count = 0, bytes = 0, dir = -1;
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
		write_data(&file, sample_bytes(number));
		bytes += opt.per_file * sample_bytes(number);
	}
	phase_end("data set write", bytes, count * opt.per_file);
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

static void close_slots(struct reader *reader)
{
	for (size_t i = 0; i < COUNT_OF(reader->slots); i++)
		close_slot(&reader->slots[i]);
}

static void read_sample(struct reader *reader, int64_t sample, char *data)
{
	int64_t number = sample / opt.per_file, bytes = sample_bytes(number);
	int64_t nr_slots = opt.sequential ? 1 : MAX_OPEN_FILES / (opt.readers ? opt.readers : 1);
	struct slot *slot = &reader->slots[number % nr_slots];
	struct bench_file file;

	name_data(&file, number);
	if (!slot->open || slot->number != number) {
		close_slot(slot);
		*slot = (struct slot){ true, io_open(&file, O_RDONLY), number };
	}
	io_pread(&file, slot->fd, sample % opt.per_file * bytes, data, bytes);
	if (opt.per_file == 1)
		close_slot(slot);
}

static void check_sample(int64_t sample, char *data)
{
	int64_t number = sample / opt.per_file, bytes = sample_bytes(number);
	struct bench_file file;

	name_data(&file, number);
	file_check(&file, sample % opt.per_file * bytes, data, bytes);
	data[0] = (char)~data[0]; /* a later read that fills in nothing must not pass */
}

/* The samples that the shuffle keeps together. */
static int64_t run_length(void)
{
	return opt.sequential ? opt.per_file : 1;
}

static int64_t nr_turns(void)
{
	return (nr_samples() / run_length() - run.rank + run.nr_ranks - 1) / run.nr_ranks * run_length();
}

/* The sample that this rank takes in its turn number `turn`. */
static int64_t sample_at(int64_t epoch, int64_t turn)
{
	uint64_t order = pattern_mix(pattern_key("epoch", (uint64_t)run.seed) + (uint64_t)epoch);
	int64_t length = run_length(), place = turn / length * run.nr_ranks + run.rank;

	return pattern_shuffle(order, place, nr_samples() / length) * length + turn % length;
}

static int64_t batch_end(int64_t first)
{
	return first + opt.batch < nr_turns() ? first + opt.batch : nr_turns();
}

static void await(sem_t *semaphore)
{
	while (sem_wait(semaphore) && errno == EINTR)
		continue;
}

/* A sample is checked and dropped at once, where a real loader would decode and shrink it. */
static void *read_ahead(void *argument)
{
	struct reader *reader = argument;
	char *data = buffer + reader->number * largest_sample();

	for (int64_t first = reader->number * opt.batch; first < nr_turns(); first += opt.readers * opt.batch) {
		await(&reader->room);
		for (int64_t turn = first, end = batch_end(first); turn < end; turn++) {
			int64_t sample = sample_at(reader->epoch, turn);

			read_sample(reader, sample, data);
			check_sample(sample, data);
		}
		sem_post(&reader->ready);
	}
	close_slots(reader);
	return NULL;
}

/* With no threads, the one reader is the rank's own. */
static struct reader *start_readers(int64_t epoch)
{
	struct reader *readers = run_alloc((size_t)opt.readers + 1, sizeof(*readers));

	readers->epoch = epoch;
	for (int64_t i = 0; i < opt.readers; i++) {
		readers[i].epoch = epoch;
		readers[i].number = i;
		sem_init(&readers[i].ready, 0, 0);
		sem_init(&readers[i].room, 0, BATCHES_AHEAD);
		errno = pthread_create(&readers[i].thread, NULL, read_ahead, &readers[i]);
		if (errno)
			run_fail_errno("start", "a thread for --readers");
	}
	return readers;
}

static void end_readers(struct reader *readers)
{
	for (int64_t i = 0; i < opt.readers; i++) {
		pthread_join(readers[i].thread, NULL);
		sem_destroy(&readers[i].ready);
		sem_destroy(&readers[i].room);
	}
	close_slots(readers);
	free(readers);
}

/* Gets the batch that begins with turn `first`, and returns the time at which it was there. */
static double load_batch(struct reader *readers, int64_t first)
{
	int64_t count = batch_end(first) - first;
	double loaded;

	if (opt.readers) {
		struct reader *reader = &readers[first / opt.batch % opt.readers];

		await(&reader->ready);
		sem_post(&reader->room);
		return run_now();
	}
	for (int64_t i = 0; i < count; i++)
		read_sample(readers, sample_at(readers->epoch, first + i), buffer + i * largest_sample());
	loaded = run_now();
	for (int64_t i = 0; i < count; i++) /* as a part of the compute time */
		check_sample(sample_at(readers->epoch, first + i), buffer + i * largest_sample());
	return loaded;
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

static int64_t epoch_bytes(int64_t epoch, int64_t turns)
{
	int64_t bytes = 0;

	for (int64_t turn = 0; turn < turns; turn++)
		bytes += sample_bytes(sample_at(epoch, turn) / opt.per_file);
	return bytes;
}

static struct epoch_times run_epoch(int64_t epoch)
{
	int64_t turns = nr_turns(), bytes = epoch_bytes(epoch, turns);
	FILE *list = opt.prefetch ? list_files(epoch, turns) : NULL;
	struct epoch_times times = { 0 };
	struct reader *readers;
	double first_loaded = 0;
	pid_t prefetch;

	phase_start();
	prefetch = list ? app_start_command(opt.prefetch, fileno(list)) : 0;
	readers = start_readers(epoch);
	for (int64_t first = 0; first < turns; first += opt.batch) {
		double started = run_now(), loaded = load_batch(readers, first);

		times.stalled += loaded - started;
		if (first)
			times.steady_stalled += loaded - started;
		else
			first_loaded = loaded;
		app_compute_until(loaded + opt.compute_seconds);
	}
	times.steady = run_now() - first_loaded;
	end_readers(readers);
	times.all = phase_end(epoch == 0 ? "first epoch" : "later epochs", bytes, turns);
	if (list) {
		app_await_command(prefetch, opt.prefetch, "in epoch", epoch + 1);
		fclose(list);
	}
	return times;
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
	struct epoch_times sum = { 0 };

	if (!run.read_only)
		write_data_set();
	if (run.write_only)
		return;
	results_note_read(run.rank); /* a shuffle leaves some samples with their writer */
	for (int64_t epoch = 0; epoch < opt.epochs; epoch++) {
		struct epoch_times times = run_epoch(epoch);
		double stalled = run_max_seconds(times.stalled);

		report_epoch(epoch, stalled, times.all);
		sum.all += times.all;
		sum.stalled += stalled;
		sum.steady += times.steady;
		sum.steady_stalled += times.steady_stalled;
	}
	results_metric("stalled_seconds", "Seconds stalled on reads", sum.stalled);
	results_metric("stalled_share", "Share of the epochs stalled", sum.stalled / sum.all);
	results_metric("samples_per_second", "Samples a second", (double)nr_samples() * (double)opt.epochs / sum.all);
	if (opt.compute_seconds > 0)
		results_metric("accelerator_utilisation", "Utilisation of the least used accelerator",
			       1 - run_max_seconds(sum.steady_stalled / sum.steady));
}

const struct workload dl_workload = {
	.summary = "Deep learning: epochs of shuffled reads of many small files or a few large ones",
	.settings = settings,
	.presets = presets,
	.plan = plan,
	.repeat = repeat,
};
