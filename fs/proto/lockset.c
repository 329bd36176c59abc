#include "fs/proto/lockset.h"

#include <fcntl.h>
#include <stdlib.h>

static bool same_owner(const struct lock *a, const struct lock *b)
{
	return a->node == b->node && a->owner == b->owner && a->is_flock == b->is_flock;
}

static bool overlap(const struct lock_range *a, const struct lock_range *b)
{
	return a->first <= b->last && b->first <= a->last;
}

bool lockset_conflict(const struct lock *held, const struct lock *wanted)
{
	return wanted->range.type != F_UNLCK && held->is_flock == wanted->is_flock && !same_owner(held, wanted) &&
	       overlap(&held->range, &wanted->range) && (held->range.type == F_WRLCK || wanted->range.type == F_WRLCK);
}

struct lock *lockset_find_conflict(struct list *held, const struct lock *wanted)
{
	list_for_each(lock, held, struct lock, link)
		if (lockset_conflict(lock, wanted))
			return lock;
	return NULL;
}

bool lockset_covers(struct list *held, uint64_t first, uint64_t last)
{
	list_for_each(lock, held, struct lock, link)
		if (lock->range.first <= first && lock->range.last >= last)
			return true;
	return false;
}

bool lockset_is_conversion(struct list *held, const struct lock *wanted)
{
	list_for_each(lock, held, struct lock, link)
		if (same_owner(lock, wanted) && overlap(&lock->range, &wanted->range))
			return true;
	return false;
}

bool lockset_is_shared(struct list *held, uint32_t node, uint32_t other)
{
	list_for_each(ours, held, struct lock, link) {
		if (ours->node != node || ours->is_flock)
			continue;
		/* Two nodes' locks overlap only if both are for reading. */
		list_for_each(theirs, held, struct lock, link)
			if (theirs->node == other && !theirs->is_flock && overlap(&ours->range, &theirs->range))
				return true;
	}
	return false;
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

void lockset_set(struct list *held, const struct lock *wanted)
{
	struct lock_range merged = wanted->range;

	list_for_each(lock, held, struct lock, link) {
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
		add(held, wanted, merged.first, merged.last);
}

void lockset_begin_conversion(struct list *held, const struct lock *wanted)
{
	list_for_each(lock, held, struct lock, link)
		if (wanted->is_flock && same_owner(lock, wanted) && lock->range.type != wanted->range.type)
			drop(lock);
}

void lockset_drop(struct list *held, uint32_t node, uint64_t handle)
{
	list_for_each(lock, held, struct lock, link)
		if (lock->node == node && (!handle || lock->handle == handle))
			drop(lock);
}
