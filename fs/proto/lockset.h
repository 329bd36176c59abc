/* A list of the locks on one file: all of them at its home, and a node's own at that node. Nothing here waits. */
#ifndef STAGEFS_PROTO_LOCKSET_H
#define STAGEFS_PROTO_LOCKSET_H

#include "fs/base/list.h"
#include "fs/proto/messages.h"

struct lock {
	struct list link;
	uint32_t node;
	bool is_flock;
	uint64_t owner, handle;
	struct lock_range range;
};

static inline struct lock lock_wanted(const struct lock_req *req, uint32_t node)
{
	return (struct lock){ { 0 }, node, req->is_flock, req->owner, req->handle, req->range };
}

bool lockset_conflict(const struct lock *held, const struct lock *wanted);
struct lock *lockset_find_conflict(struct list *held, const struct lock *wanted);
/* Whether one lock reaches over all of these bytes. */
bool lockset_covers(struct list *held, uint64_t first, uint64_t last);
/* Whether the owner holds a lock in that range. */
bool lockset_is_conversion(struct list *held, const struct lock *wanted);
/* Whether both nodes have an fcntl read lock on some byte. */
bool lockset_is_shared(struct list *held, uint32_t node, uint32_t other);
/* Gives the owner `wanted` in place of whatever it held in that range. */
void lockset_set(struct list *held, const struct lock *wanted);
/* flock() lets go of the old lock before it asks for the other kind, so that two who upgrade do not deadlock. */
void lockset_begin_conversion(struct list *held, const struct lock *wanted);
/* Drops what the node locked through the handle, or through any if that is 0. */
void lockset_drop(struct list *held, uint32_t node, uint64_t handle);

#endif
