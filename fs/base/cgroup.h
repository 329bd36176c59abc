/* What this process's cgroups, of version 1 or 2, allow it. Each limit is the tightest on the way up to the root. */
#ifndef STAGEFS_BASE_CGROUP_H
#define STAGEFS_BASE_CGROUP_H

#include "fs/base/util.h"

/* UINT64_MAX stands for no limit. */
struct cgroup_limits {
	uint64_t cores; /* the quota of processor time, rounded up */
	uint64_t memory_bytes;
	uint64_t memory_left_bytes; /* the page cache counts as free, but files on tmpfs do not */
	bool is_unified;	    /* memory is counted by version 2 */
};

struct cgroup_limits cgroup_limits(void);
/* The same with other paths in place of /proc/self/cgroup and /sys/fs/cgroup. */
struct cgroup_limits cgroup_limits_at(const char *list, const char *root);

/*
 * What Slurm counts as the memory of this process's batch job on this host, with the page cache: version 2's figure for
 * the group above the job's steps. 0 if there is none.
 */
uint64_t cgroup_batch_job_bytes(void);

#endif
