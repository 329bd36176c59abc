/* What the applications have in common: they compute, write an output, perhaps run a command, and start over. */
#ifndef BENCH_APP_H
#define BENCH_APP_H

#include <sys/types.h>

#include "bench/stagebench/core/options.h"

struct app {
	int64_t outputs;
	int64_t first_output; /* an earlier run has written those before it */
	double compute_seconds;
	bool spin;
	const char *after, *finish;
};

extern struct app app;
extern const struct setting app_settings[];

/* Sleeps, or with --spin keeps a core busy, until run_now() reaches the deadline. */
void app_compute_until(double deadline);
/* One stretch of --compute, which counts towards the run's time. app_write_outputs() has one before each output. */
void app_compute(void);
/*
 * Collective: runs all outputs, and reports the share of the time that went on them. `write_output` returns the time
 * of its phases; making the data is no part of that, since the real program already holds it.
 */
void app_write_outputs(double (*write_output)(int64_t number));
/* Starts a shell command that reads `input_fd`. */
pid_t app_start_command(const char *command, int input_fd);
/* Ends the run if it fails, saying `when` it did ("after output") and the number of that. */
void app_await_command(pid_t pid, const char *command, const char *when, int64_t number);
/* Collective: settles how `nr_ranks` make a grid. A grid of zeros is filled in, and a wrong one is refused. */
void app_rank_grid(int64_t grid[3]);

#endif
