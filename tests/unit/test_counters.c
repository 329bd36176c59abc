/* The counters keep their size through a long job with many files, and lose nothing that matters. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "fs/cluster/counters.h"

#define HOUR_NS (3600 * NS_PER_S)

static int64_t now_ns = 5 * NS_PER_S;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's name for a stand-in */
int64_t __wrap_monotonic_ns(void);
int64_t __wrap_monotonic_ns(void)
{
	return now_ns;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void a_week_fits_the_timeline(void **state)
{
	const int64_t start_ns = now_ns;
	uint64_t expected[NR_TIMELINE_STEPS] = { 0 };
	const struct counters *all;
	size_t nr_steps;

	(void)state;
	counters_start();
	for (int hour = 0; hour <= 168; hour++) {
		now_ns = start_ns + hour * HOUR_NS;
		counters_data(2, true, hour + 1, now_ns - 7);
		expected[hour * 3600 / 8192] += (uint64_t)hour + 1;
	}
	all = counters_read(&nr_steps);
	assert_int_equal(all->step_ns, 8192 * NS_PER_S);
	assert_int_equal(nr_steps, 74);
	assert_int_equal(all->data[true].ns, 169 * 7);
	for (size_t i = 0; i < NR_TIMELINE_STEPS; i++)
		assert_int_equal(all->timeline[i].bytes[true], expected[i]);
}

static void sizes_fall_into_their_classes(void **state)
{
	const int64_t results[] = { -EIO, 0, 1, 8191, 8192, MIB - 1, MIB, 64 * MIB };
	const uint64_t expected[NR_SIZE_CLASSES] = { [0] = 2, [1] = 1, [13] = 1, [14] = 1, [20] = 1, [21] = 2 };
	size_t nr_steps;

	(void)state;
	for (size_t i = 0; i < ARRAY_SIZE(results); i++)
		counters_data(3, false, results[i], now_ns);
	assert_memory_equal(counters_read(&nr_steps)->data[false].sizes, expected, sizeof(expected));
}

/* One is busy early and then idle; the other begins late, with the table full, and a little at a time. */
static void busy_files_outlast_a_million_others(void **state)
{
	const struct file_counts *busiest[2];
	uint64_t parent = 0;
	size_t nr_steps;

	(void)state;
	counters_data(4, true, 1000 * MIB, now_ns);
	counters_removed(4, false, 77, "early");
	for (uint64_t i = 0; i < 1000000; i++) {
		counters_opened(100 + i, false, false);
		if (i >= 500000 && i % 100 == 0)
			counters_data(5, true, 1, now_ns);
	}
	assert_int_equal(counters_busiest(busiest, 2), 2);
	assert_int_equal(busiest[0]->ino, 4);
	assert_int_equal(busiest[0]->bytes[true], 1000 * MIB);
	assert_int_equal(busiest[1]->ino, 5);
	assert_int_equal(busiest[1]->calls, 5000);
	assert_string_equal(counters_last_name(4, &parent), "early");
	assert_int_equal(parent, 77);
	assert_null(counters_last_name(5, &parent));
	assert_int_equal(counters_read(&nr_steps)->files_dropped, 1000004 - NR_COUNTED_FILES);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_week_fits_the_timeline),
		cmocka_unit_test(sizes_fall_into_their_classes),
		cmocka_unit_test(busy_files_outlast_a_million_others),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
