/* What holds while several threads poll, and give up the lock. */
#include <fcntl.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "fs/base/thread.h"
#include "fs/fuse/outbox.h"
#include "tests/unit/peers.h"

/* Time for what must not happen to happen. No test needs it to pass. */
#define CHANCE_US 20000

static struct {
	struct watch watch;
	unsigned int nr_calls, nr_inside, most_inside;
	sem_t entered, may_return;
	struct waitq ended;
} slow;

static void on_slow(struct watch *watch, uint32_t events)
{
	const bool is_first = !slow.nr_calls++;

	(void)events;
	slow.nr_inside++;
	slow.most_inside = MAX(slow.most_inside, slow.nr_inside);
	if (is_first) {
		loop_hold_begin();
		sem_post(&slow.entered);
		sem_wait(&slow.may_return);
		loop_hold_end();
	} else {
		watch_stop(watch);
	}
	slow.nr_inside--;
	waitq_wake_all(&slow.ended);
}

/* Returns while another thread is in the watch, whose descriptor stays ready. */
static void enter_slow_watch(void)
{
	slow.nr_calls = slow.most_inside = 0;
	sem_init(&slow.entered, 0, 0);
	sem_init(&slow.may_return, 0, 0);
	assert_int_equal(watch_add(&slow.watch, eventfd(1, EFD_CLOEXEC), EPOLLIN, on_slow), 0);
	blocking_begin(BLOCKING_LONG);
	sem_wait(&slow.entered);
	blocking_end();
}

static void a_watch_is_called_by_one_thread_and_misses_nothing(void)
{
	enter_slow_watch();
	fiber_yield();
	/* Timers go on meanwhile. */
	fiber_sleep(NS_PER_MS);
	assert_int_equal(slow.nr_calls, 1);
	sem_post(&slow.may_return);
	while (slow.nr_calls < 2)
		waitq_wait(&slow.ended, NO_DEADLINE);
	assert_int_equal(slow.most_inside, 1);
	close(slow.watch.fd);
}

static void a_reentrant_watch_is_called_side_by_side_and_waited_for(void)
{
	enter_slow_watch();
	slow.watch.is_reentrant = true;
	/* A third thread may have found it busy. */
	watch_change(&slow.watch, EPOLLIN);
	while (slow.nr_calls < 2)
		fiber_yield();
	assert_int_equal(slow.most_inside, 2);
	sem_post(&slow.may_return);
	watch_remove(&slow.watch);
	assert_int_equal(slow.nr_inside, 0);
	close(slow.watch.fd);
}

#define NR_ABSENT 24

static struct {
	struct watch watch;
	unsigned int nr_absent, nr_inside;
	sem_t may_come_back, may_return;
} crowd;

static void be_absent(void *arg)
{
	(void)arg;
	crowd.nr_absent++;
	blocking_begin(BLOCKING_LONG);
	sem_wait(&crowd.may_come_back);
	blocking_end();
	crowd.nr_absent--;
}

static void on_endless(struct watch *watch, uint32_t events)
{
	(void)watch;
	(void)events;
	crowd.nr_inside++;
	loop_hold_begin();
	sem_wait(&crowd.may_return);
	loop_hold_end();
}

/* As after many cold reads, on a node whose processes never let the queue of requests run empty. */
static void threads_that_come_back_do_not_all_stay_at_work(void)
{
	sem_init(&crowd.may_come_back, 0, 0);
	sem_init(&crowd.may_return, 0, 0);
	for (int i = 0; i < NR_ABSENT; i++)
		fiber_spawn(be_absent, NULL);
	while (crowd.nr_absent < NR_ABSENT)
		fiber_yield();
	assert_int_equal(watch_add(&crowd.watch, eventfd(1, EFD_CLOEXEC), EPOLLIN, on_endless), 0);
	crowd.watch.is_reentrant = true;
	while (crowd.nr_absent) {
		blocking_begin(BLOCKING_LONG);
		sem_post(&crowd.may_come_back);
		usleep(CHANCE_US / 10);
		blocking_end();
	}
	assert_in_range(crowd.nr_inside, 0, NR_ABSENT * 2 / 3);
	watch_stop(&crowd.watch);
	for (unsigned int i = 0; i < crowd.nr_inside; i++)
		sem_post(&crowd.may_return);
	watch_remove(&crowd.watch);
	close(crowd.watch.fd);
}

static struct {
	int ends[2];
	sem_t was_put;
	atomic_bool was_emptied;
} full;

static void put_reply(void *arg)
{
	(void)arg;
	outbox_put(full.ends[1], &(struct iovec){ "reply", 5 }, 1, (struct deadline){ 0 });
	sem_post(&full.was_put);
}

static void *empty_later(void *arg)
{
	char bytes[4096];

	usleep(CHANCE_US);
	full.was_emptied = true;
	for (ssize_t left = fcntl(full.ends[0], F_GETPIPE_SZ); left > 0;)
		left -= read(full.ends[0], bytes, sizeof(bytes));
	return arg;
}

/* A full pipe holds the other thread in its write, and this fiber goes on only if that thread has left the lock. */
static void a_flush_waits_for_the_replies_of_other_threads(void)
{
	static const char filling[4096];

	sem_init(&full.was_put, 0, 0);
	assert_int_equal(pipe2(full.ends, O_CLOEXEC), 0);
	for (ssize_t left = fcntl(full.ends[0], F_GETPIPE_SZ); left > 0;)
		left -= write(full.ends[1], filling, sizeof(filling));
	fiber_spawn(put_reply, NULL);
	blocking_begin(BLOCKING_LONG);
	sem_wait(&full.was_put);
	blocking_end();
	assert_int_equal(thread_start(empty_later, NULL), 0);
	outbox_flush();
	assert_true(full.was_emptied);
}

static void a_reply_is_written_at_the_next_wait_and_in_order(void)
{
	char bytes[8] = "";
	int ends[2];

	assert_int_equal(pipe2(ends, O_CLOEXEC | O_NONBLOCK), 0);
	outbox_put(ends[1], &(struct iovec){ "one", 3 }, 1, (struct deadline){ 0 });
	assert_int_equal(read(ends[0], bytes, sizeof(bytes)), -1);
	outbox_put(ends[1], (struct iovec[]){ { "t", 1 }, { NULL, 0 }, { "wo", 2 } }, 3, (struct deadline){ 0 });
	blocking_begin(LEAVE_SEND);
	blocking_end();
	assert_int_equal(read(ends[0], bytes, sizeof(bytes)), 6);
	assert_string_equal(bytes, "onetwo");
}

static void cross_out(char *bytes, size_t len)
{
	memset(bytes, 'x', len);
}

static void only_a_late_reply_is_amended(void)
{
	const struct iovec pieces[] = { { "a", 1 }, { "bc", 2 } };
	char bytes[8] = "";
	int ends[2];

	assert_int_equal(pipe2(ends, O_CLOEXEC | O_NONBLOCK), 0);
	outbox_put(ends[1], pieces, 2, (struct deadline){ NO_DEADLINE, cross_out });
	outbox_put(ends[1], pieces, 2, (struct deadline){ monotonic_ns() - 1, cross_out });
	outbox_flush();
	assert_int_equal(read(ends[0], bytes, sizeof(bytes)), 6);
	assert_string_equal(bytes, "abcaxx");
}

static int serve_nothing(void *unused)
{
	(void)unused;
	return 0;
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		fiber_test(a_watch_is_called_by_one_thread_and_misses_nothing),
		fiber_test(a_reentrant_watch_is_called_side_by_side_and_waited_for),
		fiber_test(threads_that_come_back_do_not_all_stay_at_work),
		fiber_test(a_flush_waits_for_the_replies_of_other_threads),
		fiber_test(a_reply_is_written_at_the_next_wait_and_in_order),
		fiber_test(only_a_late_reply_is_amended),
	};

	peers_begin(NS_PER_S, serve_nothing);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
