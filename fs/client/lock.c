#include "fs/client/lock.h"

#include <fcntl.h>

#include "fs/client/leased_open.h"
#include "fs/client/revoke.h"
#include "fs/client/session.h"
#include "fs/proto/lockset.h"

/* See fs/meta/coherence/deadlock.h. */
struct deadlock_wait {
	struct list link;
	const struct lock_req *req;
};

static struct list waits;

static void deadlock_begin_wait(struct deadlock_wait *wait, const struct lock_req *req)
{
	*wait = (struct deadlock_wait){ .req = req };
	if (req->action == LOCK_WAIT && !req->is_flock)
		list_append(&waits, &wait->link);
}

static void deadlock_end_wait(struct deadlock_wait *wait)
{
	list_remove(&wait->link);
}

static int serve_follow_wait(struct rpc *call)
{
	struct deadlock_req search = *(const struct deadlock_req *)call->req;

	list_for_each(wait, &waits, struct deadlock_wait, link) {
		if (wait->req->owner == search.lock.owner) {
			search.lock = *wait->req;
			return home_ask(search.lock.ino, OP_FOLLOW_HOLDERS, &search, NULL) > 0;
		}
	}
	return 0;
}

int vfs_check_locks(struct handle *handle)
{
	int err = list_empty(&handle->file->locks) || !list_linked(&handle->locking_link) ? 0
											  : session_check(handle->file);

	return handle->lost_lock ? -EIO : err;
}

/* What is given up goes first, since home may act on a request whose answer never comes. */
static int ask_for_lock(struct open_file *file, const struct lock_req *req, struct lock_range *conflict)
{
	const struct lock wanted = lock_wanted(req, job.self);
	const bool sets = req->action == LOCK_TRY || req->action == LOCK_WAIT, held_any = !list_empty(&file->locks);
	struct deadlock_wait wait;
	int err;

	if (req->action == LOCK_END_HANDLE)
		lockset_drop(&file->locks, job.self, req->handle);
	if (sets)
		lockset_begin_conversion(&file->locks, &wanted);
	if (sets && req->range.type == F_UNLCK)
		lockset_set(&file->locks, &wanted);
	if (list_empty(&file->locks))
		file->stored_outside_locks = false;
	/* Only a process's own request has a ticket. */
	file->takes_turns |= held_any && list_empty(&file->locks) && req->ticket && !req->is_flock;
	deadlock_begin_wait(&wait, req);
	err = session_ask(file, OP_LOCK, req, conflict);
	deadlock_end_wait(&wait);
	/* Else two nodes that have both stored would refuse each other for good. */
	if (err == -ENOLCK)
		file->stored_outside_locks = false;
	if (sets && !err && req->range.type != F_UNLCK)
		lockset_set(&file->locks, &wanted);
	return err;
}

int vfs_lock(struct handle *handle, struct lock_req req, struct lock_range *conflict)
{
	bool takes = (req.action == LOCK_TRY || req.action == LOCK_WAIT) && req.range.type != F_UNLCK;
	int err;

	if (takes && handle->lost_lock)
		return -EIO;
	leased_open_report(handle->file->ino);
	if (takes && !list_linked(&handle->locking_link))
		list_append(&handle->file->locking, &handle->locking_link);
	req.ino = handle->file->ino;
	req.handle = handle->id;
	err = ask_for_lock(handle->file, &req, conflict);
	revoke_note_locks(handle->file);
	return err || !takes ? err : vfs_check_locks(handle);
}

void vfs_stand_in(struct handle *handle)
{
	handle->is_for_mapping = true;
	list_append(&handle->file->locking, &handle->locking_link);
}

int vfs_end_locks(struct handle *handle)
{
	if (!list_linked(&handle->locking_link))
		return 0;
	list_remove(&handle->locking_link);
	return vfs_lock(handle, (struct lock_req){ .action = LOCK_END_HANDLE }, NULL);
}

void lock_serve_client(void)
{
	rpc_serve(OP_FOLLOW_WAIT, serve_follow_wait);
}
