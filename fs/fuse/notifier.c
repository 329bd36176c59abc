#include "fs/fuse/notifier.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/base/log.h"
#include "fs/base/thread.h"
#include "fs/cluster/launcher.h"
#include "fs/fuse/device.h"
#include "fs/fuse/outbox.h"
#include "fs/fuse/watchdog.h"
#include "fs/loop/loop.h"

#define SOCKET_FD STDIN_FILENO
#define DEVICE_FD STDOUT_FILENO
#define TIMER_FD 3
#define LIST_FD 4
#define TEND_MS 2
#define MAX_LOOKS 16
#define EXIT_NS NS_PER_S

struct answer {
	uint64_t id, len;
	int64_t err;
};

/* The kernel throws an answer away if the inode has changed since the question. */
static uint64_t look_at(const char *path)
{
	struct statx told, kept = { 0 };
	const int fd = open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);

	for (int tries = 0; fd >= 0 && tries < MAX_LOOKS; tries++)
		if (statx(fd, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_SIZE, &told) ||
		    statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_SIZE, &kept) ||
		    kept.stx_size == told.stx_size)
			break;
	if (fd >= 0)
		close(fd);
	return kept.stx_size;
}

static void invalidate(struct invalidation *what)
{
	if (what->kind == DROP_NAME)
		device_drop_name(what->ino, what->name);
	else if (what->kind == RAISE_SIZE)
		what->err = device_raise_size(what->ino, what->len);
	else if (what->kind == LOOK_AT)
		what->len = look_at(what->name);
	else
		device_drop_inode(what->ino, (int64_t)what->offset, (int64_t)what->len);
}

/* The process */

static atomic_int nr_working;

static void *work(void *arg)
{
	struct invalidation what;

	while (recv(SOCKET_FD, &what, sizeof(what), 0) == sizeof(what)) {
		what.name[sizeof(what.name) - 1] = '\0';
		invalidate(&what);
		send(SOCKET_FD, &(struct answer){ what.id, what.len, what.err }, sizeof(struct answer), MSG_NOSIGNAL);
	}
	nr_working--;
	return arg;
}

static void outlast_daemon(void)
{
	struct pollfd events[] = { { .fd = SOCKET_FD, .events = POLLRDHUP }, { .fd = TIMER_FD, .events = POLLIN } };
	uint64_t nr_alarms;

	while (nr_working && !events[0].revents)
		if (poll(events, ARRAY_SIZE(events), watchdog_tend() ? TEND_MS : -1) > 0 &&
		    read(TIMER_FD, &nr_alarms, sizeof(nr_alarms)) > 0)
			watchdog_drop(monotonic_ns());
}

int mount_notifier_main(void)
{
	socklen_t len = sizeof(int);
	sigset_t all;
	int type;

	if (getsockopt(SOCKET_FD, SOL_SOCKET, SO_TYPE, &type, &len) || type != SOCK_SEQPACKET) {
		fputs("stagefsd: " MOUNT_NOTIFIER_FLAG " is for the daemon's own use\n", stderr);
		return 2;
	}
	sigfillset(&all);
	sigprocmask(SIG_SETMASK, &all, NULL);
	prctl(PR_SET_NAME, "stagefs-notify");
	/* If it was stopped along with the daemon, it must not keep the dead one's mount waiting. */
	prctl(PR_SET_PDEATHSIG, SIGCONT);
	close_above(LIST_FD);
	device_adopt(DEVICE_FD);
	watchdog_adopt(LIST_FD);
	for (int i = 0; i < NOTIFIER_THREADS; i++)
		nr_working += !thread_start(work, NULL);
	outlast_daemon();
	watchdog_drop(NO_DEADLINE);
	while (watchdog_tend() || nr_working)
		device_refuse_request(TEND_MS);
	/* Its threads are just ending, and an exit handler that stops them all, as a leak checker's does, can hang. */
	_exit(0);
}

/* The daemon's side */

struct sent {
	struct list link;
	struct invalidation *what;
	bool done;
	struct waitq ended;
};

static struct {
	bool tried, running;
	pid_t pid;
	struct watch watch;
	struct list sent;
	uint64_t last_id;
} notifier;

static void hang_up(void)
{
	notifier.running = false;
	watch_stop(&notifier.watch);
	close(notifier.watch.fd);
	list_for_each(sent, &notifier.sent, struct sent, link)
		waitq_wake_all(&sent->ended);
}

static void on_answer(struct watch *watch, uint32_t events)
{
	struct answer answer;
	ssize_t len = recv(watch->fd, &answer, sizeof(answer), MSG_DONTWAIT);

	(void)events;
	if (len == sizeof(answer)) {
		list_for_each(sent, &notifier.sent, struct sent, link) {
			if (sent->what->id != answer.id)
				continue;
			sent->what->len = answer.len;
			sent->what->err = (int)answer.err;
			sent->done = true;
			waitq_wake_all(&sent->ended);
		}
	} else if (len >= 0 || errno != EAGAIN) {
		log_warning("the process that drops the kernel's caches has ended; the daemon takes over");
		hang_up();
	}
}

/* `fds[i]` becomes its descriptor i, by way of a number that is none of those. */
static int spawn_with(const int fds[LIST_FD + 1])
{
	char *argv[] = { "stagefsd", MOUNT_NOTIFIER_FLAG, NULL };
	posix_spawn_file_actions_t actions;
	int copies[LIST_FD + 1], err = 0;

	posix_spawn_file_actions_init(&actions);
	for (int i = 0; i <= LIST_FD; i++) {
		copies[i] = fds[i] < 0 || err ? -1 : fcntl(fds[i], F_DUPFD_CLOEXEC, LIST_FD + 1);
		if (fds[i] >= 0 && !err)
			err = copies[i] < 0 ? errno : posix_spawn_file_actions_adddup2(&actions, copies[i], i);
	}
	if (!err)
		err = posix_spawn(&notifier.pid, "/proc/self/exe", &actions, NULL, argv, environ);
	posix_spawn_file_actions_destroy(&actions);
	for (int i = 0; i <= LIST_FD; i++)
		close_once(&copies[i]);
	return -err;
}

static int spawn(int socket_fd)
{
	struct watchdog_fds watchdog;
	int err = watchdog_start(&watchdog), device_fd = err ? err : device_clone();

	if (device_fd < 0)
		return device_fd;
	err = spawn_with((int[]){ [SOCKET_FD] = socket_fd,
				  [DEVICE_FD] = device_fd,
				  [STDERR_FILENO] = -1,
				  [TIMER_FD] = watchdog.timer,
				  [LIST_FD] = watchdog.list });
	close(device_fd);
	return err;
}

static int start(void)
{
	int ends[2], err;

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
		return -errno;
	err = spawn(ends[1]);
	if (!err)
		err = watch_add(&notifier.watch, ends[0], EPOLLIN, on_answer);
	if (err)
		close(ends[0]);
	close(ends[1]);
	notifier.running = !err;
	return err;
}

void notifier_start(void)
{
	const int err = notifier.tried ? 0 : start();

	notifier.tried = true;
	if (err)
		log_warning("cannot start the process that drops the kernel's caches: %s", strerror(-err));
}

void notifier_send(struct invalidation *what)
{
	struct sent sent = { .what = what };

	notifier_start();
	what->id = ++notifier.last_id;
	outbox_flush();
	if (notifier.running && send(notifier.watch.fd, what, sizeof(*what), MSG_DONTWAIT | MSG_NOSIGNAL) > 0) {
		list_append(&notifier.sent, &sent.link);
		while (notifier.running && !sent.done)
			waitq_wait(&sent.ended, NO_DEADLINE);
		list_remove(&sent.link);
	}
	if (sent.done)
		return;
	blocking_begin(LEAVE_MOUNT);
	invalidate(what);
	blocking_end();
}

void notifier_stop(void)
{
	int64_t deadline_ns = awake_ns() + EXIT_NS;

	notifier.tried = true;
	if (notifier.running)
		hang_up();
	while (notifier.pid && !waitpid(notifier.pid, NULL, WNOHANG) && awake_ns() < deadline_ns)
		fiber_sleep(NS_PER_MS);
	notifier.pid = 0;
}
