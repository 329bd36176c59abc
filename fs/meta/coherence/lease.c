#include "fs/meta/coherence/lease.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/table.h"
#include "fs/cluster/job.h"
#include "fs/loop/expiry.h"
#include "fs/net/rpc.h"
#include "fs/proto/protocol.h"

/* Subkeys beside the hashes of names, which are higher. */
enum {
	OF_ATTR,
	OF_TIMES,	   /* of a directory */
	OF_DIRECTORY_HEAT, /* has no holders: only counts recalls of the directory's names */
};

/*
 * After this many recalls from other nodes, with no lease's time between them, grants pause: of a directory's names
 * for a lease's time, and of attributes only until their changes calm down, since every path below needs them.
 */
#define CONTENDED_RECALLS 4
#define CALM_NS (50 * NS_PER_MS)
#define RECALL_WIDTH 64
/* Bounds the memory that a fast walk of a large tree takes. */
#define MAX_LEASES 200000

struct lease {
	struct table_link by_key;
	struct expiry_link life;
	int64_t until_ns;  /* when the last grant ends */
	int64_t barred_ns; /* when it was last changed */
	uint32_t *holders; /* sorted */
	uint32_t nr_holders, nr_bars, nr_recalls;
	struct mutex recalling;
};

static void expire(struct expiry_link *item);

static struct {
	struct table table;
	struct expiry lives;
} leases = { .lives.expire = expire };

void lease_start(void)
{
	leases.lives.life_ns = LEASE_NS + KERNEL_LETS_GO_NS;
}

static void free_if_unused(struct lease *lease)
{
	if (lease->nr_bars || list_linked(&lease->life.link))
		return;
	table_remove(&leases.table, &lease->by_key);
	free(lease->holders);
	free(lease);
}

static void expire(struct expiry_link *item)
{
	free_if_unused(container_of(item, struct lease, life));
}

static struct lease *get(uint64_t ino, uint64_t subkey)
{
	struct lease *lease = table_find(&leases.table, ino, subkey, struct lease, by_key);

	if (!lease) {
		lease = xcalloc(1, sizeof(*lease));
		table_insert(&leases.table, &lease->by_key, ino, subkey);
	}
	return lease;
}

static void add_holder(struct lease *lease, uint32_t node, int64_t for_ns)
{
	uint32_t at = 0;

	expiry_renew(&leases.lives, &lease->life);
	lease->until_ns = MAX(lease->until_ns, lease->life.due_ns - LEASE_NS + MIN(for_ns, LEASE_NS));
	while (at < lease->nr_holders && lease->holders[at] < node)
		at++;
	if (at < lease->nr_holders && lease->holders[at] == node)
		return;
	lease->holders = xrealloc(lease->holders, (lease->nr_holders + 1) * sizeof(node));
	memmove(&lease->holders[at + 1], &lease->holders[at], (lease->nr_holders++ - at) * sizeof(node));
	lease->holders[at] = node;
}

static bool grant(uint64_t ino, uint64_t subkey, uint32_t node)
{
	struct lease *lease;

	if (leases.table.count >= MAX_LEASES)
		return false;
	lease = get(ino, subkey);
	if (lease->nr_bars || (lease->nr_recalls >= CONTENDED_RECALLS && monotonic_ns() < lease->barred_ns + CALM_NS))
		return false;
	add_holder(lease, node, LEASE_NS);
	return true;
}

bool lease_grant_attr(uint64_t ino, uint32_t node)
{
	return grant(ino, OF_ATTR, node);
}

bool lease_grant_times(uint64_t dir, uint32_t node)
{
	return grant(dir, OF_TIMES, node);
}

bool lease_is_contended(uint64_t dir)
{
	const struct lease *heat = table_find(&leases.table, dir, OF_DIRECTORY_HEAT, struct lease, by_key);

	return heat && heat->nr_recalls >= CONTENDED_RECALLS;
}

bool lease_grant_name(uint64_t dir, uint64_t hash, bool of_directory, uint32_t node)
{
	/* Paths lead through directories, so those stay cached however busy their neighbours are. */
	return (of_directory || !lease_is_contended(dir)) && grant(dir, hash, node);
}

void lease_force_name(uint64_t dir, uint64_t hash, uint32_t node)
{
	add_holder(get(dir, hash), node, KERNEL_NAME_NS);
}

struct recall {
	struct recall_req req;
	const char *name;
	const uint32_t *holders;
	uint32_t origin;
	int64_t until_ns;
	bool from_others;
};

static int recall_from(void *arg, size_t i)
{
	struct recall *recall = arg;
	struct rpc call = { .req = &recall->req, .in = recall->name, .in_len = strlen(recall->name) };

	if (recall->holders[i] == recall->origin)
		return 0;
	/* The daemon's own changes, such as a file's first write, recall from this node as a matter of course. */
	recall->from_others |= recall->holders[i] != job.self || recall->origin != NO_NODE;
	if (rpc_call_until(recall->holders[i], OP_RECALL, &call, recall->until_ns) < 0)
		fiber_sleep(recall->until_ns - monotonic_ns());
	return 0;
}

static void count_recall(struct lease *lease)
{
	lease->nr_recalls++;
	if (lease->nr_recalls <= CONTENDED_RECALLS)
		expiry_renew(&leases.lives, &lease->life);
}

static void recall_all(struct lease *lease, const char *name, uint32_t origin)
{
	uint32_t *holders = lease->holders, nr_holders = lease->nr_holders;
	const struct recall_req req = { .ino = lease->by_key.key, .only_times = lease->by_key.subkey == OF_TIMES };
	struct recall recall = { req, name, holders, origin, lease->until_ns, false };

	if (!nr_holders || (nr_holders == 1 && holders[0] == origin))
		return;
	lease->holders = NULL;
	lease->nr_holders = 0;
	if (lease->until_ns > monotonic_ns()) {
		for (uint32_t i = 0; i < nr_holders; i++)
			if (holders[i] == origin)
				add_holder(lease, origin, 0);
		fiber_each(nr_holders, RECALL_WIDTH, recall_from, &recall);
	}
	free(holders);
	if (recall.from_others)
		count_recall(*name ? get(lease->by_key.key, OF_DIRECTORY_HEAT) : lease);
}

static struct lease *bar(struct lease *lease, const char *name, uint32_t origin)
{
	lease->nr_bars++;
	mutex_lock(&lease->recalling);
	recall_all(lease, name, origin);
	mutex_unlock(&lease->recalling);
	return lease;
}

struct lease *lease_bar_attr(uint64_t ino, uint32_t origin)
{
	return bar(get(ino, OF_ATTR), "", origin);
}

struct lease *lease_bar_times(uint64_t dir, uint32_t origin)
{
	return bar(get(dir, OF_TIMES), "", origin);
}

struct lease *lease_bar_name(uint64_t dir, uint64_t hash, const char *name, uint32_t origin)
{
	return bar(get(dir, hash), name, origin);
}

void lease_unbar(struct lease *lease)
{
	lease->nr_bars--;
	lease->barred_ns = lease->nr_recalls ? monotonic_ns() : 0;
	free_if_unused(lease);
}
