#include "fs/client/crowd.h"

#include "fs/base/clock.h"
#include "fs/base/table.h"
#include "fs/cluster/tree.h"
#include "fs/net/funnel.h"
#include "fs/proto/protocol.h"

#define NR_SLOTS 256
/* Well above what the relays of the largest job add. */
#define SLOW_NS (50 * NS_PER_MS)

static uint64_t crowded[NR_SLOTS];

static uint64_t *slot_of(uint64_t ino)
{
	return &crowded[table_hash(ino, 0) % NR_SLOTS];
}

void crowd_note(uint64_t ino, uint32_t nr_writable)
{
	if (nr_writable >= wide_tree_fan_out())
		*slot_of(ino) = ino;
	else if (crowd_writes(ino))
		*slot_of(ino) = 0;
}

bool crowd_writes(uint64_t ino)
{
	return *slot_of(ino) == ino;
}

int crowd_ask(uint64_t ino, uint32_t op, const void *req, void *rep)
{
	struct rpc call = { .req = req, .rep = rep };

	return (crowd_writes(ino) ? funnel_call : rpc_call)(ino_node(ino), op, &call);
}

bool crowd_may_delay(uint64_t ino, const struct crowd_pace *pace)
{
	return crowd_writes(ino) && monotonic_ns() >= pace->direct_until_ns;
}

void crowd_time(struct crowd_pace *pace, int64_t began_ns)
{
	const int64_t now = monotonic_ns();

	pace->direct_until_ns = now - began_ns < SLOW_NS ? now + SLOW_NS : 0;
}
