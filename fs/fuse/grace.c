#include "fs/fuse/grace.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "fs/base/clock.h"
#include "fs/base/proc.h"
#include "fs/cluster/job.h"
#include "fs/loop/loop.h"

/* Far more than a switch to the thread and such a stretch take together. */
#define ENOUGH_NS (NS_PER_MS / 20)
#define LOOK_NS (NS_PER_MS / 5)
/* A running thread's time is counted at each tick. Waiting for that is cheaper than a look at all its descriptors. */
#define TICK_NS (5 * NS_PER_MS)

struct runnable {
	pid_t thread;
	int64_t ran_ns;
};

struct runnables {
	struct runnable *each;
	size_t count;
};

/* How long the thread has run, or -1 if it sleeps or has ended. */
static int64_t ran_ns_if_runnable(pid_t thread)
{
	return proc_state(thread) == 'R' ? proc_ran_ns(thread) : -1;
}

static void add_threads(struct runnables *runnables, pid_t process)
{
	pid_t *threads = proc_threads(process);

	for (const pid_t *thread = threads; *thread; thread++) {
		const int64_t ran_ns = ran_ns_if_runnable(*thread);

		if (ran_ns < 0)
			continue;
		runnables->each = xrealloc(runnables->each, (runnables->count + 1) * sizeof(*runnables->each));
		runnables->each[runnables->count++] = (struct runnable){ *thread, ran_ns };
	}
	free(threads);
}

static struct runnables find_runnables(void)
{
	struct runnables runnables = { 0 };
	pid_t *processes = proc_processes();

	for (const pid_t *process = processes; *process; process++)
		if (job.allow_other || proc_is_own(*process))
			add_threads(&runnables, *process);
	free(processes);
	return runnables;
}

static bool has_run(const struct runnable *before)
{
	const int64_t ran_ns = ran_ns_if_runnable(before->thread);

	return ran_ns < 0 || ran_ns - before->ran_ns >= ENOUGH_NS;
}

/* A file of that number on another file system costs only a needless wait. */
static bool may_have_open(pid_t thread, uint64_t ino)
{
	const struct dirent *entry;
	struct statx info;
	bool found;
	char path[32];
	DIR *fds;

	snprintf(path, sizeof(path), "/proc/%d/fd", (int)thread);
	blocking_begin(BLOCKING_LONG);
	fds = opendir(path);
	found = !fds;
	while (!found && (entry = readdir(fds)))
		found = !statx(dirfd(fds), entry->d_name, AT_STATX_DONT_SYNC, STATX_INO, &info) && info.stx_ino == ino;
	if (fds)
		closedir(fds);
	blocking_end();
	return found;
}

static bool await_run(const struct runnable *runnable, int64_t deadline_ns)
{
	while (!has_run(runnable)) {
		if (awake_ns() >= deadline_ns)
			return false;
		fiber_sleep(LOOK_NS);
	}
	return true;
}

bool grace_wait(uint64_t ino, int64_t deadline_ns)
{
	struct runnables runnables;
	bool in_time = true;
	int64_t ticked_ns;

	blocking_begin(BLOCKING_LONG);
	runnables = find_runnables();
	blocking_end();
	ticked_ns = awake_ns() + TICK_NS;
	for (size_t i = 0; i < runnables.count && in_time; i++) {
		const struct runnable *runnable = &runnables.each[i];

		in_time = await_run(runnable, ticked_ns) || !may_have_open(runnable->thread, ino) ||
			  await_run(runnable, deadline_ns);
	}
	free(runnables.each);
	return in_time;
}
