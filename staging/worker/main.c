/* The worker process's start, and the loop of each channel. The process ends as soon as the daemon closes a channel. */
#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fs/base/thread.h"
#include "staging/common/channels.h"
#include "staging/worker/worker.h"

/* What the channels need whatever they do: a socket, a ring, a directory and a file each, and a few to spare. */
#define FIXED_FDS (4 * NR_CHANNELS + 24)

struct worker_limits worker_limits;

static struct channel_memory *channels;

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
	[DO_NSOPS] = { .whole = nsops_run },
	[DO_STAT] = { .each = file_stat, .in_dir = true },
	[DO_READ] = { .each = file_read, .in_dir = true },
	[DO_WRITE] = { .whole = files_write, .in_dir = true },
	[DO_VERIFY] = { .each = file_verify, .in_dir = true },
	[DO_MAKE_DIR] = { .each = dir_make, .in_dir = true },
	[DO_CREATE] = { .each = file_create, .in_dir = true },
	[DO_SET_ATTRS] = { .each = file_set_attrs, .in_dir = true },
	[DO_LINK] = { .each = name_link, .in_dir = true },
	[DO_COMMIT] = { .whole = names_commit, .in_dir = true },
	[DO_DISCARD] = { .each = name_discard, .in_dir = true },
	[DO_RETRACT] = { .whole = names_retract, .in_dir = true },
	[DO_SETTLE_ASIDE] = { .whole = names_settle_aside, .in_dir = true },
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

static int run(struct channel_memory *channel)
{
	struct task task = { .request = &channel->request, .buffer = channel->buffer, .dir_fd = -1 };
	int err = -EPROTO;

	if (!request_valid(task.request, NULL))
		return err;
	if (!request_has_batch(task.request))
		return block_request(&task);
	task.batch = batch_unpack(channel->packed, task.request->batch_len);
	if (task.batch && request_valid(task.request, task.batch)) {
		err = run_on_batch(&task);
		task.request->batch_len = batch_pack(task.batch, channel->packed);
	}
	base_clear(&task.base);
	batch_free(task.batch);
	return err;
}

/* Ends the process once the daemon has gone. */
static void serve_request(size_t channel)
{
	const int fd = FIRST_CHANNEL_FD + (int)channel;
	char byte;

	if (read(fd, &byte, 1) != 1)
		_exit(0);
	channels[channel].request.result = run(&channels[channel]);
	if (write(fd, &byte, 1) != 1)
		_exit(0);
}

static void *serve_channel(void *arg)
{
	for (;;)
		serve_request((size_t)((struct channel_memory *)arg - channels));
	return NULL;
}

/* The last channel, and those for which `ulimit -u` has left no thread. */
static _Noreturn void serve_channels_from(size_t first)
{
	struct pollfd fds[NR_CHANNELS];

	for (size_t i = 0; i < NR_CHANNELS; i++)
		fds[i] = (struct pollfd){ FIRST_CHANNEL_FD + (int)i, POLLIN, 0 };
	for (;;)
		if (poll(fds + first, NR_CHANNELS - first, -1) > 0)
			for (size_t i = first; i < NR_CHANNELS; i++)
				if (fds[i].revents)
					serve_request(i);
}

static struct channel_memory *map_channels(void)
{
	int fds[MAX_MEMORY_FILES];

	for (int i = 0; i < MAX_MEMORY_FILES; i++)
		fds[i] = FIRST_MEMORY_FD + i;
	return channels_map(fds, MAX_MEMORY_FILES);
}

/* Holding the mount's descriptor would keep a dead daemon's mount from failing. */
static void close_inherited(void)
{
	const int first = FIRST_CHANNEL_FD + NR_CHANNELS;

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
	worker_limits.flushes_per_channel = MAX(1, spare / 2 / NR_CHANNELS);
	worker_limits.open_files = MAX(4, spare / 4); /* each takes two */
}

int staging_worker_main(void)
{
	size_t nr_threads = 0;
	sigset_t all;

	/* Like the daemon, it must outlast the signals that a batch system sends to a whole job. */
	sigfillset(&all);
	sigprocmask(SIG_SETMASK, &all, NULL);
	prctl(PR_SET_NAME, "stagefs-worker");
	channels = map_channels();
	if (!channels) {
		fputs("stagefsd: " STAGING_WORKER_FLAG " is for the daemon's own use\n", stderr);
		return 2;
	}
	close_inherited();
#ifdef M_ARENA_MAX
	/* Each arena takes 64 MiB of what `ulimit -v` allows. */
	mallopt(M_ARENA_MAX, 1);
#endif
	share_out_descriptors();
	while (nr_threads < NR_CHANNELS - 1 && !thread_start(serve_channel, &channels[nr_threads]))
		nr_threads++;
	serve_channels_from(nr_threads);
}
