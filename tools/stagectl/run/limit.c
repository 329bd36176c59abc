/* When the batch job ends, and so when `stagectl run` must stop its command. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/control/lines.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/run/run.h"

#define QUERY_WAIT_NS (15 * NS_PER_S)
#define LEAST_KILL_WAIT_SECONDS 5 /* slurmd waits so long whatever is set */
/* Two answers about one end may differ by this much, since they are in whole seconds. */
#define SQUEUE_ERROR_NS (2 * NS_PER_S)
#define RESERVE_SHARE 20 /* one part in so many */
#define MOST_SECONDS (10LL * 365 * 86400)

/* Slurm prints [[DAYS-]H:]M:S. Anything else, such as UNLIMITED, gives -1. */
static int64_t read_duration(const char *text)
{
	int64_t days = 0, seconds = 0;

	while (text && *text >= '0' && *text <= '9') {
		char *end;
		const long long number = strtoll(text, &end, 10);

		if (number > MOST_SECONDS || seconds > MOST_SECONDS)
			break;
		if (*end == '-')
			days = number;
		else
			seconds = seconds * 60 + number;
		if (!*end)
			return MIN(days * 86400 + seconds, MOST_SECONDS);
		text = end + 1;
	}
	return -1;
}

static void become_query(char *const *argv, int output_fd)
{
	/* The user's own defaults could filter the job out. */
	for (size_t i = 0; environ[i];) {
		char *name = xasprintf("%.*s", (int)strcspn(environ[i], "="), environ[i]);

		if (strncmp(name, "SQUEUE_", strlen("SQUEUE_")) != 0 || !strchr(environ[i], '=') || unsetenv(name) != 0)
			i++;
		free(name);
	}
	dup2(output_fd, STDOUT_FILENO);
	dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDERR_FILENO);
	execvp(argv[0], argv);
	_exit(EXIT_FAILED);
}

/* Finds the line that begins with the word `key`, and reads the two words after that as durations. */
static bool read_answer(FILE *lines, const char *key, int64_t seconds[2])
{
	char line[256], *rest;

	while (fgets(line, sizeof(line), lines)) {
		const char *first = strtok_r(line, " \n", &rest);

		if (first && strcmp(first, key) == 0) {
			seconds[0] = read_duration(strtok_r(NULL, " =\n", &rest));
			seconds[1] = read_duration(strtok_r(NULL, " \n", &rest));
			return true;
		}
	}
	return false;
}

static bool query(char *const *argv, const char *key, int64_t seconds[2])
{
	bool answered = false;
	FILE *lines;
	int ends[2];
	pid_t pid;

	if (pipe2(ends, O_CLOEXEC) != 0)
		return false;
	pid = fork();
	if (pid == 0)
		become_query(argv, ends[1]);
	close(ends[1]);
	lines = fdopen(ends[0], "r");
	if (lines && wait_ready(ends[0], POLLIN, awake_ns() + QUERY_WAIT_NS) == 0)
		answered = read_answer(lines, key, seconds);
	if (lines)
		fclose(lines);
	if (pid > 0) {
		kill(pid, SIGKILL);
		waitpid(pid, NULL, 0);
	}
	return answered;
}

int64_t limit_kill_wait_ns(void)
{
	int64_t seconds[2];

	if (!getenv("SLURM_JOB_ID") || !query((char *[]){ "scontrol", "show", "config", NULL }, "KillWait", seconds) ||
	    seconds[0] < 0)
		return NEVER;
	return MAX(seconds[0], LEAST_KILL_WAIT_SECONDS) * NS_PER_S;
}

static int64_t number_from(const char *variable)
{
	const char *text = getenv(variable);

	return text ? MAX(strtoll(text, NULL, 10), 0) : 0;
}

/* The controller comes first: the variables, which Slurm has from 23.02, do not follow a limit that was changed. */
static bool ask_slurm(int64_t *limit_s, int64_t *left_s)
{
	const int64_t now = realtime_ns() / NS_PER_S, end = MIN(number_from("SLURM_JOB_END_TIME"), now + MOST_SECONDS);
	const int64_t start = number_from("SLURM_JOB_START_TIME");
	char *id = getenv("SLURM_JOB_ID");
	int64_t seconds[2];

	if (!id || !*id)
		return false;
	/* A job array's ID lists all its tasks. */
	if (query((char *[]){ "squeue", "--noheader", "--jobs", id, "--format", "%A %l %L", NULL }, id, seconds)) {
		*limit_s = seconds[0];
		*left_s = seconds[1];
		return *limit_s >= 0 && *left_s >= 0;
	}
	*left_s = MAX(end - now, 0);
	*limit_s = start && start < end ? end - start : *left_s;
	return end != 0;
}

static struct time_limit limit_of(const struct run_plan *plan, int64_t limit_ns, int64_t end_ns)
{
	const int64_t reserve_ns = plan->reserve_ns == NOT_GIVEN ? limit_ns / RESERVE_SHARE : plan->reserve_ns;

	return (struct time_limit){ end_ns, end_ns - reserve_ns };
}

/* Slurm alone knows whether a pause was its own, for which it moves the end. So its limit is kept in real time. */
struct time_limit limit_find(const struct run_plan *plan)
{
	int64_t limit_s, left_s;

	if (plan->time_limit_ns != NOT_GIVEN) {
		awake_keep_time();
		return limit_of(plan, plan->time_limit_ns, awake_ns() + plan->time_limit_ns);
	}
	if (!ask_slurm(&limit_s, &left_s))
		return (struct time_limit){ NEVER, NEVER };
	return limit_of(plan, limit_s * NS_PER_S, monotonic_ns() + left_s * NS_PER_S);
}

/* The job may have been suspended, or an administrator may have extended it. */
bool limit_is_near(const struct run_plan *plan, struct time_limit *limit)
{
	if (!time_left_ns(limit->stop_ns) && plan->time_limit_ns == NOT_GIVEN) {
		const struct time_limit now = limit_find(plan);

		if (now.stop_ns != NEVER && now.stop_ns > limit->stop_ns + SQUEUE_ERROR_NS)
			*limit = now;
	}
	return !time_left_ns(limit->stop_ns);
}

static bool survives_sigterm(pid_t pid)
{
	char *path = xasprintf("/proc/%d/status", (int)pid), line[256];
	FILE *status = fopen(path, "re");
	bool survives = !status;

	while (status && fgets(line, sizeof(line), status))
		if (strncmp(line, "SigCgt:", strlen("SigCgt:")) == 0 ||
		    strncmp(line, "SigIgn:", strlen("SigIgn:")) == 0)
			survives |= strtoull(line + strlen("SigCgt:"), NULL, 16) >> (SIGTERM - 1) & 1;
	if (status)
		fclose(status);
	free(path);
	return survives;
}

void limit_check_caller(void)
{
	if (getenv("SLURM_JOB_ID") && number_from("SLURM_TASK_PID") == getppid() && !survives_sigterm(getppid()))
		warning("scancel would end this script's shell, and Slurm may then kill the stage-out; write 'exec "
			"stagectl run', or put \"trap : TERM\" before it");
}
