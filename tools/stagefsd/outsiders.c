/*
 * The last guard of a job's namespace. A static program, or one whose LD_PRELOAD was replaced, stays outside if a
 * launcher other than srun or ssh starts it. It would compute from stale files, and its results would be missed. So it
 * is ended, and `run` says why. Only a process that has the job's random tag in its environment is ever signalled.
 */
#include <dirent.h>
#include <elf.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/base/paths.h"
#include "fs/base/proc.h"
#include "fs/cluster/launcher.h"
#include "fs/cluster/options.h"
#include "fs/control/namespace.h"
#include "fs/control/ranks.h"
#include "fs/loop/loop.h"
#include "tools/stagefsd/node.h"

#define ROUND_NS (2 * NS_PER_S)
/* One look is many reads, and may straddle an exec. */
#define SECOND_LOOK_US 500000
#define COMM_BYTES 32

static char last_ended[COMM_BYTES];
static struct mutex looking;

static const char *bare_directory(void)
{
	return node.options.in_place ? job.backing_path : job.mount_path;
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

static bool has_our_tag(const char *value)
{
	struct tag tag;

	return value && tag_parse(value, &tag) && tag_equal(&tag, &node.tag);
}

/*
 * A batch job that the command has submitted inherits the tag. So do the helpers of an srun whose tasks will enter,
 * such as the site's task prolog.
 */
static bool is_commands(char *const *environment)
{
	const char *batch_id = batch_job_id_in(environment);

	return (has_our_tag(environment_get(environment, NAMESPACE_VARIABLE)) ||
		has_our_tag(environment_get(environment, OPEN_MPI_PREFIX NAMESPACE_VARIABLE))) &&
	       (!batch_id || tag_of_batch(&node.tag, batch_id)) && !environment_get(environment, REWRITTEN_VARIABLE);
}

static bool has_loader(int process_fd)
{
	int fd = openat(process_fd, "auxv", O_RDONLY | O_CLOEXEC);
	unsigned long pairs[64][2] = { 0 };
	const bool known = read(fd, pairs, sizeof(pairs)) > 0;

	close_once(&fd);
	for (size_t i = 0; known && i < ARRAY_SIZE(pairs); i++)
		if (pairs[i][0] == AT_BASE)
			return pairs[i][1] != 0;
	return false;
}

/* The library will see to it, however long the loader takes to fetch that from a busy file system. */
static bool has_library(int process_fd, char *const *environment)
{
	const char *preloaded = environment_get(environment, "LD_PRELOAD");
	bool has = preloaded && strstr(preloaded, "/" NAMESPACE_LIBRARY) && has_loader(process_fd);
	char **maps = has ? NULL : ranks_read_entries(process_fd, "maps", '\n');

	for (size_t i = 0; !has && maps[i]; i++)
		has = strstr(maps[i], "/" NAMESPACE_LIBRARY) != NULL;
	words_free(maps);
	return has;
}

static bool is_outside(int process_fd)
{
	struct stat mounts;

	return fstatat(process_fd, "ns/mnt", &mounts, 0) == 0 && (int64_t)mounts.st_ino == namespace_inode("mnt");
}

/* Fills in its name. */
static bool is_outsider(int process_fd, char *name, size_t size)
{
	char **environment;
	bool strays;
	ssize_t len;
	int fd;

	if (!is_outside(process_fd) || !uses_bare_directory(process_fd))
		return false;
	environment = ranks_read_entries(process_fd, "environ", '\0');
	strays = is_commands(environment) && !has_library(process_fd, environment);
	words_free(environment);
	if (!strays)
		return false;
	fd = openat(process_fd, "comm", O_RDONLY | O_CLOEXEC);
	len = read(fd, name, size - 1);
	close_once(&fd);
	name[MAX(len - 1, 0)] = '\0';
	/* It may have entered meanwhile. */
	return len > 0 && !ranks_is_launcher(name) && is_outside(process_fd);
}

/* By its descriptor, which no later process can take over. Before Linux 5.1, that vouches for the ID just before. */
static bool end_process(int process_fd, pid_t pid)
{
#ifdef SYS_pidfd_send_signal
	if (syscall(SYS_pidfd_send_signal, process_fd, SIGKILL, NULL, 0) == 0)
		return true;
#endif
	return is_outside(process_fd) && kill(pid, SIGKILL) == 0;
}

static void look_around(void)
{
	pid_t *pids = proc_processes();
	bool waited = false;

	for (const pid_t *next = pids; *next; next++) {
		const pid_t pid = *next;
		const int fd = proc_is_own(pid) ? proc_open_directory(pid) : -1;
		char name[COMM_BYTES];

		if (fd < 0)
			continue;
		if (is_outsider(fd, name, sizeof(name))) {
			usleep(waited ? 0 : SECOND_LOOK_US);
			if (is_outsider(fd, name, sizeof(name)) && end_process(fd, pid)) {
				memcpy(last_ended, name, sizeof(name));
				log_error("ended %s, process %d, which ran outside the job's namespace", name,
					  (int)pid);
				waited = true;
			}
		}
		close(fd);
	}
	free(pids);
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
