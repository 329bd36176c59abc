/* Starts the worker process when staging needs it, lends out its channels, and ends it when the node is idle. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "fs/base/clock.h"
#include "fs/base/log.h"
#include "fs/base/memory.h"
#include "fs/loop/shortage.h"
#include "fs/net/gate.h"
#include "staging/common/channels.h"
#include "staging/copy/dispatch.h"

#define IDLE_NS (500 * NS_PER_MS)
#define LOOK_NS (500 * NS_PER_MS)
/* How long a stopped transfer waits for a request that does not come back. */
#define HUNG_NS (10 * NS_PER_S)
#define START_NS (5 * NS_PER_S)
#define RETRY_NS (100 * NS_PER_MS)

struct worker_channel {
	struct worker *worker;
	int fd;
	bool lent;
	bool unanswered; /* the worker still has it */
};

struct worker {
	pid_t pid;
	size_t refs; /* channels that are lent, and one while it is current */
	struct channel_memory *memory;
	struct worker_channel channels[NR_CHANNELS];
};

static struct worker *current;
static struct waitq channel_freed[2]; /* own, remote */
static struct timer idle_timer;
static bool stopped;
static size_t nr_holds;
static int64_t failing_since_ns; /* to start a worker, or 0 */

static void worker_put(struct worker *worker)
{
	if (--worker->refs)
		return;
	for (size_t i = 0; i < NR_CHANNELS; i++)
		if (worker->channels[i].fd >= 0)
			close(worker->channels[i].fd);
	if (worker->memory)
		munmap(worker->memory, CHANNELS_BYTES);
	free(worker);
}

/* A process that hangs in a file system may take any time to die. */
static void reap(void *arg)
{
	struct worker *worker = arg;

	for (int64_t pause_ns = NS_PER_MS; !waitpid(worker->pid, NULL, WNOHANG);
	     pause_ns = MIN(2 * pause_ns, 60 * NS_PER_S))
		fiber_sleep(pause_ns);
	worker_put(worker);
#ifdef __GLIBC__
	malloc_trim(0);
#endif
}

static void retire(struct worker *worker)
{
	if (!worker || worker != current)
		return;
	current = NULL;
	kill(worker->pid, SIGKILL);
	for (size_t i = 0; i < NR_CHANNELS; i++)
		shutdown(worker->channels[i].fd, SHUT_RDWR);
	waitq_wake_all(&channel_freed[0]);
	waitq_wake_all(&channel_freed[1]);
	fiber_spawn(reap, worker);
}

/* Moves a descriptor above the one that it is to be in the worker, so that handing them over in order overwrites none.
 */
static int lifted(int fd, int above)
{
	int high, err;

	if (fd > above)
		return fd;
	high = fcntl(fd, F_DUPFD_CLOEXEC, above + 1);
	err = errno;
	close(fd);
	return high < 0 ? -err : high;
}

/* The descriptors that the worker gets, from FIRST_CHANNEL_FD on. */
struct handover {
	int fds[NR_CHANNELS + MAX_MEMORY_FILES];
	int count;
};

/* Takes over `fd`, or errno if that is negative. */
static int hand_over(struct handover *theirs, int fd)
{
	fd = fd < 0 ? -errno : lifted(fd, FIRST_CHANNEL_FD + theirs->count);
	if (fd >= 0)
		theirs->fds[theirs->count++] = fd;
	return MIN(fd, 0);
}

static int map_memory(struct worker *worker, struct handover *theirs)
{
	struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };
	size_t channels_per_file;
	int err = 0;

	getrlimit(RLIMIT_FSIZE, &limit);
	channels_per_file = (size_t)MAX(MIN(limit.rlim_cur / sizeof(struct channel_memory), NR_CHANNELS), 1);
	for (size_t first = 0; !err && first < NR_CHANNELS; first += channels_per_file) {
		const size_t bytes = MIN(channels_per_file, NR_CHANNELS - first) * sizeof(struct channel_memory);

		err = hand_over(theirs, memfd_create("stagefs-lanes", MFD_CLOEXEC));
		if (!err && ftruncate(theirs->fds[theirs->count - 1], (off_t)bytes))
			err = -errno;
	}
	if (err)
		return err;
	worker->memory = channels_map(theirs->fds + NR_CHANNELS, (size_t)theirs->count - NR_CHANNELS);
	memory_has_grown();
	return worker->memory ? 0 : -ENOMEM;
}

static int connect_channel(struct worker_channel *channel, struct handover *theirs)
{
	int pair[2];

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair))
		return -errno;
	channel->fd = pair[0];
	return hand_over(theirs, pair[1]);
}

static int spawn(struct worker *worker)
{
	char *argv[] = { "stagefsd", STAGING_WORKER_FLAG, NULL };
	posix_spawn_file_actions_t actions;
	struct handover theirs = { 0 };
	int err = memory_has_room(CHANNELS_BYTES) ? 0 : -ENOMEM;

	for (size_t i = 0; !err && i < NR_CHANNELS; i++)
		err = connect_channel(&worker->channels[i], &theirs);
	if (!err)
		err = map_memory(worker, &theirs);
	posix_spawn_file_actions_init(&actions);
	for (int i = 0; !err && i < theirs.count; i++)
		err = -posix_spawn_file_actions_adddup2(&actions, theirs.fds[i], FIRST_CHANNEL_FD + i);
	if (!err)
		err = -posix_spawn(&worker->pid, "/proc/self/exe", &actions, NULL, argv, environ);
	posix_spawn_file_actions_destroy(&actions);
	while (theirs.count)
		close(theirs.fds[--theirs.count]);
	return err;
}

static int start_worker(void)
{
	struct worker *worker = xcalloc(1, sizeof(*worker));
	int err;

	worker->refs = 1;
	for (size_t i = 0; i < NR_CHANNELS; i++)
		worker->channels[i] = (struct worker_channel){ .worker = worker, .fd = -1 };
	err = spawn(worker);
	if (err) {
		worker_put(worker);
		return err;
	}
	current = worker;
	failing_since_ns = 0;
	return 0;
}

/* A worker that was killed while it had no request is replaced before one fails for it. */
static int ensure_worker(void)
{
	siginfo_t ended = { 0 };

	if (current && !waitid(P_PID, (id_t)current->pid, &ended, WEXITED | WNOHANG | WNOWAIT) && ended.si_pid)
		retire(current);
	return current ? 0 : start_worker();
}

/* What it lacks may soon be free: processes end, and spare buffers go back. Waits before it says so. */
static bool may_start_later(int err)
{
	if (!failing_since_ns)
		failing_since_ns = awake_ns();
	if (descriptors_reclaim(err))
		return true;
	if ((err != -EAGAIN && err != -ENOMEM && !descriptors_ran_out(err)) ||
	    awake_ns() > failing_since_ns + START_NS) {
		log_error("cannot start the staging worker: %s", strerror(-err));
		return false;
	}
	fiber_sleep(RETRY_NS);
	return true;
}

static bool gives_up(struct mover *mover, int64_t since_ns)
{
	if (mover && mover->stop && awake_ns() > MAX(since_ns, mover->stop_ns) + HUNG_NS)
		mover->hung = true;
	return mover && mover->hung;
}

int channel_get(struct mover *mover, bool remote, struct worker_channel **found)
{
	const size_t first = remote ? NR_OWN_CHANNELS : 0, end = remote ? NR_CHANNELS : NR_OWN_CHANNELS;
	const int64_t since_ns = awake_ns();

	while (!stopped && !gives_up(mover, since_ns)) {
		const int err = ensure_worker();

		if (err && may_start_later(err))
			continue;
		if (err)
			return -E_WORKER;
		/* The lowest first, so that few buffers are ever touched. */
		for (struct worker_channel *channel = &current->channels[first]; channel < &current->channels[end];
		     channel++) {
			if (!channel->lent) {
				channel->lent = true;
				current->refs++;
				*found = channel;
				return 0;
			}
		}
		waitq_wait(&channel_freed[remote], awake_ns() + LOOK_NS);
	}
	return -ECANCELED;
}

/* Returns 0, -ETIMEDOUT or -E_WORKER. */
static int await_answer(struct worker_channel *channel, int64_t deadline_ns)
{
	for (;;) {
		int err = fiber_wait_fd(channel->fd, POLLIN, deadline_ns);
		char byte;
		ssize_t got = err ? 0 : recv(channel->fd, &byte, 1, MSG_DONTWAIT);

		if (err == -ETIMEDOUT)
			return err;
		if (got < 0 && (errno == EAGAIN || errno == EINTR))
			continue;
		channel->unanswered = false;
		if (got == 1)
			return 0;
		retire(channel->worker);
		return -E_WORKER;
	}
}

static void put_when_answered(void *channel)
{
	await_answer(channel, NO_DEADLINE);
	channel_put(channel);
}

void channel_put(struct worker_channel *channel)
{
	if (channel->unanswered) {
		fiber_spawn(put_when_answered, channel);
		return;
	}
	channel->lent = false;
	waitq_wake_one(&channel_freed[channel - channel->worker->channels >= NR_OWN_CHANNELS]);
	worker_put(channel->worker);
}

struct channel_memory *channel_memory(struct worker_channel *channel)
{
	return &channel->worker->memory[channel - channel->worker->channels];
}

int channel_call(struct mover *mover, struct worker_channel *channel)
{
	const int64_t since_ns = awake_ns();
	int err;

	gate_pass();
	if (send(channel->fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) != 1) {
		retire(channel->worker);
		return -E_WORKER;
	}
	channel->unanswered = true;
	while ((err = await_answer(channel, awake_ns() + LOOK_NS)) == -ETIMEDOUT)
		if (gives_up(mover, since_ns))
			return -ECANCELED;
	return err;
}

static void end_idle_worker(struct timer *timer)
{
	(void)timer;
	if (!nr_holds)
		retire(current);
}

void channels_hold(void)
{
	nr_holds++;
}

void channels_release(void)
{
	if (!--nr_holds)
		timer_set(&idle_timer, monotonic_ns() + IDLE_NS, end_idle_worker);
}

void channels_stop(void)
{
	stopped = true;
	retire(current);
}
