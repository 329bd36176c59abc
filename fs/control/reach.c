/*
 * Connects to one of a job's daemons. A daemon on this host is reached by its socket. For any other, the job's launcher
 * is run again to start a relay on its host: that is the one way there known to work.
 *
 * Any of them may be dead, stopped or cut off. So a try that is slow goes on while the next begins, and the first
 * daemon to answer is the one.
 */
#include "fs/control/jobs.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/base/text.h"
#include "fs/control/gather.h"
#include "fs/control/sealed.h"
#include "fs/control/startup.h"

/* The head start of the first try and of each launcher, and at most half the job's timeout. Others get a tenth. */
#define HEAD_START_NS (2 * NS_PER_S)
#define HURRIED_NS (3 * NS_PER_S)
#define MAX_TRIES 64 /* that run at once */
#define MAX_RELAYS 16
/* Such a launcher starts a process on every node each time. */
#define MAX_WHOLE_RELAYS 4

struct connect_attempt {
	struct connection connection;
	uint32_t node;
	const char *host; /* of a relay that has not yet reached its daemon; else NULL */
	int64_t deadline_ns;
	struct reason said;
};

bool jobs_short_timeout;

struct daemon_search {
	struct job_handle *handle;
	struct connect_attempt tries[MAX_TRIES];
	size_t next_here, next_relay, nr_relays;
	int64_t began_ns, patience_ns, launch_ns;
	struct reason *why;
};

int64_t job_timeout_ns(const struct job_handle *handle)
{
	int64_t ns = json_get_int(handle->about, "timeout_ns");

	if (ns > 0 || parse_time(json_get_word(json_object_get(handle->record, "options"), "timeout"), &ns) == 0)
		return MIN(ns, JOB_MAX_TIMEOUT_NS);
	return JOB_TIMEOUT_NS;
}

static void say_hello(const struct daemon_search *search, struct connect_attempt *attempt)
{
	attempt->host = NULL;
	attempt->deadline_ns = awake_ns() + search->patience_ns;
	/* If this fails, so does the next read. */
	connection_send(&attempt->connection, "hello", NULL, attempt->deadline_ns);
}

static void begin_here(const struct daemon_search *search, struct connect_attempt *attempt)
{
	int fd = socket_connect(daemon_name(&search->handle->tag, attempt->node).text);

	if (fd < 0)
		return;
	attempt->connection = (struct connection){ .open = true, .read_fd = fd, .write_fd = fd };
	say_hello(search, attempt);
}

static int start_relay(const json_t *record, uint32_t node, const struct launch *launch, int64_t timeout_ns,
		       struct child *relay)
{
	json_t *hosts;
	int err;

	if (!launcher_is_whole(launch->launcher))
		return sealed_start(launch, relay);
	hosts = record_hosts(record);
	err = gather_one(launch, hosts, node, timeout_ns, relay);
	json_decref(hosts);
	return err;
}

static void begin_relay(const struct daemon_search *search, struct connect_attempt *attempt)
{
	const json_t *record = search->handle->record;
	const json_t *member = json_array_get(json_object_get(record, "nodes"), attempt->node);
	char *launcher = json_get_bytes(record, "launcher"), *program = json_get_bytes(record, "program");
	char *directory = json_get_bytes(record, "directory");
	char *argument = xasprintf(ARGUMENT_RELAY "%s-%u", search->handle->tag.text, attempt->node);
	const struct launch launch = { .launcher = json_get_bool(member, "launched") ? launcher : NULL,
				       .host = json_get_word(member, "host"),
				       .program = program ? program : "",
				       .argument = argument,
				       .directory = directory };
	struct child relay;
	int err = start_relay(record, attempt->node, &launch, search->launch_ns, &relay);

	if (err)
		reason_set(search->why, err, "cannot start the launcher: %s", strerror(-err));
	else
		attempt->connection = (struct connection){ true, relay.output_fd, relay.input_fd, relay, { 0 } };
	attempt->host = launch.host;
	attempt->deadline_ns = awake_ns() + search->launch_ns;
	reason_set(&attempt->said, 0, "it said nothing");
	free(argument);
	free(directory);
	free(program);
	free(launcher);
}

static bool is_tried(const struct daemon_search *search, uint32_t node)
{
	for (size_t i = 0; i < MAX_TRIES; i++)
		if (search->tries[i].connection.open && search->tries[i].node == node)
			return true;
	return false;
}

/* The daemon that was named, and then the others on this host. */
static bool next_here(struct daemon_search *search, uint32_t *node)
{
	const struct job_handle *handle = search->handle;

	while (search->next_here <= handle->nr_nodes_here) {
		const size_t i = search->next_here++;

		*node = i ? handle->nodes_here[i - 1] : handle->first_node;
		if (i ? !handle->node_named || *node != handle->first_node : handle->node_named)
			return true;
	}
	return false;
}

/* Spread over the list, each far from the last, since neighbours tend to fail together. */
static bool next_relay(struct daemon_search *search, uint32_t *node)
{
	static const uint8_t order[MAX_RELAYS] = { 0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15 };
	const json_t *record = search->handle->record;
	const size_t nr_nodes = json_array_size(json_object_get(record, "nodes")), parts = MIN(nr_nodes, MAX_RELAYS);
	const char *launcher = json_string_value(json_object_get(record, "launcher"));

	if (!launcher || (launcher_is_whole(launcher) && search->nr_relays == MAX_WHOLE_RELAYS))
		return false;
	while (search->next_relay < MAX_RELAYS) {
		const size_t part = order[search->next_relay++];

		*node = part < parts ? (uint32_t)((search->handle->first_node + part * nr_nodes / parts) % nr_nodes)
				     : 0;
		if (part < parts && !is_tried(search, *node)) {
			search->nr_relays++;
			return true;
		}
	}
	return false;
}

/* Returns the new try's head start, or -1 if there is nothing more to try for now. */
static int64_t begin_next(struct daemon_search *search, bool first)
{
	const int64_t spent_ns = awake_ns() - search->began_ns;
	const int64_t head_start_ns = MIN(HEAD_START_NS, search->patience_ns / 2);
	struct connect_attempt *attempt = search->tries;

	while (attempt < search->tries + MAX_TRIES && attempt->connection.open)
		attempt++;
	if (attempt == search->tries + MAX_TRIES)
		return -1;
	while (spent_ns < search->patience_ns && next_here(search, &attempt->node)) {
		begin_here(search, attempt);
		if (attempt->connection.open)
			return first ? head_start_ns : head_start_ns / 10;
	}
	while (spent_ns < search->patience_ns + search->launch_ns / 2 && next_relay(search, &attempt->node)) {
		begin_relay(search, attempt);
		if (attempt->connection.open)
			return head_start_ns;
	}
	return -1;
}

/* Skips the launcher's chatter. Returns 0, -EAGAIN if more is to come, or another error. */
static int hear_line(struct daemon_search *search, struct connect_attempt *attempt, const char *line)
{
	json_t *answer = line_decode(attempt->host ? MARK_ANSWER : "", line), *about = NULL;
	int err = -EAGAIN;

	if (answer && !attempt->host)
		err = answer_unpack(answer, &about, search->why);
	else if (json_get_bool(answer, "connected"))
		say_hello(search, attempt);
	else if (answer)
		err = reason_set(search->why, -ECONNREFUSED, "its daemon on %s has ended", attempt->host);
	json_decref(answer);
	if (about) {
		json_decref(search->handle->about);
		search->handle->about = about;
	}
	return err;
}

/* Likewise, for what has come. */
static int hear(struct daemon_search *search, struct connect_attempt *attempt)
{
	int err = 0;

	for (const char *line; (line = connection_line(&attempt->connection, 0, &attempt->said, &err));) {
		err = hear_line(search, attempt, line);
		if (err != -EAGAIN)
			return err;
		err = -ETIMEDOUT;
		if (awake_ns() >= attempt->deadline_ns)
			break;
	}
	if (err == -ETIMEDOUT && awake_ns() < attempt->deadline_ns)
		return -EAGAIN;
	if (attempt->host)
		return reason_set(search->why, -EHOSTDOWN, "the launcher %s for %s (%s)",
				  err == -ETIMEDOUT ? "ran out of time" : "failed", attempt->host, attempt->said.text);
	return reason_set(search->why, -EHOSTDOWN, "its daemon %s",
			  err == -ETIMEDOUT ? "does not answer" : "has ended");
}

/* Returns false if no try runs. */
static bool await_news(const struct daemon_search *search, int64_t deadline_ns)
{
	struct pollfd fds[2 * MAX_TRIES];
	nfds_t count = 0;

	for (const struct connect_attempt *attempt = search->tries; attempt < search->tries + MAX_TRIES; attempt++) {
		const struct connection *connection = &attempt->connection;

		if (!connection->open)
			continue;
		fds[count++] = (struct pollfd){ connection->read_fd, POLLIN, 0 };
		fds[count++] = (struct pollfd){ connection->relay.pid ? connection->relay.error_fd : -1, POLLIN, 0 };
		deadline_ns = MIN(deadline_ns, attempt->deadline_ns);
	}
	if (count)
		poll(fds, count, poll_timeout_ms(deadline_ns));
	return count > 0;
}

static void run_search(struct daemon_search *search)
{
	struct connection *found = &search->handle->connection;
	int64_t next_ns = 0;

	for (bool first = true; !found->open; first = false) {
		if (awake_ns() >= next_ns) {
			const int64_t head_start_ns = begin_next(search, first);

			next_ns = head_start_ns < 0 ? INT64_MAX : awake_ns() + head_start_ns;
		}
		if (!await_news(search, next_ns))
			return;
		for (struct connect_attempt *attempt = search->tries;
		     attempt < search->tries + MAX_TRIES && !found->open; attempt++) {
			const int err = attempt->connection.open ? hear(search, attempt) : -EAGAIN;

			if (!err) {
				*found = attempt->connection;
				attempt->connection = (struct connection){ 0 };
			} else if (err != -EAGAIN) {
				connection_close(&attempt->connection);
				next_ns = 0;
			}
		}
	}
}

int job_connect(struct job_handle *handle)
{
	struct reason cause = { "its daemon has ended, or is in another network namespace" };
	struct daemon_search *search;

	if (handle->connection.open || handle->unreachable)
		return handle->unreachable ? -EHOSTDOWN : 0;
	search = xcalloc(1, sizeof(*search));
	search->handle = handle;
	search->why = &cause;
	search->began_ns = awake_ns();
	/* A daemon that is merely waiting for a core must not pass for stopped, however short the timeout. */
	search->patience_ns =
		MAX(jobs_short_timeout ? MIN(job_timeout_ns(handle), HURRIED_NS) : job_timeout_ns(handle), NS_PER_S);
	search->launch_ns = json_get_int(handle->record, "start_timeout_ms") * NS_PER_MS;
	run_search(search);
	for (size_t i = 0; i < MAX_TRIES; i++)
		connection_close(&search->tries[i].connection);
	free(search);
	if (handle->connection.open)
		return 0;
	handle->unreachable = true;
	reason_set(&handle->why, 0, "cannot reach the job at %s: %s", job_label(handle), cause.text);
	return -EHOSTDOWN;
}
