/* Times phases. A rank measures from the common barrier on its own clock, so hosts' clocks need not agree. */
#include "bench/stagebench/core/results.h"

#include <assert.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct results results;

static double started, discount;

void results_forget(void)
{
	for (int i = 0; i < results.nr_phases; i++)
		free(results.phases[i].samples);
	for (int i = 0; i < results.nr_metrics; i++)
		free(results.metrics[i].samples);
	memset(&results, 0, sizeof(results));
}

void phase_start(void)
{
	run_barrier();
	MPI_Barrier(MPI_COMM_WORLD); /* ranks wake from the first at different times */
	discount = 0;
	started = run_now();
}

void phase_discount(double seconds)
{
	discount += seconds;
}

static struct phase *find_phase(const char *name)
{
	struct phase *phase = results.phases;

	for (; phase < results.phases + results.nr_phases; phase++)
		if (strcmp(phase->name, name) == 0)
			return phase;
	assert(results.nr_phases < MAX_RESULTS);
	results.nr_phases++;
	snprintf(phase->name, sizeof(phase->name), "%s", name);
	phase->samples = run_alloc((size_t)run.repeats, sizeof(struct sample));
	return phase;
}

double phase_end(const char *name, int64_t bytes, int64_t operations)
{
	double wall = run_now() - started, times[2] = { wall - discount, wall }, slowest[2];
	struct sample *sample = &find_phase(name)->samples[run.repeat];
	int64_t amounts[2] = { bytes, operations }, totals[2];

	run_barrier();
	MPI_Allreduce(times, slowest, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
	MPI_Allreduce(amounts, totals, 2, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
	sample->seconds += slowest[0];
	sample->wall_seconds += slowest[1];
	sample->bytes += totals[0];
	sample->operations += totals[1];
	return slowest[0];
}

double phase_end_operations(const char *name, int64_t bytes, int64_t operations)
{
	double seconds = phase_end(name, bytes, operations);

	find_phase(name)->by_operations = true;
	return seconds;
}

void results_metric(const char *name, const char *label, double value)
{
	int i = 0;

	while (i < results.nr_metrics && strcmp(results.metrics[i].name, name) != 0)
		i++;
	if (i == results.nr_metrics) {
		assert(i < MAX_RESULTS);
		results.metrics[i] = (struct metric){ name, label, run_alloc((size_t)run.repeats, sizeof(double)) };
		results.nr_metrics++;
	}
	results.metrics[i].samples[run.repeat] = value;
}

void results_note_cache(enum read_cache cache)
{
	if (cache > results.cache)
		results.cache = cache;
}

void results_note_read(int writer)
{
	if (run.read_only)
		results_note_cache(CACHE_EARLIER_RUN);
	else
		results_note_cache(run_same_node(run.rank, writer) ? CACHE_SAME_NODE : CACHE_OTHER_NODE);
}
