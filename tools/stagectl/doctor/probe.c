/* Runs one of stagefsd's trials, and waits a bounded time for what it found. */
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/control/lines.h"
#include "fs/control/startup.h"
#include "tools/stagectl/doctor/doctor.h"

#define PROBE_S 20

static char *probe_program(void)
{
	char self[PATH_MAX] = "";
	char *slash = readlink("/proc/self/exe", self, sizeof(self) - 1) < 0 ? NULL : strrchr(self, '/');

	return xasprintf("%.*sstagefsd", slash ? (int)(slash + 1 - self) : 0, self);
}

/* Returns the pipe that has its output, or -errno. */
static int start(char **words, pid_t *pid)
{
	posix_spawn_file_actions_t actions;
	int ends[2], err;

	if (pipe2(ends, O_CLOEXEC) != 0)
		return -errno;
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
	posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
	err = posix_spawn(pid, words[0], &actions, NULL, words, environ);
	posix_spawn_file_actions_destroy(&actions);
	close(ends[1]);
	if (err)
		close(ends[0]);
	return err ? -err : ends[0];
}

/* Reads to the end. Returns -ETIMEDOUT if that does not come. */
static int listen_to(int fd, json_t **found, struct reason *said)
{
	const int64_t deadline_ns = awake_ns() + PROBE_S * NS_PER_S;
	struct lines lines = { 0 };
	int err;

	while (!(err = wait_ready(fd, POLLIN, deadline_ns)) && !(err = lines_fill(&lines, fd))) {
		for (const char *line; (line = lines_take(&lines));) {
			size_t len = strlen(said->text);

			if (!*found && !(*found = line_decode(PROBE_MARK, line)) && *line)
				snprintf(said->text + len, sizeof(said->text) - len, "%s%s", len ? "; " : "", line);
		}
	}
	lines_free(&lines);
	return err;
}

json_t *probe(const char *what, const char *first, const char *second)
{
	char *words[] = { probe_program(), ARGUMENT_PROBE, (char *)what, (char *)first, (char *)second, NULL };
	struct reason said = { "" };
	json_t *found = NULL;
	pid_t pid = 0;
	int fd = start(words, &pid), status = 0;

	if (fd < 0) {
		reason_set(&said, fd, "cannot run %s: %s", words[0], strerror(-fd));
	} else if (listen_to(fd, &found, &said) == -ETIMEDOUT) {
		/* It may be stuck in a driver, and so is not waited for. */
		kill(pid, SIGKILL);
		reason_set(&said, -ETIMEDOUT, "the trial did not end in %d s", PROBE_S);
	} else if (waitpid(pid, &status, 0) == pid && WIFSIGNALED(status) && !found) {
		reason_set(&said, -EINTR, "the trial was killed: %s", strsignal(WTERMSIG(status)));
	}
	if (fd >= 0)
		close(fd);
	if (!found)
		found = json_pack("{s:i}", "error", ECHILD);
	if (!*said.text)
		reason_set(&said, 0, "%s", strerror((int)json_get_int(found, "error")));
	json_object_set_new(found, "said", json_bytes(said.text));
	free(words[0]);
	return found;
}
