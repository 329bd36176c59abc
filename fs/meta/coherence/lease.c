#include "fs/meta/coherence/lease.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/memory.h"
#include "fs/base/table.h"
#include "fs/cluster/job.h"
#include "fs/loop/expiry.h"
#include "fs/meta/coherence/term.h"
#include "fs/net/rpc.h"
#include "fs/proto/protocol.h"

/* The part that has no holders, and only counts recalls of a directory's names. No hash is so high. */
#define DIRECTORY_HEAT UINT64_MAX

/*
 * After this many recalls from other nodes, with no lease's time between them, grants pause: of a directory's names
 * for a lease's time, and of attributes only until their changes calm down, since every path below needs them.
 */
#define CONTENDED_RECALLS 4
#define CALM_NS (50 * NS_PER_MS)
#define RECALL_WIDTH 64
#define POPULAR_HOLDERS 3
/* Bounds the memory that a walk of a large tree takes. It takes a lease's time to get rid of one. */
#define MAX_LEASES 400000
#define MAX_RESTING (MAX_LEASES / 4 * 3)
#define MAX_RESTING_HOLDERS (4 << 20)

struct holder {
	uint32_t node;
	bool lasts;	  /* its terms extend the lease */
	int64_t until_ns; /* when its last grant ends */
};

struct lease {
	struct table_link by_key;
	struct expiry_link life;
	struct list rest;	/* once only terms can keep it alive */
	int64_t barred_ns;	/* when it was last changed */
	struct holder *holders; /* sorted */
	uint32_t nr_holders, nr_bars, nr_recalls;
	bool lasts;	  /* for some holder */
	bool is_unwanted; /* it will not rest */
	bool is_gone;	  /* its inode is */
	struct mutex recalling;
};

static void expire(struct expiry_link *item);

static struct {
	struct table table;
	struct expiry lives;
	struct list resting; /* the oldest first */
	size_t nr_resting, nr_resting_holders;
	void (*unanswered)(uint64_t ino, uint32_t node, int64_t until_ns);
} leases = { .lives.expire = expire };

void lease_start(void)
{
	leases.lives.life_ns = LEASE_NS + KERNEL_LETS_GO_NS;
	terms_serve();
}

void lease_on_unanswered(void (*hook)(uint64_t ino, uint32_t node, int64_t until_ns))
{
	leases.unanswered = hook;
}

static struct lease_key key_of(const struct lease *lease)
{
	return (struct lease_key){ lease->by_key.key, lease->by_key.subkey };
}

static void stop_resting(struct lease *lease)
{
	if (!list_linked(&lease->rest))
		return;
	leases.nr_resting--;
	leases.nr_resting_holders -= lease->nr_holders;
	list_remove(&lease->rest);
}

static void revive(struct lease *lease)
{
	stop_resting(lease);
	expiry_renew(&leases.lives, &lease->life);
}

static void free_if_unused(struct lease *lease)
{
	if (lease->nr_bars || list_linked(&lease->life.link) || list_linked(&lease->rest))
		return;
	if (lease->by_key.subkey == LEASE_ATTR && !lease->is_gone && leases.unanswered)
		for (uint32_t i = 0; i < lease->nr_holders; i++)
			leases.unanswered(lease->by_key.key, lease->holders[i].node, lease->holders[i].until_ns);
	table_remove(&leases.table, &lease->by_key);
	free(lease->holders);
	free(lease);
}

static int64_t held_until_ns(const struct holder *holder)
{
	const int64_t granted_ns = holder->until_ns - leases.lives.life_ns;

	return MAX(holder->until_ns, holder->lasts ? term_until_ns(holder->node, granted_ns) : 0);
}

/* It ends with the holders' present terms. */
static void stop_extending(struct lease *lease)
{
	if (!lease->lasts)
		return;
	lease->lasts = false;
	revive(lease);
	for (struct holder *holder = lease->holders; holder < lease->holders + lease->nr_holders; holder++) {
		if (holder->lasts)
			term_exclude(holder->node, key_of(lease));
		*holder = (struct holder){ holder->node, false, held_until_ns(holder) };
	}
}

static void retire(struct lease *lease)
{
	stop_extending(lease);
	stop_resting(lease);
	lease->is_unwanted = true;
	free_if_unused(lease);
}

static void expire(struct expiry_link *item)
{
	struct lease *lease = container_of(item, struct lease, life);

	lease->nr_recalls = 0;
	if (lease->nr_holders && (lease->lasts || (lease->by_key.subkey == LEASE_ATTR && !lease->is_unwanted))) {
		list_append(&leases.resting, &lease->rest);
		leases.nr_resting++;
		leases.nr_resting_holders += lease->nr_holders;
	}
	free_if_unused(lease);
	while (memory_bounds(leases.nr_resting, MAX_RESTING) ||
	       memory_bounds(leases.nr_resting_holders, MAX_RESTING_HOLDERS))
		retire(list_first(&leases.resting, struct lease, rest));
}

static struct lease *find(uint64_t ino, uint64_t part)
{
	return table_find(&leases.table, ino, part, struct lease, by_key);
}

static struct lease *get(uint64_t ino, uint64_t part)
{
	struct lease *lease = find(ino, part);

	if (!lease) {
		lease = xcalloc(1, sizeof(*lease));
		table_insert(&leases.table, &lease->by_key, ino, part);
	}
	return lease;
}

void lease_outdate_attr(uint64_t ino, bool is_gone)
{
	struct lease *lease = find(ino, LEASE_ATTR);

	if (!lease)
		return;
	lease->is_gone = is_gone;
	if (is_gone)
		retire(lease);
	else
		stop_extending(lease);
}

static struct holder *add_holder(struct lease *lease, uint32_t node, int64_t for_ns)
{
	struct holder *holder;
	uint32_t at = 0;

	revive(lease);
	while (at < lease->nr_holders && lease->holders[at].node < node)
		at++;
	if (at == lease->nr_holders || lease->holders[at].node != node) {
		lease->holders = xrealloc(lease->holders, (lease->nr_holders + 1) * sizeof(*holder));
		memmove(&lease->holders[at + 1], &lease->holders[at], (lease->nr_holders++ - at) * sizeof(*holder));
		lease->holders[at] = (struct holder){ .node = node };
	}
	holder = &lease->holders[at];
	holder->until_ns = MAX(holder->until_ns, lease->life.due_ns - LEASE_NS + MIN(for_ns, LEASE_NS));
	return holder;
}

static bool grant(uint64_t ino, uint64_t part, uint32_t node)
{
	const int64_t now = monotonic_ns();
	struct lease *lease;

	if (memory_bounds(leases.table.count, MAX_LEASES) && !find(ino, part))
		return false;
	lease = get(ino, part);
	if (lease->nr_bars || (lease->nr_recalls >= CONTENDED_RECALLS && now < lease->barred_ns + CALM_NS))
		return false;
	add_holder(lease, node, LEASE_NS)->lasts = true;
	lease->lasts = true;
	lease->is_unwanted = false;
	return true;
}

bool lease_grant_attr(uint64_t ino, uint32_t node)
{
	return grant(ino, LEASE_ATTR, node);
}

bool lease_grant_times(uint64_t dir, uint32_t node)
{
	return grant(dir, LEASE_TIMES, node);
}

bool lease_grant_listing(uint64_t dir, uint32_t node)
{
	return grant(dir, LEASE_LISTING, node);
}

bool lease_is_contended(uint64_t dir)
{
	const struct lease *heat = find(dir, DIRECTORY_HEAT);

	return heat && heat->nr_recalls >= CONTENDED_RECALLS;
}

bool lease_has_many_holders(uint64_t ino, uint64_t part)
{
	const struct lease *lease = find(ino, part);

	return lease && lease->nr_holders >= POPULAR_HOLDERS;
}

bool lease_is_lent(uint64_t ino, uint64_t part)
{
	const struct lease *lease = find(ino, part);

	return lease && lease->nr_holders && holder_is_relay(lease->holders[lease->nr_holders - 1].node);
}

bool lease_is_popular(uint64_t ino, uint64_t part)
{
	return lease_has_many_holders(ino, part) || lease_is_lent(ino, part);
}

bool lease_grant_name(uint64_t dir, uint64_t hash, bool of_directory, uint32_t node)
{
	const struct lease *heat = find(dir, DIRECTORY_HEAT);

	if (heat && heat->nr_bars)
		return false;
	/* Paths lead through directories, so those stay cached however busy their neighbours are. */
	return (of_directory || !lease_is_contended(dir)) && grant(dir, hash, node);
}

void lease_force_name(uint64_t dir, uint64_t hash, uint32_t node, int64_t for_ns)
{
	add_holder(get(dir, hash), node, for_ns);
}

struct recalled {
	struct term_recall pending;
	uint32_t node;
	int64_t until_ns;
};

struct recall {
	const char *name;
	uint32_t origin;
	struct recalled *holders;
	bool from_others;
};

/* Returns a negative error, or whether a node below a relay was not reached. */
static int send_recall(const struct recall *recall, const struct recalled *holder)
{
	const struct relay_recall_req relayed = { holder->pending.key, job.self, recall->origin };
	struct rpc call = { .req = &relayed.key, .in = recall->name, .in_len = strlen(recall->name) };

	if (!holder_is_relay(holder->node))
		return rpc_call_until(holder->node, OP_RECALL, &call, holder->until_ns);
	call.req = &relayed;
	return rpc_call_until(holder->node - holder_as_relay(0), OP_RELAY_RECALL, &call, holder->until_ns);
}

static int recall_from(void *arg, size_t i)
{
	struct recall *recall = arg;
	struct recalled *holder = &recall->holders[i];
	const struct lease_key key = holder->pending.key;
	int result = -ETIMEDOUT;

	if (holder->until_ns > monotonic_ns()) {
		/* The daemon's own changes, such as a first write, recall from this node as a matter of course. */
		recall->from_others |= holder->node != job.self || recall->origin != NO_NODE;
		result = send_recall(recall, holder);
	}
	term_end_recall(&holder->pending);
	if (result && key.part == LEASE_ATTR && leases.unanswered)
		leases.unanswered(key.ino, holder->node, holder->until_ns);
	if (result < 0) {
		term_exclude(holder->node, key);
		if (holder->until_ns > monotonic_ns())
			fiber_sleep(holder->until_ns - monotonic_ns());
	}
	return 0;
}

static void count_recall(struct lease *lease)
{
	lease->nr_recalls++;
	if (lease->nr_recalls <= CONTENDED_RECALLS)
		revive(lease);
}

/* Leaves only the origin among the holders, and returns how many others there were. */
static size_t take_holders(struct lease *lease, struct recall *recall)
{
	const int64_t now = monotonic_ns();
	const uint32_t nr_holders = lease->nr_holders;
	bool is_lent = false;
	size_t count = 0;

	revive(lease);
	lease->nr_holders = 0;
	for (uint32_t i = 0; i < nr_holders; i++) {
		const struct holder holder = lease->holders[i];
		struct recalled *recalled = &recall->holders[count];

		if (holder.node == recall->origin) {
			lease->holders[lease->nr_holders++] = holder;
			continue;
		}
		*recalled = (struct recalled){ { .key = key_of(lease) }, holder.node, held_until_ns(&holder) };
		term_begin_recall(holder.node, &recalled->pending, holder.until_ns <= now && now < recalled->until_ns);
		is_lent |= holder_is_relay(holder.node) && now < recalled->until_ns;
		count++;
	}
	/* Its kernel may keep what it has borrowed, and the change may yet fail. */
	if (is_lent && recall->origin != NO_NODE)
		add_holder(lease, recall->origin, LEASE_NS);
	return count;
}

static void recall_all(struct lease *lease, const char *name, uint32_t origin)
{
	struct recall recall = { .name = name, .origin = origin };
	size_t count;

	if (!lease->nr_holders)
		return;
	recall.holders = xmalloc(lease->nr_holders * sizeof(*recall.holders));
	count = take_holders(lease, &recall);
	/* An origin that has given its request up may have asked for the lease since. */
	stop_extending(lease);
	fiber_each(count, RECALL_WIDTH, recall_from, &recall);
	free(recall.holders);
	if (recall.from_others)
		count_recall(*name ? get(lease->by_key.key, DIRECTORY_HEAT) : lease);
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
	return bar(get(ino, LEASE_ATTR), "", origin);
}

struct lease *lease_bar_times(uint64_t dir, uint32_t origin)
{
	return bar(get(dir, LEASE_TIMES), "", origin);
}

struct lease *lease_bar_listing(uint64_t dir, uint32_t origin)
{
	return bar(get(dir, LEASE_LISTING), "", origin);
}

struct lease *lease_bar_name(uint64_t dir, uint64_t hash, const char *name, uint32_t origin)
{
	return bar(get(dir, hash), name, origin);
}

struct lease *lease_bar_names(uint64_t dir, void (*take)(void *arg, uint64_t hash, uint32_t node, int64_t for_ns),
			      void *arg)
{
	struct lease *heat = get(dir, DIRECTORY_HEAT);
	const int64_t now = monotonic_ns();

	heat->nr_bars++;
	for (size_t i = 0; i < leases.table.nr_buckets; i++) {
		for (struct table_link *link = leases.table.buckets[i]; link; link = link->next) {
			struct lease *lease = container_of(link, struct lease, by_key);

			if (link->key != dir || link->subkey <= LEASE_LISTING)
				continue;
			stop_extending(lease);
			for (uint32_t h = 0; h < lease->nr_holders; h++)
				if (lease->holders[h].until_ns > now)
					take(arg, link->subkey, lease->holders[h].node,
					     MAX(lease->holders[h].until_ns - now - KERNEL_LETS_GO_NS, 0));
		}
	}
	return heat;
}

void lease_unbar(struct lease *lease)
{
	lease->nr_bars--;
	lease->barred_ns = lease->nr_recalls ? monotonic_ns() : 0;
	free_if_unused(lease);
}
