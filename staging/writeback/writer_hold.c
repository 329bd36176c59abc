#include "staging/writeback/writer_hold.h"

#include <stdlib.h>

#include "fs/meta/file.h"

#define CLOSE_WAIT_NS NS_PER_S
#define POLL_NS (2 * NS_PER_MS)
#define HOLD_MOST_NS (2 * NS_PER_S)
/* Afterwards, writers are left alone for so many times as long as they have waited. */
#define REST_FACTOR 9

struct hold {
	struct table_link by_ino;
	struct timer timer; /* ends the hold, and then the rest */
	bool holds;
	int64_t waited_since_ns; /* or 0 */
};

static struct table holds;

static struct hold *find_holding(uint64_t ino)
{
	struct hold *hold = table_find(&holds, ino, 0, struct hold, by_ino);

	return hold && hold->holds ? hold : NULL;
}

static void on_timer(struct timer *timer)
{
	struct hold *hold = container_of(timer, struct hold, timer);

	if (hold->holds) {
		hold_end(hold->by_ino.key);
		return;
	}
	table_remove(&holds, &hold->by_ino);
	free(hold);
}

void hold_end(uint64_t ino)
{
	struct hold *hold = find_holding(ino);
	const int64_t now = monotonic_ns();

	if (!hold)
		return;
	hold->holds = false;
	timer_set(&hold->timer, now + (hold->waited_since_ns ? REST_FACTOR * (now - hold->waited_since_ns) : 0),
		  on_timer);
}

/* An open empties a file before it counts as a writer. */
static bool is_in_use(uint64_t ino)
{
	struct inode inode;
	const int err = inode_get(ino, &inode);

	return file_count_writable(ino) ||
	       (err ? err != -ESTALE : !inode.attr.size && !(inode.flags & INODE_UNSETTLED));
}

int hold_begin(uint64_t ino)
{
	struct hold *hold = table_find(&holds, ino, 0, struct hold, by_ino);

	if (hold)
		return -EBUSY;
	hold = xcalloc(1, sizeof(*hold));
	hold->holds = true;
	table_insert(&holds, &hold->by_ino, ino, 0);
	timer_set(&hold->timer, monotonic_ns() + CLOSE_WAIT_NS, on_timer);
	/* An open that was let in just before may not count yet. */
	do
		fiber_sleep(POLL_NS);
	while ((hold = find_holding(ino)) && is_in_use(ino));
	if (!hold)
		return -EBUSY;
	timer_set(&hold->timer, monotonic_ns() + HOLD_MOST_NS, on_timer);
	return 0;
}

bool hold_stops_writer(uint64_t ino)
{
	struct hold *hold = find_holding(ino);

	if (hold && !hold->waited_since_ns)
		hold->waited_since_ns = monotonic_ns();
	return hold;
}
