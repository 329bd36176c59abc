/*
 * The children of `stagectl run`, and its signals. Those stay blocked, so none is lost between two steps.
 *
 * A step is a stagectl of its own. It has its own process group, and the signals that ask us to stop stay blocked in
 * it: a scheduler sends them to every process of a job, and only `run` knows whether the step should heed them.
 */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/run/run.h"

#define FORK_PATIENCE_NS (15 * NS_PER_S)
#define FORK_RETRY_US 50000

static sigset_t taken, inherited;

void child_init(void)
{
	static const int signals[] = { SIGCHLD, SIGTERM, SIGINT, SIGUSR1, SIGUSR2 };
	struct sigaction hangup;
	sigset_t blocked;

	sigemptyset(&taken);
	for (size_t i = 0; i < ARRAY_SIZE(signals); i++)
		sigaddset(&taken, signals[i]);
	if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) /* nohup */
		sigaddset(&taken, SIGHUP);
	blocked = taken;
	/* A reader of our messages that has gone is no reason to lose the results. */
	sigaddset(&blocked, SIGPIPE);
	sigprocmask(SIG_BLOCK, &blocked, &inherited);
}

int child_next_signal(int64_t deadline_ns)
{
	for (;;) {
		const struct timespec left = ns_to_timespec(MIN(sleep_time_ns(deadline_ns), 3600 * NS_PER_S));
		const int found = sigtimedwait(&taken, NULL, &left);

		if (found > 0)
			return found;
		if (!time_left_ns(deadline_ns))
			return 0;
	}
}

pid_t child_fork_patiently(void)
{
	const int64_t deadline_ns = awake_ns() + FORK_PATIENCE_NS;
	pid_t pid;

	while ((pid = fork()) < 0 && errno == EAGAIN && time_left_ns(deadline_ns))
		usleep(FORK_RETRY_US);
	return pid;
}

pid_t child_fork_dependent(void)
{
	const pid_t parent = getpid(), pid = fork();

	if (pid == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent))
		_exit(EXIT_FAILED);
	return pid;
}

int child_hear(int (*work)(const void *arg), const void *arg, void (*take)(const char *line, void *state), void *state)
{
	char *line = NULL;
	int ends[2], status = 0;
	size_t room = 0;
	FILE *said;
	pid_t pid;

	if (pipe2(ends, O_CLOEXEC) != 0)
		return -1;
	pid = child_fork_dependent();
	if (pid == 0) {
		dup2(ends[1], STDERR_FILENO);
		_exit(work(arg));
	}
	close(ends[1]);
	said = fdopen(ends[0], "r");
	while (said && getline(&line, &room, said) > 0)
		take(line, state);
	free(line);
	if (said)
		fclose(said);
	else
		close(ends[0]);
	return pid > 0 && waitpid(pid, &status, 0) == pid && WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

void child_restore_signals(void)
{
	sigprocmask(SIG_SETMASK, &inherited, NULL);
}

/* SIGINT is how we stop a step. */
static void shield_step(void)
{
	sigset_t blocked = taken;

	setpgid(0, 0);
	sigdelset(&blocked, SIGCHLD);
	sigdelset(&blocked, SIGINT);
	sigaddset(&blocked, SIGPIPE);
	sigaddset(&blocked, SIGTTOU);
	signal(SIGINT, SIG_DFL);
	sigprocmask(SIG_SETMASK, &blocked, NULL);
}

pid_t child_start_step(const struct word_list *words, int output_fd, int error_fd)
{
	struct word_list line = { 0 };
	pid_t pid;

	word_add(&line, "stagectl");
	word_add_all(&line, words);
	pid = child_fork_patiently();
	if (pid == 0) {
		char *self = realpath("/proc/self/exe", NULL);

		shield_step();
		dup2(output_fd, STDOUT_FILENO);
		dup2(error_fd, STDERR_FILENO);
		dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
		/* The first gives the process its name; the second works after an upgrade has replaced the file. */
		if (self)
			execv(self, line.words);
		execv("/proc/self/exe", line.words);
		_exit(failure("cannot run 'stagectl %s': %s", words->words[0], strerror(errno)));
	}
	if (pid < 0)
		failure("cannot start 'stagectl %s': %s", words->words[0], strerror(errno));
	word_list_clear(&line);
	return pid;
}

bool child_reap(pid_t pid, int *status)
{
	int raw = 0;
	const pid_t found = pid > 0 ? waitpid(pid, &raw, WNOHANG) : -1;

	if (found < 0)
		*status = EXIT_FAILED;
	else if (found > 0)
		*status = WIFSIGNALED(raw) ? EXIT_SIGNAL_BASE + WTERMSIG(raw) : WEXITSTATUS(raw);
	return found != 0;
}
