/* Partners and witnesses in jobs of every size, and the verdict on a second copy. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "fs/cluster/job.h"
#include "fs/mirror/editions.h"

#define MOST_NODES 70

struct stores {
	struct editions said[MOST_NODES];
	bool is_missing[MOST_NODES];
};

static const struct editions *editions_of(void *arg, uint32_t node)
{
	const struct stores *stores = arg;

	return stores->is_missing[node] ? NULL : &stores->said[node];
}

static void test_every_node_keeps_one_copy_and_has_room_for_its_floors(void **state)
{
	(void)state;
	for (uint32_t count = 2; count <= MOST_NODES; count++) {
		size_t nr_floors[MOST_NODES] = { 0 };

		for (uint32_t node = 0; node < count; node++) {
			const uint32_t partner = partner_of(node, count);
			uint32_t witnesses[MAX_WITNESSES];
			const size_t nr_witnesses = witnesses_of(node, count, witnesses);

			assert_true(partner != node && ward_of(partner, count) == node);
			assert_true(count < 4 || (partner != (node + 1) % count && node != (partner + 1) % count));
			assert_int_equal(nr_witnesses, MIN(count - 2, MAX_WITNESSES));
			nr_floors[partner]++;
			for (size_t i = 0; i < nr_witnesses; i++) {
				assert_true(witnesses[i] != node && witnesses[i] != partner);
				assert_true(nr_floors[witnesses[i]]++ <= MAX_WITNESSES);
			}
		}
	}
}

static void test_a_copy_is_current_only_above_every_floor(void **state)
{
	const uint32_t count = 8, node = 2, partner = 6;
	struct stores stores = { .is_missing[2] = true };
	uint32_t witnesses[MAX_WITNESSES];

	(void)state;
	witnesses_of(node, count, witnesses);
	assert_int_equal(editions_judge(node, count, editions_of, &stores), COPY_BEHIND);
	stores.said[partner].copy = 5;
	stores.said[witnesses[0]].floors[0] = (struct edition_floor){ node + 1, 9 };
	stores.said[witnesses[0]].floors[1] = (struct edition_floor){ node, 5 };
	assert_int_equal(editions_judge(node, count, editions_of, &stores), COPY_CURRENT);
	for (size_t i = 0; i <= MAX_WITNESSES; i++) {
		struct stores told = stores;

		told.said[i < MAX_WITNESSES ? witnesses[i] : partner].floors[i == 0] =
			(struct edition_floor){ node, 6 };
		assert_int_equal(editions_judge(node, count, editions_of, &told), COPY_BEHIND);
	}
	for (size_t i = 0; i < MAX_WITNESSES; i++) {
		assert_int_equal(editions_judge(node, count, editions_of, &stores), COPY_CURRENT);
		stores.is_missing[witnesses[i]] = true;
	}
	assert_int_equal(editions_judge(node, count, editions_of, &stores), COPY_UNSURE);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_every_node_keeps_one_copy_and_has_room_for_its_floors),
		cmocka_unit_test(test_a_copy_is_current_only_above_every_floor),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
