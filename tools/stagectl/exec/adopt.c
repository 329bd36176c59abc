/*
 * libstagefs-enter.so, which a command with a namespace has in LD_PRELOAD (see enter.h).
 * Before main(), it hands the process to stagectl if a launcher has started it outside, or if it is an srun or ssh that
 * was called by its full path. The program is started afresh, since it was itself loaded from the bare directory.
 */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "fs/cluster/job.h"
#include "tools/stagectl/exec/enter.h"
#include "tools/stagectl/exec/static_ranks.h"

#define BOOT_ID_LEN 36

static bool has_entered(void)
{
	const char *mark = getenv(ENTERED_VARIABLE);
	char boot[BOOT_ID_LEN];
	struct stat mounts;
	bool same;
	int fd;

	if (!mark || !strchr(mark, ':') || stat("/proc/self/ns/mnt", &mounts) != 0 ||
	    strtoull(strrchr(mark, ':') + 1, NULL, 10) != mounts.st_ino)
		return false;
	fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return true;
	same = read(fd, boot, sizeof(boot)) == sizeof(boot) && strncmp(mark, boot, sizeof(boot)) == 0;
	close(fd);
	return same;
}

/* A container has a namespace of its own, which shows the cache at that path or nothing at all. */
static bool is_safe_here(const char *value)
{
	const char *directory = strchr(value, ':') + 1;
	char tag[64], device[32] = "", *line = NULL;
	struct stat info;
	bool found = false;
	size_t room = 0;
	FILE *table;

	if (*directory && stat(directory, &info) != 0)
		return errno == ENOENT;
	if (*directory)
		snprintf(device, sizeof(device), " %u:%u ", major(info.st_dev), minor(info.st_dev));
	snprintf(tag, sizeof(tag), "-%.*s-", (int)strcspn(value, ":"), value);
	table = fopen("/proc/self/mountinfo", "re");
	while (table && !found && getline(&line, &room, table) > 0)
		found = strstr(line, device) && strstr(line, " fuse.stagefs ") && strstr(line, tag);
	if (table)
		fclose(table);
	free(line);
	return found;
}

/* The name that exec was given, unless that was a script's. */
static const char *find_program(const char *typed, char *path)
{
	struct stat named, loaded;

	if (stat(typed, &named) == 0 && stat("/proc/self/exe", &loaded) == 0 && named.st_dev == loaded.st_dev &&
	    named.st_ino == loaded.st_ino)
		return typed;
	return realpath("/proc/self/exe", path) ? path : typed;
}

/* The words come from the kernel, since ld.so drops its own from argv. */
static _Noreturn void hand_over(const char *stagectl, const char *program)
{
	FILE *line = fopen("/proc/self/cmdline", "re");
	char **words = calloc(4, sizeof(*words));
	size_t count = 3, room = 0;

	while (line && words && getdelim(&words[count], &room, '\0', line) > 0) {
		char **more = realloc(words, (++count + 1) * sizeof(*words));

		if (!more)
			abort();
		words = more;
		words[count] = NULL;
		room = 0;
	}
	if (line && words) {
		words[0] = (char *)stagectl;
		words[1] = ARGUMENT_ADOPT;
		words[2] = (char *)program;
		words[count] = NULL;
		execv(stagectl, words);
	}
	fprintf(stderr, "stagectl: %s would not see the job's files, so it does not run: cannot run %s: %s\n", program,
		stagectl, strerror(errno));
	_exit(EXIT_CANNOT_ENTER);
}

static bool is_either(const char *path, const char *name, const char *other)
{
	return strcmp(basename(path), name) == 0 || strcmp(basename(path), other) == 0;
}

static void look(const char *value, const char *stagectl, const char *typed, char **argv)
{
	const char *rewritten = getenv(REWRITTEN_VARIABLE);
	char path[PATH_MAX];

	if (is_either(typed, "srun", "ssh") && find_program(typed, path) == typed) {
		if (rewritten && *rewritten == '1') {
			setenv(REWRITTEN_VARIABLE, "0", 1);
			return;
		}
		if (access(stagectl, X_OK) == 0)
			hand_over(stagectl, typed);
	}
	if (!is_either(typed, "stagectl", "stagefsd") && !has_entered() && !is_safe_here(value))
		hand_over(stagectl, find_program(typed, path));
	if (is_other_launcher(typed) && find_program(typed, path) == typed && access(stagectl, X_OK) == 0)
		bring_static_ranks(typed, argv, stagectl, value);
}

__attribute__((constructor)) static void adopt(int argc, char **argv)
{
	const char *value = either_form(NAMESPACE_VARIABLE), *stagectl = either_form(STAGECTL_VARIABLE);
	const char *typed = (const char *)getauxval(AT_EXECFN); /* NOLINT(performance-no-int-to-ptr) */
	const int saved = errno;

	if (value && strchr(value, ':') && stagectl && typed && argc)
		look(value, stagectl, typed, argv);
	errno = saved;
}
