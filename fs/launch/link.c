#include "fs/launch/link.h"

#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/control/startup.h"

void link_write(struct launcher_link *link)
{
	size_t len = json_string_length(link->order);
	ssize_t sent = write(link->child.input_fd, json_string_value(link->order) + link->sent, len - link->sent);

	if (sent > 0)
		link->sent += (size_t)sent;
	if (link->sent == len || (sent < 0 && errno != EAGAIN)) {
		json_decref(link->order);
		link->order = NULL;
	}
}

void link_send(struct launcher_link *link, const json_t *order)
{
	char *line = line_encode("\n" MARK_ORDER, order);

	json_decref(link->order);
	link->order = json_string_nocheck(line);
	link->sent = 0;
	free(line);
	link_write(link);
}

bool link_read_errors(struct launcher_link *link)
{
	return output_tail_read(&link->said, &link->child.error_fd);
}

static void hear_chatter(struct launcher_link *link, const char *line)
{
	/* A launcher that gives the daemon a terminal echoes our orders, the secret among them. */
	if (!link->peer_pid)
		output_tail_add_line(&link->said, line);
}

void link_read(struct launcher_link *link, void (*fn)(void *arg, struct launcher_link *link, json_t *answer), void *arg)
{
	int err = lines_fill(&link->lines, link->child.output_fd);

	for (const char *line; (line = lines_take(&link->lines));) {
		json_t *answer = link->asked ? line_decode(MARK_ANSWER, line) : NULL;

		if (answer)
			fn(arg, link, answer);
		else
			hear_chatter(link, line);
	}
	if (err && err != -EAGAIN) {
		hear_chatter(link, lines_rest(&link->lines));
		lines_free(&link->lines);
		close_once(&link->child.output_fd);
	}
}

void link_check_exit(struct launcher_link *link)
{
	if (link->child.pid && !link->exited)
		link->exited = waitid(P_PID, (id_t)link->child.pid, &link->exit, WEXITED | WNOHANG | WNOWAIT) == 0 &&
			       link->exit.si_pid != 0;
}

bool link_is_running(const struct launcher_link *link)
{
	return link->child.pid && (!link->exited || (link->peer_pid && link->child.output_fd >= 0));
}

void link_signal(const struct launcher_link *link, int number)
{
	child_signal(&link->child, number);
}

void link_close(struct launcher_link *link)
{
	close_once(&link->child.input_fd);
	close_once(&link->child.output_fd);
	close_once(&link->child.error_fd);
	json_decref(link->order);
	link->order = NULL;
	lines_free(&link->lines);
}
