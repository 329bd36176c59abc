/* FUSE operations for fcntl and flock locks. */
#include <fcntl.h>

#include "fs/base/memory.h"
#include "fs/fuse/file_table.h"
#include "fs/fuse/interrupt.h"
#include "fs/fuse/ops.h"
#include "fs/loop/loop.h"

#define CANCEL_AGAIN_NS NS_PER_MS

struct lock_wait {
	struct handle *handle;
	uint64_t ticket;
	bool ended, cancelling;
	struct waitq cancel_done;
};

static struct lock_req to_lock(const struct fuse_lk_in *in)
{
	const bool is_flock = in->lk_flags & FUSE_LK_FLOCK;

	return (struct lock_req){
		.owner = in->owner,
		.range = { in->lk.start, in->lk.end, in->lk.type, is_flock ? 0 : in->lk.pid },
		.is_flock = is_flock,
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

static void on_interrupt(void *arg)
{
	struct lock_wait *wait = arg;

	if (!wait->cancelling)
		fiber_spawn(cancel, wait);
	wait->cancelling = true;
}

static int op_setlk(struct fuse_request *request)
{
	struct lock_wait wait = { .handle = file_table_handle(request->in.fh), .ticket = request->unique };
	const bool may_wait = request->opcode == FUSE_SETLKW, has_no_room = may_wait && memory_is_short();
	struct lock_req lock = to_lock(&request->in.lock);
	int err;

	lock.ticket = wait.ticket;
	lock.action = may_wait && !has_no_room ? LOCK_WAIT : LOCK_TRY;
	if (lock.action == LOCK_WAIT) {
		request->on_interrupt = on_interrupt;
		request->interrupt_arg = &wait;
		if (request->interrupted)
			on_interrupt(&wait);
	}
	err = vfs_lock(wait.handle, lock, NULL);
	request->on_interrupt = NULL;
	request->interrupt_arg = NULL;
	wait.ended = true;
	while (wait.cancelling)
		waitq_wait(&wait.cancel_done, NO_DEADLINE);
	return has_no_room && err == -EAGAIN ? -ENOLCK : err;
}

static int op_getlk(struct fuse_request *request)
{
	struct lock_req test = to_lock(&request->in.lock);
	struct lock_range found;
	int err;

	test.action = LOCK_TEST;
	err = vfs_lock(file_table_handle(request->in.fh), test, &found);
	return err ? err
		   : answer(request, &(struct fuse_lk_out){ { found.first, found.last, found.type, found.pid } },
			    sizeof(struct fuse_lk_out));
}

static int op_interrupt(struct fuse_request *request)
{
	interrupt_note(request->in.interrupt.unique);
	return ANSWERED;
}

const struct fuse_op ops_locks[] = {
	{ FUSE_GETLK, op_getlk, sizeof(struct fuse_lk_in), CALL_LOCK, USES_HANDLE },
	{ FUSE_SETLK, op_setlk, sizeof(struct fuse_lk_in), CALL_LOCK, USES_HANDLE },
	{ FUSE_SETLKW, op_setlk, sizeof(struct fuse_lk_in), CALL_LOCK, USES_HANDLE },
	{ FUSE_INTERRUPT, op_interrupt, sizeof(struct fuse_interrupt_in), CALL_UNCOUNTED, 0 },
	{ 0 },
};
