#include "fs/client/cache.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/memory.h"
#include "fs/base/table.h"
#include "fs/client/crowd.h"
#include "fs/client/epochs.h"
#include "fs/client/kernel.h"
#include "fs/client/leased_open.h"
#include "fs/client/listing.h"
#include "fs/client/relay.h"
#include "fs/client/term.h"
#include "fs/cluster/tree.h"
#include "fs/loop/expiry.h"
#include "fs/net/rpc.h"
#include "fs/proto/local.h"
#include "fs/proto/protocol.h"
#include "fs/proto/timing.h"

#define MAX_ITEMS 400000
#define MAX_LISTINGS_BYTES (32 * MIB)
/* Keys share these, so a recall may needlessly keep another key's reply from being cached. */
#define NR_SLOTS 4096
/* After a recall has had to outwait a name in the kernel, all names are brief for so long. */
#define WARY_NS (30 * LEASE_NS)
#define QUIET_FACTOR 4

/* Keyed as a struct lease_key. A directory's times are in the item of its attributes. */
struct cache_item {
	struct table_link by_key;
	struct expiry_link life; /* its link is in `resting` once that is over */
	int64_t until_ns;
	uint64_t serial; /* when it was asked for */
	uint32_t node;	 /* that has granted it */
	bool lasts;	 /* terms extend it */
	bool rests;
	bool is_popular, is_borrowed;
};

struct attr_item {
	struct cache_item item;
	struct attr attr;
	bool times_leased;
};

struct name_item {
	struct cache_item item;
	struct lookup_rep entry;
	int64_t since_ns, kernel_until_ns;
	char name[];
};

struct listing_item {
	struct cache_item item;
	struct listing_copy listing;
};

static void expire(struct expiry_link *link);

static struct table items;
static struct expiry lives = { .expire = expire };
static struct list resting; /* the longest unused first */
static size_t listings_bytes;
static uint64_t last_serial, changed_at[NR_SLOTS];
static unsigned int nr_changes[NR_SLOTS]; /* that the kernel has under way, by directory */
static int64_t wary_until_ns;
static int64_t doubted_until_ns[NR_SLOTS]; /* by inode */

static struct cache_item *find(uint64_t ino, uint64_t subkey)
{
	return table_find(&items, ino, subkey, struct cache_item, by_key);
}

static void destroy(struct cache_item *item)
{
	if (!item)
		return;
	if (item->by_key.subkey == LEASE_LISTING) {
		listings_bytes -= listing_bytes(&((struct listing_item *)item)->listing);
		listing_free(&((struct listing_item *)item)->listing);
	}
	expiry_remove(&item->life);
	table_remove(&items, &item->by_key);
	free(item);
}

static void expire(struct expiry_link *link)
{
	struct cache_item *item = container_of(link, struct cache_item, life);

	item->rests = true;
	if (item->lasts)
		list_append(&resting, &link->link);
	else
		destroy(item);
}

static void revive(struct cache_item *item)
{
	item->rests = false;
	expiry_renew(&lives, &item->life);
}

static bool make_room(void)
{
	while (memory_bounds(items.count, MAX_ITEMS) || memory_bounds(listings_bytes, MAX_LISTINGS_BYTES)) {
		struct cache_item *oldest = list_first(&resting, struct cache_item, life.link);

		if (!oldest)
			return false;
		list_remove_first(&resting);
		destroy(oldest);
	}
	return true;
}

static void *get(uint64_t ino, uint64_t subkey, size_t bytes)
{
	struct cache_item *item = find(ino, subkey);

	if (!item) {
		item = xcalloc(1, bytes);
		table_insert(&items, &item->by_key, ino, subkey);
	}
	revive(item);
	return item;
}

static void begin_lease(struct cache_item *item, struct cache_stamp stamp)
{
	const struct table_link *key = &item->by_key;
	const bool is_name = key->subkey >= FIRST_COOKIE;

	item->until_ns = stamp.until_ns;
	item->serial = stamp.serial;
	item->is_borrowed = stamp.is_borrowed;
	item->is_popular = stamp.is_popular;
	item->node = stamp.is_borrowed ? stamp.lender
		     : is_name	       ? entry_node(key->key, key->subkey)
				       : ino_node(key->key);
	/* If its directory has split meanwhile, another node may have answered. */
	item->lasts = !stamp.is_brief && (!is_name || stamp.nr_news == dir_count_news());
}

static void end_lease(struct cache_item *item)
{
	item->until_ns = 0;
	item->lasts = false;
}

static int64_t leased_until_ns(const struct cache_item *item)
{
	if (item->is_borrowed)
		return item->lasts ? relay_covers_until_ns(item->node, item->serial) : 0;
	return MAX(item->until_ns, item->lasts ? term_covers_until_ns(item->node, item->serial) : 0);
}

static bool is_leased(const struct cache_item *item)
{
	return item && leased_until_ns(item) > monotonic_ns();
}

static int64_t *doubt_of(uint64_t ino)
{
	return &doubted_until_ns[table_hash(ino, 0) % NR_SLOTS];
}

static bool is_doubted(uint64_t ino)
{
	return *doubt_of(ino) > monotonic_ns();
}

/* A node's own directory is on all its paths, so its name alone would have all nodes extend their terms at `node`. */
static bool crowds(uint32_t node, const struct cache_item *item, const struct cache_item *dir)
{
	return item && dir && dir->is_popular && item->by_key.subkey > LEASE_LISTING &&
	       S_ISDIR(((const struct name_item *)item)->entry.type) && term_is_crowded(node);
}

static bool may_borrow(uint32_t node, struct lease_key key)
{
	return tree_is_used() && node != job.self && node < job.nr_nodes &&
	       !(key.part == LEASE_ATTR && is_doubted(key.ino));
}

/* What has just changed may get no lease, and a recall through relays takes longer. */
static bool is_settled(const struct cache_item *inode)
{
	const struct attr_item *cached = (const struct attr_item *)inode;

	return !cached || llabs(realtime_ns() - MAX(cached->attr.ctime_ns, 0)) > QUIET_NS;
}

static bool is_shared(uint32_t node, struct lease_key key)
{
	const struct cache_item *item = find(key.ino, key.part), *inode = find(key.ino, LEASE_ATTR);

	/* A split directory's other attributes are of use without its times. */
	if (key.part == LEASE_ATTR && !is_settled(inode) && !dir_is_split(key.ino))
		return false;
	return (item && item->is_popular) || crowds(node, item, inode);
}

bool cache_would_borrow(uint32_t node, struct lease_key key)
{
	return may_borrow(node, key) && (tree_is_forced() || is_shared(node, key) ||
					 (relay_is_likely(node) && is_settled(find(key.ino, LEASE_ATTR))));
}

bool cache_borrow(uint32_t node, struct lease_key key, uint32_t op, struct rpc *call, struct cache_stamp *stamp,
		  int *result)
{
	const enum relayed relayed = cache_would_borrow(node, key) ? relay_call(node, op, call, result) : RELAYED_NOT;

	*stamp = cache_stamp();
	stamp->is_borrowed = relayed != RELAYED_NOT;
	stamp->is_popular = relayed == RELAYED_TO_MANY;
	stamp->lender = node;
	return stamp->is_borrowed;
}

bool cache_extend(uint64_t ino, uint64_t part)
{
	const struct lease_key key = { ino, part };
	struct cache_item *item = find(ino, part);

	if (!item || !item->lasts)
		return true;
	if (item->rests)
		revive(item);
	if (item->is_borrowed)
		relay_extend(item->node);
	else if (may_borrow(item->node, key) && is_shared(item->node, key))
		return false;
	else
		term_extend(item->node, leased_until_ns(item));
	return true;
}

static uint64_t *slot(uint64_t ino, uint64_t subkey)
{
	return &changed_at[table_hash(ino, subkey) % NR_SLOTS];
}

static void note_change(uint64_t ino, uint64_t subkey)
{
	*slot(ino, subkey) = ++last_serial;
}

static bool may_cache(uint64_t ino, uint64_t subkey, struct cache_stamp stamp)
{
	return ino_node(ino) < job.nr_nodes && *slot(ino, subkey) <= stamp.serial && make_room();
}

struct cache_stamp cache_stamp(void)
{
	return (struct cache_stamp){ ++last_serial, monotonic_ns() + LEASE_NS, .nr_news = dir_count_news() };
}

static uint64_t next_serial(void)
{
	return ++last_serial;
}

static void exclude(struct lease_key key)
{
	const uint64_t subkey = key.part == LEASE_TIMES ? LEASE_ATTR : key.part;
	struct cache_item *item = find(key.ino, subkey);

	note_change(key.ino, subkey);
	if (item && item->rests)
		destroy(item);
	else if (item)
		item->lasts = false;
}

static int64_t times_until_ns(const struct attr_item *cached)
{
	return cached->times_leased ? leased_until_ns(&cached->item) : 0;
}

bool cache_get_attr(uint64_t ino, struct found *found)
{
	const struct cache_item *item = find(ino, LEASE_ATTR);
	const struct attr_item *cached = (const struct attr_item *)item;

	if (!is_leased(item))
		return false;
	*found = (struct found){ .attr = cached->attr,
				 .attr_until_ns = times_until_ns(cached),
				 .is_popular = item->is_popular };
	return true;
}

static uint64_t present_lease(const struct cache_item *item)
{
	return is_leased(item) ? item->serial : 0;
}

uint64_t cache_attr_lease(uint64_t ino)
{
	return present_lease(find(ino, LEASE_ATTR));
}

void cache_put_attr(const struct attr_rep *rep, struct cache_stamp stamp, struct found *found)
{
	struct attr_item *cached;

	*found = (struct found){ .attr = rep->attr,
				 .links_in_doubt = rep->links_in_doubt,
				 .written_unseen = rep->written_unseen };
	crowd_note(rep->attr.ino, rep->attr.writers);
	if (!rep->leased || (stamp.is_borrowed && is_doubted(rep->attr.ino)) ||
	    !may_cache(rep->attr.ino, LEASE_ATTR, stamp))
		return;
	cached = get(rep->attr.ino, LEASE_ATTR, sizeof(*cached));
	cached->attr = rep->attr;
	cached->times_leased = rep->times_leased;
	/* These two end with no change of the inode's record. */
	stamp.is_brief = rep->attr.writers || rep->attr.torn;
	begin_lease(&cached->item, stamp);
	cached->item.is_popular = stamp.is_borrowed ? stamp.is_popular : rep->popular;
	found->attr_until_ns = times_until_ns(cached);
}

void cache_drop_attr(uint64_t ino)
{
	note_change(ino, LEASE_ATTR);
	destroy(find(ino, LEASE_ATTR));
	if (replica_exists(ino))
		grant_revoke(ino);
}

void cache_doubt_attr(uint64_t ino)
{
	*doubt_of(ino) = monotonic_ns() + LEASE_NS + KERNEL_LETS_GO_NS;
	cache_drop_attr(ino);
}

void cache_touch_dir(uint64_t dir, int64_t time_ns)
{
	struct attr_item *cached = (struct attr_item *)find(dir, LEASE_ATTR);

	note_change(dir, LEASE_ATTR);
	if (cached)
		cached->attr.mtime_ns = cached->attr.ctime_ns = time_ns;
}

void cache_drop_times(uint64_t dir)
{
	struct attr_item *cached = (struct attr_item *)find(dir, LEASE_ATTR);

	note_change(dir, LEASE_ATTR);
	if (cached)
		cached->times_leased = false;
}

static struct name_item *find_name(uint64_t dir, uint64_t hash, const char *name)
{
	struct name_item *cached = (struct name_item *)find(dir, hash);

	return cached && !strcmp(cached->name, name) ? cached : NULL;
}

static struct name_item *get_name(uint64_t dir, uint64_t hash, const char *name)
{
	size_t bytes = strlen(name) + 1;
	struct name_item *cached;

	if (!find_name(dir, hash, name))
		destroy(find(dir, hash));
	cached = get(dir, hash, sizeof(*cached) + bytes);
	memcpy(cached->name, name, bytes);
	return cached;
}

bool cache_get_name(uint64_t dir, const char *name, struct lookup_rep *entry)
{
	const struct name_item *cached = find_name(dir, entry_hash(name), name);

	if (!cached || !is_leased(&cached->item))
		return false;
	*entry = cached->entry;
	return true;
}

bool cache_guess_name(uint64_t dir, const char *name, struct lookup_rep *entry)
{
	const struct name_item *cached = find_name(dir, entry_hash(name), name);

	if (cached)
		*entry = cached->entry;
	return cached && cached->entry.ino;
}

void cache_put_name(uint64_t dir, const char *name, const struct lookup_rep *entry, struct cache_stamp stamp)
{
	uint64_t hash = entry_hash(name);
	struct name_item *cached;

	if (!may_cache(dir, hash, stamp))
		return;
	cached = get_name(dir, hash, name);
	if (!cached->since_ns || cached->entry.ino != entry->ino)
		cached->since_ns = monotonic_ns();
	cached->entry = *entry;
	if (entry->leased)
		begin_lease(&cached->item, stamp);
	else
		end_lease(&cached->item);
	/* To home, all that it lends is popular. */
	cached->item.is_popular = stamp.is_borrowed ? stamp.is_popular : entry->leased && entry->popular;
	/* No older answer may replace this one. Nor, after our own change, may any that is still on its way. */
	*slot(dir, hash) = stamp.is_brief ? ++last_serial : stamp.serial;
}

int64_t vfs_name_until_ns(uint64_t dir, const char *name, uint64_t ino)
{
	const struct name_item *cached = find_name(dir, entry_hash(name), name);

	return cached && cached->entry.ino == ino ? leased_until_ns(&cached->item) : 0;
}

static unsigned int *changes_in(uint64_t dir)
{
	return &nr_changes[table_hash(dir, 0) % NR_SLOTS];
}

/* Only a guess at how long it will stay as it is. */
static int64_t quiet_for_ns(uint64_t dir)
{
	const struct attr_item *cached = (struct attr_item *)find(dir, LEASE_ATTR);
	int64_t quiet_ns;

	if (!cached || !cached->times_leased || *changes_in(dir) || monotonic_ns() < wary_until_ns)
		return 0;
	quiet_ns = realtime_ns() - MAX(cached->attr.ctime_ns, 0);
	return quiet_ns < QUIET_NS ? 0 : QUIET_FACTOR * MIN(quiet_ns, LEASE_NS);
}

static void keep_for_kernel(struct name_item *cached, int64_t until_ns)
{
	cached->kernel_until_ns = MAX(cached->kernel_until_ns, until_ns);
	revive(&cached->item);
}

int64_t vfs_lend_name(uint64_t dir, const char *name, uint64_t ino)
{
	struct name_item *cached = find_name(dir, entry_hash(name), name);
	const int64_t now = monotonic_ns();
	int64_t for_ns, until_ns;

	if (!cached || cached->entry.ino != ino || !is_leased(&cached->item))
		return 0;
	/* Programs make a name right after they have missed it, and often on all nodes at once. */
	for_ns = MIN(quiet_for_ns(dir), ino ? LEASE_NS : now - cached->since_ns);
	if (for_ns < QUIET_NS)
		for_ns = ino ? KERNEL_NAME_NS : 0;
	if (!for_ns)
		return 0;
	until_ns = MIN(leased_until_ns(&cached->item), now + for_ns);
	keep_for_kernel(cached, MAX(until_ns + KERNEL_NAME_NS, now + KERNEL_LETS_GO_NS));
	return until_ns;
}

int64_t cache_kernel_keeps_until_ns(uint64_t dir, const char *name)
{
	const struct name_item *cached = find_name(dir, entry_hash(name), name);

	return cached ? cached->kernel_until_ns : 0;
}

void cache_drop_name(uint64_t dir, const char *name, int64_t kernel_until_ns)
{
	uint64_t hash = entry_hash(name);
	struct name_item *cached;

	note_change(dir, hash);
	if (!kernel_until_ns) {
		destroy(find(dir, hash));
		return;
	}
	cached = get_name(dir, hash, name);
	end_lease(&cached->item);
	keep_for_kernel(cached, kernel_until_ns);
}

void cache_begin_change(uint64_t dir)
{
	++*changes_in(dir);
}

void cache_end_change(uint64_t dir)
{
	--*changes_in(dir);
}

int cache_list(uint64_t dir, uint64_t cookie, struct dir_entry *entries, size_t most)
{
	const struct cache_item *item = find(dir, LEASE_LISTING);

	return is_leased(item) ? listing_read(&((const struct listing_item *)item)->listing, cookie, entries, most)
			       : -ENODATA;
}

uint64_t cache_listing_lease(uint64_t dir)
{
	return present_lease(find(dir, LEASE_LISTING));
}

void cache_put_listing(const struct list_req *req, const struct dir_entry *entries, size_t count, bool ends,
		       struct cache_stamp stamp)
{
	struct listing_item *cached;

	if (!may_cache(req->dir, LEASE_LISTING, stamp))
		return;
	cached = (struct listing_item *)find(req->dir, LEASE_LISTING);
	if (!cached || !is_leased(&cached->item)) {
		destroy(find(req->dir, LEASE_LISTING));
		if (req->cookie >= FIRST_COOKIE)
			return;
		cached = get(req->dir, LEASE_LISTING, sizeof(*cached));
		begin_lease(&cached->item, stamp);
	} else if (req->cookie != listing_last_cookie(&cached->listing)) {
		return;
	}
	listings_bytes -= listing_bytes(&cached->listing);
	listing_append(&cached->listing, entries, count);
	listings_bytes += listing_bytes(&cached->listing);
	cached->listing.ends = ends;
}

void cache_drop_listing(uint64_t dir)
{
	note_change(dir, LEASE_LISTING);
	destroy(find(dir, LEASE_LISTING));
}

static int recall_name(uint64_t dir, const struct rpc *call)
{
	const int64_t now = monotonic_ns();
	char name[NAME_BYTES + 1];
	struct name_item *cached;
	int64_t kernel_until_ns;
	int err = entry_copy_name(name, call->in, call->in_len);

	if (err)
		return err;
	note_change(dir, entry_hash(name));
	cached = find_name(dir, entry_hash(name), name);
	if (!cached)
		return 0;
	end_lease(&cached->item);
	revive(&cached->item);
	kernel_until_ns = cached->kernel_until_ns;
	cached->kernel_until_ns = MIN(kernel_until_ns, now + KERNEL_LETS_GO_NS);
	cached->since_ns = 0;
	if (kernel_hooks && kernel_until_ns > now && !kernel_hooks->drop_name(dir, name, kernel_until_ns) &&
	    kernel_until_ns > now + KERNEL_LETS_GO_NS)
		wary_until_ns = monotonic_ns() + WARY_NS;
	return 0;
}

static int recall(const struct lease_key *req, const struct rpc *call)
{
	if (call->in_len) {
		const int err = recall_name(req->ino, call);

		if (kernel_hooks)
			kernel_hooks->catch_up();
		return err;
	}
	if (req->part == LEASE_LISTING) {
		cache_drop_listing(req->ino);
		return 0;
	}
	if (req->part == LEASE_TIMES)
		cache_drop_times(req->ino);
	else
		cache_drop_attr(req->ino);
	if (kernel_hooks)
		kernel_hooks->drop_attr(req->ino);
	return leased_open_report(req->ino);
}

static int serve_recall(struct rpc *call)
{
	return recall(call->req, call);
}

void cache_serve(void)
{
	lives.life_ns = LEASE_NS + KERNEL_LETS_GO_NS;
	terms_start((struct term_user){ exclude, next_serial });
	relay_serve_client((struct term_user){ exclude, next_serial }, recall);
	rpc_serve(OP_RECALL, serve_recall);
}
