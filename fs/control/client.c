/*
 * Connects to one of a job's daemons, and asks it. A daemon on this host is reached by its socket. If there is none,
 * and `up` ran here, its launcher is run again to start a relay on a node: that is the one way there known to work.
 */
#include "fs/control/known.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/control/gather.h"
#include "fs/control/startup.h"

/* A daemon that is slower than this to greet us is passed over, as long as there are others to try. */
#define GREETING_NS (2 * NS_PER_S)
/* Each try may take the launcher's whole time limit. */
#define MAX_RELAY_TRIES 4

static void hang_up(struct connection *connection)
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

/* Returns the next line, or NULL with *err set. */
static const char *read_line(struct connection *connection, int64_t deadline_ns, struct reason *said, int *err)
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
			*err = monotonic_ns() < deadline_ns ? 0 : -ETIMEDOUT;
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
	json_t *request = json_pack("{s:i, s:s, s:o}", "version", CONTROL_VERSION, "command", what->name, "args",
				    what->args ? json_incref(what->args) : json_object());
	char *text = line_encode("", request);
	const char *line;

	*err = strlen(text) > LINE_MAX_BYTES
		       ? -EMSGSIZE
		       : write_quietly(connection->write_fd, text, monotonic_ns() + what->silence_ns);
	free(text);
	json_decref(request);
	while (!*err && (line = read_line(connection, monotonic_ns() + what->silence_ns, NULL, err))) {
		json_t *answer = line_decode("", line), *event = json_object_get(answer, "event");

		if (answer && !event)
			return answer;
		if (event && what->on_event)
			what->on_event(what->arg, event);
		json_decref(answer);
	}
	return NULL;
}

static int greet(struct known_job *known, int64_t silence_ns, struct reason *why)
{
	int err;
	json_t *answer =
		exchange(&known->connection, &(struct exchange){ .name = "hello", .silence_ns = silence_ns }, &err);
	json_t *about = NULL;

	if (answer)
		err = answer_unpack(answer, &about, why);
	else
		reason_set(why, err, err == -ETIMEDOUT ? "its daemon does not answer" : "its daemon has ended");
	json_decref(answer);
	if (about) {
		json_decref(known->about);
		known->about = about;
	}
	if (err)
		hang_up(&known->connection);
	return err;
}

static int connect_here(struct known_job *known, uint32_t node, int64_t silence_ns, struct reason *why)
{
	int fd = socket_connect(daemon_name(&known->tag, node).text);

	if (fd < 0)
		return fd;
	known->connection = (struct connection){ .open = true, .read_fd = fd, .write_fd = fd };
	return greet(known, silence_ns, why);
}

/* Skips the launcher's chatter. Returns 0 once the relay has reached its daemon. */
static int await_relay(struct connection *connection, int64_t timeout_ns, const char *host, struct reason *why)
{
	int64_t deadline_ns = monotonic_ns() + timeout_ns;
	struct reason said = { "it said nothing" };
	json_t *answer = NULL;
	int err = 0;

	while (!answer) {
		const char *line = read_line(connection, deadline_ns, &said, &err);

		if (!line || monotonic_ns() > deadline_ns)
			return reason_set(why, -EHOSTDOWN, "the launcher %s for %s (%s)",
					  err == -EPIPE ? "failed" : "ran out of time", host, said.text);
		answer = line_decode(MARK_ANSWER, line);
	}
	if (!json_get_bool(answer, "connected"))
		err = reason_set(why, -ECONNREFUSED, "its daemon on %s has ended", host);
	json_decref(answer);
	return err;
}

static int start_relay(const json_t *record, uint32_t node, const struct launch *launch, int64_t timeout_ns,
		       struct child *relay)
{
	json_t *hosts;
	int err;

	if (!launcher_is_whole(launch->launcher))
		return launcher_start(launch, relay);
	hosts = record_hosts(record);
	err = gather_one(launch, hosts, node, timeout_ns, relay);
	json_decref(hosts);
	return err;
}

static int connect_through_launcher(struct known_job *known, uint32_t node, struct reason *why)
{
	const json_t *record = known->record, *member = json_array_get(json_object_get(record, "nodes"), node);
	char *launcher = json_get_bytes(record, "launcher"), *program = json_get_bytes(record, "program");
	char *directory = json_get_bytes(record, "directory");
	char *argument = xasprintf(ARGUMENT_RELAY "%s-%u", known->tag.text, node);
	const struct launch launch = { .launcher = json_get_bool(member, "launched") ? launcher : NULL,
				       .host = json_get_word(member, "host"),
				       .program = program ? program : "",
				       .argument = argument,
				       .directory = directory };
	int64_t timeout_ns = json_get_int(record, "start_timeout_ms") * NS_PER_MS;
	struct child relay;
	int err = start_relay(record, node, &launch, timeout_ns, &relay);

	if (err) {
		reason_set(why, err, "cannot start the launcher: %s", strerror(-err));
	} else {
		known->connection = (struct connection){ true, relay.output_fd, relay.input_fd, relay, { 0 } };
		err = await_relay(&known->connection, timeout_ns, launch.host, why);
	}
	if (err)
		hang_up(&known->connection);
	free(argument);
	free(directory);
	free(program);
	free(launcher);
	return err ? err : greet(known, JOB_TIMEOUT_NS, why);
}

static int connect_any(struct known_job *known, struct reason *why)
{
	size_t nr_nodes = json_array_size(json_object_get(known->record, "nodes"));
	int64_t greeting_ns = known->nr_nodes_here > 1 ? GREETING_NS : JOB_TIMEOUT_NS;
	int64_t deadline_ns = monotonic_ns() + JOB_TIMEOUT_NS;
	int err = known->node_named ? connect_here(known, known->first_node, greeting_ns, why) : -ECONNREFUSED;

	for (size_t i = 0; err && i < known->nr_nodes_here && monotonic_ns() < deadline_ns; i++)
		if (!known->node_named || known->nodes_here[i] != known->first_node)
			err = connect_here(known, known->nodes_here[i], greeting_ns, why);
	if (!json_is_string(json_object_get(known->record, "launcher")))
		return err;
	/* Spread over the list, since neighbours tend to fail together. */
	for (size_t i = 0, tries = MIN(nr_nodes, MAX_RELAY_TRIES); err && i < tries; i++)
		err = connect_through_launcher(known, (uint32_t)((known->first_node + i * nr_nodes / tries) % nr_nodes),
					       why);
	return err;
}

int job_connect(struct known_job *known)
{
	struct reason cause = { "its daemon has ended, or is in another network namespace" };

	if (known->connection.open)
		return 0;
	if (!known->unreachable && connect_any(known, &cause) != 0) {
		known->unreachable = true;
		reason_set(&known->why, 0, "cannot reach the job at %s: %s", job_label(known), cause.text);
	}
	return known->unreachable ? -EHOSTDOWN : 0;
}

int job_stream(struct known_job *known, const char *name, json_t *args, job_event_fn *on_event, void *arg,
	       json_t **reply, struct reason *why)
{
	const struct exchange what = { name, args, on_event, arg, JOB_TIMEOUT_NS + 2 * NS_PER_S };
	int err = job_connect(known);
	json_t *answer = err ? NULL : exchange(&known->connection, &what, &err);

	json_decref(args);
	if (answer) {
		err = answer_unpack(answer, reply, why);
		json_decref(answer);
		return err;
	}
	if (known->unreachable)
		return reason_set(why, -EHOSTDOWN,
				  "%s; 'stagectl down --force' clears what is left, and keeps the stores",
				  known->why.text);
	hang_up(&known->connection);
	if (err == -EMSGSIZE)
		return reason_set(why, err, "the request or its reply is larger than the limit of 64 MiB");
	return reason_set(why, -EHOSTDOWN, "node %d (%s): the daemon %s; see 'stagectl status'",
			  (int)json_get_int(known->about, "node"), json_get_word(known->about, "host"),
			  err == -ETIMEDOUT ? "has fallen silent" : "ended before it had answered");
}

int job_request(struct known_job *known, const char *name, json_t *args, json_t **reply, struct reason *why)
{
	return job_stream(known, name, args, NULL, NULL, reply, why);
}

void job_await_exit(struct known_job *known)
{
	int64_t deadline_ns = monotonic_ns() + JOB_TIMEOUT_NS;
	int err = 0;

	while (known->connection.open && !err)
		read_line(&known->connection, deadline_ns, NULL, &err);
	hang_up(&known->connection);
}
