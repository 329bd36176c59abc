/*
 * Serves commands, from the control socket and from other nodes. Only fibers enter.
 *
 * A client has one fiber that reads, and so sees it leave, and while a request runs a second for the handler. Requests
 * on one connection run one after another. While one runs, an empty line each second tells the client that we live.
 */
#include "fs/control/server.h"

#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/cluster/job.h"
#include "fs/control/lines.h"
#include "fs/control/names.h"
#include "fs/loop/shortage.h"
#include "fs/net/gate.h"
#include "fs/net/rpc.h"

#define HEARTBEAT_NS NS_PER_S
#define MAX_CLIENTS 1024
/* Parsed, a request may take forty times its length. */
#define REQUEST_MAX_BYTES (8 * MIB)

struct client {
	struct list link; /* in `clients`, which begins with the one that has been silent longest */
	bool has_asked;
	int fd;
	int write_fd; /* a duplicate, so that a reader and a writer can wait at once */
	struct mutex writing;
	struct timer heartbeat;
	bool gone;
	json_t *request; /* the one that runs */
	struct waitq finished;
	struct list sleepers;
};

/* A fiber in control_wait(). */
struct sleeper {
	struct list link;
	struct waitq *queue;
};

struct control_call {
	struct client *client; /* NULL in a call from a node */
	struct reason why;
	void (*after_reply)(void);
};

static struct command_row {
	const char *name;
	control_handler *handler;
} * commands;
static size_t nr_commands;
static int listen_fd = -1;
static struct list clients;
static size_t nr_clients, max_clients, nr_running;

void control_serve(const char *name, control_handler *handler)
{
	commands = xrealloc(commands, (nr_commands + 1) * sizeof(*commands));
	commands[nr_commands++] = (struct command_row){ name, handler };
}

int control_fail(struct control_call *call, int err, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(call->why.text, sizeof(call->why.text), format, args);
	va_end(args);
	return err;
}

void control_after_reply(struct control_call *call, void (*fn)(void))
{
	call->after_reply = fn;
}

static json_t *error_answer(int err, const char *message)
{
	return json_pack("{s:i, s:o}", "errno", -err, "message", json_bytes(*message ? message : strerror(-err)));
}

/* A quarter of the client slots is reserved for commands that show the job's state or stop something. */
static bool has_room_for(const char *name)
{
	static const char *const urgent[] = { "hello", "status", "down", "transfer-cancel" };
	bool has_room = nr_running <= max_clients / 4 * 3;

	for (size_t i = 0; i < ARRAY_SIZE(urgent); i++)
		has_room |= strcmp(name, urgent[i]) == 0;
	return has_room;
}

static int dispatch(struct control_call *call, const json_t *request, json_t *reply)
{
	const char *name = json_get_word(request, "command");
	json_t *args = json_object_get(request, "args");

	if (json_get_int(request, "version") != CONTROL_VERSION || !json_is_object(args))
		return control_fail(call, -EPROTO, "the job runs StageFS %s; use the stagectl that started it",
				    STAGEFS_VERSION);
	if (call->client && !has_room_for(name))
		return control_fail(call, -EBUSY,
				    "the daemon is serving %zu commands, which is its limit; try again later",
				    max_clients / 4 * 3);
	for (size_t i = 0; i < nr_commands; i++)
		if (strcmp(commands[i].name, name) == 0)
			return commands[i].handler(call, args, reply);
	return control_fail(call, -ENOSYS, "the job runs StageFS %s, which has no request '%.64s'", STAGEFS_VERSION,
			    name);
}

static json_t *answer_request(struct control_call *call, const json_t *request)
{
	json_t *reply = json_object();
	int err = dispatch(call, request, reply);

	if (err >= 0)
		return json_pack("{s:o}", "reply", reply);
	json_decref(reply);
	return error_answer(err, call->why.text);
}

/* Clients */

static void mark_gone(struct client *client)
{
	client->gone = true;
	list_for_each(sleeper, &client->sleepers, struct sleeper, link)
		waitq_wake_all(sleeper->queue);
}

/* Takes over the reference. A client that is stopped holds up its own handler, and nothing else. */
static int send_message(struct client *client, json_t *message)
{
	char *line = line_encode("", message);
	size_t len = strlen(line), done = 0;

	json_decref(message);
	mutex_lock(&client->writing);
	while (done < len && !client->gone) {
		ssize_t sent = send(client->write_fd, line + done, len - done, MSG_NOSIGNAL);

		if (sent >= 0)
			done += (size_t)sent;
		else if (errno != EAGAIN || fiber_wait_fd(client->write_fd, POLLOUT, NO_DEADLINE) != 0)
			mark_gone(client);
	}
	mutex_unlock(&client->writing);
	free(line);
	return client->gone ? -EPIPE : 0;
}

int control_event(struct control_call *call, json_t *event)
{
	if (call->client) {
		gate_pass();
		return send_message(call->client, json_pack("{s:o}", "event", event));
	}
	json_decref(event);
	return 0;
}

bool control_is_local(const struct control_call *call)
{
	return call->client != NULL;
}

bool control_client_gone(const struct control_call *call)
{
	return call->client && call->client->gone;
}

int control_wait(struct control_call *call, struct waitq *queue, int64_t deadline_ns)
{
	struct sleeper sleeper = { .queue = queue };
	int err;

	if (control_client_gone(call))
		return -EPIPE;
	if (call->client)
		list_append(&call->client->sleepers, &sleeper.link);
	err = waitq_wait(queue, deadline_ns);
	list_remove(&sleeper.link);
	return control_client_gone(call) ? -EPIPE : err;
}

/* While a command runs, this also keeps awake_ns() going. */
static void beat(struct timer *timer)
{
	struct client *client = container_of(timer, struct client, heartbeat);

	if (!client->writing.held)
		send(client->write_fd, "\n", 1, MSG_NOSIGNAL);
	timer_set(timer, awake_ns() + HEARTBEAT_NS, beat);
}

static void run_request(void *arg)
{
	struct client *client = arg;
	struct control_call call = { .client = client };
	json_t *answer;

	timer_set(&client->heartbeat, awake_ns() + HEARTBEAT_NS, beat);
	nr_running++;
	answer = answer_request(&call, client->request);
	gate_pass();
	nr_running--;
	timer_cancel(&client->heartbeat);
	send_message(client, answer);
	if (call.after_reply)
		call.after_reply();
	json_decref(client->request);
	client->request = NULL;
	waitq_wake_all(&client->finished);
}

static void await_request(struct client *client)
{
	while (client->request)
		waitq_wait(&client->finished, NO_DEADLINE);
}

/* NULL once the client has left, or has sent what is no request. */
static json_t *read_request(struct client *client, struct lines *lines)
{
	const char *line;
	json_t *request;

	while (!(line = lines_take(lines))) {
		int err = lines->end - lines->start > REQUEST_MAX_BYTES ? -EMSGSIZE : lines_fill(lines, client->fd);

		if (err == -EAGAIN)
			err = fiber_wait_fd(client->fd, POLLIN, NO_DEADLINE);
		if (err == -EMSGSIZE)
			send_message(client, error_answer(err, "the request is larger than the limit of 8 MiB"));
		if (err)
			return NULL;
	}
	request = line_decode("", line);
	if (!request && *line == '{')
		send_message(client, error_answer(-EPROTO, "the request is no JSON, or is nested more than 64 deep"));
	return request;
}

static void forget_client(struct client *client)
{
	nr_clients -= list_linked(&client->link);
	list_remove(&client->link);
}

static void note_request(struct client *client)
{
	client->has_asked = true;
	if (!list_linked(&client->link))
		return;
	list_remove(&client->link);
	list_append(&clients, &client->link);
}

static void serve_client(void *arg)
{
	struct client *client = arg;
	struct lines lines = { 0 };
	json_t *request;

	while ((request = read_request(client, &lines))) {
		note_request(client);
		await_request(client);
		client->request = request;
		fiber_spawn(run_request, client);
	}
	lines_free(&lines);
	shutdown(client->fd, SHUT_RDWR);
	mark_gone(client);
	await_request(client);
	forget_client(client);
	close(client->write_fd);
	close(client->fd);
	free(client);
}

/* Hangs up on a client that waits for nothing; if it can, on one that has never asked. */
static bool drop_idle_client(void)
{
	struct client *idlest = NULL;

	list_for_each(client, &clients, struct client, link)
		if (!client->request && (!idlest || client->has_asked < idlest->has_asked))
			idlest = client;
	if (!idlest)
		return false;
	forget_client(idlest);
	shutdown(idlest->fd, SHUT_RDWR);
	return true;
}

static void admit(int fd)
{
	bool may_enter = socket_peer(fd) >= 0 && (nr_clients < max_clients || drop_idle_client());
	struct client *client;
	int write_fd = -1;

	while (may_enter && (write_fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0 && descriptors_make_room(-errno))
		continue;
	if (write_fd < 0) {
		close(fd);
		return;
	}
	client = xcalloc(1, sizeof(*client));
	client->fd = fd;
	client->write_fd = write_fd;
	list_append(&clients, &client->link);
	nr_clients++;
	fiber_spawn(serve_client, client);
}

static void accept_clients(void *arg)
{
	(void)arg;
	for (;;) {
		admit(accept_with_room(listen_fd));
		fiber_yield();
	}
}

/* Nodes */

static int serve_node(struct rpc *rpc)
{
	json_t *request = json_read(rpc->in, rpc->in_len), *answer;
	struct control_call call = { 0 };

	answer = answer_request(&call, request);
	rpc->out_len = json_dumpb(answer, rpc->out, rpc->out_cap, JSON_COMPACT);
	json_decref(answer);
	json_decref(request);
	if (rpc->out_len > 0 && rpc->out_len <= rpc->out_cap)
		return 0;
	rpc->out_len = 0;
	return -EMSGSIZE;
}

int control_start(const char *name, struct reason *why)
{
	struct rlimit files = { 0 };

	rpc_serve(OP_CONTROL, serve_node);
	if (!name)
		return 0;
	/* Each takes two descriptors, and most must be left for the store and for peers. */
	getrlimit(RLIMIT_NOFILE, &files);
	max_clients = MIN(MAX_CLIENTS, files.rlim_cur / 8);
	listen_fd = socket_listen(name);
	if (listen_fd < 0)
		return reason_set(why, listen_fd, "cannot open the control socket: %s", strerror(-listen_fd));
	fiber_spawn(accept_clients, NULL);
	return 0;
}
