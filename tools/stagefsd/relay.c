/* Joins a launcher's pipes to a daemon's control socket, for a stagectl on a host that is no node. */
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "fs/control/lines.h"
#include "fs/control/startup.h"
#include "tools/stagefsd/node.h"

static bool pass_on(int from, int to)
{
	char data[65536];
	ssize_t len = read(from, data, sizeof(data));

	if (len < 0)
		return errno == EAGAIN || errno == EINTR;
	return len > 0 && write_all(to, data, (size_t)len, INT64_MAX) == 0;
}

int relay_main(const char *target)
{
	char *name = xasprintf("stagefs-%u-%s", outer_uid(), target);
	int fd = socket_connect(name);
	struct pollfd ends[] = { { .fd = STDIN_FILENO, .events = POLLIN }, { .fd = fd, .events = POLLIN } };

	free(name);
	signal(SIGPIPE, SIG_IGN);
	dprintf(STDOUT_FILENO, "\n" MARK_ANSWER "{\"connected\": %s}\n", fd < 0 ? "false" : "true");
	if (fd < 0)
		return 1;
	while (poll(ends, ARRAY_SIZE(ends), -1) >= 0 || errno == EINTR)
		if ((ends[0].revents && !pass_on(STDIN_FILENO, fd)) || (ends[1].revents && !pass_on(fd, STDOUT_FILENO)))
			break;
	close(fd);
	return 0;
}
