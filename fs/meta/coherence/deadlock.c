#include "fs/meta/coherence/deadlock.h"

#include "fs/net/rpc.h"

/* Linux looks no further either. */
#define MAX_HOPS 10
#define MAX_HOLDERS 64

static struct list waits;

void deadlock_begin_wait(struct deadlock_wait *wait, const struct lock_req *req)
{
	*wait = (struct deadlock_wait){ .req = req };
	if (req->action == LOCK_WAIT && !req->is_flock)
		list_append(&waits, &wait->link);
}

void deadlock_end_wait(struct deadlock_wait *wait)
{
	list_remove(&wait->link);
}

bool deadlock_search(struct list *held, const struct lock *wanted, struct deadlock_req search)
{
	struct lock holders[MAX_HOLDERS];
	size_t count = 0;

	list_for_each(lock, held, struct lock, link) {
		if (!lockset_conflict(lock, wanted))
			continue;
		if (lock->node == search.origin_node && lock->owner == search.origin_owner)
			return true;
		if (count < MAX_HOLDERS && search.hops < MAX_HOPS)
			holders[count++] = *lock;
	}
	search.hops++;
	for (size_t i = 0; i < count; i++) {
		search.lock.owner = holders[i].owner;
		if (rpc_ask(holders[i].node, OP_FOLLOW_WAIT, &search, NULL) > 0)
			return true;
	}
	return false;
}

static int serve_follow_wait(struct rpc *call)
{
	struct deadlock_req search = *(const struct deadlock_req *)call->req;

	list_for_each(wait, &waits, struct deadlock_wait, link) {
		if (wait->req->owner == search.lock.owner) {
			search.lock = *wait->req;
			return rpc_ask(ino_home(search.lock.ino), OP_FOLLOW_HOLDERS, &search, NULL) > 0;
		}
	}
	return 0;
}

void deadlock_serve(void)
{
	rpc_serve(OP_FOLLOW_WAIT, serve_follow_wait);
}
