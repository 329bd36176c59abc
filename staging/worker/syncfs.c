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

#define MAX_FILE_SYSTEMS 8

struct synced_fs {
	dev_t dev;
	uint64_t ticket;
	int fd;
	pthread_mutex_t flushing; /* so that no flush succeeds between another's failure and its record */
	atomic_int err;
};

static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static struct synced_fs file_systems[MAX_FILE_SYSTEMS];
static atomic_size_t nr_file_systems; /* those below it are complete, and stay */

static struct synced_fs *fs_get_locked(int dir_fd, dev_t dev)
{
	struct synced_fs *fs;

	for (fs = file_systems; fs < file_systems + nr_file_systems; fs++)
		if (fs->dev == dev)
			return fs;
	if (nr_file_systems == MAX_FILE_SYSTEMS || !(fs_traits(dir_fd) & FS_SYNCS_WHOLE))
		return NULL;
	fs->fd = openat(dir_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (fs->fd < 0)
		return NULL;
	fs->dev = dev;
	fs->ticket = (uint64_t)realtime_ns() * MAX_FILE_SYSTEMS + nr_file_systems;
	pthread_mutex_init(&fs->flushing, NULL);
	nr_file_systems++;
	return fs;
}

bool flush_later(struct task *task)
{
	struct synced_fs *fs;
	struct stat st;

	if (!(task->request->flags & WITH_TICKET) || fstat(task->dir_fd, &st))
		return false;
	pthread_mutex_lock(&table_lock);
	fs = fs_get_locked(task->dir_fd, st.st_dev);
	pthread_mutex_unlock(&table_lock);
	if (!fs || fs->err || (task->batch->ticket && task->batch->ticket != fs->ticket))
		return false;
	task->batch->ticket = fs->ticket;
	return true;
}

int flush_redeem(struct task *task)
{
	for (struct synced_fs *fs = file_systems; fs < file_systems + nr_file_systems; fs++) {
		if (fs->ticket != task->batch->ticket)
			continue;
		pthread_mutex_lock(&fs->flushing);
		if (!fs->err && syncfs(fs->fd))
			fs->err = -errno;
		pthread_mutex_unlock(&fs->flushing);
		return fs->err;
	}
	return -E_WORKER;
}
