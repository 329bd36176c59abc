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

struct launched_process {
	json_t *said, *ticket;
	bool assigned;
};

struct rendezvous {
	struct tunnel_keys keys;
	struct child *launcher;
	struct lines lines;
	struct output_tail said;
	struct launched_process *arrivals;
	size_t count, wanted;
	size_t announced; /* how many an MPI launcher says that it starts, or 0 */
};

static void hear_line(struct rendezvous *rendezvous, const char *line)
{
	json_t *said = line_decode(MARK_ANSWER, line), *ticket = tunnel_ticket(&rendezvous->keys, said);

	if (ticket && rendezvous->count < rendezvous->wanted) {
		rendezvous->arrivals[rendezvous->count++] = (struct launched_process){ said, ticket, false };
		rendezvous->announced = (size_t)json_get_int(said, "size");
		return;
	}
	if (ticket)
		rendezvous->announced = MAX(rendezvous->announced, rendezvous->wanted) + !json_get_int(said, "size");
	else
		output_tail_add_line(&rendezvous->said, line);
	json_decref(ticket);
	json_decref(said);
}

static int await_arrivals(struct rendezvous *rendezvous, int64_t timeout_ns, int stop_fd)
{
	int64_t deadline_ns = awake_ns() + timeout_ns;

	while (rendezvous->count < rendezvous->wanted) {
		struct pollfd fds[] = { { stop_fd, POLLIN, 0 },
					{ rendezvous->launcher->error_fd, POLLIN, 0 },
					{ rendezvous->launcher->output_fd, POLLIN, 0 } };
		size_t before = rendezvous->count;
		int err;

		poll(fds, ARRAY_SIZE(fds), poll_timeout_ms(deadline_ns));
		if (fds[0].revents)
			return -EINTR;
		if (fds[1].revents)
			output_tail_read(&rendezvous->said, &rendezvous->launcher->error_fd);
		err = lines_fill(&rendezvous->lines, rendezvous->launcher->output_fd);
		for (const char *line; (line = lines_take(&rendezvous->lines));)
			hear_line(rendezvous, line);
		if (rendezvous->announced && rendezvous->announced != rendezvous->wanted)
			return -ERANGE;
		if (rendezvous->count > before)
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
	const json_t *first = ((const struct launched_process *)a)->said,
		     *second = ((const struct launched_process *)b)->said;
	int64_t difference = json_get_int(first, "rank") - json_get_int(second, "rank");

	if (difference)
		return difference < 0 ? -1 : 1;
	return strverscmp(json_get_word(first, "host"), json_get_word(second, "host"));
}

/* The forms in which a list may name a host, most reliable first. */
enum name_kind {
	NAME_HOST,
	NAME_ALIAS,
	NAME_ADDRESS,
	NAME_SHORT_HOST,
	NR_NAME_KINDS,
};

static size_t key_length(const char *name, enum name_kind name_kind)
{
	return strcspn(name, name_kind == NAME_SHORT_HOST ? "." : "/");
}

/* `unassigned` maps a name to the unassigned indexes in the host list that have it, last first. */
static void try_name(json_t *unassigned, const char *name, enum name_kind name_kind, struct launched_process *arrival,
		     json_t *tickets)
{
	char *key = xasprintf("%.*s", (int)key_length(name, name_kind), name);
	json_t *indexes = json_object_get(unassigned, key);
	size_t count = json_array_size(indexes);

	free(key);
	if (arrival->assigned || count == 0)
		return;
	json_array_set(tickets, (size_t)json_integer_value(json_array_get(indexes, count - 1)), arrival->ticket);
	json_array_remove(indexes, count - 1);
	arrival->assigned = true;
}

static json_t *unassigned_hosts(const json_t *hosts, const json_t *tickets, enum name_kind name_kind)
{
	json_t *unassigned = json_object();

	for (size_t n = json_array_size(hosts); n-- > 0;) {
		const char *name = json_string_value(json_array_get(hosts, n));
		char *key;

		if (!name || !json_is_null(json_array_get(tickets, n)))
			continue;
		key = xasprintf("%.*s", (int)key_length(name, name_kind), name);
		if (!json_object_get(unassigned, key))
			json_object_set_new(unassigned, key, json_array());
		json_array_append_new(json_object_get(unassigned, key), json_integer((json_int_t)n));
		free(key);
	}
	return unassigned;
}

static void assign_by(struct rendezvous *rendezvous, const json_t *hosts, json_t *tickets, enum name_kind name_kind)
{
	json_t *unassigned = unassigned_hosts(hosts, tickets, name_kind), *address;
	size_t k;

	for (size_t i = 0; i < rendezvous->count; i++) {
		struct launched_process *arrival = &rendezvous->arrivals[i];

		if (name_kind != NAME_ADDRESS) {
			try_name(unassigned, json_get_word(arrival->said, name_kind == NAME_ALIAS ? "alias" : "host"),
				 name_kind, arrival, tickets);
			continue;
		}
		json_array_foreach(json_object_get(arrival->said, "addresses"), k, address)
			if (json_is_string(address))
				try_name(unassigned, json_string_value(address), name_kind, arrival, tickets);
	}
	json_decref(unassigned);
}

static void assign_hosts(struct rendezvous *rendezvous, const json_t *hosts, json_t *tickets)
{
	size_t n = 0;

	qsort(rendezvous->arrivals, rendezvous->count, sizeof(*rendezvous->arrivals), compare_ranks);
	for (enum name_kind name_kind = 0; name_kind < NR_NAME_KINDS; name_kind++)
		assign_by(rendezvous, hosts, tickets, name_kind);
	/* A list may have names that the hosts do not know themselves by. If all have come, their order decides. */
	for (size_t i = 0; rendezvous->count == rendezvous->wanted && i < rendezvous->count; i++) {
		if (rendezvous->arrivals[i].assigned)
			continue;
		while (!json_is_null(json_array_get(tickets, n)))
			n++;
		json_array_set(tickets, n, rendezvous->arrivals[i].ticket);
	}
}

static int explain(struct rendezvous *rendezvous, int err, int64_t timeout_ns, struct reason *why)
{
	const char *advice = "a launcher without {host} must start one process on each node, and pass their output on";
	char *words;

	output_tail_add_line(&rendezvous->said, lines_rest(&rendezvous->lines));
	for (int reads = 0; reads < 32 && output_tail_read(&rendezvous->said, &rendezvous->launcher->error_fd);)
		reads++;
	words = output_tail_quote(&rendezvous->said);
	if (err == -ERANGE)
		reason_set(why, err,
			   "the launcher starts %zu process%s, but the job has %zu node%s; make it start one on "
			   "each, and name them with --hosts",
			   rendezvous->announced, rendezvous->announced == 1 ? "" : "es", rendezvous->wanted,
			   rendezvous->wanted == 1 ? "" : "s");
	else if (err == -ETIMEDOUT)
		reason_set(why, err,
			   "the launcher timed out with %zu of %zu daemons started: no answer in %g s%s; %s; "
			   "if it is only slow, raise --start-timeout",
			   rendezvous->count, rendezvous->wanted, (double)timeout_ns / NS_PER_S, words, advice);
	else
		reason_set(why, err, "the launcher ended early with %zu of %zu daemons started%s; %s",
			   rendezvous->count, rendezvous->wanted, words, advice);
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

static int start_launcher(const struct launch *launch, struct rendezvous *rendezvous, int64_t timeout_ns, bool local)
{
	/* The first to arrive wait for the last. They give up only in case we were killed meanwhile. */
	char *argument = tunnel_invite(&rendezvous->keys, 3 * MIN(timeout_ns, INT64_MAX / 8) + 60 * NS_PER_S, local);
	struct launch whole = *launch;
	int err;

	whole.host = "";
	whole.argument = argument;
	err = launcher_start(&whole, rendezvous->launcher);
	close_once(&rendezvous->launcher->input_fd);
	free(argument);
	return err;
}

int gather(const struct launch *launch, const json_t *hosts, int64_t timeout_ns, int stop_fd,
	   struct gather_result *gathered, struct reason *why)
{
	struct rendezvous rendezvous = { .launcher = &gathered->launcher, .wanted = json_array_size(hosts) };
	int err;

	*gathered = (struct gather_result){ .tickets = json_array() };
	for (size_t n = 0; n < rendezvous.wanted; n++)
		json_array_append_new(gathered->tickets, json_null());
	err = sodium_init() < 0 ? -ENOSYS : start_launcher(launch, &rendezvous, timeout_ns, all_on_this_host(hosts));
	if (err)
		return reason_set(why, err, "cannot start the launcher: %s", strerror(-err));
	rendezvous.arrivals = xcalloc(rendezvous.wanted, sizeof(*rendezvous.arrivals));
	err = await_arrivals(&rendezvous, timeout_ns, stop_fd);
	if (err != -ERANGE)
		assign_hosts(&rendezvous, hosts, gathered->tickets);
	if (err)
		explain(&rendezvous, err, timeout_ns, why);
	for (size_t i = 0; i < rendezvous.count; i++) {
		json_decref(rendezvous.arrivals[i].said);
		json_decref(rendezvous.arrivals[i].ticket);
	}
	free(rendezvous.arrivals);
	lines_free(&rendezvous.lines);
	sodium_memzero(&rendezvous.keys, sizeof(rendezvous.keys));
	return err;
}

/* It ends by itself once its processes have. A signal can catch mpiexec at a bad moment, so that comes second. */
static void end_launcher(struct child *launcher)
{
	static const int signals[] = { SIGTERM, SIGKILL };
	struct output_tail said = { "" };

	for (size_t i = 0; i < ARRAY_SIZE(signals) && launcher->error_fd >= 0; i++) {
		int64_t deadline_ns = awake_ns() + LEAVE_NS;

		while (launcher->error_fd >= 0 && awake_ns() < deadline_ns &&
		       wait_ready(launcher->error_fd, POLLIN, deadline_ns) == 0)
			output_tail_read(&said, &launcher->error_fd);
		if (launcher->error_fd >= 0)
			child_signal(launcher, signals[i]);
	}
}

int gather_one(const struct launch *launch, const json_t *hosts, size_t index, int64_t timeout_ns, struct child *child)
{
	struct launch inner = *launch;
	struct gather_result gathered;
	struct reason why;
	json_t *ticket;
	int status = 1, err = child_fork(&(struct launch){ 0 }, child);

	if (err || child->pid)
		return err;
	/* Whoever kills our process group must end the launcher too. */
	inner.same_session = true;
	gather(&inner, hosts, timeout_ns, -1, &gathered, &why);
	ticket = json_incref(json_array_get(gathered.tickets, index));
	json_array_remove(gathered.tickets, index);
	tunnel_dismiss(gathered.tickets);
	if (json_is_object(ticket))
		status = tunnel_run(ticket, launch->argument);
	else
		dprintf(STDERR_FILENO, "%s\n", why.text);
	end_launcher(&gathered.launcher);
	_exit(status);
}
