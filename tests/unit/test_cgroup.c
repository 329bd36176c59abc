/* The limits of cgroups, read from trees that are laid out as the kernel's are. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/cgroup.h"

static int remove_one(const char *path, const struct stat *info, int kind, struct FTW *place)
{
	(void)info;
	(void)kind;
	(void)place;
	return remove(path);
}

/* `files` has a path and a text for each, and then NULL. The first text is the list of groups. */
static struct cgroup_limits limits_of(const char *const *files)
{
	char top[] = "/tmp/sfs-cgroup-XXXXXX", *list = NULL;
	struct cgroup_limits limits;

	assert_non_null(mkdtemp(top));
	for (; *files; files += 2) {
		char *path = xasprintf("%s/%s", top, files[0]);
		FILE *file;

		for (char *slash = path + strlen(top); (slash = strchr(slash + 1, '/')); *slash = '/') {
			*slash = '\0';
			mkdir(path, 0700);
		}
		assert_non_null(file = fopen(path, "we"));
		fputs(files[1], file);
		fclose(file);
		if (list)
			free(path);
		else
			list = path;
	}
	limits = cgroup_limits_at(list, top);
	free(list);
	assert_int_equal(nftw(top, remove_one, 8, FTW_DEPTH | FTW_PHYS), 0);
	return limits;
}

static void the_tightest_level_counts(void **state)
{
	/* clang-format off */
	const struct cgroup_limits limits = limits_of((const char *[]){
		"list", "0::/job/step/task\n",
		"job/cpu.max", "250000 100000\n",
		"job/step/cpu.max", "400000 50000\n",
		"job/step/task/cpu.max", "max 100000\n",
		"job/memory.max", "1000\n",
		"job/memory.stat", "anon 500\nfile 400\nshmem 200\nanon_thp 100\n",
		"job/step/memory.max", "900\n",
		"job/step/memory.stat", "anon 100\nshmem 200\n",
		"job/step/task/memory.max", "max\n", NULL });
	/* clang-format on */

	(void)state;
	assert_int_equal(limits.cores, 3);
	assert_int_equal(limits.memory_bytes, 900);
	assert_int_equal(limits.memory_left_bytes, 300);
	assert_true(limits.is_unified);
}

static void version_1_in_a_container(void **state)
{
	/* clang-format off */
	const struct cgroup_limits limits = limits_of((const char *[]){
		"list", "5:cpuset:/a\n4:cpu,cpuacct:/pods/a\n3:memory:/pods/a\n0::/\n",
		"cpu/cpu.cfs_quota_us", "50000\n",
		"cpu/cpu.cfs_period_us", "100000\n",
		"memory/memory.limit_in_bytes", "4096\n",
		"memory/memory.stat", "rss 1\ntotal_rss 4000\ntotal_shmem 1000\n", NULL });
	/* clang-format on */

	(void)state;
	assert_int_equal(limits.cores, 1);
	assert_int_equal(limits.memory_bytes, 4096);
	assert_int_equal(limits.memory_left_bytes, 0);
	assert_false(limits.is_unified);
}

static void no_limits(void **state)
{
	const struct cgroup_limits limits =
		limits_of((const char *[]){ "list", "2:cpu:/\n1:memory:/\n", "cpu/cpu.cfs_quota_us", "-1\n",
					    "memory/memory.limit_in_bytes", "9223372036854771712\n", NULL });

	(void)state;
	assert_int_equal(limits.cores, UINT64_MAX);
	assert_int_equal(limits.memory_bytes, UINT64_MAX);
	assert_int_equal(cgroup_limits_at("/nonexistent", "/nonexistent").memory_left_bytes, UINT64_MAX);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_tightest_level_counts),
		cmocka_unit_test(version_1_in_a_container),
		cmocka_unit_test(no_limits),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
