#include "fs/base/proc.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

bool proc_read(pid_t thread, const char *name, char *text, size_t size)
{
	ssize_t len;
	int fd;

	snprintf(text, size, "/proc/%d/task/%d/%s", (int)thread, (int)thread, name);
	fd = open(text, O_RDONLY | O_CLOEXEC);
	len = fd < 0 ? 0 : read(fd, text, size - 1);
	if (fd >= 0)
		close(fd);
	text[len < 0 ? 0 : len] = '\0';
	return len > 0;
}
