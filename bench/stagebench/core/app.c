/* The output loop of the applications. Rank 0 runs the user's commands while the others wait, as in a real code. */
#include "bench/stagebench/core/app.h"

#include <errno.h>
#include <inttypes.h>
#include <mpi.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/stagebench/core/results.h"

struct app app = { .outputs = 1 };

static double computed; /* seconds, in this repeat */

const struct setting app_settings[] = {
	OPT_COUNT("outputs", 0, &app.outputs, 1, 99999, "outputs to write"),
	OPT_SECONDS("compute", 0, &app.compute_seconds, "time spent computing before each output"),
	OPT_FLAG("spin", 0, &app.spin, "keep the cores busy in that time, instead of sleeping"),
	OPT_WORD(SET_TEXT, "after", 0, &app.after, "COMMAND",
		 "run on rank 0 after each output; see $STAGEBENCH_DIR, $STAGEBENCH_OUTPUT"),
	OPT_WORD(SET_TEXT, "finish", 0, &app.finish, "COMMAND", "run on rank 0 once, after the last output"),
	{ 0 },
};

void app_compute_until(double deadline)
{
	if (!app.spin)
		run_sleep_until(deadline);
	while (run_now() < deadline)
		continue;
}

void app_compute(void)
{
	app_compute_until(run_now() + app.compute_seconds);
	computed += app.compute_seconds;
}

/* Names reach the command in its environment, so that none is ever parsed by the shell. */
pid_t app_start_command(const char *command, int input_fd)
{
	char *argv[] = { "sh", "-c", (char *)command, NULL };
	posix_spawn_file_actions_t actions;
	int error;
	pid_t pid;

	if (setenv("STAGEBENCH_DIR", run.dir, 1) || posix_spawn_file_actions_init(&actions) ||
	    (input_fd != STDIN_FILENO && posix_spawn_file_actions_adddup2(&actions, input_fd, STDIN_FILENO)) ||
	    posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO)) /* stdout is for results */
		run_fail("out of memory");
	error = posix_spawn(&pid, "/bin/sh", &actions, NULL, argv, environ);
	posix_spawn_file_actions_destroy(&actions);
	if (error)
		run_fail("cannot start '%s': %s", command, strerror(error));
	return pid;
}

void app_await_command(pid_t pid, const char *command, const char *when, int64_t number)
{
	int status;

	while (waitpid(pid, &status, 0) < 0)
		if (errno != EINTR)
			run_fail_errno("wait for", command);
	if (status)
		run_fail("'%s' failed %s %" PRId64 ", with status %d", command, when, number,
			 WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
}

static void run_command(const char *command, int64_t output)
{
	char number[24];

	snprintf(number, sizeof(number), "%" PRId64, output);
	if (setenv("STAGEBENCH_OUTPUT", number, 1))
		run_fail("out of memory");
	app_await_command(app_start_command(command, STDIN_FILENO), command, "after output", output);
}

static double timed_command(const char *phase, const char *command, int64_t output)
{
	if (!command)
		return 0;
	phase_start();
	if (run.rank == 0)
		run_command(command, output);
	return phase_end_operations(phase, 0, run.rank == 0);
}

void app_write_outputs(double (*write_output)(int64_t number))
{
	double lost = 0;

	computed = 0;
	for (int64_t number = app.first_output; number < app.outputs; number++) {
		app_compute();
		lost += write_output(number);
		lost += timed_command("after command", app.after, number);
	}
	lost += timed_command("finish command", app.finish, app.outputs - 1);
	results_metric("output_seconds", "Seconds spent on output", lost);
	if (computed > 0)
		results_metric("io_share", "Share of the run lost to output", lost / (lost + computed));
}

void app_rank_grid(int64_t grid[3])
{
	int sides[3] = { 0, 0, 0 };

	if (!grid[0]) {
		MPI_Dims_create(run.nr_ranks, 3, sides);
		for (int i = 0; i < 3; i++)
			grid[i] = sides[i];
	}
	if (grid[0] * grid[1] * grid[2] != run.nr_ranks)
		run_refuse("--grid %" PRId64 ",%" PRId64 ",%" PRId64 " needs %" PRId64 " ranks, and the job has %d",
			   grid[0], grid[1], grid[2], grid[0] * grid[1] * grid[2], run.nr_ranks);
}
