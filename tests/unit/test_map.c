/* A client's copy of a chunk map says what it was last told of each chunk, and gives back only what it never used. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>

#include <cmocka.h>

#include "fs/client/map.h"

#define NR_CHUNKS 64

static void random_extents_match_an_array(void **state)
{
	uint32_t volumes[NR_CHUNKS];
	unsigned int seed = 1;
	struct map map = { 0 };

	(void)state;
	for (size_t chunk = 0; chunk < NR_CHUNKS; chunk++)
		volumes[chunk] = NO_VOLUME;
	for (int step = 0; step < 2000; step++) {
		struct extent told = { .first = (uint64_t)rand_r(&seed) % NR_CHUNKS, .volume = (uint32_t)step % 5 },
			      found;
		uint64_t len = 1 + (uint64_t)rand_r(&seed) % 9;

		told.end = MIN(told.first + len, NR_CHUNKS);
		assert_true(map_learn(&map, 0, &told, 1, false));
		for (uint64_t chunk = told.first; chunk < told.end; chunk++)
			volumes[chunk] = told.volume;
		for (uint64_t chunk = 0; chunk < NR_CHUNKS; chunk++)
			assert_int_equal(map_find(&map, chunk, &found) ? found.volume : NO_VOLUME, volumes[chunk]);
	}
	map_free(&map);
}

static void a_generation_replaces_older_ones_and_refuses_them(void **state)
{
	const struct extent low = { 0, 1, 1, 0 }, high = { 1, 2, 2, 0 };
	struct map map = { 0 };
	struct extent found;

	(void)state;
	assert_true(map_learn(&map, 1, &low, 1, false));
	assert_true(map_learn(&map, 2, &high, 1, false));
	assert_false(map_learn(&map, 1, &low, 1, false));
	assert_false(map_find(&map, 0, &found));
	assert_true(map_find(&map, 1, &found));
	map_free(&map);
}

static void only_unused_chunks_go_back(void **state)
{
	const struct extent claimed[] = { { 0, 1, 0, 0 }, { 1, 9, 0, 1 }, { 9, 12, 1, 1 } };
	struct map map = { 0 };
	struct give_back unused;
	struct extent found;

	(void)state;
	map_learn(&map, 0, claimed, ARRAY_SIZE(claimed), true);
	assert_false(map_find(&map, 9, &found));
	map_use(&map, 3, 5);
	unused = map_give_back(&map);
	assert_int_equal(unused.first, 5);
	assert_int_equal(unused.end, 9);
	assert_true(map_find(&map, 4, &found));
	assert_false(map_find(&map, 5, &found));
	assert_int_equal(map_give_back(&map).end, 0);
	map_free(&map);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(random_extents_match_an_array),
		cmocka_unit_test(a_generation_replaces_older_ones_and_refuses_them),
		cmocka_unit_test(only_unused_chunks_go_back),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
