#include "fs/cluster/tree.h"

#include <stdlib.h>

#include "fs/cluster/job.h"

#define LEAST_NODES 8

uint32_t tree_parent(uint32_t node, uint32_t root)
{
	const uint32_t rank = (node + job.nr_nodes - root) % job.nr_nodes;

	return (root + rank / 2) % job.nr_nodes;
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
