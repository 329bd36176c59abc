#include "fs/loop/expiry.h"

static void on_timer(struct timer *timer)
{
	struct expiry *queue = container_of(timer, struct expiry, timer);
	int64_t now = monotonic_ns();
	struct expiry_link *item;

	while ((item = list_first(&queue->items, struct expiry_link, link)) && item->due_ns <= now) {
		expiry_remove(item);
		queue->expire(item);
	}
	if (item)
		timer_set(timer, MAX(item->due_ns, now + queue->life_ns / 4), on_timer);
}

void expiry_renew(struct expiry *queue, struct expiry_link *item)
{
	expiry_remove(item);
	item->due_ns = monotonic_ns() + queue->life_ns;
	list_append(&queue->items, &item->link);
	if (!timer_is_set(&queue->timer))
		timer_set(&queue->timer, item->due_ns, on_timer);
}
