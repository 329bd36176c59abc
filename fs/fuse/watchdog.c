#include "fs/fuse/watchdog.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/base/thread.h"
#include "fs/fuse/inode_table.h"
#include "fs/loop/loop.h"
#include "fs/proto/timing.h"

#define MAX_FILES (1U << 20)
#define FIRST_FILES 64
/* Once the timer has gone off, it does so again and again, for the files whose time ends later. */
#define REPEAT_NS (LEASE_NS / 32)
/*
 * A drop stops at a page whose read waits for the daemon, and at a dirty one, which it has the daemon write. So a file
 * is dropped in pieces, and a thread is added whenever all have stuck.
 */
#define LEAST_PIECE_BYTES (128 * KIB)
#define MAX_PIECES 1024
#define MAX_THREADS (2UL * MAX_PIECES)
#define STUCK_NS (2 * NS_PER_MS)

struct watched {
	_Atomic uint64_t ino, size;
	_Atomic int64_t until_ns; /* 0 if there is nothing to drop */
};

struct watch_list {
	_Atomic uint32_t count;
	struct watched files[MAX_FILES];
};

static struct watch_list *shared;

static int map_list(int fd)
{
	void *mapped = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	shared = mapped == MAP_FAILED ? NULL : mapped;
	return shared ? 0 : -errno;
}

/* The daemon's side */

static struct {
	struct watchdog_fds fds;
	uint32_t room, *vacant, nr_vacant;
	int64_t due_ns;
	struct timer refresh;
} keeper = { .due_ns = NO_DEADLINE };

static bool grow(void)
{
	const uint32_t room = keeper.room ? 2 * keeper.room : FIRST_FILES;

	if (room > MAX_FILES ||
	    ftruncate(keeper.fds.list, (off_t)(offsetof(struct watch_list, files) + room * sizeof(struct watched))))
		return false;
	keeper.room = room;
	keeper.vacant = xrealloc(keeper.vacant, room * sizeof(*keeper.vacant));
	return true;
}

int watchdog_start(struct watchdog_fds *fds)
{
	keeper.fds.list = memfd_create("stagefs-watchdog", MFD_CLOEXEC);
	keeper.fds.timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
	*fds = keeper.fds;
	if (fds->list < 0 || fds->timer < 0)
		return -errno;
	/* The notifier's other work does not depend on it. */
	if (!grow() || map_list(fds->list))
		log_warning("cannot list open files for the process that drops the kernel's caches: %s",
			    strerror(errno));
	return 0;
}

static void refresh(struct timer *timer);

static void set_due(int64_t due_ns)
{
	const int64_t now = monotonic_ns();
	struct itimerspec alarm = { 0 };

	keeper.due_ns = due_ns;
	if (due_ns != NO_DEADLINE) {
		alarm = (struct itimerspec){ ns_to_timespec(REPEAT_NS), ns_to_timespec(due_ns) };
		timer_set(&keeper.refresh, now + MAX((due_ns - now) / 2, REPEAT_NS), refresh);
	}
	timerfd_settime(keeper.fds.timer, TFD_TIMER_ABSTIME, &alarm, NULL);
}

/*
 * Returns when the timer must go off for it. A time that is over stands until the notifier has seen it: the daemon
 * drops the pages too, but may be stopped before it has.
 */
static int64_t update(struct watched *file, int64_t now, bool has_new_pages)
{
	const uint64_t ino = file->ino;
	const int64_t until_ns = MAX(vfs_pages_until_ns(ino), now);

	if (until_ns == now && !has_new_pages && !file->until_ns)
		return NO_DEADLINE;
	file->size = known_size(ino) ? known_size(ino)->most_bytes : 0;
	file->until_ns = until_ns;
	return until_ns;
}

static void refresh(struct timer *timer)
{
	const int64_t now = monotonic_ns();
	int64_t due_ns = NO_DEADLINE;

	(void)timer;
	for (struct watched *file = shared->files; file < shared->files + shared->count; file++) {
		const int64_t until_ns = file->ino ? update(file, now, false) : NO_DEADLINE;

		due_ns = MIN(due_ns, until_ns);
	}
	set_due(due_ns);
}

void watchdog_add(uint32_t *place, uint64_t ino)
{
	int64_t until_ns;

	if (!*place && keeper.nr_vacant)
		*place = keeper.vacant[--keeper.nr_vacant];
	if (!*place && shared && (shared->count < keeper.room || grow()))
		*place = ++shared->count;
	if (!*place)
		return;
	shared->files[*place - 1].ino = ino;
	until_ns = update(&shared->files[*place - 1], monotonic_ns(), true);
	if (until_ns < keeper.due_ns)
		set_due(until_ns);
}

void watchdog_remove(uint32_t *place)
{
	if (!*place)
		return;
	shared->files[*place - 1].until_ns = 0;
	shared->files[*place - 1].ino = 0;
	keeper.vacant[keeper.nr_vacant++] = *place;
	*place = 0;
}

/* The notifier's side */

struct due_file {
	uint64_t ino, size, offset;
};

static struct {
	pthread_mutex_t lock;
	pthread_cond_t filled;
	struct due_file *files;
	size_t count, nr_busy, nr_threads;
	int64_t moved_ns;
} queue = { .lock = PTHREAD_MUTEX_INITIALIZER, .filled = PTHREAD_COND_INITIALIZER };

static void drop_piece(void)
{
	struct due_file *file = &queue.files[queue.count - 1];
	const uint64_t ino = file->ino, offset = file->offset;
	const uint64_t len = (file->size / MAX_PIECES / LEAST_PIECE_BYTES + 1) * LEAST_PIECE_BYTES;
	const bool is_last = offset + len >= file->size;

	file->offset += len;
	queue.count -= is_last;
	queue.nr_busy++;
	queue.moved_ns = monotonic_ns();
	pthread_mutex_unlock(&queue.lock);
	device_drop_inode(ino, (int64_t)offset, is_last ? 0 : (int64_t)len);
	pthread_mutex_lock(&queue.lock);
	queue.nr_busy--;
}

static void *drop_pieces(void *unused)
{
	pthread_mutex_lock(&queue.lock);
	for (;;) {
		if (queue.count)
			drop_piece();
		else
			pthread_cond_wait(&queue.filled, &queue.lock);
	}
	return unused;
}

void watchdog_adopt(int list_fd)
{
	if (lseek(list_fd, 0, SEEK_END) > 0 && !map_list(list_fd))
		queue.nr_threads += !thread_start(drop_pieces, NULL);
}

void watchdog_drop(int64_t by_ns)
{
	if (!queue.nr_threads)
		return;
	pthread_mutex_lock(&queue.lock);
	for (struct watched *file = shared->files; file < shared->files + shared->count; file++) {
		int64_t until_ns = file->until_ns;

		if (!until_ns || until_ns > by_ns || !atomic_compare_exchange_strong(&file->until_ns, &until_ns, 0))
			continue;
		queue.files = xrealloc(queue.files, (queue.count + 1) * sizeof(*queue.files));
		queue.files[queue.count++] = (struct due_file){ .ino = file->ino, .size = file->size };
	}
	pthread_cond_broadcast(&queue.filled);
	pthread_mutex_unlock(&queue.lock);
}

bool watchdog_tend(void)
{
	bool is_busy;

	pthread_mutex_lock(&queue.lock);
	if (queue.count && queue.nr_busy == queue.nr_threads && queue.nr_threads < MAX_THREADS &&
	    monotonic_ns() > queue.moved_ns + STUCK_NS)
		queue.nr_threads += !thread_start(drop_pieces, NULL);
	is_busy = queue.count || queue.nr_busy;
	pthread_mutex_unlock(&queue.lock);
	return is_busy;
}
