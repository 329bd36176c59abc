/*
 * The threads, and the fibers that they run.
 *
 * A thread with no fiber to run polls for events, unless another does; then it rests. So a light load stays on one
 * thread, and a request costs no hand-over. A thread that leaves for long calls another. For one that leaves briefly
 * a resting thread stands by: it looks in every STANDBY_NS, and takes over if nothing has moved.
 *
 * When events keep waiting behind those that were just taken, the loop is busy for a while. Then a thread that takes an
 * event and leaves nobody polling calls another, up to one for each core. Each takes a request from the kernel, runs it
 * and answers it, and holds the lock only for the handler. A thread that is away counts for no core, so calls that turn
 * out to block fill the disk's queue.
 *
 * Only copying gains from further threads. Requests without data are served faster by one, whose core has the daemon's
 * state in its cache. So threads join in proportion to the bytes that are copied for each fiber that is woken.
 */
#include <malloc.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/cgroup.h"
#include "fs/base/log.h"
#include "fs/base/memory.h"
#include "fs/base/thread.h"
#include "fs/loop/context.h"
#include "fs/loop/fiber.h"
#include "fs/loop/shortage.h"

/* Long absences get fewer places than there are, so that they cannot keep out the brief ones. */
#define MAX_AWAY 64
#define MAX_AWAY_LONG 48
/* Beside those that are away, one attends to events, and one is left for brief absences. */
#define MIN_THREADS 3
#define THREAD_RETRY_NS NS_PER_S
/* A further thread only adds speed, and its stack is never given back. */
#define THREAD_SPARE_BYTES (128 * MIB)
#define STANDBY_NS (2 * NS_PER_MS)
#define RUNS_PER_POLL 32
#define SPARE_FIBERS 64
/* More would only wait for the lock. */
#define MAX_AWAKE 8
#define MAX_WAITING 3
#define MAX_FAILED_SPINS 7
#define COUNT_CORES_NS NS_PER_S
/* A single process too leaves two requests at times, as after a close, but not this often in a row. */
#define BUSY_POLLS 3
#define BUSY_THREADS 3
#define POLLS_PER_PROBE 7
#define BUSY_NS (5 * NS_PER_MS)
#define BYTES_PER_THREAD (32 * KIB)
#define WAKINGS_PER_SAMPLE 256
/* About as long as a handler takes, and less than falling asleep. */
#define LOCK_TRIES 200

struct thread {
	struct context context;
	struct list link; /* in loop.resting */
	sem_t wake;
	struct fiber *fiber; /* that it runs, or is away with */
	bool called;
	struct event_batch batch; /* of its last poll */
	enum poll_mode next_poll; /* for as long as it finds nothing to do */
	void (*deferred)(void *arg);
	void *deferred_arg;
	struct thread *to_wake; /* likewise: else it might take the core from the lock's holder */
	bool is_away;
};

struct fiber {
	struct context context;
	struct list link; /* in loop.ready, yielded or spare */
	struct thread *thread;
	void (*fn)(void *arg);
	void *arg;
};

static struct {
	/* A semaphore, since it is taken on one stack and given up on another. It guards the rest. */
	sem_t lock;
	struct list ready, yielded, spare, resting;
	size_t nr_spare, runs_since_poll, nr_woken;
	/* Each thread rests, is away, waits for events, or is awake. */
	size_t nr_threads, nr_away, nr_waiting, nr_awake;
	size_t nr_called;     /* awake, but not running yet */
	atomic_uint nr_cores; /* that are worth using now */
	unsigned int most_cores, least_cores;
	size_t copied_bytes, sample_start; /* since nr_woken was that */
	unsigned int polls_since_probe, busy_polls, failed_spins, spins_to_skip;
	struct fiber *running;
	struct thread *standby;
	struct waitq room_away;
	uint64_t progress;
	int64_t no_threads_until_ns, busy_until_ns, count_cores_ns;
	bool expects_event;
} loop;

static _Thread_local struct thread *thread_self;

/* Not inlined, so that no caller keeps one thread's answer across a wait. */
static __attribute__((noinline)) struct thread *this_thread(void)
{
	__asm__ volatile("" ::: "memory");
	return thread_self;
}

static void relax(void)
{
#if defined(__x86_64__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("isb");
#endif
}

static void lock(void)
{
	int saved = errno, tries = loop.nr_cores > 1 ? LOCK_TRIES : 0;

	for (; tries && sem_trywait(&loop.lock); tries--)
		relax();
	while (!tries && sem_wait(&loop.lock))
		continue;
	errno = saved;
}

static void unlock(void)
{
	struct thread *self = this_thread();

	sem_post(&loop.lock);
	if (!self)
		return;
	if (self->to_wake)
		sem_post(&self->to_wake->wake);
	if (self->deferred)
		self->deferred(self->deferred_arg);
	self->to_wake = NULL;
	self->deferred = NULL;
}

static void wake_thread(struct thread *thread)
{
	struct thread *self = this_thread();

	if (self && !self->to_wake)
		self->to_wake = thread;
	else
		sem_post(&thread->wake);
}

void loop_defer(void (*fn)(void *arg), void *arg)
{
	this_thread()->deferred = fn;
	this_thread()->deferred_arg = arg;
}

void loop_expect_event(void)
{
	if (loop.spins_to_skip)
		loop.spins_to_skip--;
	else
		loop.expects_event = true;
}

/* Spins that keep failing are for a caller that computes between its calls, or that waits for this very core. */
static void note_spin(bool found)
{
	loop.failed_spins = found ? 0 : MIN(loop.failed_spins + 1, MAX_FAILED_SPINS);
	loop.spins_to_skip = (1U << loop.failed_spins) / 4;
}

struct fiber *fiber_self(void)
{
	return loop.running;
}

void fiber_park(void)
{
	struct fiber *self = loop.running;

	context_switch(&self->context, &self->thread->context);
}

void fiber_wake(struct fiber *fiber)
{
	list_append(&loop.ready, &fiber->link);
	loop.nr_woken++;
}

void fiber_yield(void)
{
	list_append(&loop.yielded, &loop.running->link);
	fiber_park();
}

static void fiber_main(void)
{
	struct fiber *self = loop.running;

	context_entered();
	for (;;) {
		/* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): fiber_spawn() has set it while we were parked */
		self->fn(self->arg);
		self->fn = NULL;
		fiber_park();
	}
}

void fiber_spawn(void (*fn)(void *arg), void *arg)
{
	struct fiber *fiber;

	if (loop.nr_spare) {
		/* The one used last, whose stack is still in the processor's cache. */
		fiber = container_of(loop.spare.prev, struct fiber, link);
		list_remove(&fiber->link);
		loop.nr_spare--;
	} else {
		fiber = xcalloc(1, sizeof(*fiber));
		context_create(&fiber->context, fiber_main);
		memory_has_grown();
	}
	fiber->fn = fn;
	fiber->arg = arg;
	fiber_wake(fiber);
}

static void run_fiber(struct thread *self, struct fiber *fiber)
{
	list_remove(&fiber->link);
	fiber->thread = self;
	self->fiber = loop.running = fiber;
	loop.runs_since_poll++;
	context_switch(&self->context, &fiber->context);
	self->fiber = loop.running = NULL;
	if (fiber->fn)
		return;
	if ((loop.nr_spare < SPARE_FIBERS && (loop.nr_spare < SPARE_FIBERS / 8 || !memory_is_short())) ||
	    context_has_shadow_stack()) {
		list_append(&loop.spare, &fiber->link);
		loop.nr_spare++;
	} else {
		context_destroy(&fiber->context);
		free(fiber);
	}
}

static bool call_thread(void);

/* Callers need cores too, and get half of the machine's. */
static void count_cores(void)
{
	/* For the tests, whose machines may have too few for a second thread. */
	const char *given = getenv("STAGEFS_TEST_CORES");
	long count = given ? strtol(given, NULL, 10) : sysconf(_SC_NPROCESSORS_ONLN) / 2;
	cpu_set_t own;

	if (!given && !sched_getaffinity(0, sizeof(own), &own))
		count = MIN(count, CPU_COUNT(&own));
	/* More threads would use the quota up early, and then all would stand still for the rest of its period. */
	if (!given)
		count = (long)MIN((uint64_t)count, cgroup_limits().cores);
	loop.most_cores = (unsigned int)MAX(MIN(count, MAX_AWAKE), 1);
	loop.least_cores = given ? loop.most_cores : 1;
}

void loop_count_copied(size_t bytes)
{
	loop.copied_bytes += bytes;
}

static void choose_cores(void)
{
	const size_t nr_woken = loop.nr_woken - loop.sample_start;

	if (nr_woken < WAKINGS_PER_SAMPLE)
		return;
	loop.nr_cores =
		(unsigned int)MIN(loop.least_cores + loop.copied_bytes / nr_woken / BYTES_PER_THREAD, loop.most_cores);
	loop.copied_bytes = 0;
	loop.sample_start = loop.nr_woken;
}

static bool probe_for_events(void)
{
	bool pending;

	unlock();
	pending = events_pending();
	lock();
	return pending;
}

static bool is_busy(void)
{
	if (loop.busy_until_ns && monotonic_ns() >= loop.busy_until_ns)
		loop.busy_until_ns = 0;
	return loop.busy_until_ns != 0;
}

/* After a poll that has woken fibers. The probe is a system call, so most polls go without. */
static void gauge_load(size_t nr_woken)
{
	int64_t now_ns;

	if (!loop.busy_polls && ++loop.polls_since_probe < POLLS_PER_PROBE)
		return;
	loop.polls_since_probe = 0;
	if (nr_woken == 1 && loop.nr_awake < BUSY_THREADS && !probe_for_events()) {
		loop.busy_polls = 0;
		return;
	}
	if (++loop.busy_polls < BUSY_POLLS)
		return;
	loop.busy_polls = 0;
	now_ns = monotonic_ns();
	loop.busy_until_ns = now_ns + BUSY_NS;
	/* --cpus and the batch system may change them at any time. */
	if (now_ns >= loop.count_cores_ns) {
		count_cores();
		loop.count_cores_ns = now_ns + COUNT_CORES_NS;
	}
	choose_cores();
}

static void poll_events(struct thread *self, enum poll_mode mode)
{
	const bool waits = mode > POLL_LOOK;
	size_t nr_woken;

	loop.runs_since_poll = 0;
	loop.nr_awake -= waits;
	loop.nr_waiting += waits;
	events_collect(mode, &self->batch);
	loop.nr_waiting -= waits;
	loop.nr_awake += waits;
	if (mode == POLL_SPIN)
		note_spin(self->batch.count > 0);
	nr_woken = loop.nr_woken;
	events_dispatch(&self->batch);
	nr_woken = loop.nr_woken - nr_woken;
	list_for_each(fiber, &loop.yielded, struct fiber, link) {
		list_remove(&fiber->link);
		fiber_wake(fiber);
	}
	self->next_poll = self->batch.count > 0 ? POLL_LOOK : waits ? POLL_SLEEP : POLL_SPIN;
	if (!nr_woken) {
		self->batch.count = 0;
		return;
	}
	gauge_load(nr_woken);
	if (!loop.nr_waiting && !loop.nr_called && loop.nr_awake < loop.nr_cores && is_busy())
		call_thread();
}

/* Whether something may be left undone unless another thread is called. */
static bool unattended(void)
{
	return !loop.nr_awake && (!loop.nr_waiting || !list_empty(&loop.ready) || !list_empty(&loop.yielded));
}

/* Returns when there is work for this thread, which is in loop.resting until then. */
static void rest(struct thread *self)
{
	while (!self->called) {
		bool standing_by = loop.standby == self;
		uint64_t progress = loop.progress;

		unlock();
		if (standing_by) {
			struct timespec until = ns_to_timespec(realtime_ns() + STANDBY_NS);

			sem_timedwait(&self->wake, &until);
		} else {
			sem_wait(&self->wake);
		}
		lock();
		if (standing_by && loop.standby == self && loop.progress == progress) {
			loop.standby = NULL;
			if (unattended())
				break;
		}
	}
	loop.nr_awake += !self->called;
	loop.nr_called -= self->called;
	self->called = false;
	self->next_poll = POLL_LOOK;
	list_remove(&self->link);
}

static void begin_rest(struct thread *self)
{
	loop.nr_awake--;
	list_append(&loop.resting, &self->link);
	rest(self);
}

static void find_work(struct thread *self)
{
	const bool busy = is_busy();
	const bool may_spin =
		busy && loop.nr_cores > 1 ? loop.nr_waiting < MAX_WAITING : loop.expects_event && !loop.nr_waiting;

	/* Threads come back from the disks unasked, and under steady load each would always find a request. */
	if (loop.nr_awake > (busy && !loop.nr_away ? MAX(loop.nr_cores, 1) : MAX_AWAKE)) {
		begin_rest(self);
		return;
	}
	if (busy && self->next_poll == POLL_LOOK) {
		poll_events(self, POLL_AGAIN);
	} else if (may_spin && self->next_poll != POLL_SLEEP) {
		loop.expects_event = false;
		poll_events(self, POLL_SPIN);
	} else if (!loop.nr_waiting) {
		poll_events(self, POLL_SLEEP);
	} else {
		begin_rest(self);
	}
}

static void *thread_main(void *arg)
{
	struct thread *self = arg;

	thread_self = self;
	context_of_thread(&self->context);
	lock();
	rest(self);
	for (;;) {
		struct fiber *fiber = list_first(&loop.ready, struct fiber, link);
		const bool has_yielded = !list_empty(&loop.yielded);

		loop.progress++;
		if (self->deferred || self->to_wake) {
			unlock();
			lock();
		} else if (fiber && (loop.runs_since_poll < RUNS_PER_POLL || (loop.nr_waiting && !has_yielded))) {
			self->next_poll = POLL_LOOK;
			run_fiber(self, fiber);
		} else if (fiber || has_yielded) {
			poll_events(self, POLL_LOOK);
		} else {
			find_work(self);
		}
	}
	return NULL;
}

static int add_thread(void)
{
	struct thread *thread = xcalloc(1, sizeof(*thread));
	int err;

	sem_init(&thread->wake, 0, 0);
	err = thread_start(thread_main, thread);
	if (err) {
		free(thread);
		return err;
	}
	list_append(&loop.resting, &thread->link);
	loop.nr_threads++;
	memory_has_grown();
	return 0;
}

static bool try_add_thread(void)
{
	int err;

	if (monotonic_ns() < loop.no_threads_until_ns)
		return false;
	err = memory_has_room(THREAD_SPARE_BYTES) ? add_thread() : -ENOMEM;
	if (err && !loop.no_threads_until_ns)
		log_warning("cannot start a thread, so this node is slower: %s; raise 'ulimit -%c'", strerror(-err),
			    err == -ENOMEM ? 'v' : 'u');
	if (err)
		loop.no_threads_until_ns = monotonic_ns() + THREAD_RETRY_NS;
	return !err;
}

/* The thread that rested last, or a new one. NULL if none can be had: then work waits for the caller's return. */
static struct thread *spare_thread(void)
{
	if (list_empty(&loop.resting) && !try_add_thread())
		return NULL;
	return container_of(loop.resting.prev, struct thread, link);
}

static bool call_thread(void)
{
	struct thread *thread = spare_thread();

	if (!thread)
		return false;
	list_remove(&thread->link);
	if (loop.standby == thread)
		loop.standby = NULL;
	thread->called = true;
	loop.nr_called++;
	loop.nr_awake++;
	wake_thread(thread);
	return true;
}

/*
 * The last thread never leaves: a call that blocks would silence the node. Nor does the last but one wait for the
 * mount, since the answer may need it.
 */
static bool may_leave(enum blocking how)
{
	const bool is_long = how >= BLOCKING_LONG;

	if (loop.nr_away >= (is_long ? MAX_AWAY_LONG : MAX_AWAY))
		return false;
	while (loop.nr_threads < loop.nr_away + MIN_THREADS - !is_long)
		if (!try_add_thread())
			return how != LEAVE_MOUNT && loop.nr_threads > loop.nr_away + 1;
	return true;
}

static void go_away(enum blocking how)
{
	while (!may_leave(how))
		waitq_wait(&loop.room_away, NO_DEADLINE);
	this_thread()->is_away = true;
	loop.nr_away++;
	loop.nr_awake--;
	loop.progress++;
	if (!unattended())
		return;
	if (how >= BLOCKING_LONG || (how == BLOCKING_COPY && (!list_empty(&loop.ready) || events_pending()))) {
		call_thread();
	} else if (!loop.standby) {
		loop.standby = spare_thread();
		if (loop.standby)
			wake_thread(loop.standby);
	}
}

void blocking_begin(enum blocking how)
{
	if (how != LEAVE_SEND)
		go_away(how);
	unlock();
}

void blocking_end(void)
{
	struct thread *self = this_thread();

	lock();
	loop.running = self->fiber;
	if (!self->is_away)
		return;
	self->is_away = false;
	loop.nr_away--;
	loop.nr_awake++;
	/* Unless a long absence would be let in, the first who waits may not be the one who can go. */
	if (loop.nr_away < MAX_AWAY_LONG && loop.nr_threads >= loop.nr_away + MIN_THREADS)
		waitq_wake_one(&loop.room_away);
	else
		waitq_wake_all(&loop.room_away);
}

void loop_hold_begin(void)
{
	unlock();
}

void loop_hold_end(void)
{
	lock();
}

struct outside_call {
	int (*fn)(void *arg);
	void *arg;
	int result;
	sem_t wake;
};

static void run_outside_call(void *arg)
{
	struct outside_call *call = arg;

	call->result = call->fn(call->arg);
	sem_post(&call->wake);
}

int loop_call(int (*fn)(void *arg), void *arg)
{
	struct outside_call call = { .fn = fn, .arg = arg };

	sem_init(&call.wake, 0, 0);
	lock();
	fiber_spawn(run_outside_call, &call);
	events_interrupt();
	unlock();
	while (sem_wait(&call.wake))
		continue;
	sem_destroy(&call.wake);
	return call.result;
}

int loop_start(void)
{
	int err = events_open();

	if (err)
		return err;
#ifdef M_ARENA_MAX
	/* Nearly all allocation is under the node lock, so more arenas would only hold more memory. */
	mallopt(M_ARENA_MAX, 1);
#endif
	sem_init(&loop.lock, 0, 0);
	while (!err && loop.nr_threads < MIN_THREADS)
		err = add_thread();
	if (!err) {
		descriptors_reserve();
		call_thread();
	}
	unlock();
	return err;
}
