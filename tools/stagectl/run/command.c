/* Starts the command of `stagectl run`, stops it when it must, and sees that none of it outlives its turn. */
#include <fcntl.h>
#include <signal.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/base/paths.h"
#include "fs/control/ranks.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/exec/enter.h"
#include "tools/stagectl/exec/srun.h"
#include "tools/stagectl/run/run.h"

#define SHORT_GRACE_NS (10 * NS_PER_S)
/* For launchers to end by themselves once their ranks have, and for the killed to go. */
#define SETTLE_NS (2 * NS_PER_S)
/* For launchers to pass SIGTERM on. With a node lost they would not end by themselves. */
#define PASS_ON_NS (NS_PER_S / 2)
#define FIRST_POLL_NS (10 * NS_PER_MS)
#define LAST_POLL_NS NS_PER_S
#define CAUSE_LOSS (-1)
/* A silent node is waited for during one part in so many of the time that is left, and at least so long. */
#define PATIENCE_SHARE 4
#define LEAST_PATIENCE_NS (2 * NS_PER_S)

static struct command_turn {
	const struct run_plan *plan;
	struct time_limit limit;
	int64_t kill_wait_ns;
	unsigned int restart;
	char mark[RANKS_MARK_LEN + 1];
	pid_t pid; /* 0 once it is reaped */
	bool outlives_loss;
	bool job_unreachable;
	bool interrupted; /* once already */
	struct outcome outcome;
} command;

static int enter(const char *directory)
{
	int fd = path_open(directory, O_PATH | O_DIRECTORY), err = fd < 0 ? fd : fchdir(fd) ? -errno : 0;

	if (fd >= 0)
		close(fd);
	return err;
}

static void become_command(int verdict_fd)
{
	const struct run_plan *plan = command.plan;
	int status = EXIT_RUN_FAILED, err;

	ranks_mark(command.mark);
	hosts_export(command.restart);
	srun_stand_in();
	if (command_enter(plan) != 0) {
		status = EXIT_RUN_FAILED;
	} else if ((err = plan->directory ? enter(plan->directory) : 0)) {
		failure("cannot enter --chdir %s on this host: %s", plan->directory, path_strerror(err));
	} else {
		char *here = plan->directory ? getcwd(NULL, 0) : NULL;

		if (here)
			setenv("PWD", here, 1);
		child_restore_signals();
		srun_exec(plan->command);
		status = errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
		failure("cannot run %s%s%s: %s", plan->command[0], here ? " in " : "", here ? here : "",
			strerror(errno));
	}
	_exit(write(verdict_fd, "", 1) == 1 ? status : EXIT_RUN_FAILED);
}

/* Returns whether it runs. If not, there may be a child to reap all the same. */
static bool start(void)
{
	uint8_t random[RANKS_MARK_LEN / 2];
	bool started;
	int ends[2];
	char byte;

	randombytes_buf(random, sizeof(random));
	sodium_bin2hex(command.mark, sizeof(command.mark), random, sizeof(random));
	if (command_find_mount(command.plan) != 0)
		return false;
	if (pipe2(ends, O_CLOEXEC) != 0)
		return !failure("cannot start the command: %s", strerror(errno));
	command.pid = child_fork_patiently();
	if (command.pid == 0)
		become_command(ends[1]);
	if (command.pid < 0)
		failure("cannot start the command: %s", strerror(errno));
	close(ends[1]);
	started = command.pid > 0 && read(ends[0], &byte, 1) == 0;
	close(ends[0]);
	command.pid = MAX(command.pid, 0);
	return started;
}

static bool has_ended(void)
{
	if (command.pid && child_reap(command.pid, &command.outcome.status))
		command.pid = 0;
	return !command.pid;
}

/* Every wait for the command goes through here. */
static int next_signal(int64_t deadline_ns)
{
	const int signal = child_next_signal(deadline_ns);

	if (signal == SIGCHLD)
		loss_heed();
	else if (signal)
		command.outcome.is_last = true;
	return signal;
}

/* On this host, and through the daemons on the others. */
static struct ranks_count signal_ranks(int signal, bool everyone)
{
	struct ranks_count count = ranks_signal(&(struct ranks_order){ command.mark, command.pid, signal, everyone });
	char *space = ranks_space();
	struct job_handle *handle = NULL;
	json_t *reply = NULL;
	struct reason why;
	int err = command.job_unreachable ? 0 : job_find(command.plan->mount, &handle, &why);

	/* The daemon that answered last time may have died since. */
	for (int tries = 0; !command.job_unreachable && tries < 2 && (tries ? err == -EHOSTDOWN : !err); tries++)
		err = job_request(handle, "ranks",
				  json_pack("{s:s, s:s, s:i, s:b}", "mark", command.mark, "space", space, "signal",
					    signal, "everyone", everyone),
				  &reply, &why);
	if (err) {
		warning("cannot reach the ranks on other hosts: %s", why.text);
		command.job_unreachable = true;
	}
	count.running += json_get_int(reply, "running");
	count.signalled += json_get_int(reply, "signalled");
	json_decref(reply);
	free(space);
	return count;
}

/* To give a node up fails the calls that wait for it, and it may only be busy. `cause` is as for full_grace_ns(). */
static int64_t patience_ns(int cause)
{
	int64_t left_ns = command.limit.end_ns == NEVER ? NEVER : time_left_ns(command.limit.end_ns);

	if (cause == SIGTERM && command.kill_wait_ns == NEVER)
		return HURRIED_NS;
	/* Slurm's SIGTERM may come at the very limit. */
	if (cause == SIGTERM)
		left_ns = command.kill_wait_ns;
	return MAX(left_ns / PATIENCE_SHARE, LEAST_PATIENCE_NS);
}

/* Files that are closed once a stop has "begun" count as partial, unless the command has then "ended_well". */
static void tell_of_stop(const char *news, int64_t patience_ns)
{
	struct job_handle *handle;
	json_t *reply = NULL;
	struct reason why;

	if (!command.job_unreachable && !job_find(command.plan->mount, &handle, &why))
		job_request(handle, "stopping",
			    json_pack("{s:b, s:I}", news, true, "patience_ns", (json_int_t)patience_ns), &reply, &why);
	json_decref(reply);
}

static bool is_warning(int signal)
{
	return signal == 0 || signal == SIGUSR1 || signal == SIGUSR2;
}

/* `cause` is a signal, 0 for the time limit, or CAUSE_LOSS. */
static int64_t full_grace_ns(int cause)
{
	const struct time_limit *limit = &command.limit;

	if (command.plan->grace_ns != NOT_GIVEN)
		return command.plan->grace_ns;
	if (!is_warning(cause) || limit->end_ns == NEVER)
		return SHORT_GRACE_NS;
	return MAX(MIN(limit->end_ns - limit->stop_ns, time_left_ns(limit->end_ns)) / 2, SHORT_GRACE_NS);
}

/* Slurm's SIGTERM leaves KillWait for everything. Ranks that have lost a node can do little with their share. */
static int64_t grace_ns(int cause)
{
	if (cause == SIGTERM && loss_count())
		return MIN(full_grace_ns(cause), command.kill_wait_ns / 3);
	if (cause == SIGTERM && command.plan->grace_ns == NOT_GIVEN)
		return MIN(full_grace_ns(cause), command.kill_wait_ns / 2);
	return full_grace_ns(cause);
}

/* Returns whether all of it has ended by the deadline, which a signal can bring forward. */
static bool await_all(int64_t deadline_ns)
{
	for (int64_t poll_ns = FIRST_POLL_NS;;) {
		int64_t until_ns = deadline_ns;
		int signal;

		if (has_ended()) {
			if (signal_ranks(0, false).running == 0)
				return true;
			until_ns = MIN(deadline_ns, awake_ns() + poll_ns);
			poll_ns = MIN(poll_ns * 3 / 2, LAST_POLL_NS);
		}
		if (awake_ns() >= deadline_ns)
			return false;
		signal = next_signal(until_ns);
		if (signal == SIGINT && command.interrupted)
			return false;
		command.interrupted |= signal == SIGINT;
		if (signal != SIGCHLD && !is_warning(signal))
			deadline_ns = MIN(deadline_ns, awake_ns() + grace_ns(signal));
	}
}

/* A resumed job has as many as its stores say, whatever the options. */
static bool has_second_copies(void)
{
	struct job_handle *handle;
	json_t *reply = NULL;
	struct reason why;
	bool has;

	if (!job_find(command.plan->mount, &handle, &why))
		job_request(handle, "hello", NULL, &reply, &why);
	has = json_get_int(reply, "copies") > 1;
	json_decref(reply);
	return has;
}

/* A pass that misses a node leaves needless versions at the target of a job that goes on from its second copies. */
static void save_after_loss(void)
{
	if (!command.outlives_loss)
		every_hurry();
}

static void end_ranks(int cause)
{
	const int signal = command.plan->signal;
	int64_t began_ns = awake_ns(), deadline_ns;

	command.outcome.stopped = true;
	command.interrupted = cause == SIGINT;
	tell_of_stop("begun", patience_ns(cause));
	loss_look_now(patience_ns(cause));
	/* Only after SIGTERM is there no time to make up for that wait. */
	if (cause != SIGTERM)
		began_ns = awake_ns();
	if (cause == SIGTERM)
		every_hurry();
	else if (cause == CAUSE_LOSS)
		save_after_loss();
	deadline_ns = began_ns + grace_ns(cause);
	if (cause == CAUSE_LOSS && command.limit.end_ns != NEVER)
		deadline_ns = MIN(deadline_ns, began_ns + time_left_ns(command.limit.end_ns) / 2);
	/* A launcher may be about to start its ranks, or to end. If they still cannot be found, it is the only way. */
	if (!signal_ranks(signal, false).signalled && !await_all(MIN(deadline_ns, awake_ns() + SETTLE_NS)) &&
	    !signal_ranks(signal, false).signalled)
		signal_ranks(signal, true);
	if (await_all(deadline_ns))
		return;
	notice("the command has not ended within its grace time; killing it");
	signal_ranks(SIGKILL, false);
	/* Only its launcher can end a rank on a host that has lost its daemon. */
	if (loss_count())
		signal_ranks(SIGTERM, true);
	if (await_all(awake_ns() + (loss_count() ? PASS_ON_NS : SETTLE_NS)))
		return;
	signal_ranks(SIGKILL, true);
	if (await_all(awake_ns() + SETTLE_NS))
		return;
	warning("some of the command's processes cannot be killed; staging out all the same");
	if (command.pid)
		command.outcome.status = EXIT_SIGNAL_BASE + SIGKILL;
}

/* A node may come back during the grace, and then needs no spare. */
static void stop(int cause)
{
	end_ranks(cause);
	if (loss_count())
		loss_look_now(patience_ns(cause));
}

/* Returns when the command is to be stopped for the nodes that are lost now. `until_ns` is the last answer. */
static int64_t follow_loss(int64_t until_ns)
{
	if (!loss_count())
		return NEVER;
	if (until_ns != NEVER)
		return until_ns;
	save_after_loss();
	notice("the command is stopped in %.3g s, unless it ends or all nodes are back",
	       (double)grace_ns(CAUSE_LOSS) / NS_PER_S);
	return awake_ns() + grace_ns(CAUSE_LOSS);
}

/* Returns whether the command has ended by itself. */
static bool watch(void)
{
	for (int64_t until_ns = NEVER; !has_ended(); until_ns = follow_loss(until_ns)) {
		const int64_t stop_ns = command.limit.stop_ns;
		const int signal = next_signal(
			until_ns == NEVER ? stop_ns : awake_ns() + MIN(time_left_ns(until_ns), time_left_ns(stop_ns)));

		if (signal == SIGCHLD)
			continue;
		if (signal || limit_is_near(command.plan, &command.limit)) {
			notice("%s: stopping the command, and then staging out",
			       signal ? strsignal(signal) : "the time limit is near");
			command.outcome.is_last = true;
			stop(signal);
			command.outcome.cut_short = loss_count() && command.outcome.status;
			return false;
		}
		if (!time_left_ns(until_ns)) {
			notice("stopping the command, which has lost a node");
			command.outcome.cut_short = true;
			stop(CAUSE_LOSS);
			return false;
		}
	}
	return true;
}

/* A launcher may learn of a loss before the daemons do, and Slurm's SIGTERM may be on its way. */
static void clear_up(void)
{
	const bool had_lost = loss_count();

	loss_begin_last_look();
	while (loss_is_looking()) {
		const int signal = next_signal(command.limit.stop_ns);

		if (signal == SIGTERM || !signal)
			loss_look_now(patience_ns(signal));
	}
	command.outcome.cut_short = (had_lost || loss_count()) && command.outcome.status;
	if (await_all(awake_ns() + SETTLE_NS))
		return;
	warning("the command has left processes running; stopping them before the stage-out");
	stop(SIGTERM);
}

/* Ranks on a node that had no daemon, or was stopped, have missed our signals. Returns whether the run may go on. */
static bool end_last_turn(void)
{
	command.job_unreachable = false;
	if (signal_ranks(SIGKILL, true).running && !await_all(awake_ns() + SETTLE_NS))
		warning("some processes of the command's last turn cannot be killed; starting it again all the same");
	return !command.outcome.is_last;
}

struct outcome command_run(const struct run_plan *plan, struct time_limit limit, unsigned int restart)
{
	const int64_t kill_wait_ns = restart ? command.kill_wait_ns : limit_kill_wait_ns();

	if (restart && !end_last_turn())
		return (struct outcome){ .started = false };
	command =
		(struct command_turn){ .plan = plan, .limit = limit, .kill_wait_ns = kill_wait_ns, .restart = restart };
	command.outcome.status = EXIT_RUN_FAILED;
	if (restart)
		tell_of_stop("again", NEVER);
	command.outlives_loss = plan->nr_restarts && has_second_copies();
	command.outcome.started = sodium_init() >= 0 && start();
	if (command.outcome.started) {
		loss_watch(plan->mount);
		if (watch())
			clear_up();
	}
	if (command.outcome.stopped && !command.outcome.status && !command.outcome.cut_short)
		tell_of_stop("ended_well", NEVER);
	while (!command.outcome.started && !has_ended())
		child_next_signal(NEVER);
	return command.outcome;
}
