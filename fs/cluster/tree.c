#include "fs/cluster/tree.h"

#include <stdlib.h>

#include "fs/base/util.h"
#include "fs/cluster/job.h"

#define LEAST_NODES 8
#define MOST_WITHOUT_WIDE_TREE 16U
#define WIDE_FAN_OUT 8U

static uint32_t rank_of(uint32_t node, uint32_t root)
{
	return (node + job.nr_nodes - root) % job.nr_nodes;
}

uint32_t tree_parent(uint32_t node, uint32_t root)
{
	return (root + rank_of(node, root) / 2) % job.nr_nodes;
}

bool tree_has_children(uint32_t node, uint32_t root)
{
	return MAX(2 * rank_of(node, root), 1) < job.nr_nodes;
}

bool tree_is_used(void)
{
	return job.nr_nodes >= LEAST_NODES || tree_is_forced();
}

bool tree_is_forced(void)
{
	static int is_forced = -1;

	if (is_forced < 0)
		is_forced = getenv("STAGEFS_TEST_RELAYS") != NULL;
	return is_forced;
}

uint32_t wide_tree_fan_out(void)
{
	const uint32_t usual = job.nr_nodes <= MOST_WITHOUT_WIDE_TREE ? MOST_WITHOUT_WIDE_TREE : WIDE_FAN_OUT;

	return tree_is_forced() ? 2 : MIN(job.fan_out ? job.fan_out : usual, usual);
}

bool wide_tree_is_used(void)
{
	return job.nr_nodes > wide_tree_fan_out();
}

uint32_t wide_tree_parent(uint32_t node, uint32_t root)
{
	const uint32_t rank = rank_of(node, root);

	return rank ? (root + (rank - 1) / wide_tree_fan_out()) % job.nr_nodes : root;
}
