#include "fs/client/cache.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/table.h"
#include "fs/client/epochs.h"
#include "fs/client/kernel.h"
#include "fs/loop/expiry.h"
#include "fs/net/rpc.h"
#include "fs/proto/local.h"
#include "fs/proto/protocol.h"
#include "fs/proto/timing.h"

#define MAX_ITEMS 200000
/* Keys share these, so a recall may needlessly keep another key's reply from being cached. */
#define NR_SLOTS 4096

/* Attributes have subkey 0, and names their hash. */
struct cache_item {
	struct table_link by_key;
	struct expiry_link life;
	int64_t until_ns;
};

struct attr_item {
	struct cache_item item;
	struct attr attr;
	bool times_leased;
};

struct name_item {
	struct cache_item item;
	struct lookup_rep entry;
	int64_t kernel_until_ns;
	char name[];
};

static void expire(struct expiry_link *link);

static struct table items;
static struct expiry lives = { .expire = expire };
static uint64_t last_serial, changed_at[NR_SLOTS];

static struct cache_item *find(uint64_t ino, uint64_t subkey)
{
	return table_find(&items, ino, subkey, struct cache_item, by_key);
}

static void destroy(struct cache_item *item)
{
	if (!item)
		return;
	expiry_remove(&item->life);
	table_remove(&items, &item->by_key);
	free(item);
}

static void expire(struct expiry_link *link)
{
	destroy(container_of(link, struct cache_item, life));
}

static void *get(uint64_t ino, uint64_t subkey, size_t bytes)
{
	struct cache_item *item = find(ino, subkey);

	if (!item) {
		item = xcalloc(1, bytes);
		table_insert(&items, &item->by_key, ino, subkey);
	}
	expiry_renew(&lives, &item->life);
	return item;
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
	return *slot(ino, subkey) <= stamp.serial && items.count < MAX_ITEMS;
}

struct cache_stamp cache_stamp(void)
{
	return (struct cache_stamp){ last_serial, monotonic_ns() + LEASE_NS };
}

static int64_t times_until_ns(const struct attr_item *cached)
{
	return cached->times_leased ? cached->item.until_ns : 0;
}

bool cache_get_attr(uint64_t ino, struct found *found)
{
	const struct attr_item *cached = (struct attr_item *)find(ino, 0);

	if (!cached || cached->item.until_ns <= monotonic_ns())
		return false;
	*found = (struct found){ .attr = cached->attr, .attr_until_ns = times_until_ns(cached) };
	return true;
}

void cache_put_attr(const struct attr_rep *rep, struct cache_stamp stamp, struct found *found)
{
	struct attr_item *cached;

	*found = (struct found){ .attr = rep->attr, .links_in_doubt = rep->links_in_doubt };
	if (!rep->leased || !may_cache(rep->attr.ino, 0, stamp))
		return;
	cached = get(rep->attr.ino, 0, sizeof(*cached));
	cached->attr = rep->attr;
	cached->item.until_ns = stamp.until_ns;
	cached->times_leased = rep->times_leased;
	found->attr_until_ns = times_until_ns(cached);
}

void cache_drop_attr(uint64_t ino)
{
	note_change(ino, 0);
	destroy(find(ino, 0));
	if (replica_exists(ino))
		grant_revoke(ino);
}

void cache_touch_dir(uint64_t dir, int64_t time_ns)
{
	struct attr_item *cached = (struct attr_item *)find(dir, 0);

	note_change(dir, 0);
	if (cached)
		cached->attr.mtime_ns = cached->attr.ctime_ns = time_ns;
}

static void drop_times(uint64_t dir)
{
	struct attr_item *cached = (struct attr_item *)find(dir, 0);

	note_change(dir, 0);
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

	if (!cached || cached->item.until_ns <= monotonic_ns())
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
	cached->entry = *entry;
	cached->item.until_ns = entry->leased ? stamp.until_ns : 0;
	/* An older answer that is still on its way must not replace this one. */
	note_change(dir, hash);
}

int64_t vfs_name_until_ns(uint64_t dir, const char *name, uint64_t ino)
{
	struct name_item *cached = find_name(dir, entry_hash(name), name);

	if (!cached || cached->entry.ino != ino || !cached->item.until_ns)
		return 0;
	cached->kernel_until_ns = monotonic_ns() + KERNEL_LETS_GO_NS;
	return cached->item.until_ns;
}

void cache_drop_name(uint64_t dir, const char *name, bool kernel_keeps)
{
	uint64_t hash = entry_hash(name);
	struct name_item *cached;

	note_change(dir, hash);
	if (!kernel_keeps) {
		destroy(find(dir, hash));
		return;
	}
	cached = get_name(dir, hash, name);
	cached->item.until_ns = 0;
	cached->kernel_until_ns = monotonic_ns() + KERNEL_LETS_GO_NS;
}

static int recall_name(uint64_t dir, const struct rpc *call)
{
	char name[NAME_BYTES + 1];
	struct name_item *cached;
	int err = entry_copy_name(name, call->in, call->in_len);

	if (err)
		return err;
	note_change(dir, entry_hash(name));
	cached = find_name(dir, entry_hash(name), name);
	if (!cached)
		return 0;
	cached->item.until_ns = 0;
	if (kernel_hooks && cached->kernel_until_ns > monotonic_ns())
		kernel_hooks->drop_name(dir, name, cached->kernel_until_ns);
	return 0;
}

static int serve_recall(struct rpc *call)
{
	const struct recall_req *req = call->req;

	if (call->in_len)
		return recall_name(req->ino, call);
	if (req->only_times)
		drop_times(req->ino);
	else
		cache_drop_attr(req->ino);
	if (kernel_hooks)
		kernel_hooks->drop_attr(req->ino);
	return 0;
}

void cache_serve(void)
{
	lives.life_ns = LEASE_NS + KERNEL_LETS_GO_NS;
	rpc_serve(OP_RECALL, serve_recall);
}
