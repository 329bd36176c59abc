/*
 * The last guard of a job's namespace. A static program, or one whose LD_PRELOAD was replaced, stays outside if a
 * launcher other than srun or ssh starts it. It would compute from stale files, and its results would be missed. So it
 * is ended, and `run` says why.
 */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/base/paths.h"
#include "fs/control/namespace.h"
#include "fs/control/ranks.h"
#include "fs/loop/loop.h"
#include "tools/stagefsd/node.h"

#define ROUND_NS (2 * NS_PER_S)
/* Far longer than from an exec until the loader has mapped what is to be preloaded. */
#define SECOND_LOOK_US 500000
#define COMM_BYTES 32

static char last_ended[COMM_BYTES];
static struct mutex looking;

static const char *bare_directory(void)
{
	return node.options.in_place ? job.backing_path : job.mount_path;
}

static bool has_entry(int process_fd, const char *name, int separator, const char *text)
{
	const int fd = openat(process_fd, name, O_RDONLY | O_CLOEXEC);
	FILE *file = fd < 0 ? NULL : fdopen(fd, "r");
	char *entry = NULL;
	bool found = false;
	size_t room = 0;

	while (file && !found && getdelim(&entry, &room, separator, file) > 0)
		found = strstr(entry, text) != NULL;
	if (file)
		fclose(file);
	free(entry);
	return found;
}

static bool leads_in(int dir_fd, const char *name)
{
	char target[PATH_MAX] = "";

	return readlinkat(dir_fd, name, target, sizeof(target) - 1) > 0 && path_below(target, bare_directory());
}

/* The standard three may be the batch system's own files. */
static bool uses_bare_directory(int process_fd)
{
	const int fd = openat(process_fd, "fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	bool uses = leads_in(process_fd, "cwd") || leads_in(process_fd, "exe");
	DIR *files = fd < 0 ? NULL : fdopendir(fd);

	for (const struct dirent *entry; files && !uses && (entry = readdir(files));)
		uses = strtol(entry->d_name, NULL, 10) > STDERR_FILENO && leads_in(fd, entry->d_name);
	if (files)
		closedir(files);
	return uses;
}

/* Fills in its name. */
static bool is_outsider(int process_fd, char *name, size_t size)
{
	char mark[64];
	struct stat mounts;
	ssize_t len;
	int fd;

	snprintf(mark, sizeof(mark), NAMESPACE_VARIABLE "=%s:", node.tag.text);
	if (fstatat(process_fd, "ns/mnt", &mounts, 0) != 0 || (int64_t)mounts.st_ino != namespace_inode("mnt") ||
	    !uses_bare_directory(process_fd) || !has_entry(process_fd, "environ", '\0', mark) ||
	    has_entry(process_fd, "maps", '\n', "/" NAMESPACE_LIBRARY))
		return false;
	fd = openat(process_fd, "comm", O_RDONLY | O_CLOEXEC);
	len = read(fd, name, size - 1);
	if (fd >= 0)
		close(fd);
	name[MAX(len - 1, 0)] = '\0';
	return len > 0 && !ranks_is_launcher(name);
}

static void look_around(void)
{
	DIR *proc = opendir("/proc");
	bool waited = false;

	for (const struct dirent *entry; proc && (entry = readdir(proc));) {
		const pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
		struct stat info;
		char name[COMM_BYTES];
		int fd;

		if (pid <= 0 || fstatat(dirfd(proc), entry->d_name, &info, 0) != 0 || info.st_uid != geteuid() ||
		    (fd = openat(dirfd(proc), entry->d_name, O_PATH | O_CLOEXEC)) < 0)
			continue;
		if (is_outsider(fd, name, sizeof(name))) {
			usleep(waited ? 0 : SECOND_LOOK_US);
			if (is_outsider(fd, name, sizeof(name))) {
				memcpy(last_ended, name, sizeof(name));
				log_error("ending %s, process %d, which runs outside the job's namespace", name,
					  (int)pid);
				kill(pid, SIGKILL);
				waited = true;
			}
		}
		close(fd);
	}
	if (proc)
		closedir(proc);
}

void outsiders_watch(void *unused)
{
	(void)unused;
	for (fiber_sleep(ROUND_NS); !node.stopping; fiber_sleep(ROUND_NS)) {
		mutex_lock(&looking);
		blocking_begin(BLOCKING_LONG);
		look_around();
		blocking_end();
		mutex_unlock(&looking);
	}
}

json_t *outsiders_ended(void)
{
	json_t *name;

	mutex_lock(&looking);
	name = json_bytes(*last_ended ? last_ended : NULL);
	mutex_unlock(&looking);
	return name;
}
