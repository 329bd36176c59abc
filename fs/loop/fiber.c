/*
 * The threads, and the fibers that they run.
 *
 * A thread with no fiber to run polls for events, unless another does; then it rests. So a light load stays on one
 * thread, and a request costs no hand-over. A thread that leaves for long calls another. For one that leaves briefly
 * a resting thread stands by: it looks in every STANDBY_NS, and takes over if nothing has moved.
 */
#include <malloc.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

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

struct thread {
	struct context context;
	struct list link; /* in loop.resting */
	sem_t wake;
	struct fiber *fiber; /* that it runs, or is away with */
	bool called;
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
	size_t nr_threads, nr_spare, nr_away, runs_since_poll;
	struct fiber *running;
	struct thread *standby;
	struct waitq room_away;
	uint64_t progress;
	int64_t no_threads_until_ns;
	bool polling;
} loop;

static _Thread_local struct thread *thread_self;

/* Not inlined, so that no caller keeps one thread's answer across a wait. */
static __attribute__((noinline)) struct thread *this_thread(void)
{
	__asm__ volatile("" ::: "memory");
	return thread_self;
}

static void lock(void)
{
	int saved = errno;

	while (sem_wait(&loop.lock))
		continue;
	errno = saved;
}

static void unlock(void)
{
	sem_post(&loop.lock);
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
}

void fiber_yield(void)
{
	list_append(&loop.yielded, &loop.running->link);
	events_interrupt();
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
	if (loop.nr_spare < SPARE_FIBERS && (loop.nr_spare < SPARE_FIBERS / 8 || !memory_is_short())) {
		list_append(&loop.spare, &fiber->link);
		loop.nr_spare++;
	} else {
		context_destroy(&fiber->context);
		free(fiber);
	}
}

static void poll_events(void)
{
	loop.polling = true;
	loop.runs_since_poll = 0;
	events_poll(list_empty(&loop.ready) && list_empty(&loop.yielded));
	loop.polling = false;
	list_for_each(fiber, &loop.yielded, struct fiber, link) {
		list_remove(&fiber->link);
		fiber_wake(fiber);
	}
}

static bool unattended(void)
{
	return !loop.polling || !list_empty(&loop.ready);
}

/* Returns, out of loop.resting, when there is work for this thread. */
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
	self->called = false;
	list_remove(&self->link);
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

		loop.progress++;
		if (fiber && (loop.polling || loop.runs_since_poll < RUNS_PER_POLL)) {
			run_fiber(self, fiber);
		} else if (!loop.polling) {
			poll_events();
		} else {
			list_append(&loop.resting, &self->link);
			rest(self);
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
	sem_post(&thread->wake);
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

void blocking_begin(enum blocking how)
{
	while (how != LEAVE_SEND && !may_leave(how))
		waitq_wait(&loop.room_away, NO_DEADLINE);
	loop.nr_away++;
	loop.progress++;
	if (unattended() &&
	    (how >= BLOCKING_LONG || (how == BLOCKING_COPY && (!list_empty(&loop.ready) || events_pending())))) {
		call_thread();
	} else if (unattended() && !loop.standby) {
		loop.standby = spare_thread();
		if (loop.standby)
			sem_post(&loop.standby->wake);
	}
	unlock();
}

void blocking_end(void)
{
	lock();
	loop.running = this_thread()->fiber;
	loop.nr_away--;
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
