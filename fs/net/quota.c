#include "fs/net/quota.h"

#define LAPSE_NS NS_PER_S

struct quota short_memory_quota = { .left = 4 };

static void on_lapse(struct timer *timer)
{
	ticket_return(container_of(timer, struct ticket, lapse));
}

void ticket_take(struct ticket *ticket, struct quota *quota)
{
	if (quota->left)
		quota->left--;
	else
		waitq_wait(&quota->queue, NO_DEADLINE);
	ticket->quota = quota;
	timer_set(&ticket->lapse, monotonic_ns() + LAPSE_NS, on_lapse);
}

void ticket_return(struct ticket *ticket)
{
	struct quota *quota = ticket->quota;

	if (!quota)
		return;
	ticket->quota = NULL;
	timer_cancel(&ticket->lapse);
	if (list_empty(&quota->queue.waiters))
		quota->left++;
	else
		waitq_wake_one(&quota->queue);
}
