#include "fs/meta/coherence/lock.h"

#include <fcntl.h>
#include <stdlib.h>

#include "fs/base/log.h"
#include "fs/base/memory.h"
#include "fs/base/table.h"
#include "fs/loop/loop.h"
#include "fs/meta/coherence/deadlock.h"
#include "fs/meta/coherence/pages.h"
#include "fs/meta/coherence/session.h"

struct lock_waiter {
	struct list link;
	struct lock wanted;
	uint64_t ticket;
	int err;
	struct waitq woken;
};

struct locks {
	struct table_link by_ino;
	unsigned int refs;
	struct list held, waiters;
	bool has_warned;
};

static struct table all_locks;

/* Grants, in order of arrival, what has become free. A grant can turn a write lock into a read lock, and so free more.
 */
static void grant_waiters(struct locks *locks)
{
	for (bool granted = true; granted;) {
		granted = false;
		list_for_each(waiter, &locks->waiters, struct lock_waiter, link) {
			if (lockset_find_conflict(&locks->held, &waiter->wanted))
				continue;
			lockset_set(&locks->held, &waiter->wanted);
			list_remove(&waiter->link);
			waitq_wake_all(&waiter->woken);
			granted = true;
		}
	}
}

/*
 * A kernel reports the end of a flock or OFD lock only after close() has returned. So before a lock is refused, the
 * node that stands in its way works off what its kernel has queued.
 */
static struct lock *find_lasting_conflict(struct locks *locks, const struct lock *wanted)
{
	const struct ino_req none = { 0 };
	uint32_t *drained = NULL;
	size_t nr_drained = 0;
	struct lock *conflict;

	while ((conflict = lockset_find_conflict(&locks->held, wanted))) {
		size_t i = 0;

		while (i < nr_drained && drained[i] != conflict->node)
			i++;
		if (i < nr_drained)
			break;
		drained = xrealloc(drained, ++nr_drained * sizeof(*drained));
		drained[i] = conflict->node;
		rpc_ask(conflict->node, OP_DRAIN, &none, NULL);
	}
	free(drained);
	return conflict;
}

static void end_wait(struct lock_waiter *waiter, int err)
{
	waiter->err = err;
	list_remove(&waiter->link);
	waitq_wake_all(&waiter->woken);
}

/* The search sees each link at another time, so a cycle must be found twice. */
static bool is_deadlocked(struct locks *locks, const struct lock_waiter *waiter)
{
	const struct deadlock_req search = { .origin_owner = waiter->wanted.owner, .origin_node = waiter->wanted.node };

	for (int i = 0; i < 2; i++)
		if (!list_linked(&waiter->link) || !deadlock_search(&locks->held, &waiter->wanted, search))
			return false;
	return list_linked(&waiter->link);
}

static int wait_for(struct locks *locks, const struct lock *wanted, uint64_t ticket)
{
	struct lock_waiter waiter = { .wanted = *wanted, .ticket = ticket };

	list_append(&locks->waiters, &waiter.link);
	grant_waiters(locks);
	if (list_linked(&waiter.link) && memory_is_short()) {
		list_remove(&waiter.link);
		return -ENOLCK;
	}
	if (!wanted->is_flock && is_deadlocked(locks, &waiter))
		end_wait(&waiter, -EDEADLK);
	while (list_linked(&waiter.link))
		waitq_wait(&waiter.woken, NO_DEADLINE);
	return waiter.err;
}

/* Ends the wait that has the ticket or, if that is 0, all waits through the handle. */
static int cancel(struct locks *locks, uint32_t node, const struct lock_req *req)
{
	int err = -ENOENT;

	list_for_each(waiter, &locks->waiters, struct lock_waiter, link) {
		if (waiter->wanted.node == node && waiter->wanted.handle == req->handle &&
		    (!req->ticket || waiter->ticket == req->ticket)) {
			end_wait(waiter, -EINTR);
			err = 0;
		}
	}
	return err;
}

/*
 * SQLite's WAL index and LMDB's lock file are shared memory: each process keeps a read lock on one byte to show that it
 * is there, and stores elsewhere. Stores reach other nodes too late for that, so a second node is refused.
 */
static int check_mappings(struct locks *locks, const struct lock *granted, bool may_refuse)
{
	size_t count;
	uint32_t *users = pages_before_lock(locks->by_ino.key, granted->node, &count);
	struct lock undo = *granted;

	while (count && !lockset_is_shared(&locks->held, granted->node, users[count - 1]))
		count--;
	if (count && may_refuse && !locks->has_warned) {
		locks->has_warned = true;
		log_warning("node %u is refused a lock on inode %llu: node %u uses that file as shared memory, "
			    "as SQLite's WAL mode and LMDB do, and that works on one node at a time",
			    granted->node, (unsigned long long)locks->by_ino.key, users[count - 1]);
	}
	free(users);
	if (!count || !may_refuse)
		return 0;
	undo.range.type = F_UNLCK;
	lockset_set(&locks->held, &undo);
	return -ENOLCK;
}

static int try_lock(struct locks *locks, const struct lock *wanted)
{
	const uint64_t epoch = session_epoch(wanted->node);

	if (find_lasting_conflict(locks, wanted))
		return -EAGAIN;
	if (session_epoch(wanted->node) != epoch)
		return -ENOLINK;
	lockset_set(&locks->held, wanted);
	return 0;
}

static int set_lock(struct locks *locks, const struct lock *wanted, const struct lock_req *req)
{
	const bool is_new = !wanted->is_flock && !lockset_is_conversion(&locks->held, wanted);
	int err;

	lockset_begin_conversion(&locks->held, wanted);
	err = req->action == LOCK_TRY ? try_lock(locks, wanted) : wait_for(locks, wanted, req->ticket);
	return err || wanted->range.type == F_UNLCK ? err : check_mappings(locks, wanted, is_new);
}

static int act(struct locks *locks, const struct lock_req *req, uint32_t node, struct lock_range *rep)
{
	const struct lock wanted = lock_wanted(req, node);
	const struct lock *conflict;

	switch (req->action) {
	case LOCK_TEST:
		conflict = find_lasting_conflict(locks, &wanted);
		*rep = conflict ? conflict->range : (struct lock_range){ .type = F_UNLCK };
		/* A process id means nothing on another node. */
		if (conflict && conflict->node != node)
			rep->pid = 0;
		return 0;
	case LOCK_TRY:
	case LOCK_WAIT:
		return set_lock(locks, &wanted, req);
	case LOCK_CANCEL:
		return cancel(locks, node, req);
	case LOCK_END_HANDLE:
		/* A wait whose connection broke is still queued here. */
		cancel(locks, node, req);
		lockset_drop(&locks->held, node, req->handle);
		return 0;
	default:
		return -EPROTO;
	}
}

static struct locks *get(uint64_t ino)
{
	struct locks *locks = table_find(&all_locks, ino, 0, struct locks, by_ino);

	if (!locks) {
		locks = xcalloc(1, sizeof(*locks));
		table_insert(&all_locks, &locks->by_ino, ino, 0);
	}
	locks->refs++;
	return locks;
}

static void put(struct locks *locks)
{
	if (--locks->refs || !list_empty(&locks->held))
		return;
	table_remove(&all_locks, &locks->by_ino);
	free(locks);
}

static bool is_valid(const struct lock_req *req)
{
	return req->range.first <= req->range.last && req->range.last <= FILE_MAX_BYTES;
}

static int serve_lock(struct rpc *call)
{
	const struct lock_req *req = call->req;
	struct locks *locks;
	int err = is_valid(req) ? session_admit(call->from) : -EINVAL;

	if (err)
		return err;
	locks = get(req->ino);
	err = act(locks, req, call->from, call->rep);
	grant_waiters(locks);
	put(locks);
	return err;
}

static int serve_follow_holders(struct rpc *call)
{
	const struct deadlock_req *search = call->req;
	const struct lock wanted = lock_wanted(&search->lock, call->from);
	struct locks *locks = get(search->lock.ino);
	const bool found = deadlock_search(&locks->held, &wanted, *search);

	put(locks);
	return found;
}

static void for_each_file(void (*fn)(struct locks *locks, uint32_t node), uint32_t node)
{
	size_t count;
	uint64_t *inos = table_keys(&all_locks, &count);

	for (size_t i = 0; i < count; i++) {
		struct locks *locks = get(inos[i]);

		fn(locks, node);
		put(locks);
	}
	free(inos);
}

static void end_waits(struct locks *locks, uint32_t node)
{
	list_for_each(waiter, &locks->waiters, struct lock_waiter, link)
		if (waiter->wanted.node == node)
			end_wait(waiter, -ENOLINK);
}

void lock_end_waits(uint32_t node)
{
	for_each_file(end_waits, node);
}

static void drop_all(struct locks *locks, uint32_t node)
{
	lockset_drop(&locks->held, node, 0);
}

static void grant_freed(struct locks *locks, uint32_t node)
{
	(void)node;
	grant_waiters(locks);
}

static bool reclaim(uint32_t node, const struct lock_req *req)
{
	const struct lock wanted = lock_wanted(req, node);
	struct locks *locks = get(req->ino);
	bool is_free = is_valid(req) && !lockset_find_conflict(&locks->held, &wanted);

	if (is_free)
		lockset_set(&locks->held, &wanted);
	put(locks);
	return is_free;
}

bool lock_restore(uint32_t node, const struct holding *rows, size_t count)
{
	bool restored = true;

	for_each_file(drop_all, node);
	for (size_t i = 0; i < count && restored; i++)
		restored = !rows[i].lock.handle || reclaim(node, &rows[i].lock);
	for_each_file(grant_freed, node);
	return restored;
}

void lock_serve(void)
{

	rpc_serve(OP_LOCK, serve_lock);
	rpc_serve(OP_FOLLOW_HOLDERS, serve_follow_holders);
}
