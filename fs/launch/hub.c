/*
 * A hub: a process beside a node's daemon that launches further nodes and passes orders on (see tree.c). Once the job
 * has started it only waits for its children, since a scheduler kills whatever a finished task leaves behind.
 */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/control/startup.h"
#include "fs/launch/spawner.h"
#include "fs/launch/tree.h"

static struct spawner spawner;
static json_t *launch_order; /* which the members' names point into */
static bool committed;

static void report(void)
{
	json_t *rows = json_array();

	for (size_t i = 0; i < spawner.count; i++) {
		const struct spawned_node *member = &spawner.members[i];
		char *problem = member_has_failed(member) ? member_failure(&spawner, member) : NULL;

		json_array_append_new(rows, json_pack("{s:i, s:I, s:O?, s:o}", "state", (int)member->state, "pid",
						      (json_int_t)member->daemon_pid, "answer", member->answer,
						      "problem", json_bytes(problem)));
		free(problem);
	}
	answer_send(STDOUT_FILENO,
		    json_pack("{s:o, s:I}", "members", rows, "taken_over", (json_int_t)spawner.nr_taken_over));
}

/* Whoever is above us tries these again. */
static void give_up_failed(void)
{
	for (size_t i = 0; i < spawner.count; i++) {
		struct spawned_node *member = &spawner.members[i];

		if (!member_has_failed(member))
			continue;
		if (member->link)
			link_signal(member->link, SIGKILL);
		member->state = MEMBER_ABSENT;
	}
}

static void launch(json_t *order)
{
	const json_t *members = json_object_get(order, "members");
	char *launcher = json_get_bytes(order, "launcher"), *program = json_get_bytes(order, "program");
	char *directory = json_get_bytes(order, "directory");

	launch_order = json_incref(order);
	spawner_init(&spawner, json_array_size(members), json_get_int(order, "timeout_ns"),
		     (size_t)json_get_int(order, "fan_out"));
	spawner.order_fd = STDIN_FILENO;
	spawner.answer_fd = STDOUT_FILENO;
	for (size_t i = 0; i < spawner.count; i++) {
		json_t *ticket = json_object_get(json_array_get(members, i), "ticket");

		spawner.members[i].host = json_get_word(json_array_get(members, i), "host");
		spawner.members[i].launched = i > 0;
		spawner.members[i].ticket = json_is_object(ticket) ? json_incref(ticket) : NULL;
	}
	spawner.patient = true;
	spawner_launch(
		&spawner,
		&(struct launch){ .launcher = launcher, .program = program ? program : "", .directory = directory });
	spawner.patient = json_get_bool(order, "patient");
	give_up_failed();
	free(directory);
	free(program);
	free(launcher);
}

static void pass_on(const json_t *order)
{
	json_t *common = json_object_get(order, "common");
	bool commits = strcmp(json_get_word(common, "step"), "commit") == 0;

	for (size_t i = 0; i < spawner.count; i++) {
		json_t *own = json_array_get(json_object_get(order, "each"), i);

		if (json_is_object(own))
			spawner_tell(&spawner.members[i], json_incref(own));
		else if (member_has_failed(&spawner.members[i]))
			spawner_drop(&spawner.members[i]);
	}
	spawner.common = json_incref(common);
	spawner.timeout_ns = json_get_int(order, "timeout_ns");
	committed = spawner_await(&spawner) == 0 && commits;
}

/* NULL at the end of the input. */
static json_t *next_order(void)
{
	static struct lines lines;

	for (;;) {
		const char *line = lines_take(&lines);
		json_t *order = line ? line_decode(MARK_ORDER, line) : NULL;
		int err = line ? 0 : lines_fill(&lines, STDIN_FILENO);

		if (err == -EAGAIN)
			err = wait_ready(STDIN_FILENO, POLLIN, INT64_MAX);
		if (order || err)
			return order;
	}
}

static int stay(void)
{
	spawner_free(&spawner);
	json_decref(launch_order);
	close(STDIN_FILENO);
	close(STDOUT_FILENO);
	close(STDERR_FILENO);
	if (chdir("/") != 0)
		return 1;
	while (wait(NULL) > 0 || errno == EINTR)
		;
	return 0;
}

/* Only an order to end is answered: any other report would pass for that of the round that was asked for. */
static int end(const json_t *order)
{
	json_t *last = json_object_get(order, "order");

	if (!spawner.members)
		return 0;
	spawner_end(&spawner, json_is_object(last) ? json_incref(last) : NULL);
	if (order)
		report();
	return 0;
}

int hub_main(void)
{
	/* Schedulers send these to every process of a job. */
	sigset_t warnings;

	sigemptyset(&warnings);
	sigaddset(&warnings, SIGUSR1);
	sigaddset(&warnings, SIGUSR2);
	sigprocmask(SIG_BLOCK, &warnings, NULL);
	answer_send(STDOUT_FILENO, greeting());
	for (json_t *order; (order = next_order()); json_decref(order)) {
		const char *step = json_get_word(order, "step");

		if (strcmp(step, "launch") == 0 && !spawner.members) {
			launch(order);
		} else if (strcmp(step, "round") == 0 && spawner.members) {
			pass_on(order);
		} else {
			end(order);
			json_decref(order);
			return 0;
		}
		if (!spawner.interrupted)
			report();
		else if (wait_ready(STDIN_FILENO, POLLIN, 0) != 0)
			close(STDIN_FILENO); /* it was a signal, so no order to end will come */
	}
	return committed ? stay() : end(NULL);
}
