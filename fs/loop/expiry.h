/* A queue of items that all live equally long. It needs one timer, and none while it is empty. */
#ifndef STAGEFS_LOOP_EXPIRY_H
#define STAGEFS_LOOP_EXPIRY_H

#include "fs/loop/loop.h"

struct expiry_link {
	struct list link;
	int64_t due_ns;
};

struct expiry {
	int64_t life_ns;
	/* Gets each item, already out of the queue, up to a quarter of its life late. Must not wait. */
	void (*expire)(struct expiry_link *item);
	struct list items;
	struct timer timer;
};

/* Starts the item's life, or starts it again. */
void expiry_renew(struct expiry *queue, struct expiry_link *item);

static inline void expiry_remove(struct expiry_link *item)
{
	list_remove(&item->link);
}

#endif
