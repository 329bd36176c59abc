/* FUSE operations for fcntl and flock locks. */
#include <fcntl.h>
#include <sys/file.h>

#include "fs/base/memory.h"
#include "fs/fuse/file_table.h"
#include "fs/fuse/ops.h"
#include "fs/loop/loop.h"

#define CANCEL_AGAIN_NS NS_PER_MS

struct lock_wait {
	struct handle *handle;
	uint64_t ticket;
	bool ended, cancelling;
	struct waitq cancel_done;
};

static struct lock_range to_range(const struct flock *lock)
{
	return (struct lock_range){
		.first = (uint64_t)lock->l_start,
		.last = lock->l_len ? (uint64_t)lock->l_start + (uint64_t)lock->l_len - 1 : FILE_MAX_BYTES,
		.type = (uint32_t)lock->l_type,
		.pid = (uint32_t)lock->l_pid,
	};
}

/* The request to wait may not have reached home yet, so this goes on until the wait has ended. */
static void cancel(void *arg)
{
	struct lock_wait *wait = arg;
	const struct lock_req req = { .action = LOCK_CANCEL, .ticket = wait->ticket };

	while (!wait->ended && vfs_lock(wait->handle, req, NULL) && !wait->ended)
		fiber_sleep(CANCEL_AGAIN_NS);
	wait->cancelling = false;
	waitq_wake_all(&wait->cancel_done);
}

static void on_interrupt(fuse_req_t req, void *arg)
{
	struct lock_wait *wait = arg;

	(void)req;
	if (!wait->cancelling)
		fiber_spawn(cancel, wait);
	wait->cancelling = true;
}

static void set_lock(fuse_req_t req, const struct fuse_file_info *info, struct lock_req lock, bool may_wait)
{
	struct lock_wait wait = { .handle = file_table_handle(info->fh), .ticket = ops_request().unique };
	const bool has_no_room = may_wait && memory_is_short();
	int err;

	lock.owner = info->lock_owner;
	lock.ticket = wait.ticket;
	lock.action = may_wait && !has_no_room ? LOCK_WAIT : LOCK_TRY;
	if (lock.action == LOCK_WAIT)
		fuse_req_interrupt_func(req, on_interrupt, &wait);
	err = vfs_lock(wait.handle, lock, NULL);
	fuse_req_interrupt_func(req, NULL, NULL);
	wait.ended = true;
	while (wait.cancelling)
		waitq_wait(&wait.cancel_done, NO_DEADLINE);
	reply_status(req, has_no_room && err == -EAGAIN ? -ENOLCK : err);
}

static void op_setlk(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info, struct flock *lock, int may_wait)
{
	(void)ino;
	set_lock(req, info, (struct lock_req){ .range = to_range(lock) }, may_wait);
}

static void op_flock(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info, int op)
{
	struct lock_req lock = { .range = { .last = FILE_MAX_BYTES, .type = F_UNLCK }, .is_flock = true };

	(void)ino;
	if (!(op & LOCK_UN))
		lock.range.type = op & LOCK_EX ? F_WRLCK : F_RDLCK;
	set_lock(req, info, lock, !(op & LOCK_NB));
}

static void op_getlk(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info, struct flock *lock)
{
	const struct lock_req test = { .owner = info->lock_owner, .range = to_range(lock), .action = LOCK_TEST };
	struct lock_range conflict;
	int err = vfs_lock(file_table_handle(info->fh), test, &conflict);

	(void)ino;
	if (err) {
		reply_status(req, err);
		return;
	}
	lock->l_type = (short)conflict.type;
	lock->l_start = (off_t)conflict.first;
	lock->l_len = conflict.last == FILE_MAX_BYTES ? 0 : (off_t)(conflict.last - conflict.first + 1);
	lock->l_pid = (pid_t)conflict.pid;
	fuse_reply_lock(req, lock);
}

void ops_add_locks(struct fuse_lowlevel_ops *ops)
{
	ops->getlk = op_getlk;
	ops->setlk = op_setlk;
	ops->flock = op_flock;
}
