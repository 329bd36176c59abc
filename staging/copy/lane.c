/* Starts the worker process when staging needs it, lends out its lanes, and ends it when the node is idle. */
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
#include "staging/common/lanes.h"
#include "staging/copy/side.h"

#define IDLE_NS (500 * NS_PER_MS)
#define LOOK_NS (500 * NS_PER_MS)
/* How long a stopped transfer waits for a request that does not come back. */
#define HUNG_NS (10 * NS_PER_S)
#define START_NS (5 * NS_PER_S)
#define RETRY_NS (100 * NS_PER_MS)

struct lane {
	struct worker *worker;
	int fd;
	bool lent;
	bool unanswered; /* the worker still has it */
};

struct worker {
	pid_t pid;
	size_t refs; /* lanes that are lent, and one while it is current */
	struct lane_memory *memory;
	struct lane lanes[NR_LANES];
};

static struct worker *current;
static struct waitq lane_freed[2]; /* own, guest */
static struct timer idle_timer;
static bool stopped, has_transfers;
static size_t nr_holds;
static int64_t failing_since_ns; /* to start a worker, or 0 */

static void worker_put(struct worker *worker)
{
	if (--worker->refs)
		return;
	for (size_t i = 0; i < NR_LANES; i++)
		if (worker->lanes[i].fd >= 0)
			close(worker->lanes[i].fd);
	if (worker->memory)
		munmap(worker->memory, LANES_BYTES);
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
	for (size_t i = 0; i < NR_LANES; i++)
		shutdown(worker->lanes[i].fd, SHUT_RDWR);
	waitq_wake_all(&lane_freed[0]);
	waitq_wake_all(&lane_freed[1]);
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

/* The descriptors that the worker gets, from FIRST_LANE_FD on. */
struct handover {
	int fds[NR_LANES + MAX_MEMORY_FILES];
	int count;
};

/* Takes over `fd`, or errno if that is negative. */
static int hand_over(struct handover *theirs, int fd)
{
	fd = fd < 0 ? -errno : lifted(fd, FIRST_LANE_FD + theirs->count);
	if (fd >= 0)
		theirs->fds[theirs->count++] = fd;
	return MIN(fd, 0);
}

static int share_memory(struct worker *worker, struct handover *theirs)
{
	struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };
	size_t lanes_per_file;
	int err = 0;

	getrlimit(RLIMIT_FSIZE, &limit);
	lanes_per_file = (size_t)MAX(MIN(limit.rlim_cur / sizeof(struct lane_memory), NR_LANES), 1);
	for (size_t first = 0; !err && first < NR_LANES; first += lanes_per_file) {
		const size_t bytes = MIN(lanes_per_file, NR_LANES - first) * sizeof(struct lane_memory);

		err = hand_over(theirs, memfd_create("stagefs-lanes", MFD_CLOEXEC));
		if (!err && ftruncate(theirs->fds[theirs->count - 1], (off_t)bytes))
			err = -errno;
	}
	if (err)
		return err;
	worker->memory = lanes_map(theirs->fds + NR_LANES, (size_t)theirs->count - NR_LANES);
	memory_has_grown();
	return worker->memory ? 0 : -ENOMEM;
}

static int connect_lane(struct lane *lane, struct handover *theirs)
{
	int pair[2];

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair))
		return -errno;
	lane->fd = pair[0];
	return hand_over(theirs, pair[1]);
}

static int spawn(struct worker *worker)
{
	char *argv[] = { "stagefsd", STAGING_WORKER_FLAG, NULL };
	posix_spawn_file_actions_t actions;
	struct handover theirs = { 0 };
	int err = memory_has_room(LANES_BYTES) ? 0 : -ENOMEM;

	for (size_t i = 0; !err && i < NR_LANES; i++)
		err = connect_lane(&worker->lanes[i], &theirs);
	if (!err)
		err = share_memory(worker, &theirs);
	posix_spawn_file_actions_init(&actions);
	for (int i = 0; !err && i < theirs.count; i++)
		err = -posix_spawn_file_actions_adddup2(&actions, theirs.fds[i], FIRST_LANE_FD + i);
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
	for (size_t i = 0; i < NR_LANES; i++)
		worker->lanes[i] = (struct lane){ .worker = worker, .fd = -1 };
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

static bool gives_up(struct share *share, int64_t since_ns)
{
	if (share && share->stop && awake_ns() > MAX(since_ns, share->stop_ns) + HUNG_NS)
		share->hung = true;
	return share && share->hung;
}

int lane_get(struct share *share, bool guest, struct lane **found)
{
	const size_t first = guest ? NR_OWN_LANES : 0, end = guest ? NR_LANES : NR_OWN_LANES;
	const int64_t since_ns = awake_ns();

	while (!stopped && !gives_up(share, since_ns)) {
		const int err = ensure_worker();

		if (err && may_start_later(err))
			continue;
		if (err)
			return -E_WORKER;
		/* The lowest first, so that few buffers are ever touched. */
		for (struct lane *lane = &current->lanes[first]; lane < &current->lanes[end]; lane++) {
			if (!lane->lent) {
				lane->lent = true;
				current->refs++;
				*found = lane;
				return 0;
			}
		}
		waitq_wait(&lane_freed[guest], awake_ns() + LOOK_NS);
	}
	return -ECANCELED;
}

/* Returns 0, -ETIMEDOUT or -E_WORKER. */
static int await_answer(struct lane *lane, int64_t deadline_ns)
{
	for (;;) {
		int err = fiber_wait_fd(lane->fd, POLLIN, deadline_ns);
		char byte;
		ssize_t got = err ? 0 : recv(lane->fd, &byte, 1, MSG_DONTWAIT);

		if (err == -ETIMEDOUT)
			return err;
		if (got < 0 && (errno == EAGAIN || errno == EINTR))
			continue;
		lane->unanswered = false;
		if (got == 1)
			return 0;
		retire(lane->worker);
		return -E_WORKER;
	}
}

static void put_when_answered(void *lane)
{
	await_answer(lane, NO_DEADLINE);
	lane_put(lane);
}

void lane_put(struct lane *lane)
{
	if (lane->unanswered) {
		fiber_spawn(put_when_answered, lane);
		return;
	}
	lane->lent = false;
	waitq_wake_one(&lane_freed[lane - lane->worker->lanes >= NR_OWN_LANES]);
	worker_put(lane->worker);
}

struct lane_memory *lane_memory(struct lane *lane)
{
	return &lane->worker->memory[lane - lane->worker->lanes];
}

int lane_call(struct share *share, struct lane *lane)
{
	const int64_t since_ns = awake_ns();
	int err;

	if (send(lane->fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) != 1) {
		retire(lane->worker);
		return -E_WORKER;
	}
	lane->unanswered = true;
	while ((err = await_answer(lane, awake_ns() + LOOK_NS)) == -ETIMEDOUT)
		if (gives_up(share, since_ns))
			return -ECANCELED;
	return err;
}

static void end_idle_worker(struct timer *timer)
{
	(void)timer;
	if (!has_transfers && !nr_holds)
		retire(current);
}

void lanes_wake(void)
{
	has_transfers = true;
}

void lanes_rest(void)
{
	has_transfers = false;
	timer_set(&idle_timer, monotonic_ns() + IDLE_NS, end_idle_worker);
}

void lanes_hold(void)
{
	nr_holds++;
}

void lanes_release(void)
{
	if (!--nr_holds)
		timer_set(&idle_timer, monotonic_ns() + IDLE_NS, end_idle_worker);
}

void lanes_stop(void)
{
	stopped = true;
	retire(current);
}
