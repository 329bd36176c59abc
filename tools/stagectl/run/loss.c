/* Which nodes are lost. A step of its own waits for the daemon's word, so that `run` can wait for signals meanwhile. */
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/control/jobs.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/run/run.h"

#define MAX_LINES 10
/* Each may end with the daemon that it asks. */
#define MAX_TRIES 3

static struct {
	const char *mount;
	json_t *lost; /* their numbers, in order */
	pid_t step;   /* or 0 */
	int said_fd;
	bool goes_on; /* after the step's answer */
} loss;

/* If no daemon answers, all are lost. NULL if nobody can say. */
static json_t *ask(const char *mount, json_t *known, int64_t patience_ns)
{
	json_t *reply = NULL, *lost;
	struct job_handle *handle;
	struct reason why;
	int err = -EHOSTDOWN;

	if (job_find(mount, &handle, &why) != 0)
		return NULL;
	for (int tries = 0; err == -EHOSTDOWN && tries < MAX_TRIES; tries++)
		err = job_request(handle, "watch",
				  json_pack("{s:O*, s:I}", "known", known, "patience_ns", (json_int_t)patience_ns),
				  &reply, &why);
	lost = handle->unreachable ? json_array() : json_incref(json_object_get(reply, "lost"));
	for (size_t n = 0; handle->unreachable && n < json_array_size(json_object_get(handle->record, "nodes")); n++)
		json_array_append_new(lost, json_integer((json_int_t)n));
	json_decref(reply);
	return lost;
}

static int run_step(int argc, char **argv)
{
	json_t *known = argc > 1 ? json_loads(argv[1], 0, NULL) : NULL, *lost;

	if (argc < 1)
		return usage_error("this is a step of 'stagectl run'");
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	lost = ask(argv[0], known, NEVER);
	if (lost)
		json_print(stdout, lost);
	json_decref(known);
	json_decref(lost);
	return EXIT_DONE;
}

const struct command watch_step = { .name = "run", .operands = "", .summary = "", .examples = "", .run = run_step };

static void end_step(void)
{
	if (!loss.step)
		return;
	kill(loss.step, SIGKILL);
	waitpid(loss.step, NULL, 0);
	close(loss.said_fd);
	loss.step = 0;
}

static void start_step(bool goes_on)
{
	char *known = goes_on ? json_dumps(loss.lost, JSON_COMPACT) : NULL;
	struct word_list words = { 0 };

	end_step();
	word_add(&words, STEP_WATCH);
	word_add(&words, loss.mount);
	if (known)
		word_add(&words, known);
	loss.goes_on = goes_on;
	loss.said_fd = memfd_create("lost", MFD_CLOEXEC);
	loss.step = loss.said_fd < 0 ? -1 : child_start_step(&words, loss.said_fd, STDERR_FILENO);
	if (loss.step < 0) {
		close_once(&loss.said_fd);
		loss.step = 0;
	}
	word_list_clear(&words);
	free(known);
}

static bool contains(const json_t *nodes, const json_t *node)
{
	for (size_t i = 0; i < json_array_size(nodes); i++)
		if (json_equal(json_array_get(nodes, i), node))
			return true;
	return false;
}

static void tell(const json_t *nodes, const json_t *except, const char *news)
{
	const json_t *node;
	size_t i, count = 0;

	json_array_foreach(nodes, i, node)
		if (!contains(except, node) && count++ < MAX_LINES)
			notice("node %d (%s) is %s", (int)json_integer_value(node),
			       hosts_of_node((size_t)json_integer_value(node)), news);
	if (count > MAX_LINES)
		notice("and so are %zu more nodes", count - MAX_LINES);
}

/* Takes over `lost`. Returns whether it is an answer. */
static bool take(json_t *lost)
{
	if (!json_is_array(lost)) {
		json_decref(lost);
		return false;
	}
	tell(lost, loss.lost, "lost");
	tell(loss.lost, lost, "back");
	json_decref(loss.lost);
	loss.lost = lost;
	return true;
}

void loss_watch(const char *mount)
{
	json_decref(loss.lost);
	loss.lost = json_array();
	loss.mount = mount;
	start_step(true);
}

void loss_begin_last_look(void)
{
	start_step(false);
}

void loss_heed(void)
{
	json_t *lost;
	int status;

	if (!loss.step || !child_reap(loss.step, &status))
		return;
	loss.step = 0;
	lseek(loss.said_fd, 0, SEEK_SET);
	lost = json_loadfd(loss.said_fd, 0, NULL);
	close(loss.said_fd);
	/* Where no daemon answers, another step would end at once. */
	if (take(lost) && loss.goes_on && loss_count() < hosts_count())
		start_step(true);
}

bool loss_is_looking(void)
{
	return loss.step;
}

void loss_look_now(int64_t patience_ns)
{
	end_step();
	take(ask(loss.mount, NULL, patience_ns));
}

void loss_start_stand_ins(void)
{
	struct job_handle *handle;
	struct reason why;

	if (loss_count() && job_find(loss.mount, &handle, &why) == 0)
		job_request(handle, "stand-in", NULL, NULL, &why);
}

size_t loss_count(void)
{
	return json_array_size(loss.lost);
}

size_t loss_node(size_t i)
{
	return (size_t)json_integer_value(json_array_get(loss.lost, i));
}
