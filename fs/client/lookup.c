/* The client's side of lookups and listings. */
#include "fs/client/lookup.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/table.h"
#include "fs/client/cache.h"
#include "fs/client/kernel.h"
#include "fs/client/named.h"
#include "fs/client/open_file.h"
#include "fs/client/relay.h"
#include "fs/loop/loop.h"
#include "fs/net/rpc.h"
#include "fs/proto/protocol.h"
#include "fs/proto/shards.h"
#include "fs/proto/timing.h"

#define MAX_LIST_BYTES (64 * KIB)
/* How often a name is looked up again because its inode was removed in between. */
#define MAX_LOOKUPS 64
/* So many entries are fetched ahead after each run of so many lookups in one directory that cost a call. */
#define AHEAD_ENTRIES 256
#define AHEAD_MISSES 6
#define AHEAD_MOST_PASSES 16
#define AHEAD_DIRECTORIES 4096

struct ahead {
	uint64_t dir, cookie;
	uint32_t nr_misses;
	uint16_t nr_passes; /* misses that a whole pass has not cured count for less */
	bool is_busy;
};

static struct ahead aheads[AHEAD_DIRECTORIES];

int check_name(const char *name)
{
	char copy[NAME_BYTES + 1];

	return entry_copy_name(copy, name, strlen(name));
}

/* Sets found->attr.ino to 0 unless the attributes came along. `found` may be NULL. */
static int ask_for_entry(uint64_t dir, const char *name, struct lookup_rep *entry, struct found *found)
{
	const struct ino_req req = { dir };
	const struct lease_key key = { dir, entry_hash(name) };
	struct cache_stamp stamp;
	struct attr_rep attr;
	struct rpc call = { .req = &req, .rep = entry, .in = name, .in_len = strlen(name), .out = &attr };
	int err;

	if (found)
		found->attr.ino = 0;
	cache_extend(dir, entry_hash(name));
	if (cache_get_name(dir, name, entry))
		return entry->ino ? 0 : -ENOENT;
	call.out_cap = found ? sizeof(attr) : 0;
	if (!cache_borrow(entry_node(dir, key.part), key, OP_LOOKUP, &call, &stamp, &err)) {
		err = entry_call(dir, key.part, OP_LOOKUP, &call);
		if (!err)
			relay_note_answer(entry_node(dir, key.part), entry->popular);
	}
	if (err)
		return err;
	cache_put_name(dir, name, entry, stamp);
	/* All who look the name up go on to its inode, whose home may be another. */
	if (entry->ino && (stamp.is_borrowed ? stamp.is_popular : entry->popular) && call.out_len != sizeof(attr))
		relay_expect(ino_node(entry->ino));
	if (found && call.out_len == sizeof(attr))
		cache_put_attr(&attr, stamp, found);
	/* See cache_doubt_attr(). */
	if (found && stamp.is_borrowed && !found->attr_until_ns)
		found->attr.ino = 0;
	return entry->ino ? 0 : -ENOENT;
}

int find_entry(uint64_t dir, const char *name, struct lookup_rep *entry)
{
	return ask_for_entry(dir, name, entry, NULL);
}

static int look_up(uint64_t dir, const char *name, enum origin origin, struct found *found)
{
	int err = check_name(name);

	for (int tries = 1; !err; tries++) {
		struct lookup_rep entry;

		err = ask_for_entry(dir, name, &entry, found);
		/* Transfers have their own way past a lost shard, which tells them that names are missing. */
		if (err == -EIO && origin == FROM_KERNEL)
			err = find_named(dir, name, &entry);
		if (err)
			break;
		/* The kernel asks again before it shows attributes that it may not cache. */
		if (!found->attr.ino && origin == FROM_KERNEL && dir_is_split(entry.ino))
			err = vfs_get_rights(entry.ino, found);
		else if (!found->attr.ino)
			err = vfs_getattr(entry.ino, found);
		if (!err && found->attr.nlink) {
			found->name_until_ns = vfs_name_until_ns(dir, name, entry.ino);
			break;
		}
		if ((!err || err == -ESTALE) && tries < MAX_LOOKUPS) {
			cache_drop_name(dir, name, monotonic_ns() + KERNEL_LETS_GO_NS);
			err = 0;
		} else if (!err) {
			break;
		}
	}
	return err;
}

int vfs_lookup(uint64_t dir, const char *name, struct found *found)
{
	return look_up(dir, name, FROM_DAEMON, found);
}

int vfs_lookup_damaged(uint64_t dir, const char *name, struct found *found)
{
	struct lookup_rep entry;
	struct attr_rep rep;

	/* A kernel that is given too small a size drops the pages beyond it, dirty ones too. */
	if (!cache_guess_name(dir, name, &entry) || !S_ISREG(entry.type) || find_entry(dir, name, &entry) ||
	    home_ask(entry.ino, OP_GETATTR_RECORDED, &(struct ino_req){ entry.ino }, &rep) || !S_ISREG(rep.attr.mode) ||
	    open_file_find(entry.ino))
		return -EIO;
	*found = (struct found){ .attr = rep.attr };
	return 0;
}

int vfs_resolve(const char *path, struct found *found)
{
	int err = vfs_getattr(ROOT_INO, found);

	for (size_t len; !err && *(path += strspn(path, "/")); path += len) {
		char name[NAME_BYTES + 1];

		len = strcspn(path, "/");
		if (!S_ISDIR(found->attr.mode))
			return S_ISLNK(found->attr.mode) ? -ELOOP : -ENOTDIR;
		if (len > NAME_BYTES)
			return -ENAMETOOLONG;
		memcpy(name, path, len);
		name[len] = '\0';
		if (!strcmp(name, ".."))
			err = vfs_getattr(found->attr.parent, found);
		else if (strcmp(name, ".") != 0)
			err = vfs_lookup(found->attr.ino, name, found);
	}
	return err;
}

static int unpack_listing(const struct rpc *call, struct cache_stamp stamp, struct dir_entry *entries, int count)
{
	const struct list_req *req = call->req;
	const char *at = call->out;
	size_t len = call->out_len;

	for (int i = 0; i < count; i++) {
		struct listed listed;

		if ((uint32_t)i == req->most || listed_unpack(&at, &len, &listed, entries[i].name))
			return -EPROTO;
		entries[i].ino = listed.ino;
		entries[i].cookie = listed.cookie;
		entries[i].type = listed.type;
		if (listed.leased)
			cache_put_name(req->dir, entries[i].name,
				       &(struct lookup_rep){ listed.ino, listed.type, .leased = true }, stamp);
	}
	return count;
}

static int ask_for_listing(struct list_req req, struct dir_entry *entries)
{
	const struct lease_key key = { req.dir, LEASE_LISTING };
	const uint64_t lease = cache_listing_lease(req.dir);
	struct list_rep rep;
	struct rpc call = { .req = &req, .rep = &rep };
	struct cache_stamp stamp = cache_stamp();
	int count;

	call.out_cap = MIN(req.most * (sizeof(struct listed) + NAME_BYTES), MAX_LIST_BYTES);
	call.out = xmalloc(call.out_cap);
	if ((req.with_leases && dir_is_split(req.dir)) ||
	    !cache_borrow(ino_node(req.dir), key, OP_LIST, &call, &stamp, &count))
		count = shards_list(&call);
	if (count > 0)
		count = unpack_listing(&call, stamp, entries, count);
	/* A split directory's later pieces have no lease of their own. */
	if (count >= 0 && (rep.leased || (rep.is_split && lease && lease == cache_listing_lease(req.dir))))
		cache_put_listing(&req, entries, (size_t)count, rep.ends, stamp);
	/* The rest would cost each node a call to every other. Relays soon tell whether many want it. */
	if (count >= 0 && rep.leased && rep.is_split && req.cookie < FIRST_COOKIE)
		relay_expect(ino_node(req.dir));
	free(call.out);
	return count;
}

static bool has_leases(uint64_t dir, const struct dir_entry *entries, int count)
{
	struct lookup_rep entry;

	for (int i = 0; i < count; i++)
		if (!cache_get_name(dir, entries[i].name, &entry))
			return false;
	return true;
}

static int list(struct list_req req, struct dir_entry *entries, size_t most)
{
	int count;

	req.most = (uint32_t)MIN(most, MAX_LIST_BYTES);
	cache_extend(req.dir, LEASE_LISTING);
	count = cache_list(req.dir, req.cookie, entries, req.most);
	if (count < 0 || (req.with_leases && !has_leases(req.dir, entries, count)))
		count = ask_for_listing(req, entries);
	if (count > 0 && req.with_leases)
		vfs_lease_attrs(req.dir, entries, (size_t)count);
	return count;
}

int vfs_list(uint64_t dir, uint64_t cookie, struct dir_entry *entries, size_t most)
{
	return list((struct list_req){ .dir = dir, .cookie = cookie }, entries, most);
}

int vfs_list_readable(uint64_t dir, uint64_t cookie, struct dir_entry *entries, size_t most, bool *has_gaps)
{
	int count;

	while ((count = vfs_list(dir, cookie, entries, most)) == -EIO && dir_is_split(dir)) {
		*has_gaps = true;
		if (cookie < INT64_MAX)
			cookie = shard_first(shard_of(cookie + 1, job.nr_nodes) + 1, job.nr_nodes) - 1;
		if (cookie >= INT64_MAX)
			return 0;
	}
	return count;
}

int vfs_list_with_attrs(uint64_t dir, uint64_t cookie, struct dir_entry *entries, struct found *found, size_t most)
{
	const int count = list((struct list_req){ .dir = dir, .cookie = cookie, .with_leases = true }, entries, most);

	for (int i = 0; i < count; i++) {
		if (cache_get_attr(entries[i].ino, &found[i]) && found[i].attr_until_ns)
			found[i].name_until_ns = vfs_name_until_ns(dir, entries[i].name, entries[i].ino);
		else
			found[i] = (struct found){ 0 };
	}
	return count;
}

static void fetch_ahead(void *arg)
{
	struct ahead *ahead = arg;
	struct dir_entry *entries = xmalloc(AHEAD_ENTRIES * sizeof(*entries));
	const struct list_req req = { ahead->dir, ahead->cookie, .with_leases = true, .is_ahead = true };
	const int count = list(req, entries, AHEAD_ENTRIES);

	ahead->cookie = count > 0 ? entries[count - 1].cookie : 0;
	ahead->nr_passes += count <= 0 && ahead->nr_passes < AHEAD_MOST_PASSES;
	ahead->nr_misses = 0;
	ahead->is_busy = false;
	free(entries);
}

static void note_miss(uint64_t dir)
{
	struct ahead *ahead = &aheads[table_hash(dir, 0) % AHEAD_DIRECTORIES];
	/* Many nodes have made a split directory's files, and each of those would be asked for attributes. */
	const uint32_t least = dir_is_split(dir) ? MAX(MIN(job.nr_nodes, AHEAD_ENTRIES), AHEAD_MISSES) : AHEAD_MISSES;

	if (ahead->is_busy)
		return;
	if (ahead->dir != dir)
		*ahead = (struct ahead){ .dir = dir };
	/* Or all nodes would begin with the same shard. */
	if (!ahead->cookie && !ahead->nr_passes && dir_is_split(dir))
		ahead->cookie = shard_first(job.self, job.nr_nodes);
	ahead->is_busy = ++ahead->nr_misses >= least << ahead->nr_passes;
	if (ahead->is_busy)
		fiber_spawn(fetch_ahead, ahead);
}

int vfs_lookup_ahead(uint64_t dir, const char *name, struct found *found)
{
	struct lookup_rep entry;
	const bool is_known = cache_guess_name(dir, name, &entry);
	const int err = look_up(dir, name, FROM_KERNEL, found);

	if (!err && !is_known && found->name_until_ns && found->attr_until_ns && !S_ISDIR(found->attr.mode) &&
	    !((home_is_here(dir) || dir_is_split(dir)) && home_is_here(found->attr.ino)))
		note_miss(dir);
	return err;
}
