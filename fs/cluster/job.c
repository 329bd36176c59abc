#include "fs/cluster/job.h"

#include <stdio.h>

struct job job;

uint32_t tree_groups(uint32_t count, uint32_t fan_out)
{
	uint64_t most = 1;

	while (most * fan_out < count)
		most = most * fan_out + 1;
	return (uint32_t)((count + most - 1) / most);
}

void job_guard_secret(void)
{
	/* A limit on their size would not do: the kernel ignores it where it pipes cores to a program. */
	FILE *filter = fopen("/proc/self/coredump_filter", "we");

	if (!filter)
		return;
	fputs("0", filter);
	fclose(filter);
}
