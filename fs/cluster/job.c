#include "fs/cluster/job.h"

#include <stdio.h>
#include <string.h>

#include "fs/base/util.h"

struct job job;

void job_assign_homes(void)
{
	job.home_nodes = xrealloc(job.home_nodes, job.nr_nodes * sizeof(*job.home_nodes));
	for (uint32_t home = 0; home < job.nr_nodes; home++)
		job.home_nodes[home] = home;
	job.own_home = job.self;
}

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

static const char *const layout_names[] = {
	[LAYOUT_AUTO] = "auto",
	[LAYOUT_LOCAL] = "local",
	[LAYOUT_STRIPE] = "stripe",
};

int parse_layout(const char *text, enum layout *layout)
{
	for (size_t i = 0; i < ARRAY_SIZE(layout_names); i++)
		if (strcmp(text, layout_names[i]) == 0) {
			*layout = (enum layout)i;
			return 0;
		}
	return -EINVAL;
}

const char *layout_name(enum layout layout)
{
	return (size_t)layout < ARRAY_SIZE(layout_names) ? layout_names[layout] : "unknown";
}
