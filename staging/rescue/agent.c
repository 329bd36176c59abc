/*
 * stagefsd as a rescue's agent on one host. Each order has "do":
 *
 *   open   as stores_open()
 *   read   "work" directory and "stores" (pairs of volume and index); it dumps them, and gives their "readings"
 *   copy   "serial" and "count" of a file of slices; it copies them, and gives "failures" (row, read and write errors)
 *   wait   nothing more
 *
 * A thread does the work, so that an answer, if only "busy", comes within a moment however long the work takes.
 */
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "fs/control/lines.h"
#include "fs/control/startup.h"
#include "staging/posix/dir.h"
#include "staging/rescue/copy.h"
#include "staging/rescue/dump.h"
#include "staging/rescue/rescue.h"

#define BUSY_NS (250 * NS_PER_MS)

static struct {
	int work_fd, done_fd;
	size_t nr_stores;
	json_t *order, *answer; /* the thread's while there is an order */
	pthread_t thread;
} agent = { .work_fd = -1 };

static void read_stores(const json_t *order, json_t *answer)
{
	char *path = json_get_bytes(order, "work");
	json_t *readings = json_array();
	const json_t *store;
	size_t i;

	agent.work_fd = path && path_valid(path) ? dir_open_readable(path) : -ENOENT;
	if (agent.work_fd < 0)
		json_object_set_new(answer, "error",
				    json_pack("s++", "it cannot use the target: ", strerror(-agent.work_fd),
					      "; DST must be on a file system that all hosts share"));
	json_array_foreach(json_object_get(order, "stores"), i, store) {
		size_t index = (size_t)json_get_int(store, "index");

		if (agent.work_fd >= 0 && index < agent.nr_stores)
			json_array_append_new(
				readings, dump_write(agent.work_fd, (uint32_t)json_get_int(store, "volume"), index));
	}
	json_object_set_new(answer, "readings", readings);
	free(path);
}

static void copy(const json_t *order, json_t *answer)
{
	struct rows slices = ROWS_OF(struct slice);
	json_t *failures = json_array();
	int err = slices_read(agent.work_fd, (uint64_t)json_get_int(order, "serial"),
			      (size_t)json_get_int(order, "count"), &slices);

	if (!err)
		copy_slices(agent.work_fd, (struct slice *)slices.data, slices.count);
	for (size_t i = 0; !err && i < slices.count; i++) {
		const struct slice *slice = rows_at(&slices, i);

		if (slice->read_err || slice->write_err)
			json_array_append_new(failures,
					      json_pack("[I, i, i]", (json_int_t)i, slice->read_err, slice->write_err));
	}
	json_object_set_new(answer, "failures", failures);
	json_object_set_new(answer, "err", json_integer(err));
	rows_free(&slices);
}

static void *work(void *arg)
{
	const char *task = json_get_word(agent.order, "do");

	agent.answer = json_object();
	if (!strcmp(task, "open")) {
		stores_open(agent.order, agent.answer);
		agent.nr_stores = json_array_size(json_object_get(agent.answer, "stores"));
	} else if (!strcmp(task, "read")) {
		read_stores(agent.order, agent.answer);
	} else if (!strcmp(task, "copy")) {
		copy(agent.order, agent.answer);
	}
	eventfd_write(agent.done_fd, 1);
	return arg;
}

static json_t *obey(const json_t *order)
{
	eventfd_t count;

	if (!agent.order) {
		agent.order = json_deep_copy(order);
		if (pthread_create(&agent.thread, NULL, work, NULL))
			return json_pack("{s:s}", "error", "it cannot start a thread");
	}
	if (wait_ready(agent.done_fd, POLLIN, monotonic_ns() + BUSY_NS))
		return json_pack("{s:b}", "busy", true);
	eventfd_read(agent.done_fd, &count);
	pthread_join(agent.thread, NULL);
	json_decref(agent.order);
	agent.order = NULL;
	return agent.answer;
}

int rescue_agent_main(const json_t *order, int order_fd, int answer_fd)
{
	struct lines lines = { 0 };
	sigset_t ending;
	int err = 0;

	agent.done_fd = eventfd(0, EFD_CLOEXEC);
	if (agent.done_fd < 0)
		return 1;
	sigemptyset(&ending);
	sigaddset(&ending, SIGINT);
	sigaddset(&ending, SIGTERM);
	pthread_sigmask(SIG_UNBLOCK, &ending, NULL);
	answer_send(answer_fd, obey(order));
	while (!err) {
		const char *line = lines_take(&lines);
		json_t *next = line ? line_decode(MARK_ORDER, line) : NULL;

		if (next)
			answer_send(answer_fd, obey(next));
		json_decref(next);
		err = line ? 0 : lines_fill(&lines, order_fd);
		if (err == -EAGAIN)
			err = wait_ready(order_fd, POLLIN, INT64_MAX);
	}
	lines_free(&lines);
	/* The thread may be stuck on a disk, and nothing that it has begun is of use now. */
	if (agent.order)
		_exit(1);
	stores_close();
	return 0;
}
