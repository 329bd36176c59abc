#include "fs/meta/lock.h"

#include <fcntl.h>
#include <stdlib.h>

#include "fs/base/loop.h"
#include "fs/base/table.h"
#include "fs/net/rpc.h"

struct lock {
	struct list link;
	uint32_t node;
	bool is_flock;
	uint64_t owner, handle;
	struct lock_range range;
};

struct waiter {
	struct list link;
	struct lock wanted;
	uint64_t ticket;
	bool cancelled;
	struct waitq woken;
};

struct locks {
	struct table_link by_ino;
	unsigned int refs;
	struct list held, waiters;
};

static struct table all_locks;

static bool same_owner(const struct lock *a, const struct lock *b)
{
	return a->node == b->node && a->owner == b->owner && a->is_flock == b->is_flock;
}

static bool overlap(const struct lock_range *a, const struct lock_range *b)
{
	return a->first <= b->last && b->first <= a->last;
}

static struct lock *find_conflict(struct locks *locks, const struct lock *wanted)
{
	if (wanted->range.type == F_UNLCK)
		return NULL;
	list_for_each(lock, &locks->held, struct lock, link)
		if (lock->is_flock == wanted->is_flock && !same_owner(lock, wanted) &&
		    overlap(&lock->range, &wanted->range) &&
		    (lock->range.type == F_WRLCK || wanted->range.type == F_WRLCK))
			return lock;
	return NULL;
}

static void add(struct list *before, const struct lock *model, uint64_t first, uint64_t last)
{
	struct lock *lock = xmalloc(sizeof(*lock));

	*lock = *model;
	lock->range.first = first;
	lock->range.last = last;
	list_append(before, &lock->link);
}

static void drop(struct lock *lock)
{
	list_remove(&lock->link);
	free(lock);
}

/* Gives the owner `wanted` in place of whatever it held in that range. */
static void set(struct locks *locks, const struct lock *wanted)
{
	struct lock_range merged = wanted->range;

	list_for_each(lock, &locks->held, struct lock, link) {
		const struct lock_range *old = &lock->range;

		if (!same_owner(lock, wanted))
			continue;
		/* Ranges end below 2^63, so adding one cannot overflow. */
		if (old->type == merged.type && old->first <= wanted->range.last + 1 &&
		    wanted->range.first <= old->last + 1) {
			merged.first = MIN(merged.first, old->first);
			merged.last = MAX(merged.last, old->last);
		} else if (overlap(old, &wanted->range)) {
			if (old->first < wanted->range.first)
				add(&lock->link, lock, old->first, wanted->range.first - 1);
			if (old->last > wanted->range.last)
				add(&lock->link, lock, wanted->range.last + 1, old->last);
		} else {
			continue;
		}
		drop(lock);
	}
	if (merged.type != F_UNLCK)
		add(&locks->held, wanted, merged.first, merged.last);
}

/* Grants, in order of arrival, what has become free. A grant can turn a write lock into a read lock, and so free more.
 */
static void grant_waiters(struct locks *locks)
{
	for (bool granted = true; granted;) {
		granted = false;
		list_for_each(waiter, &locks->waiters, struct waiter, link) {
			if (find_conflict(locks, &waiter->wanted))
				continue;
			set(locks, &waiter->wanted);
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

	while ((conflict = find_conflict(locks, wanted))) {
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

static int wait_for(struct locks *locks, const struct lock *wanted, uint64_t ticket)
{
	struct waiter waiter = { .wanted = *wanted, .ticket = ticket };

	list_append(&locks->waiters, &waiter.link);
	grant_waiters(locks);
	while (list_linked(&waiter.link))
		waitq_wait(&waiter.woken, NO_DEADLINE);
	return waiter.cancelled ? -EINTR : 0;
}

/* Ends the wait that has the ticket or, if that is 0, all waits through the handle. */
static int cancel(struct locks *locks, uint32_t node, const struct lock_req *req)
{
	int err = -ENOENT;

	list_for_each(waiter, &locks->waiters, struct waiter, link) {
		if (waiter->wanted.node == node && waiter->wanted.handle == req->handle &&
		    (!req->ticket || waiter->ticket == req->ticket)) {
			waiter->cancelled = true;
			list_remove(&waiter->link);
			waitq_wake_all(&waiter->woken);
			err = 0;
		}
	}
	return err;
}

/* flock() lets go of the old lock before it asks for the other kind, so that two who upgrade do not deadlock. */
static void begin_conversion(struct locks *locks, const struct lock *wanted)
{
	list_for_each(lock, &locks->held, struct lock, link)
		if (wanted->is_flock && same_owner(lock, wanted) && lock->range.type != wanted->range.type)
			drop(lock);
}

static int act(struct locks *locks, const struct lock_req *req, uint32_t node, struct lock_range *rep)
{
	const struct lock wanted = { { 0 }, node, req->is_flock, req->owner, req->handle, req->range };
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
		begin_conversion(locks, &wanted);
		if (find_lasting_conflict(locks, &wanted))
			return -EAGAIN;
		set(locks, &wanted);
		return 0;
	case LOCK_WAIT:
		begin_conversion(locks, &wanted);
		return wait_for(locks, &wanted, req->ticket);
	case LOCK_CANCEL:
		return cancel(locks, node, req);
	case LOCK_END_HANDLE:
		/* A wait whose connection broke is still queued here. */
		cancel(locks, node, req);
		list_for_each(lock, &locks->held, struct lock, link)
			if (lock->node == node && lock->handle == req->handle)
				drop(lock);
		return 0;
	default:
		return -EPROTO;
	}
}

static int serve_lock(struct rpc *call)
{
	const struct lock_req *req = call->req;
	struct locks *locks = table_find(&all_locks, req->ino, 0, struct locks, by_ino);
	int err;

	if (req->range.first > req->range.last || req->range.last > FILE_MAX_BYTES)
		return -EINVAL;
	if (!locks) {
		locks = xcalloc(1, sizeof(*locks));
		table_insert(&all_locks, &locks->by_ino, req->ino, 0);
	}
	locks->refs++;
	err = act(locks, req, call->from, call->rep);
	grant_waiters(locks);
	if (!--locks->refs && list_empty(&locks->held)) {
		table_remove(&all_locks, &locks->by_ino);
		free(locks);
	}
	return err;
}

void lock_serve(void)
{
	rpc_serve(OP_LOCK, serve_lock);
}
