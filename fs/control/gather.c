#include "fs/control/gather.h"

#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/control/lines.h"
#include "fs/control/startup.h"
#include "fs/control/tunnel.h"

#define LEAVE_NS (2 * NS_PER_S)

struct arrival {
	json_t *said, *ticket;
	bool placed;
};

struct meeting {
	struct tunnel_keys keys;
	struct child *launcher;
	struct lines lines;
	struct last_words said;
	struct arrival *arrivals;
	size_t count, wanted;
	size_t announced; /* how many an MPI launcher says that it starts, or 0 */
};

static void hear_line(struct meeting *meeting, const char *line)
{
	json_t *said = line_decode(MARK_ANSWER, line), *ticket = tunnel_ticket(&meeting->keys, said);

	if (ticket && meeting->count < meeting->wanted) {
		meeting->arrivals[meeting->count++] = (struct arrival){ said, ticket, false };
		meeting->announced = (size_t)json_get_int(said, "size");
		return;
	}
	if (ticket)
		meeting->announced = MAX(meeting->announced, meeting->wanted) + !json_get_int(said, "size");
	else
		last_words_add_line(&meeting->said, line);
	json_decref(ticket);
	json_decref(said);
}

static int await_arrivals(struct meeting *meeting, int64_t timeout_ns, int stop_fd)
{
	int64_t deadline_ns = awake_ns() + timeout_ns;

	while (meeting->count < meeting->wanted) {
		struct pollfd fds[] = { { stop_fd, POLLIN, 0 },
					{ meeting->launcher->error_fd, POLLIN, 0 },
					{ meeting->launcher->output_fd, POLLIN, 0 } };
		size_t before = meeting->count;
		int err;

		poll(fds, ARRAY_SIZE(fds), poll_timeout_ms(deadline_ns));
		if (fds[0].revents)
			return -EINTR;
		if (fds[1].revents)
			last_words_read(&meeting->said, &meeting->launcher->error_fd);
		err = lines_fill(&meeting->lines, meeting->launcher->output_fd);
		for (const char *line; (line = lines_take(&meeting->lines));)
			hear_line(meeting, line);
		if (meeting->announced && meeting->announced != meeting->wanted)
			return -ERANGE;
		if (meeting->count > before)
			deadline_ns = awake_ns() + timeout_ns;
		else if (err && err != -EAGAIN)
			return -EPIPE;
		else if (awake_ns() >= deadline_ns)
			return -ETIMEDOUT;
	}
	return 0;
}

static int compare_ranks(const void *a, const void *b)
{
	const json_t *first = ((const struct arrival *)a)->said, *second = ((const struct arrival *)b)->said;
	int64_t difference = json_get_int(first, "rank") - json_get_int(second, "rank");

	if (difference)
		return difference < 0 ? -1 : 1;
	return strverscmp(json_get_word(first, "host"), json_get_word(second, "host"));
}

/* The forms in which a list may name a host, from the surest on. */
enum clue {
	CLUE_HOST,
	CLUE_ALIAS,
	CLUE_ADDRESS,
	CLUE_SHORT_HOST,
	NR_CLUES,
};

static size_t key_length(const char *name, enum clue clue)
{
	return strcspn(name, clue == CLUE_SHORT_HOST ? "." : "/");
}

/* `vacant` maps a name to the places in the list that have it and are still free, last first. */
static void try_name(json_t *vacant, const char *name, enum clue clue, struct arrival *arrival, json_t *tickets)
{
	char *key = xasprintf("%.*s", (int)key_length(name, clue), name);
	json_t *places = json_object_get(vacant, key);
	size_t count = json_array_size(places);

	free(key);
	if (arrival->placed || count == 0)
		return;
	json_array_set(tickets, (size_t)json_integer_value(json_array_get(places, count - 1)), arrival->ticket);
	json_array_remove(places, count - 1);
	arrival->placed = true;
}

static json_t *vacant_places(const json_t *hosts, const json_t *tickets, enum clue clue)
{
	json_t *vacant = json_object();

	for (size_t n = json_array_size(hosts); n-- > 0;) {
		const char *name = json_string_value(json_array_get(hosts, n));
		char *key;

		if (!name || !json_is_null(json_array_get(tickets, n)))
			continue;
		key = xasprintf("%.*s", (int)key_length(name, clue), name);
		if (!json_object_get(vacant, key))
			json_object_set_new(vacant, key, json_array());
		json_array_append_new(json_object_get(vacant, key), json_integer((json_int_t)n));
		free(key);
	}
	return vacant;
}

static void place_by(struct meeting *meeting, const json_t *hosts, json_t *tickets, enum clue clue)
{
	json_t *vacant = vacant_places(hosts, tickets, clue), *address;
	size_t k;

	for (size_t i = 0; i < meeting->count; i++) {
		struct arrival *arrival = &meeting->arrivals[i];

		if (clue != CLUE_ADDRESS) {
			try_name(vacant, json_get_word(arrival->said, clue == CLUE_ALIAS ? "alias" : "host"), clue,
				 arrival, tickets);
			continue;
		}
		json_array_foreach(json_object_get(arrival->said, "addresses"), k, address)
			if (json_is_string(address))
				try_name(vacant, json_string_value(address), clue, arrival, tickets);
	}
	json_decref(vacant);
}

static void place(struct meeting *meeting, const json_t *hosts, json_t *tickets)
{
	size_t n = 0;

	qsort(meeting->arrivals, meeting->count, sizeof(*meeting->arrivals), compare_ranks);
	for (enum clue clue = 0; clue < NR_CLUES; clue++)
		place_by(meeting, hosts, tickets, clue);
	/* A list may have names that the hosts do not know themselves by. If all have come, their order decides. */
	for (size_t i = 0; meeting->count == meeting->wanted && i < meeting->count; i++) {
		if (meeting->arrivals[i].placed)
			continue;
		while (!json_is_null(json_array_get(tickets, n)))
			n++;
		json_array_set(tickets, n, meeting->arrivals[i].ticket);
	}
}

static int explain(struct meeting *meeting, int err, int64_t timeout_ns, struct reason *why)
{
	const char *advice = "a launcher without {host} must start one process on each node, and pass their output on";
	char *words;

	last_words_add_line(&meeting->said, lines_rest(&meeting->lines));
	for (int reads = 0; reads < 32 && last_words_read(&meeting->said, &meeting->launcher->error_fd);)
		reads++;
	words = last_words_quote(&meeting->said);
	if (err == -ERANGE)
		reason_set(why, err,
			   "the launcher starts %zu process%s, but the job has %zu node%s; make it start one on "
			   "each, and name them with --hosts",
			   meeting->announced, meeting->announced == 1 ? "" : "es", meeting->wanted,
			   meeting->wanted == 1 ? "" : "s");
	else if (err == -ETIMEDOUT)
		reason_set(why, err,
			   "the launcher timed out with %zu of %zu daemons started: no answer in %g s%s; %s; "
			   "if it is only slow, raise --start-timeout",
			   meeting->count, meeting->wanted, (double)timeout_ns / NS_PER_S, words, advice);
	else
		reason_set(why, err, "the launcher ended early with %zu of %zu daemons started%s; %s", meeting->count,
			   meeting->wanted, words, advice);
	free(words);
	return err;
}

static bool all_on_this_host(const json_t *hosts)
{
	char own[HOST_NAME_MAX + 1] = "";
	const json_t *host;
	size_t n;

	gethostname(own, sizeof(own) - 1);
	json_array_foreach(hosts, n, host)
		if (!json_is_string(host) || strcmp(json_string_value(host), own) != 0)
			return false;
	return true;
}

static int start_launcher(const struct launch *launch, struct meeting *meeting, int64_t timeout_ns, bool local)
{
	/* The first to arrive wait for the last. They give up only in case we were killed meanwhile. */
	char *argument = tunnel_invite(&meeting->keys, 3 * MIN(timeout_ns, INT64_MAX / 8) + 60 * NS_PER_S, local);
	struct launch whole = *launch;
	int err;

	whole.host = "";
	whole.argument = argument;
	err = launcher_start(&whole, meeting->launcher);
	close_once(&meeting->launcher->input_fd);
	free(argument);
	return err;
}

int gather(const struct launch *launch, const json_t *hosts, int64_t timeout_ns, int stop_fd,
	   struct gathering *gathering, struct reason *why)
{
	struct meeting meeting = { .launcher = &gathering->launcher, .wanted = json_array_size(hosts) };
	int err;

	*gathering = (struct gathering){ .tickets = json_array() };
	for (size_t n = 0; n < meeting.wanted; n++)
		json_array_append_new(gathering->tickets, json_null());
	err = sodium_init() < 0 ? -ENOSYS : start_launcher(launch, &meeting, timeout_ns, all_on_this_host(hosts));
	if (err)
		return reason_set(why, err, "cannot start the launcher: %s", strerror(-err));
	meeting.arrivals = xcalloc(meeting.wanted, sizeof(*meeting.arrivals));
	err = await_arrivals(&meeting, timeout_ns, stop_fd);
	if (err != -ERANGE)
		place(&meeting, hosts, gathering->tickets);
	if (err)
		explain(&meeting, err, timeout_ns, why);
	for (size_t i = 0; i < meeting.count; i++) {
		json_decref(meeting.arrivals[i].said);
		json_decref(meeting.arrivals[i].ticket);
	}
	free(meeting.arrivals);
	lines_free(&meeting.lines);
	sodium_memzero(&meeting.keys, sizeof(meeting.keys));
	return err;
}

/* It ends by itself once its processes have. A signal can catch mpiexec at a bad moment, so that comes second. */
static void end_launcher(struct child *launcher)
{
	static const int signals[] = { SIGTERM, SIGKILL };
	struct last_words said = { "" };

	for (size_t i = 0; i < ARRAY_SIZE(signals) && launcher->error_fd >= 0; i++) {
		int64_t deadline_ns = awake_ns() + LEAVE_NS;

		while (launcher->error_fd >= 0 && awake_ns() < deadline_ns &&
		       wait_ready(launcher->error_fd, POLLIN, deadline_ns) == 0)
			last_words_read(&said, &launcher->error_fd);
		if (launcher->error_fd >= 0)
			child_signal(launcher, signals[i]);
	}
}

int gather_one(const struct launch *launch, const json_t *hosts, size_t index, int64_t timeout_ns, struct child *child)
{
	struct launch inner = *launch;
	struct gathering gathering;
	struct reason why;
	json_t *ticket;
	int status = 1, err = child_fork(&(struct launch){ 0 }, child);

	if (err || child->pid)
		return err;
	/* Whoever kills our process group must end the launcher too. */
	inner.same_session = true;
	gather(&inner, hosts, timeout_ns, -1, &gathering, &why);
	ticket = json_incref(json_array_get(gathering.tickets, index));
	json_array_remove(gathering.tickets, index);
	tunnel_dismiss(gathering.tickets);
	if (json_is_object(ticket))
		status = tunnel_run(ticket, launch->argument);
	else
		dprintf(STDERR_FILENO, "%s\n", why.text);
	end_launcher(&gathering.launcher);
	_exit(status);
}
