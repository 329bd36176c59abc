#include "tools/stagefsd/helper.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/control/startup.h"

static int await_answer(struct helper *helper, json_t *answer, struct reason *why)
{
	json_t *said = NULL;
	char *error;
	int err = 0;

	while (!err && !said) {
		const char *line = lines_take(&helper->lines);

		if (line)
			said = line_decode(MARK_ANSWER, line);
		else if ((err = lines_fill(&helper->lines, helper->fd)) == -EAGAIN)
			err = wait_ready(helper->fd, POLLIN, INT64_MAX);
	}
	error = json_get_bytes(said, "error");
	if (err || error)
		err = reason_set(why, -EIO, "%s", error ? error : "a helper process of stagefsd has ended early");
	else
		json_object_update(answer, said);
	free(error);
	json_decref(said);
	return err;
}

static int spawn(pid_t *pid, int fd)
{
	char *argv[] = { "stagefsd", ARGUMENT_NODE, NULL };
	posix_spawn_file_actions_t actions;
	int err;

	posix_spawn_file_actions_init(&actions);
	err = -posix_spawn_file_actions_adddup2(&actions, fd, STDIN_FILENO);
	if (!err)
		err = -posix_spawn_file_actions_adddup2(&actions, fd, STDOUT_FILENO);
	if (!err)
		err = -posix_spawn(pid, "/proc/self/exe", &actions, NULL, argv, environ);
	posix_spawn_file_actions_destroy(&actions);
	return err;
}

int helper_start(struct helper *helper, struct reason *why)
{
	int ends[2], err = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) ? -errno : 0;
	pid_t pid = 0;

	if (!err) {
		err = spawn(&pid, ends[1]);
		close(ends[1]);
		if (err)
			close(ends[0]);
	}
	if (err)
		return reason_set(why, err, "cannot start a process: %s", strerror(-err));
	fcntl(ends[0], F_SETFL, O_NONBLOCK);
	*helper = (struct helper){ .pid = pid, .fd = ends[0] };
	return await_answer(helper, NULL, why);
}

int helper_ask(struct helper *helper, json_t *order, json_t *answer, struct reason *why)
{
	char *line = line_encode(MARK_ORDER, order);

	/* If this fails, so does the read. */
	write_all(helper->fd, line, strlen(line), INT64_MAX);
	free(line);
	json_decref(order);
	return await_answer(helper, answer, why);
}

void helper_end(struct helper *helper)
{
	if (!helper->pid)
		return;
	close(helper->fd);
	waitpid(helper->pid, NULL, 0);
	lines_free(&helper->lines);
	helper->pid = 0;
}
