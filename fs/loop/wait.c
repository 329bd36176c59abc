/* The ways in which a fiber waits. */
#include "fs/base/memory.h"
#include "fs/loop/fiber.h"

struct waiter {
	struct list link;
	struct timer timer;
	struct fiber *fiber;
	int result;
};

static void wake(struct waiter *waiter, int result)
{
	list_remove(&waiter->link);
	timer_cancel(&waiter->timer);
	waiter->result = result;
	fiber_wake(waiter->fiber);
}

static void on_deadline(struct timer *timer)
{
	wake(container_of(timer, struct waiter, timer), -ETIMEDOUT);
}

int waitq_wait(struct waitq *queue, int64_t deadline_ns)
{
	struct waiter waiter = { .fiber = fiber_self() };

	list_append(&queue->waiters, &waiter.link);
	if (deadline_ns != NO_DEADLINE)
		timer_set(&waiter.timer, deadline_ns, on_deadline);
	fiber_park();
	/* NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): whoever woke us has taken us off the queue */
	return waiter.result;
}

void waitq_wake_one(struct waitq *queue)
{
	struct waiter *waiter = list_first(&queue->waiters, struct waiter, link);

	if (waiter)
		wake(waiter, 0);
}

void waitq_wake_all(struct waitq *queue)
{
	while (!list_empty(&queue->waiters))
		waitq_wake_one(queue);
}

void fiber_sleep(int64_t ns)
{
	struct waitq nobody = { 0 };

	waitq_wait(&nobody, monotonic_ns() + ns);
}

void mutex_lock(struct mutex *mutex)
{
	/* mutex_unlock() hands the mutex over still held, so that no later arrival gets in between. */
	if (mutex->held)
		waitq_wait(&mutex->queue, NO_DEADLINE);
	mutex->held = true;
}

void mutex_unlock(struct mutex *mutex)
{
	mutex->held = !list_empty(&mutex->queue.waiters);
	waitq_wake_one(&mutex->queue);
}

int group_commit_join(struct group_commit *rounds, int (*fn)(void *arg), void *arg)
{
	uint64_t begun = rounds->begun;
	int result;

	mutex_lock(&rounds->mutex);
	if (rounds->begun == begun) {
		rounds->begun++;
		rounds->result = fn(arg);
	}
	result = rounds->result;
	mutex_unlock(&rounds->mutex);
	return result;
}

struct each {
	int (*fn)(void *arg, size_t i);
	void *arg;
	size_t next, count, nr_working;
	int err;
	struct waitq done;
};

static void each_work(void *arg)
{
	struct each *each = arg;

	while (each->next < each->count) {
		int err = each->fn(each->arg, each->next++);

		if (err < 0 && !each->err)
			each->err = err;
	}
	if (!--each->nr_working)
		waitq_wake_all(&each->done);
}

int fiber_each(size_t count, size_t width, int (*fn)(void *arg, size_t i), void *arg)
{
	struct each each = { .fn = fn, .arg = arg, .count = count, .nr_working = 1 };

	for (; each.nr_working < MIN(count, width) && !memory_is_short(); each.nr_working++)
		fiber_spawn(each_work, &each);
	each_work(&each);
	while (each.nr_working)
		waitq_wait(&each.done, NO_DEADLINE);
	return each.err;
}

struct fd_waiter {
	struct watch watch;
	struct waitq ready;
};

static void on_ready(struct watch *watch, uint32_t events)
{
	(void)events;
	watch_stop(watch);
	waitq_wake_all(&container_of(watch, struct fd_waiter, watch)->ready);
}

int fiber_wait_fd(int fd, short events, int64_t deadline_ns)
{
	struct fd_waiter waiter = { 0 };
	int err = watch_add(&waiter.watch, fd, (uint32_t)events, on_ready);

	/* epoll refuses what is always ready, such as a regular file. */
	if (err)
		return err == -EPERM ? 0 : err;
	err = waitq_wait(&waiter.ready, deadline_ns);
	watch_remove(&waiter.watch);
	return err;
}
