#include "fs/base/cgroup.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Version 1 shows no limit as a number near 2^63. */
#define LARGEST_LIMIT (1ULL << 62)

struct group {
	char *directory;
	size_t root_len;
	bool is_unified;
};

static bool lists(char *controllers, const char *wanted)
{
	while (controllers)
		if (strcmp(strsep(&controllers, ","), wanted) == 0)
			return true;
	return false;
}

/* A line is "NUMBER:CONTROLLERS:PATH". Version 2's names no controller, and has those that no other line names. */
static struct group find_group(const char *list, const char *root, const char *controller)
{
	FILE *lines = fopen(list, "re");
	struct group group = { 0 };
	char *line = NULL;
	size_t room = 0;

	while (lines && (!group.directory || group.is_unified) && getline(&line, &room, lines) > 0) {
		char *path = line, *controllers = strsep(&path, ":") && path ? strsep(&path, ":") : NULL;

		if (!controllers || !path || (*controllers && !lists(controllers, controller)))
			continue;
		path[strcspn(path, "\n")] = '\0';
		free(group.directory);
		group.is_unified = !*controllers;
		group.directory = xasprintf("%s/%s%s", root, group.is_unified ? "" : controller, path);
		group.root_len = strlen(group.directory) - strlen(path);
	}
	free(line);
	if (lines)
		fclose(lines);
	return group;
}

/* A container may see only its own group, at the root. The levels below that then have no files. */
static void go_up(struct group *group)
{
	char *slash = strrchr(group->directory + group->root_len, '/');

	if (slash) {
		*slash = '\0';
		return;
	}
	free(group->directory);
	group->directory = NULL;
}

/* The number after the word `key`, or with no key the file's word number `index`. `otherwise` if there is none. */
static uint64_t read_number(const struct group *group, const char *name, const char *key, int index, uint64_t otherwise)
{
	char *path = xasprintf("%s/%s", group->directory, name), word[64];
	FILE *file = fopen(path, "re");
	uint64_t number = UINT64_MAX;
	bool is_next = !key && !index;

	for (int i = 1; file && fscanf(file, "%63s", word) == 1; i++) {
		if (is_next) {
			number = *word >= '0' && *word <= '9' ? strtoull(word, NULL, 10) : UINT64_MAX;
			break;
		}
		is_next = key ? strcmp(word, key) == 0 : i == index;
	}
	if (file)
		fclose(file);
	free(path);
	return number < LARGEST_LIMIT ? number : otherwise;
}

static void limit_cores(const struct group *group, struct cgroup_limits *limits)
{
	const bool unified = group->is_unified;
	const uint64_t quota = read_number(group, unified ? "cpu.max" : "cpu.cfs_quota_us", NULL, 0, 0);
	const uint64_t period =
		quota ? read_number(group, unified ? "cpu.max" : "cpu.cfs_period_us", NULL, unified, 0) : 0;

	if (period)
		limits->cores = MIN(limits->cores, (quota + period - 1) / period);
}

static void limit_memory(const struct group *group, struct cgroup_limits *limits)
{
	const bool unified = group->is_unified;
	const uint64_t most = read_number(group, unified ? "memory.max" : "memory.limit_in_bytes", NULL, 0, UINT64_MAX);
	uint64_t used;

	if (most == UINT64_MAX)
		return;
	used = read_number(group, "memory.stat", unified ? "anon" : "total_rss", 0, 0) +
	       read_number(group, "memory.stat", unified ? "shmem" : "total_shmem", 0, 0);
	limits->memory_bytes = MIN(limits->memory_bytes, most);
	limits->memory_left_bytes = MIN(limits->memory_left_bytes, most - MIN(most, used));
}

struct cgroup_limits cgroup_limits_at(const char *list, const char *root)
{
	struct group cpu = find_group(list, root, "cpu"), memory = find_group(list, root, "memory");
	struct cgroup_limits limits = { UINT64_MAX, UINT64_MAX, UINT64_MAX, memory.is_unified };

	for (; cpu.directory; go_up(&cpu))
		limit_cores(&cpu, &limits);
	for (; memory.directory; go_up(&memory))
		limit_memory(&memory, &limits);
	return limits;
}

struct cgroup_limits cgroup_limits(void)
{
	return cgroup_limits_at("/proc/self/cgroup", "/sys/fs/cgroup");
}

uint64_t cgroup_batch_job_bytes(void)
{
	struct group group = find_group("/proc/self/cgroup", "/sys/fs/cgroup", "memory");
	char *step = group.directory ? strstr(group.directory + group.root_len, "/step_") : NULL;
	uint64_t bytes = 0;

	if (step) {
		*step = '\0';
		bytes = read_number(&group, "memory.current", NULL, 0, 0);
	}
	free(group.directory);
	return bytes;
}
