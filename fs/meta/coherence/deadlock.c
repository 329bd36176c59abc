#include "fs/meta/coherence/deadlock.h"

#include "fs/net/rpc.h"
#include "fs/proto/protocol.h"

/* Linux looks no further either. */
#define MAX_HOPS 10
#define MAX_HOLDERS 64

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
