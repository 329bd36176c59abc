/* Asks the daemon that reach.c has connected to. */
#include "fs/control/jobs.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/cluster/options.h"

/* As in server.c, which hangs up on a longer one before it is written in full. */
#define REQUEST_MAX_BYTES (8 * MIB)

void connection_close(struct connection *connection)
{
	if (!connection->open)
		return;
	if (connection->relay.pid) {
		close_once(&connection->relay.input_fd);
		close_once(&connection->relay.error_fd);
		kill(-connection->relay.pid, SIGKILL);
		kill(connection->relay.pid, SIGKILL);
		waitpid(connection->relay.pid, NULL, 0);
	}
	close(connection->read_fd);
	lines_free(&connection->lines);
	*connection = (struct connection){ 0 };
}

/* Keeps the last line that the launcher has written to its standard error, in `said` if that is not NULL. */
static void hear_launcher(struct child *relay, struct reason *said)
{
	char text[4096], *last;
	ssize_t len = read(relay->error_fd, text, sizeof(text) - 1);

	if (len == 0)
		close_once(&relay->error_fd);
	while (len > 0 && (text[len - 1] == '\n' || text[len - 1] == '\r'))
		len--;
	if (len <= 0 || !said)
		return;
	text[len] = '\0';
	last = strrchr(text, '\n');
	reason_set(said, 0, "%s", last ? last + 1 : text);
}

const char *connection_line(struct connection *connection, int64_t deadline_ns, struct reason *said, int *err)
{
	const char *line;

	while (!(line = lines_take(&connection->lines))) {
		struct pollfd fds[] = {
			{ .fd = connection->read_fd, .events = POLLIN },
			{ .fd = connection->relay.pid ? connection->relay.error_fd : -1, .events = POLLIN },
		};

		poll(fds, ARRAY_SIZE(fds), poll_timeout_ms(deadline_ns));
		if (fds[1].revents)
			hear_launcher(&connection->relay, said);
		*err = lines_fill(&connection->lines, connection->read_fd);
		if (*err == -EAGAIN)
			*err = time_left_ns(deadline_ns) ? 0 : -ETIMEDOUT;
		if (*err)
			return NULL;
	}
	return line;
}

/* A daemon that has gone must give an error here, while SIGPIPE keeps its meaning for standard output. */
static int write_quietly(int fd, const char *line, int64_t deadline_ns)
{
	sighandler_t before = signal(SIGPIPE, SIG_IGN);
	int err = write_all(fd, line, strlen(line), deadline_ns);

	signal(SIGPIPE, before);
	return err;
}

int connection_send(struct connection *connection, const char *name, json_t *args, int64_t deadline_ns)
{
	json_t *request = json_pack("{s:i, s:s, s:o}", "version", CONTROL_VERSION, "command", name, "args",
				    args ? json_incref(args) : json_object());
	char *text = line_encode("", request);
	int err = strlen(text) > REQUEST_MAX_BYTES ? -EMSGSIZE : write_quietly(connection->write_fd, text, deadline_ns);

	free(text);
	json_decref(request);
	return err;
}

struct exchange {
	const char *name;
	json_t *args; /* borrowed */
	job_event_fn *on_event;
	void *arg;
	int64_t silence_ns;
};

/* Returns the answer, or NULL with *err set. */
static json_t *exchange(struct connection *connection, const struct exchange *what, int *err)
{
	const char *line;

	*err = connection_send(connection, what->name, what->args, awake_ns() + what->silence_ns);
	while (!*err && (line = connection_line(connection, awake_ns() + what->silence_ns, NULL, err))) {
		json_t *answer = line_decode("", line), *event = json_object_get(answer, "event");

		if (answer && !event)
			return answer;
		if (event && what->on_event)
			what->on_event(what->arg, event);
		json_decref(answer);
	}
	return NULL;
}

int job_stream(struct job_handle *handle, const char *name, json_t *args, job_event_fn *on_event, void *arg,
	       json_t **reply, struct reason *why)
{
	int err = job_connect(handle);
	const struct exchange what = { name, args, on_event, arg, job_timeout_ns(handle) + 2 * NS_PER_S };
	json_t *answer = err ? NULL : exchange(&handle->connection, &what, &err);

	json_decref(args);
	if (answer) {
		err = answer_unpack(answer, reply, why);
		json_decref(answer);
		return err;
	}
	if (handle->unreachable)
		return reason_set(why, -EHOSTDOWN,
				  "%s; 'stagectl down --force' clears what is left, and keeps the stores",
				  handle->why.text);
	connection_close(&handle->connection);
	if (err == -EMSGSIZE)
		return reason_set(why, err, "the request is larger than the limit of 8 MiB, or its reply than 64 MiB");
	return reason_set(why, -EHOSTDOWN, "node %d (%s): the daemon %s; see 'stagectl status'",
			  (int)json_get_int(handle->about, "node"), json_get_word(handle->about, "host"),
			  err == -ETIMEDOUT ? "has fallen silent" : "ended before it had answered");
}

int job_request(struct job_handle *handle, const char *name, json_t *args, json_t **reply, struct reason *why)
{
	return job_stream(handle, name, args, NULL, NULL, reply, why);
}

void job_await_exit(struct job_handle *handle)
{
	int64_t deadline_ns = awake_ns() + MAX(job_timeout_ns(handle), JOB_TIMEOUT_NS);
	int err = 0;

	while (handle->connection.open && !err)
		connection_line(&handle->connection, deadline_ns, NULL, &err);
	connection_close(&handle->connection);
}
