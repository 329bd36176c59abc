/* A grace period outlasts a process that is ready to run, and is kept from it. */
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/base/proc.h"
#include "fs/fuse/grace.h"
#include "fs/loop/loop.h"
#include "tests/unit/peers.h"

#define NR_SPINNERS 8

static pid_t spinners[NR_SPINNERS];
static atomic_ulong *counts;
static struct stat file;

/* They share one core, so most of them are waiting for it at any moment. */
static void start_spinners(void)
{
	const int fd = memfd_create("counts", 0), core = sched_getcpu();
	cpu_set_t cores;

	assert_false(fd < 0 || core < 0 || ftruncate(fd, NR_SPINNERS * sizeof(*counts)) || fstat(fd, &file));
	counts = mmap(NULL, NR_SPINNERS * sizeof(*counts), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	CPU_ZERO(&cores);
	CPU_SET((size_t)core, &cores);
	for (int i = 0; i < NR_SPINNERS; i++) {
		spinners[i] = fork();
		assert_true(spinners[i] >= 0);
		if (spinners[i])
			continue;
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		sched_setaffinity(0, sizeof(cores), &cores);
		for (;;)
			counts[i]++;
	}
}

struct usage {
	int64_t ran_ns;
	unsigned long nr_sleeps;
};

/* A virtual machine counts time as a thread's in which its host ran another, so a spinner's count proves nothing. */
static struct usage usage_of(pid_t spinner)
{
	static const char label[] = "\nvoluntary_ctxt_switches:";
	static char status[16 * KIB];
	struct timespec ran = { 0 };
	clockid_t clock;

	assert_false(clock_getcpuclockid(spinner, &clock) || clock_gettime(clock, &ran));
	assert_true(proc_read(spinner, "status", status, sizeof(status)));
	return (struct usage){ timespec_to_ns(ran), strtoul(strstr(status, label) + strlen(label), NULL, 10) };
}

static void every_runnable_user_of_the_file_has_run(void)
{
	struct usage before[NR_SPINNERS];

	for (int round = 0; round < 5; round++) {
		for (int i = 0; i < NR_SPINNERS; i++) {
			while (!counts[i] || proc_state(spinners[i]) != 'R')
				fiber_sleep(NS_PER_MS);
			before[i] = usage_of(spinners[i]);
		}
		assert_true(grace_wait(file.st_ino, NO_DEADLINE));
		for (int i = 0; i < NR_SPINNERS; i++) {
			const struct usage after = usage_of(spinners[i]);

			assert_true(after.ran_ns > before[i].ran_ns || after.nr_sleeps > before[i].nr_sleeps);
		}
	}
}

static void a_stopped_user_is_not_waited_for(void)
{
	for (int i = 0; i < NR_SPINNERS; i++)
		assert_false(kill(spinners[i], SIGSTOP) || waitpid(spinners[i], NULL, WUNTRACED) < 0);
	assert_true(grace_wait(file.st_ino, NO_DEADLINE));
}

static int serve_nothing(void *unused)
{
	(void)unused;
	return 0;
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		fiber_test(every_runnable_user_of_the_file_has_run),
		fiber_test(a_stopped_user_is_not_waited_for),
	};
	int nr_failed;

	start_spinners();
	peers_begin(NS_PER_S, serve_nothing);
	nr_failed = cmocka_run_group_tests(tests, NULL, NULL);
	for (int i = 0; i < NR_SPINNERS; i++)
		if (!kill(spinners[i], SIGKILL))
			waitpid(spinners[i], NULL, 0);
	return nr_failed;
}
