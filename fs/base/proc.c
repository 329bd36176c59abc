#include "fs/base/proc.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/util.h"

int proc_open(pid_t thread, const char *name)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/task/%d/%s", (int)thread, (int)thread, name);
	return open(path, O_RDONLY | O_CLOEXEC);
}

bool proc_read_open(int fd, char *text, size_t size)
{
	const ssize_t len = fd < 0 ? 0 : pread(fd, text, size - 1, 0);

	text[len < 0 ? 0 : len] = '\0';
	return len > 0;
}

bool proc_read(pid_t thread, const char *name, char *text, size_t size)
{
	const int fd = proc_open(thread, name);
	const bool shown = proc_read_open(fd, text, size);

	if (fd >= 0)
		close(fd);
	return shown;
}

char proc_state(pid_t thread)
{
	static const char label[] = "\nState:\t";
	char text[256];
	const char *at;

	if (!proc_read(thread, "status", text, sizeof(text)))
		return errno == ENOENT || errno == ESRCH ? PROC_GONE : PROC_UNKNOWN;
	at = strstr(text, label);
	if (!at)
		return PROC_UNKNOWN;
	return at[strlen(label)];
}

int64_t proc_ran_ns(pid_t thread)
{
	char text[64];

	return proc_read(thread, "schedstat", text, sizeof(text)) ? strtoll(text, NULL, 10) : -1;
}

static pid_t *list_ids(const char *path, pid_t spared)
{
	DIR *dir = opendir(path);
	pid_t *ids = xmalloc(sizeof(*ids));
	size_t count = 0;

	for (const struct dirent *entry; dir && (entry = readdir(dir));) {
		const pid_t id = (pid_t)strtol(entry->d_name, NULL, 10);

		if (id <= 0 || id == spared)
			continue;
		ids[count++] = id;
		if (!(count & (count - 1)))
			ids = xrealloc(ids, 2 * count * sizeof(*ids));
	}
	if (dir)
		closedir(dir);
	ids[count] = 0;
	return ids;
}

pid_t *proc_processes(void)
{
	return list_ids("/proc", getpid());
}

pid_t *proc_threads(pid_t process)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/%d/task", (int)process);
	return list_ids(path, 0);
}

bool proc_is_own(pid_t process)
{
	char path[32];
	struct stat info;

	snprintf(path, sizeof(path), "/proc/%d", (int)process);
	return !stat(path, &info) && info.st_uid == geteuid();
}

int proc_open_directory(pid_t process)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/%d", (int)process);
	return open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}
