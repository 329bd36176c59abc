/*
 * stagefsd's main thread: it takes stagectl's orders from the launcher's pipes, and then only waits for the end.
 *
 * The daemon stays in its launcher's foreground, since a scheduler kills whatever a finished task leaves behind. Until
 * "commit", losing stagectl undoes the start. After it, only `down` removes the store: a signal keeps it.
 */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/cluster/launcher.h"
#include "fs/control/lines.h"
#include "fs/control/record.h"
#include "fs/control/sealed.h"
#include "fs/control/startup.h"
#include "fs/control/tunnel.h"
#include "fs/fuse/mount.h"
#include "fs/fuse/notifier.h"
#include "fs/launch/spawner.h"
#include "fs/loop/loop.h"
#include "staging/common/channels.h"
#include "staging/rescue/rescue.h"
#include "tools/stagefsd/namespace.h"
#include "tools/stagefsd/node.h"
#include "tools/stagefsd/restore.h"
#include "tools/stagefsd/stand_in.h"

enum stage {
	STAGE_NEW,
	STAGE_PREPARED,
	STAGE_OPEN,
	STAGE_JOINED,
	STAGE_RUNNING,
	STAGE_FAILED, /* waits for "abort", which brings the list of what the whole job has made */
	STAGE_DONE,
};

static int order_leave(const json_t *order, json_t *answer, struct reason *why)
{
	(void)order, (void)answer, (void)why;
	return 0;
}

static const struct transition {
	const char *name;
	enum stage from, to;
	int (*run)(const json_t *order, json_t *answer, struct reason *why);
} steps[] = {
	{ "prepare", STAGE_NEW, STAGE_PREPARED, order_prepare },
	{ "open", STAGE_PREPARED, STAGE_OPEN, order_open },
	{ "join", STAGE_OPEN, STAGE_JOINED, order_join },
	{ "commit", STAGE_JOINED, STAGE_RUNNING, order_commit },
	{ "discover", STAGE_NEW, STAGE_NEW, order_discover },
	{ "ask", STAGE_NEW, STAGE_NEW, order_ask },
	{ "restore", STAGE_NEW, STAGE_NEW, order_restore },
	{ "restore-here", STAGE_NEW, STAGE_NEW, order_restore_here },
	{ "stand-in", STAGE_NEW, STAGE_PREPARED, order_stand_in },
	{ "leave", STAGE_NEW, STAGE_DONE, order_leave },
	{ "clear", STAGE_NEW, STAGE_DONE, order_clear },
};

static enum stage stage;
static int order_fd = -1, answer_fd = -1, signal_fd = -1, exit_fd = -1;

void node_exit(void)
{
	eventfd_write(exit_fd, 1);
}

static int stop_here(void *arg)
{
	struct reason why;

	node_stop_staging();
	node_unmount();
	if (node_close_store(*(const bool *)arg, &why) == 0)
		return 0;
	log_error("%s", why.text);
	return 1;
}

static _Noreturn void stop_and_exit(bool keep, int status)
{
	if (loop_call(stop_here, &keep))
		status = 1;
	if (node.wrote_record)
		record_remove(&node.tag);
	exit(status);
}

static _Noreturn void undo_start(void)
{
	restore_undo();
	node.leaves_others = node.restarted;
	stop_and_exit(node.resumed, 1);
}

static void run_order(const json_t *order)
{
	const char *name = json_get_word(order, "step");
	struct reason why = { "stagefsd did not understand stagectl" };
	json_t *answer, *made = json_object_get(order, "made");
	const struct transition *step = NULL;

	if (json_is_array(made))
		json_array_extend(node.made, made);
	if (strcmp(name, "abort") == 0)
		undo_start();
	if (strcmp(name, RESCUE_STEP) == 0 && stage == STAGE_NEW)
		exit(rescue_agent_main(order, order_fd, answer_fd));
	for (size_t i = 0; i < ARRAY_SIZE(steps); i++)
		if (strcmp(steps[i].name, name) == 0 && steps[i].from == stage)
			step = &steps[i];
	answer = json_object();
	stage = step && step->run(order, answer, &why) == 0 ? step->to : STAGE_FAILED;
	if (stage == STAGE_FAILED) {
		json_object_set_new(answer, "error", json_bytes(why.text));
		if (node.options.text[OPTION_LOG])
			log_error("%s", why.text);
	}
	answer_send(answer_fd, answer);
	if (step && step->to == STAGE_DONE)
		exit(stage == STAGE_FAILED);
}

static void take_orders(void)
{
	static struct lines lines;
	int err = lines_fill(&lines, order_fd);

	for (const char *line; (line = lines_take(&lines));) {
		json_t *order = line_decode(MARK_ORDER, line);

		if (order)
			run_order(order);
		json_decref(order);
	}
	if (!err || err == -EAGAIN)
		return;
	/* Its partner has ended, without which it can change nothing. */
	if (job.stands_in)
		_exit(0);
	if (stage != STAGE_RUNNING)
		undo_start();
	lines_free(&lines);
	close_once(&order_fd);
	close_once(&answer_fd);
}

static void take_signal(void)
{
	struct signalfd_siginfo info;

	if (read(signal_fd, &info, sizeof(info)) != sizeof(info))
		return;
	if (stage != STAGE_RUNNING)
		undo_start();
	/* At its time limit a batch job's every process gets SIGTERM, and the stage-out still has to run. */
	if (node.batch_id && info.ssi_signo == SIGTERM) {
		log_info("SIGTERM in a batch job: serving on until 'stagectl down'");
		return;
	}
	log_info("%s: stopping this node, and keeping its store", strsignal((int)info.ssi_signo));
	node.leaves_others = true;
	stop_and_exit(true, 0);
}

/* The pipes move out of the way, so that no child of ours can read the secret or hold the launcher up. */
static int leave_caller(void)
{
	struct rlimit files;
	int null_fd;

	order_fd = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3);
	answer_fd = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 3);
	null_fd = open("/dev/null", O_RDWR | O_CLOEXEC);
	if (order_fd < 0 || answer_fd < 0 || null_fd < 0 || dup2(null_fd, STDIN_FILENO) < 0 ||
	    dup2(null_fd, STDOUT_FILENO) < 0 || chdir("/") != 0)
		return -errno;
	close(null_fd);
	if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
		files.rlim_cur = files.rlim_max;
		setrlimit(RLIMIT_NOFILE, &files);
	}
	/* Others' bits stay the user's choice; without the owner's, the store could not be used. */
	umask(umask(0) & 077);
	return 0;
}

/* Schedulers send HUP, USR1 and USR2 to every process of a job. They stay blocked for ever. */
static int catch_signals(void)
{
	static const int faults[] = { SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGSYS, SIGTRAP };
	sigset_t set;

	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
	signal(SIGCHLD, SIG_DFL);
	sigfillset(&set);
	for (size_t i = 0; i < ARRAY_SIZE(faults); i++)
		sigdelset(&set, faults[i]);
	sigprocmask(SIG_SETMASK, &set, NULL);
	sigemptyset(&set);
	sigaddset(&set, SIGTERM);
	sigaddset(&set, SIGINT);
	signal_fd = signalfd(-1, &set, SFD_CLOEXEC);
	exit_fd = eventfd(0, EFD_CLOEXEC);
	return signal_fd < 0 || exit_fd < 0 ? -errno : 0;
}

static int node_main(void)
{
	int err = leave_caller();

	if (!err)
		err = catch_signals();
	if (!err)
		err = sodium_init() < 0 ? -ENOSYS : loop_start();
	if (err) {
		fprintf(stderr, "stagefsd: cannot start: %s%s\n", strerror(-err),
			err == -EAGAIN ? "; raise 'ulimit -u' and 'ulimit -v'" : "");
		return 1;
	}
	node.made = json_array();
	answer_send(answer_fd, greeting());
	for (;;) {
		struct pollfd fds[] = { { exit_fd, POLLIN, 0 }, { order_fd, POLLIN, 0 }, { signal_fd, POLLIN, 0 } };

		poll(fds, ARRAY_SIZE(fds), -1);
		if (fds[0].revents)
			return 0;
		if (fds[1].revents)
			take_orders();
		else if (fds[2].revents)
			take_signal();
	}
}

static const char help[] =
	"Usage: stagefsd --help | --version\n"
	"The StageFS daemon: one node's mount, and its part of the job's files.\n"
	"\n"
	"'stagectl up' starts it on every node and gives it its settings; 'stagectl down' stops it.\n"
	"SIGINT, and SIGTERM outside a batch job, stop this node alone and keep its store.\n"
	"\n"
	"Example:\n"
	"  stagectl up --mount /tmp/bb --log ./logs\n";

/* What follows the prefix, or NULL if the argument does not begin with it. */
static const char *value_of(const char *argument, const char *prefix)
{
	return strncmp(argument, prefix, strlen(prefix)) == 0 ? argument + strlen(prefix) : NULL;
}

static int launched_main(const char *argument)
{
	close_inherited();
	job_guard_secret();
	if (value_of(argument, ARGUMENT_MEET))
		argument = tunnel_accept(value_of(argument, ARGUMENT_MEET));
	else if (value_of(argument, ARGUMENT_SEALED))
		argument = sealed_accept(value_of(argument, ARGUMENT_SEALED));
	if (!argument || !*argument)
		return !argument;
	if (value_of(argument, ARGUMENT_RELAY))
		return relay_main(value_of(argument, ARGUMENT_RELAY));
	return strcmp(argument, ARGUMENT_HUB) == 0 ? hub_main() : node_main();
}

int main(int argc, char **argv)
{
	const char *argument = argc == 2 ? argv[1] : "";

	if (strcmp(argument, ARGUMENT_NODE) == 0 || strcmp(argument, ARGUMENT_HUB) == 0 ||
	    value_of(argument, ARGUMENT_MEET) || value_of(argument, ARGUMENT_SEALED))
		return launched_main(argument);
	if (strcmp(argument, MOUNT_NOTIFIER_FLAG) == 0)
		return mount_notifier_main();
	if (strcmp(argument, STAGING_WORKER_FLAG) == 0)
		return staging_worker_main();
	if (value_of(argument, ARGUMENT_RELAY))
		return relay_main(value_of(argument, ARGUMENT_RELAY));
	if (argc > 2 && strcmp(argv[1], ARGUMENT_PROBE) == 0)
		return probe_main(argc - 2, argv + 2);
	if (argc > 1 && strcmp(argv[1], NAMESPACE_HELPER_FLAG) == 0)
		return namespace_helper_main(argc - 2, argv + 2);
	if (strcmp(argument, "--version") == 0)
		return puts("stagefsd " STAGEFS_VERSION) < 0 || fflush(stdout) != 0;
	if (strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0)
		return fputs(help, stdout) < 0 || fflush(stdout) != 0;
	fputs("stagefsd: this program is started by 'stagectl up'; see 'stagefsd --help'\n", stderr);
	return 2;
}
