/*
 * One flush for many files. On a local journalling file system, one syncfs() does the work of thousands of fsync()s.
 *
 * syncfs() reports a failed write once, to descriptors that were open when it failed, and does not say whose it was.
 * So the descriptor is opened before the first write, and one failure voids every ticket for that file system from
 * then on. Tickets are good only with the process that gave them.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "staging/worker/worker.h"

#define MOST_VOLUMES 8

struct volume {
	dev_t dev;
	uint64_t ticket;
	int fd;
	pthread_mutex_t flushing; /* so that no flush succeeds between another's failure and its record */
	atomic_int err;
};

static pthread_mutex_t volumes_lock = PTHREAD_MUTEX_INITIALIZER;
static struct volume volumes[MOST_VOLUMES];
static atomic_size_t nr_volumes; /* those below it are complete, and stay */

static struct volume *volume_get_locked(int dir_fd, dev_t dev)
{
	struct volume *volume;

	for (volume = volumes; volume < volumes + nr_volumes; volume++)
		if (volume->dev == dev)
			return volume;
	if (nr_volumes == MOST_VOLUMES || !(fs_traits(dir_fd) & FS_SYNCS_WHOLE))
		return NULL;
	volume->fd = openat(dir_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (volume->fd < 0)
		return NULL;
	volume->dev = dev;
	volume->ticket = (uint64_t)realtime_ns() * MOST_VOLUMES + nr_volumes;
	pthread_mutex_init(&volume->flushing, NULL);
	nr_volumes++;
	return volume;
}

bool flush_later(struct task *task)
{
	struct volume *volume;
	struct stat st;

	if (!(task->request->flags & WITH_TICKET) || fstat(task->dir_fd, &st))
		return false;
	pthread_mutex_lock(&volumes_lock);
	volume = volume_get_locked(task->dir_fd, st.st_dev);
	pthread_mutex_unlock(&volumes_lock);
	if (!volume || volume->err || (task->batch->ticket && task->batch->ticket != volume->ticket))
		return false;
	task->batch->ticket = volume->ticket;
	return true;
}

int flush_redeem(struct task *task)
{
	for (struct volume *volume = volumes; volume < volumes + nr_volumes; volume++) {
		if (volume->ticket != task->batch->ticket)
			continue;
		pthread_mutex_lock(&volume->flushing);
		if (!volume->err && syncfs(volume->fd))
			volume->err = -errno;
		pthread_mutex_unlock(&volume->flushing);
		return volume->err;
	}
	return -E_WORKER;
}
