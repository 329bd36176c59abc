/* --cpus. Linux binds threads, not processes, so each is bound; later threads and children inherit that. */
#include <dirent.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/text.h"
#include "tools/stagefsd/node.h"

#define SET_BYTES CPU_ALLOC_SIZE(MAX_CPUS)

static int bind_threads(const cpu_set_t *set)
{
	DIR *threads = opendir("/proc/self/task");
	const struct dirent *entry;
	int err = 0;

	if (!threads)
		return -errno;
	while (!err && (entry = readdir(threads)))
		if (*entry->d_name != '.' &&
		    sched_setaffinity((pid_t)strtol(entry->d_name, NULL, 10), SET_BYTES, set) != 0 && errno != ESRCH)
			err = -errno;
	closedir(threads);
	return err;
}

int cpus_confine(const char *list, json_t *warnings, struct reason *why)
{
	cpu_set_t *set = xcalloc(1, SET_BYTES);
	bool cpus[MAX_CPUS];
	int nr_wanted, err = parse_cpus(list, cpus);

	for (size_t cpu = 0; !err && cpu < MAX_CPUS; cpu++)
		if (cpus[cpu])
			CPU_SET_S(cpu, SET_BYTES, set);
	nr_wanted = CPU_COUNT_S(SET_BYTES, set);
	if (!err)
		err = bind_threads(set);
	if (!err && sched_getaffinity(0, SET_BYTES, set) == 0 && CPU_COUNT_S(SET_BYTES, set) < nr_wanted)
		json_array_append_new(warnings, json_sprintf("it may use only %d of the %d cores in --cpus",
							     CPU_COUNT_S(SET_BYTES, set), nr_wanted));
	free(set);
	if (err)
		return reason_set(why, err, "cannot run on the cores %.200s: %s; choose other --cpus", list,
				  err == -EINVAL ? "the node has none of them, or the job may not use them"
						 : strerror(-err));
	return 0;
}
