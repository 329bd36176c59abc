#include "fs/base/proc.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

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
