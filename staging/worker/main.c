/* The worker process's start, and the loop of each lane. The process ends as soon as the daemon closes a lane. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "staging/staging.h"
#include "staging/worker/worker.h"

/* What the lanes need whatever they do: a socket, a ring, a directory and a file each, and a few to spare. */
#define FIXED_FDS (4 * NR_LANES + 24)

struct worker_limits worker_limits;

static struct lane_memory *lanes;

static const struct {
	int (*whole)(struct task *task);
	int (*each)(struct task *task, struct item *item);
	bool in_dir;
} handlers[DO_OPEN + 1] = {
	[DO_LIST] = { .whole = dir_list, .in_dir = true },
	[DO_MAKE_PARENTS] = { .whole = dir_make_parents },
	[DO_FLUSH] = { .whole = flush_redeem },
	[DO_MOUNTS] = { .whole = mounts_list },
	[DO_PROBE] = { .whole = dir_probe },
	[DO_RESOLVE] = { .whole = dir_resolve },
	[DO_FIND_MOUNT] = { .whole = anchor_find_mount },
	[DO_DEEDS] = { .whole = deeds_run },
	[DO_STAT] = { .each = file_stat, .in_dir = true },
	[DO_READ] = { .each = file_read, .in_dir = true },
	[DO_WRITE] = { .whole = files_write, .in_dir = true },
	[DO_VERIFY] = { .each = file_verify, .in_dir = true },
	[DO_MAKE_DIR] = { .each = dir_make, .in_dir = true },
	[DO_CREATE] = { .each = file_create, .in_dir = true },
	[DO_SET_ATTRS] = { .each = file_set_attrs, .in_dir = true },
	[DO_LINK] = { .each = name_link, .in_dir = true },
	[DO_LAND] = { .whole = names_land, .in_dir = true },
	[DO_DISCARD] = { .each = name_discard, .in_dir = true },
	[DO_OPEN] = { .whole = block_open, .in_dir = true },
};

static int run_in_dir(struct task *task, unsigned int dir_flags)
{
	const struct request *request = task->request;
	int err = 0;

	task->dir_fd = dir_open_anchored(task, task->batch->dir[request->end].path, dir_flags);
	if (task->dir_fd < 0)
		return task->dir_fd;
	if (handlers[request->op].whole)
		err = handlers[request->op].whole(task);
	else
		batch_for_each(item, task->batch)
			if (!item->err)
				item->err = handlers[request->op].each(task, item);
	close(task->dir_fd);
	return err;
}

static int run_on_batch(struct task *task)
{
	const struct request *request = task->request;
	const unsigned int dir_flags = request->flags & WITH_FOLLOW ? DIR_FOLLOW : 0;

	if (!handlers[request->op].in_dir)
		return handlers[request->op].whole ? handlers[request->op].whole(task) : -EPROTO;
	/* An open proves which file it has, so it asks for the names again only if that was the wrong one. */
	if (request->op == DO_OPEN && !run_in_dir(task, dir_flags | DIR_CACHED))
		return 0;
	return run_in_dir(task, dir_flags);
}

static int run(struct lane_memory *lane)
{
	struct task task = { .request = &lane->request, .buffer = lane->buffer, .dir_fd = -1 };
	int err = -EPROTO;

	if (!request_valid(task.request, NULL))
		return err;
	if (!request_has_batch(task.request))
		return block_request(&task);
	task.batch = batch_unpack(lane->packed, task.request->batch_len);
	if (task.batch && request_valid(task.request, task.batch)) {
		err = run_on_batch(&task);
		task.request->batch_len = batch_pack(task.batch, lane->packed);
	}
	batch_free(task.batch);
	return err;
}

static void *serve_lane(void *arg)
{
	struct lane_memory *lane = arg;
	int fd = FIRST_LANE_FD + (int)(lane - lanes);
	char byte;

	while (read(fd, &byte, 1) == 1) {
		lane->request.result = run(lane);
		if (write(fd, &byte, 1) != 1)
			break;
	}
	_exit(0);
}

/* Holding the mount's descriptor would keep a dead daemon's mount from failing. */
static void close_inherited(void)
{
	const int first = FIRST_LANE_FD + NR_LANES;

#ifdef SYS_close_range
	if (!syscall(SYS_close_range, first, ~0U, 0))
		return;
#endif
	for (int fd = first, end = (int)MIN(sysconf(_SC_OPEN_MAX), 1 << 20); fd < end; fd++)
		close(fd);
}

static void share_out_descriptors(void)
{
	struct rlimit limit = { 0 };
	size_t spare;

	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = limit.rlim_max;
	if (setrlimit(RLIMIT_NOFILE, &limit))
		getrlimit(RLIMIT_NOFILE, &limit);
	spare = limit.rlim_cur > FIXED_FDS ? limit.rlim_cur - FIXED_FDS : 0;
	worker_limits.flushes_per_lane = MAX(1, spare / 2 / NR_LANES);
	worker_limits.open_files = MAX(4, spare / 4); /* each takes two */
}

int staging_worker_main(void)
{
	sigset_t all;

	/* Like the daemon, it must outlast the signals that a batch system sends to a whole job. */
	sigfillset(&all);
	sigprocmask(SIG_SETMASK, &all, NULL);
	prctl(PR_SET_NAME, "stagefs-worker");
	lanes = mmap(NULL, NR_LANES * sizeof(*lanes), PROT_READ | PROT_WRITE, MAP_SHARED, LANE_MEMORY_FD, 0);
	if (lanes == MAP_FAILED) {
		fputs("stagefsd: " STAGING_WORKER_FLAG " is for the daemon's own use\n", stderr);
		return 2;
	}
	close_inherited();
	worker_limits.umask = umask(0);
	share_out_descriptors();
	for (size_t i = 1; i < NR_LANES; i++) {
		pthread_t thread;

		if (pthread_create(&thread, NULL, serve_lane, &lanes[i])) {
			fputs("stagefsd: the staging worker cannot start its threads; raise `ulimit -u`\n", stderr);
			return 1;
		}
	}
	serve_lane(&lanes[0]);
	return 0;
}
