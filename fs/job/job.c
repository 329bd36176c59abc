#include "fs/job/job.h"

struct job job;

uint32_t tree_groups(uint32_t count, uint32_t fan_out)
{
	uint64_t most = 1;

	while (most * fan_out < count)
		most = most * fan_out + 1;
	return (uint32_t)((count + most - 1) / most);
}
