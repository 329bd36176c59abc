#include "fs/base/clock.h"

#include <stdatomic.h>
#include <unistd.h>

#include "fs/base/thread.h"

#define AWAKE_ORIGIN_NS (1LL << 60)
#define LONGEST_SLEEP_NS (50 * NS_PER_MS)
/* The most that a pause counts. The rest of it is room for a sleeper who is woken late. */
#define LONGEST_GAP_NS (3 * LONGEST_SLEEP_NS)

int64_t awake_ns(void)
{
	static _Atomic int64_t read_at_ns, value_ns = AWAKE_ORIGIN_NS;
	const int64_t now_ns = monotonic_ns();

	for (int64_t before_ns = read_at_ns; before_ns < now_ns;)
		if (atomic_compare_exchange_weak(&read_at_ns, &before_ns, now_ns)) {
			value_ns += MIN(now_ns - before_ns, LONGEST_GAP_NS);
			break;
		}
	return value_ns;
}

static void *keep_time(void *arg)
{
	for (;; awake_ns())
		usleep(LONGEST_SLEEP_NS / NS_PER_US);
	return arg;
}

void awake_keep_time(void)
{
	thread_start(keep_time, NULL);
}

static bool is_awake_time(int64_t deadline_ns)
{
	return deadline_ns > AWAKE_ORIGIN_NS / 2 && deadline_ns != INT64_MAX;
}

int64_t time_left_ns(int64_t deadline_ns)
{
	const int64_t now_ns = is_awake_time(deadline_ns) ? awake_ns() : monotonic_ns();

	return deadline_ns > now_ns ? deadline_ns - now_ns : 0;
}

int64_t sleep_time_ns(int64_t deadline_ns)
{
	const int64_t left_ns = time_left_ns(deadline_ns);

	return is_awake_time(deadline_ns) ? MIN(left_ns, LONGEST_SLEEP_NS) : left_ns;
}

int64_t wake_time_ns(int64_t deadline_ns)
{
	return is_awake_time(deadline_ns) ? monotonic_ns() + sleep_time_ns(deadline_ns) : deadline_ns;
}
