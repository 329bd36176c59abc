/* Reads, writes and flushes in flight together: through a ring for each thread, or else a pool of threads for all. */
#include "staging/posix/diskio.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef HAVE_LIBURING
#include <liburing.h>
#endif

#include "fs/base/log.h"
#include "fs/base/thread.h"

#define RING_DEPTH 32
#define POOL_THREADS 32

/* Goes on from `done` bytes. */
static ssize_t io_finish(const struct io *io, size_t done)
{
	if (io->kind == IO_FLUSH)
		return or_errno(fsync(io->fd));
	while (done < io->len) {
		off_t at = (off_t)(io->offset + done);
		ssize_t moved = io->kind == IO_READ ? pread(io->fd, io->data + done, io->len - done, at)
						    : pwrite(io->fd, io->data + done, io->len - done, at);

		if (moved < 0 && errno != EINTR)
			return -errno;
		if (moved == 0)
			return io->kind == IO_READ ? (ssize_t)done : -EIO;
		done += MAX(moved, 0);
	}
	return (ssize_t)done;
}

ssize_t io_now(struct io io)
{
	return io_finish(&io, 0);
}

/* One call of io_run(). The pool's lock guards it. */
struct round {
	struct list link;
	struct io *ios;
	size_t count, taken, done;
	pthread_cond_t ended;
};

static struct {
	pthread_mutex_t lock;
	pthread_cond_t work;
	struct list rounds; /* those with something left to take */
	size_t nr_threads, nr_idle;
} pool = { .lock = PTHREAD_MUTEX_INITIALIZER, .work = PTHREAD_COND_INITIALIZER };

static void pool_do_one_locked(struct round *round)
{
	struct io *io = &round->ios[round->taken++];

	if (round->taken == round->count)
		list_remove(&round->link);
	pthread_mutex_unlock(&pool.lock);
	io->result = io_now(*io);
	pthread_mutex_lock(&pool.lock);
	if (++round->done == round->count)
		pthread_cond_signal(&round->ended);
}

static void *pool_thread(void *unused)
{
	pthread_mutex_lock(&pool.lock);
	for (;;) {
		struct round *round = list_first(&pool.rounds, struct round, link);

		if (round) {
			pool_do_one_locked(round);
			continue;
		}
		pool.nr_idle++;
		pthread_cond_wait(&pool.work, &pool.lock);
		pool.nr_idle--;
	}
	return unused;
}

/* The caller works too, so this ends even if no thread can be started. */
static void pool_run(struct io *ios, size_t count)
{
	struct round round = { .ios = ios, .count = count, .ended = PTHREAD_COND_INITIALIZER };

	pthread_mutex_lock(&pool.lock);
	list_append(&pool.rounds, &round.link);
	for (size_t i = pool.nr_idle + 1; i < count && pool.nr_threads < POOL_THREADS; i++)
		pool.nr_threads += !thread_start(pool_thread, NULL);
	for (size_t i = 1; i < count; i++)
		pthread_cond_signal(&pool.work);
	while (round.taken < count)
		pool_do_one_locked(&round);
	while (round.done < count)
		pthread_cond_wait(&round.ended, &pool.lock);
	pthread_mutex_unlock(&pool.lock);
	pthread_cond_destroy(&round.ended);
}

#ifdef HAVE_LIBURING
static _Thread_local struct io_uring ring;
static _Thread_local bool ring_open;
static atomic_bool no_rings;

static bool ring_ready(void)
{
	int err;

	if (ring_open || no_rings)
		return ring_open;
	err = getenv("STAGEFS_NO_IO_URING") ? -EPERM : io_uring_queue_init(RING_DEPTH, &ring, 0);
	/* Plain reads and writes came to io_uring in the same release as this feature, Linux 5.6. */
	if (!err && !(ring.features & IORING_FEAT_RW_CUR_POS)) {
		io_uring_queue_exit(&ring);
		err = -ENOSYS;
	}
	if (err && !atomic_exchange(&no_rings, true))
		log_info("staging uses threads in place of io_uring: %s", strerror(-err));
	ring_open = !err;
	return ring_open;
}

static void ring_queue(struct io *io)
{
	struct io_uring_sqe *sqe = io_uring_get_sqe(&ring);

	if (io->kind == IO_READ)
		io_uring_prep_read(sqe, io->fd, io->data, io->len, io->offset);
	else if (io->kind == IO_WRITE)
		io_uring_prep_write(sqe, io->fd, io->data, io->len, io->offset);
	else
		io_uring_prep_fsync(sqe, io->fd, 0);
	io_uring_sqe_set_data(sqe, io);
}

static void ring_collect(void)
{
	struct io_uring_cqe *cqe;
	struct io *io;
	int err;

	while ((err = io_uring_wait_cqe(&ring, &cqe))) {
		/* The kernel may still use the buffer, so there is no way on. The daemon reports the loss. */
		if (err != -EINTR && err != -EAGAIN) {
			log_error("io_uring stopped answering: %s", strerror(-err));
			_exit(1);
		}
	}
	io = io_uring_cqe_get_data(cqe);
	io->result = cqe->res;
	io_uring_cqe_seen(&ring, cqe);
	if (io->result == -EAGAIN || io->result == -EINTR || io->result == -ECANCELED)
		io->result = io_now(*io);
	else if (io->kind != IO_FLUSH && io->result >= 0)
		io->result = io_finish(io, io->result);
}

/* Returns how many it has done: none if there is no ring. */
static size_t ring_run(struct io *ios, size_t count)
{
	int sent;

	if (!ring_ready())
		return 0;
	count = MIN(count, RING_DEPTH);
	for (size_t i = 0; i < count; i++)
		ring_queue(&ios[i]);
	sent = io_uring_submit(&ring);
	sent = MAX(sent, 0);
	for (int i = 0; i < sent; i++)
		ring_collect();
	if ((size_t)sent < count) {
		io_uring_queue_exit(&ring);
		ring_open = false;
		no_rings = true;
	}
	return sent;
}
#else
static size_t ring_run(struct io *ios, size_t count)
{
	(void)ios;
	(void)count;
	return 0;
}
#endif

void io_run(struct io *ios, size_t count)
{
	for (size_t done; count && (done = ring_run(ios, count)); count -= done)
		ios += done;
	if (count)
		pool_run(ios, count);
}

int64_t fd_seek(void *fd, uint64_t offset, int whence)
{
	off_t found = lseek(*(int *)fd, (off_t)offset, whence);
	struct stat st;

	if (found >= 0 || (errno != EINVAL && errno != EOPNOTSUPP))
		return found < 0 ? -errno : found;
	/* A file system that knows nothing of holes has none. */
	if (fstat(*(int *)fd, &st))
		return -errno;
	if (offset >= (uint64_t)st.st_size)
		return -ENXIO;
	return whence == SEEK_DATA ? (int64_t)offset : st.st_size;
}
