/*
 * A limit on how many large buffers are in use at once, granted in order of arrival.
 *
 * A ticket counts for its first second only. So a holder that waits for a stopped node, or for someone further back
 * in the queue, delays the others but never stops them.
 */
#ifndef STAGEFS_NET_QUOTA_H
#define STAGEFS_NET_QUOTA_H

#include "fs/loop/loop.h"

struct quota {
	unsigned int left;
	struct waitq queue;
};

/* Zeroed, it is not held. */
struct ticket {
	struct quota *quota;
	struct timer lapse;
};

/* For all requests, other nodes' and the kernel's, that begin while memory is short. */
extern struct quota short_memory_quota;

/* Waits while nothing is left. */
void ticket_take(struct ticket *ticket, struct quota *quota);
/* Does nothing to a ticket that is not held. */
void ticket_return(struct ticket *ticket);

#endif
