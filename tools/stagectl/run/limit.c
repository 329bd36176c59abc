/* When the batch job ends, and so when `stagectl run` must stop its command. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/cluster/batch.h"
#include "fs/cluster/launcher.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/run/run.h"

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

/* Finds the line that begins with the word `key`, and reads the two words after that as durations. */
static bool query(char *const *argv, const char *key, int64_t seconds[2])
{
	struct reason why;
	/* The user's own defaults could filter the job out. */
	char *lines = command_output((const char *const *)argv, "SQUEUE_*", &why), *rest;
	bool answered = false;

	for (char *next = lines; next && !answered;) {
		const char *first = strtok_r(strsep(&next, "\n"), " ", &rest);

		answered = first && strcmp(first, key) == 0;
		if (answered) {
			seconds[0] = read_duration(strtok_r(NULL, " =", &rest));
			seconds[1] = read_duration(strtok_r(NULL, " ", &rest));
		}
	}
	free(lines);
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

/* Flux tells only what is left, so its first answer stands for the limit. With no limit, that is 2^32 - 1 s. */
static bool ask_flux(int64_t *limit_s, int64_t *left_s)
{
	static const char *const words[] = { "flux", "job", "timeleft", NULL };
	static int64_t most_s;
	struct reason why;
	char *text = batch_is_flux() ? command_output(words, NULL, &why) : NULL;

	*left_s = text ? read_duration(strtok(text, "\n")) : -1;
	*limit_s = most_s = MAX(most_s, *left_s);
	free(text);
	return *left_s >= 0;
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
	if (!ask_slurm(&limit_s, &left_s) && !ask_flux(&limit_s, &left_s))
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
