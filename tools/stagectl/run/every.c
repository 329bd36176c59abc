/*
 * --every. A child of `run` starts the early passes of the --out pairs, one after another, each in a process of its
 * own. Nothing depends on them: it may be killed at any moment, and the next stage-out then stops the pass.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/base/table.h"
#include "fs/control/jobs.h"
#include "staging/common/path.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/run/run.h"

/* After a pass that has held files back, the next comes so much sooner. */
#define HASTE 5
/* One that fails may have copied much in vain, so the pause doubles, up to so many intervals. */
#define MOST_BACKOFF 8
/* However short the interval, passes leave the daemons some rest. */
#define LEAST_PAUSE_NS (50 * NS_PER_MS)
#define MOST_LINES 20
/* One that child_next_signal() takes, and that no scheduler sends. */
#define HURRY_SIGNAL SIGINT

static pid_t pacer;
static int64_t started_ns, shortest_ns = NEVER;
/* Of the round that runs */
static int64_t round_realtime_ns;
static bool hurried;

static int64_t pair_number(const struct run_pair *pair)
{
	uint64_t number = pair->manifest ? path_hash(pair->manifest) : 0;

	for (size_t i = 0; i < pair->paths.count; i++)
		number = table_hash(number, path_hash(pair->paths.words[i]));
	for (size_t i = 0; i < pair->options.count; i++)
		number = table_hash(number, path_hash(pair->options.words[i]));
	return (int64_t)(number >> 1 | 1);
}

void every_name_pair(const struct run_pair *pair)
{
	char *number = xasprintf("%" PRId64, pair_number(pair));

	setenv(RUN_PAIR_VARIABLE, number, 1);
	free(number);
}

/* The command may be in the middle of a line. A pipe can be read only once. */
static bool manifest_is_ready(const char *path)
{
	struct stat info;
	char last = 0;
	int fd;

	if (stat(path, &info) != 0 || !S_ISREG(info.st_mode) || !info.st_size)
		return false;
	if (timespec_to_ns(info.st_ctim) < started_ns)
		return true;
	fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	if (fd < 0)
		return false;
	last = pread(fd, &last, 1, info.st_size - 1) == 1 ? last : '\0';
	close(fd);
	return last == '\n';
}

/* Returns whether all patterns could be matched. */
static bool gather_paths(const struct run_pair *pair, struct word_list *paths, struct transfer_args *args)
{
	for (size_t i = 0; i < pair->paths.count; i++) {
		const size_t before = paths->count;

		if (i + 1 < pair->paths.count && !pattern_match(pair->paths.words[i], paths))
			return false;
		if (paths->count > before)
			args->given[OPT_INTO] = true;
		else
			word_add(paths, pair->paths.words[i]);
	}
	return true;
}

/* Returns an enum pass_result. */
static int run_pass(const void *arg)
{
	const struct run_pair *pair = arg;
	struct transfer_args args = pair->args;
	struct word_list paths = { 0 };
	json_t *spec = transfer_spec(&args);

	every_name_pair(pair);
	args.manifest = pair->manifest;
	args.given[OPT_MANIFEST] = pair->manifest;
	args.given[OPT_REMOVE] = args.given[OPT_DELETE] = false;
	if (pair->manifest ? !manifest_is_ready(pair->manifest) : !gather_paths(pair, &paths, &args))
		return PASS_DONE;
	json_object_set_new(spec, "early", json_true());
	json_object_set_new(spec, "hurried", json_boolean(hurried));
	json_object_set_new(spec, "every_ns", json_integer(pair->every_ns));
	json_object_set_new(spec, "round_ns", json_integer(round_realtime_ns));
	return (int)stage_out_early(&args, (int)paths.count, paths.words);
}

/* What troubles one pass mostly troubles all. */
static void tell_once(const char *line, void *unused)
{
	static uint64_t told[MOST_LINES];
	static size_t nr_told;
	const uint64_t hash = path_hash(line);

	(void)unused;
	for (size_t i = 0; i < nr_told; i++)
		if (told[i] == hash)
			return;
	if (nr_told == MOST_LINES)
		return;
	if (!nr_told)
		notice("from staging out while the command runs (--every); what fails is tried again, and at the end:");
	told[nr_told++] = hash;
	fputs(line, stderr);
	if (nr_told == MOST_LINES)
		notice("no more is said of that until the stage-out at the end");
}

static enum pass_result start_and_await(const struct run_pair *pair)
{
	const int status = child_hear(run_pass, pair, tell_once, NULL);

	return status < 0 ? PASS_FAILED : (enum pass_result)status;
}

struct schedule {
	int64_t due_ns;
	int backoff; /* intervals after the latest pass, if that has failed; else 0 */
};

static void schedule_next(struct schedule *schedule, int64_t from_ns, int64_t every_ns, enum pass_result last)
{
	schedule->backoff = last == PASS_FAILED ? MIN(MAX(2 * schedule->backoff, 1), MOST_BACKOFF) : 0;
	if (every_ns > (NEVER - from_ns) / MOST_BACKOFF)
		schedule->due_ns = NEVER;
	else
		schedule->due_ns =
			from_ns + (last == PASS_HELD_BACK ? every_ns / HASTE : every_ns * MAX(schedule->backoff, 1));
}

/* The pairs of one round take only what was closed before it began, so a marker in one does not overtake another. */
static _Noreturn void pace(const struct run_plan *plan)
{
	struct schedule *schedules = xcalloc(plan->nr_pairs, sizeof(*schedules));
	int64_t round_ns = awake_ns();

	for (size_t i = 0; i < plan->nr_pairs; i++)
		schedule_next(&schedules[i], round_ns, plan->pairs[i].every_ns, PASS_DONE);
	for (;;) {
		int64_t next_ns = NEVER;
		int signal;

		for (size_t i = 0; i < plan->nr_pairs; i++)
			next_ns = MIN(next_ns, schedules[i].due_ns);
		next_ns = MAX(next_ns, awake_ns() + LEAST_PAUSE_NS);
		while ((signal = child_next_signal(next_ns)) && signal != HURRY_SIGNAL)
			;
		hurried = signal;
		round_realtime_ns = realtime_ns();
		round_ns = awake_ns();
		for (size_t i = 0; i < plan->nr_pairs; i++) {
			const struct run_pair *pair = &plan->pairs[i];

			if (schedules[i].due_ns <= round_ns || (hurried && pair->every_ns != NEVER))
				schedule_next(&schedules[i], round_ns, pair->every_ns, start_and_await(pair));
		}
	}
}

void every_start(const struct run_plan *plan)
{
	for (size_t i = 0; i < plan->nr_pairs; i++)
		shortest_ns = MIN(shortest_ns, plan->pairs[i].every_ns);
	if (shortest_ns == NEVER)
		return;
	started_ns = realtime_ns();
	/* So that the child shares no connection. */
	jobs_refresh();
	pacer = child_fork_dependent();
	if (pacer < 0)
		warning("files will leave only at the end, since no process can be started for --every: %s",
			strerror(errno));
	if (pacer)
		return;
	prctl(PR_SET_NAME, "stagectl-every");
	/* The terminal, and standard input and output, are the command's. */
	setpgid(0, 0);
	signal(SIGTTOU, SIG_IGN);
	dup2(open("/dev/null", O_RDWR | O_CLOEXEC), STDIN_FILENO);
	dup2(STDIN_FILENO, STDOUT_FILENO);
	pace(plan);
}

void every_hurry(void)
{
	if (pacer > 0)
		kill(pacer, HURRY_SIGNAL);
}

void every_stop(void)
{
	if (pacer > 0 && kill(pacer, SIGKILL) == 0)
		waitpid(pacer, NULL, 0);
	pacer = 0;
}

void every_tell_of_asides(void)
{
	if (realtime_ns() - started_ns > shortest_ns)
		notice("files that were replaced at the target while the command ran may be kept beside their "
		       "successors, as .stagefs-*.kept; see 'ls -a'");
}
