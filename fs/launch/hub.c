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
#include "fs/launch/tree.h"

static struct crew crew;
static json_t *launch_order; /* which the members' names point into */
static bool committed;

static void report(void)
{
	json_t *rows = json_array();

	for (size_t i = 0; i < crew.count; i++) {
		const struct member *member = &crew.members[i];
		char *trouble = member_has_failed(member) ? member_trouble(&crew, member) : NULL;

		json_array_append_new(rows, json_pack("{s:i, s:I, s:O?, s:o}", "state", (int)member->state, "pid",
						      (json_int_t)member->daemon_pid, "answer", member->answer,
						      "trouble", json_bytes(trouble)));
		free(trouble);
	}
	answer_send(STDOUT_FILENO,
		    json_pack("{s:o, s:I}", "members", rows, "taken_over", (json_int_t)crew.nr_taken_over));
}

/* Whoever is above us tries these again. */
static void give_up_failed(void)
{
	for (size_t i = 0; i < crew.count; i++) {
		struct member *member = &crew.members[i];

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
	crew_init(&crew, json_array_size(members), json_get_int(order, "timeout_ns"),
		  (size_t)json_get_int(order, "fan_out"));
	crew.order_fd = STDIN_FILENO;
	crew.answer_fd = STDOUT_FILENO;
	for (size_t i = 0; i < crew.count; i++) {
		json_t *ticket = json_object_get(json_array_get(members, i), "ticket");

		crew.members[i].host = json_get_word(json_array_get(members, i), "host");
		crew.members[i].launched = i > 0;
		crew.members[i].ticket = json_is_object(ticket) ? json_incref(ticket) : NULL;
	}
	crew.patient = true;
	crew_launch(&crew, &(struct launch){
				   .launcher = launcher, .program = program ? program : "", .directory = directory });
	crew.patient = json_get_bool(order, "patient");
	give_up_failed();
	free(directory);
	free(program);
	free(launcher);
}

static void pass_on(const json_t *order)
{
	json_t *common = json_object_get(order, "common");
	bool commits = strcmp(json_get_word(common, "step"), "commit") == 0;

	for (size_t i = 0; i < crew.count; i++) {
		json_t *own = json_array_get(json_object_get(order, "each"), i);

		if (json_is_object(own))
			crew_tell(&crew.members[i], json_incref(own));
		else if (member_has_failed(&crew.members[i]))
			crew_drop(&crew.members[i]);
	}
	crew.common = json_incref(common);
	crew.timeout_ns = json_get_int(order, "timeout_ns");
	committed = crew_await(&crew) == 0 && commits;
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
	crew_free(&crew);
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

	if (!crew.members)
		return 0;
	crew_end(&crew, json_is_object(last) ? json_incref(last) : NULL);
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

		if (strcmp(step, "launch") == 0 && !crew.members) {
			launch(order);
		} else if (strcmp(step, "round") == 0 && crew.members) {
			pass_on(order);
		} else {
			end(order);
			json_decref(order);
			return 0;
		}
		if (!crew.interrupted)
			report();
		else if (wait_ready(STDIN_FILENO, POLLIN, 0) != 0)
			close(STDIN_FILENO); /* it was a signal, so no order to end will come */
	}
	return committed ? stay() : end(NULL);
}
