/*
 * How the daemon runs: fibers, on a small pool of threads, under one lock.
 *
 * Every request runs in a fiber of its own. Whatever runs in a fiber, a timer or a watch holds the node lock, which
 * guards all of the daemon's state, so code between two waits is atomic. A fiber that waits (for a node, a lock, a
 * recall) is parked: it holds neither a thread nor the node lock. This is how a handler replies later.
 *
 * Rules for code in a fiber:
 *  - Anything may have changed after a call that can wait, and no database change may be open across one.
 *  - It may wake on another thread: no thread-local variable, pthread mutex or io_uring is used across a wait.
 *  - A system call that can block or copies much goes between blocking_begin() and blocking_end().
 *  - Its stack is 256 KiB.
 */
#ifndef STAGEFS_LOOP_LOOP_H
#define STAGEFS_LOOP_LOOP_H

#include "fs/base/list.h"

/* A deadline may be on either clock of clock.h. */
#define NO_DEADLINE INT64_MAX

/* Starts the threads, which block all signals. Call once, after any fork. */
int loop_start(void);

/* From a thread that is not the loop's: runs fn(arg) in a fiber, waits for it, and returns its result. */
int loop_call(int (*fn)(void *arg), void *arg);

/* Starts a fiber, which first runs once the caller waits or ends. Nothing waits for it. */
void fiber_spawn(void (*fn)(void *arg), void *arg);
void fiber_sleep(int64_t ns);
/* Lets other fibers and new events go first. */
void fiber_yield(void);
/* Runs fn(arg, i) for each i below count, at most `width` at a time. Waits for all; returns the first error. */
int fiber_each(size_t count, size_t width, int (*fn)(void *arg, size_t i), void *arg);

/* Parks until `fd`, which has no watch, is ready for `events` (POLLIN, POLLOUT). Returns 0 or -errno (ETIMEDOUT). */
int fiber_wait_fd(int fd, short events, int64_t deadline_ns);

enum blocking {
	LEAVE_SEND,	/* for a call that cannot block: no thread takes over, so it never waits for one */
	BLOCKING_BRIEF, /* microseconds as a rule: another thread takes over only if it lasts a millisecond or two */
	BLOCKING_COPY,	/* under a millisecond: the same, but at once if other work is waiting already */
	BLOCKING_LONG,	/* another thread takes over at once */
	LEAVE_MOUNT,	/* the same, for a call that may wait until the daemon has answered another on its mount */
};

/* Gives up the node lock, but keeps the thread. No function of the daemon's may be called until blocking_end(). */
void blocking_begin(enum blocking how);
/* Takes the node lock again. Leaves errno as it was. */
void blocking_end(void);

/*
 * Has this thread call fn(arg) without the node lock, as soon as the caller waits, ends or gives up the lock. `fn` must
 * not block. It replaces an earlier one that has not been called yet.
 */
void loop_defer(void (*fn)(void *arg), void *arg);

/* Where fibers wait for a change. Zeroed, it is ready for use. */
struct waitq {
	struct list waiters;
};

/* Returns 0 when woken, or -ETIMEDOUT at the deadline. Callers check their condition again. */
int waitq_wait(struct waitq *queue, int64_t deadline_ns);
void waitq_wake_one(struct waitq *queue);
void waitq_wake_all(struct waitq *queue);

/* A lock that a fiber may hold while it waits, granted in order of arrival. Zeroed, it is free. */
struct mutex {
	bool held;
	struct waitq queue;
};

void mutex_lock(struct mutex *mutex);
void mutex_unlock(struct mutex *mutex);

/* For work such as a flush, where one run serves all who asked before it began. Zeroed, it is ready for use. */
struct group_commit {
	struct mutex mutex;
	uint64_t begun;
	int result;
};

/* Returns the result of a run of `fn` that began after this call: the caller's own, or another's. */
int group_commit_join(struct group_commit *rounds, int (*fn)(void *arg), void *arg);

/* Calls `fn`, which must not wait, once the deadline has passed. Zeroed, a timer is not set. */
struct timer {
	void (*fn)(struct timer *timer);
	int64_t deadline_ns, wake_ns;
	size_t slot;
};

void timer_set(struct timer *timer, int64_t deadline_ns, void (*fn)(struct timer *timer));
void timer_cancel(struct timer *timer);

static inline bool timer_is_set(const struct timer *timer)
{
	return timer->slot != 0;
}

/*
 * Calls `fn` while a descriptor is ready (epoll's events, level-triggered), and perhaps once more. `fn` must not wait,
 * but may use loop_hold_begin(). Anything else may run meanwhile, but the same watch only if it is reentrant.
 */
struct watch {
	void (*fn)(struct watch *watch, uint32_t events);
	int fd;
	bool is_reentrant; /* set after watch_add(); under load it is also called on a guess */
};

int watch_add(struct watch *watch, int fd, uint32_t wanted, void (*fn)(struct watch *watch, uint32_t events));
void watch_change(struct watch *watch, uint32_t wanted);
/* No call of the watch begins after this. It never waits, so the watch itself may use it. */
void watch_stop(struct watch *watch);
/* As watch_stop(), but waits, in a fiber, if the watch is being called. Afterwards it may be freed. */
void watch_remove(struct watch *watch);

/* Another event is likely within microseconds: worth a short look before sleeping, since waking takes longer. */
void loop_expect_event(void);

/* Tells of data that was copied outside the node lock, which is what further threads can share. */
void loop_count_copied(size_t bytes);

/* In a watch: drops the node lock around a system call that cannot block. */
void loop_hold_begin(void);
void loop_hold_end(void);

#endif
