/* What wakes the loop: descriptors, through epoll, and timers, in a heap. */
#include <limits.h>
#include <poll.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/loop/fiber.h"

#define SPIN_NS (50 * NS_PER_US)
#define MAX_REPEATS 7
#define CROWDED_NS NS_PER_MS
#define CROWDED_PAUSE_NS (200 * NS_PER_MS)

/* The serial tells an event of this watch from a late one of an earlier watch on the same descriptor. */
struct watch_slot {
	struct watch *watch;
	uint32_t serial, wanted;
};

struct watch_call {
	struct list link;
	const struct watch *watch;
	bool muted; /* so that other threads do not find the same event again and again */
};

static struct {
	int epoll_fd;
	struct watch interrupter;
	struct watch_slot *slots; /* by descriptor */
	size_t nr_slots;
	struct list calls;
	struct waitq call_ended;
	struct timer **heap; /* from index 1 */
	size_t nr_timers, heap_cap;
	int64_t sleep_until_ns; /* 0 once the sleeper is awake or interrupted */
	bool has_sleeper;
} events;

static void heap_place(struct timer *timer, size_t slot)
{
	events.heap[slot] = timer;
	timer->slot = slot;
}

static void heap_settle(struct timer *timer, size_t slot)
{
	for (; slot > 1 && events.heap[slot / 2]->wake_ns > timer->wake_ns; slot /= 2)
		heap_place(events.heap[slot / 2], slot);
	for (size_t child; (child = slot * 2) <= events.nr_timers; slot = child) {
		if (child < events.nr_timers && events.heap[child + 1]->wake_ns < events.heap[child]->wake_ns)
			child++;
		if (events.heap[child]->wake_ns >= timer->wake_ns)
			break;
		heap_place(events.heap[child], slot);
	}
	heap_place(timer, slot);
}

void timer_cancel(struct timer *timer)
{
	struct timer *last;

	if (!timer->slot)
		return;
	last = events.heap[events.nr_timers--];
	if (last != timer)
		heap_settle(last, timer->slot);
	timer->slot = 0;
}

void timer_set(struct timer *timer, int64_t deadline_ns, void (*fn)(struct timer *timer))
{
	timer_cancel(timer);
	if (events.nr_timers + 1 >= events.heap_cap) {
		events.heap_cap = MAX(events.heap_cap * 2, 64);
		events.heap = xrealloc(events.heap, events.heap_cap * sizeof(void *));
	}
	timer->fn = fn;
	timer->deadline_ns = deadline_ns;
	timer->wake_ns = wake_time_ns(deadline_ns);
	heap_settle(timer, ++events.nr_timers);
	if (timer->wake_ns < events.sleep_until_ns)
		events_interrupt();
}

static void fire_timers(void)
{
	int64_t now = events.nr_timers ? monotonic_ns() : 0;

	while (events.nr_timers && events.heap[1]->wake_ns <= now) {
		struct timer *timer = events.heap[1];

		timer_cancel(timer);
		if (time_left_ns(timer->deadline_ns))
			timer_set(timer, timer->deadline_ns, timer->fn);
		else
			timer->fn(timer);
	}
}

static int control(int op, int fd, uint32_t wanted)
{
	struct epoll_event event = { .events = wanted, .data.u64 = (uint64_t)events.slots[fd].serial << 32 | fd };

	return epoll_ctl(events.epoll_fd, op, fd, &event) ? -errno : 0;
}

int watch_add(struct watch *watch, int fd, uint32_t wanted, void (*fn)(struct watch *watch, uint32_t events))
{
	int err;

	if (fd < 0)
		return -EBADF;
	if ((size_t)fd >= events.nr_slots) {
		size_t nr_slots = (size_t)fd * 2 + 16;

		events.slots = xrealloc(events.slots, nr_slots * sizeof(struct watch_slot));
		memset(events.slots + events.nr_slots, 0, (nr_slots - events.nr_slots) * sizeof(struct watch_slot));
		events.nr_slots = nr_slots;
	}
	if (events.slots[fd].watch)
		return -EEXIST;
	*watch = (struct watch){ .fn = fn, .fd = fd };
	events.slots[fd].serial++;
	events.slots[fd].wanted = wanted;
	err = control(EPOLL_CTL_ADD, fd, wanted);
	if (!err)
		events.slots[fd].watch = watch;
	return err;
}

static bool is_active(const struct watch *watch)
{
	return watch->fn && (size_t)watch->fd < events.nr_slots && events.slots[watch->fd].watch == watch;
}

void watch_change(struct watch *watch, uint32_t wanted)
{
	if (!is_active(watch))
		return;
	events.slots[watch->fd].wanted = wanted;
	control(EPOLL_CTL_MOD, watch->fd, wanted);
}

void watch_stop(struct watch *watch)
{
	if (!is_active(watch))
		return;
	control(EPOLL_CTL_DEL, watch->fd, 0);
	events.slots[watch->fd].watch = NULL;
}

static struct watch_call *find_call(const struct watch *watch)
{
	list_for_each(call, &events.calls, struct watch_call, link)
		if (call->watch == watch)
			return call;
	return NULL;
}

void watch_remove(struct watch *watch)
{
	watch_stop(watch);
	while (find_call(watch))
		waitq_wait(&events.call_ended, NO_DEADLINE);
}

/* NULL if the watch has stopped since the event. */
static struct watch *watch_of(const struct epoll_event *event)
{
	const struct watch_slot *slot = &events.slots[(uint32_t)event->data.u64];

	return slot->serial == event->data.u64 >> 32 ? slot->watch : NULL;
}

static void dispatch(const struct epoll_event *event)
{
	const int fd = (int)(uint32_t)event->data.u64;
	const uint32_t ready = event->events & (events.slots[fd].wanted | EPOLLERR | EPOLLHUP);
	struct watch *watch = watch_of(event);
	struct watch_call call = { .watch = watch }, *other;

	if (!watch || !ready)
		return;
	other = watch->is_reentrant ? NULL : find_call(watch);
	if (other) {
		other->muted = true;
		control(EPOLL_CTL_MOD, fd, EPOLLONESHOT);
		return;
	}
	list_append(&events.calls, &call.link);
	watch->fn(watch, ready);
	list_remove(&call.link);
	if (call.muted && watch_of(event))
		control(EPOLL_CTL_MOD, fd, events.slots[fd].wanted);
	waitq_wake_all(&events.call_ended);
}

static int sleep_ms(void)
{
	int64_t left_ns;

	events.sleep_until_ns = events.nr_timers ? events.heap[1]->wake_ns : NO_DEADLINE;
	if (events.sleep_until_ns == NO_DEADLINE)
		return -1;
	left_ns = events.sleep_until_ns - monotonic_ns();
	return left_ns <= 0 ? 0 : (int)MIN((left_ns + NS_PER_MS - 1) / NS_PER_MS, INT_MAX);
}

/* Looks for events without sleeping, and lets anyone else who wants the core have it. */
static int spin(struct epoll_event *ready, int most)
{
	static _Atomic int64_t crowded_until_ns;
	int64_t began_ns = monotonic_ns(), now = began_ns;
	int count = 0;

	while (!count && began_ns > crowded_until_ns && now - began_ns < SPIN_NS) {
		sched_yield();
		count = epoll_wait(events.epoll_fd, ready, most, 0);
		now = monotonic_ns();
	}
	/* A computing process keeps the core for a whole slice, whereas a sleeper would have been let in at once. */
	if (now - began_ns > CROWDED_NS)
		crowded_until_ns = now + CROWDED_PAUSE_NS;
	return count;
}

static bool may_repeat(const struct event_batch *batch)
{
	const struct watch *watch = batch->count == 1 ? watch_of(batch->ready) : NULL;

	return watch && watch->is_reentrant && batch->nr_repeats < MAX_REPEATS;
}

void events_collect(enum poll_mode mode, struct event_batch *batch)
{
	const int timeout_ms = mode == POLL_SLEEP ? sleep_ms() : 0;

	batch->nr_repeats = mode == POLL_AGAIN && may_repeat(batch) ? batch->nr_repeats + 1 : 0;
	if (batch->nr_repeats)
		return;
	events.has_sleeper |= mode == POLL_SLEEP;
	loop_hold_begin();
	if (mode == POLL_SPIN)
		batch->count = spin(batch->ready, ARRAY_SIZE(batch->ready));
	else
		batch->count = epoll_wait(events.epoll_fd, batch->ready, ARRAY_SIZE(batch->ready), timeout_ms);
	loop_hold_end();
	if (mode == POLL_SLEEP) {
		events.has_sleeper = false;
		events.sleep_until_ns = 0;
	}
}

void events_dispatch(const struct event_batch *batch)
{
	for (int i = 0; i < batch->count; i++)
		dispatch(&batch->ready[i]);
	fire_timers();
}

bool events_pending(void)
{
	struct pollfd all = { .fd = events.epoll_fd, .events = POLLIN };

	return poll(&all, 1, 0) > 0;
}

void events_interrupt(void)
{
	if (!events.sleep_until_ns)
		return;
	events.sleep_until_ns = 0;
	eventfd_write(events.interrupter.fd, 1);
}

static void on_interrupt(struct watch *watch, uint32_t ready)
{
	eventfd_t count;

	(void)ready;
	/* Else the sleeper would find no event, and sleep on. */
	if (!events.has_sleeper)
		eventfd_read(watch->fd, &count);
}

int events_open(void)
{
	int fd;

	events.epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	if (events.epoll_fd < 0)
		return -errno;
	fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	return fd < 0 ? -errno : watch_add(&events.interrupter, fd, EPOLLIN, on_interrupt);
}
