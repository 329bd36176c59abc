/* The client's side of lookups and listings. */
#include "fs/client/lookup.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/client/cache.h"
#include "fs/client/open_file.h"
#include "fs/net/rpc.h"
#include "fs/proto/reclaim.h"

#define MAX_LIST_BYTES (64 * KIB)
/* How often a name is looked up again because its inode was removed in between. */
#define MAX_LOOKUPS 64

int check_name(const char *name)
{
	char copy[NAME_BYTES + 1];

	return entry_copy_name(copy, name, strlen(name));
}

/* Sets found->attr.ino to 0 unless the attributes came along. `found` may be NULL. */
static int ask_for_entry(uint64_t dir, const char *name, struct lookup_rep *entry, struct found *found)
{
	const struct ino_req req = { dir };
	struct cache_stamp stamp = cache_stamp();
	struct attr_rep attr;
	struct rpc call = { .req = &req, .rep = entry, .in = name, .in_len = strlen(name), .out = &attr };
	int err;

	if (found)
		found->attr.ino = 0;
	if (cache_get_name(dir, name, entry))
		return 0;
	call.out_cap = found ? sizeof(attr) : 0;
	err = reclaim_call(entry_node(dir, entry_hash(name)), OP_LOOKUP, &call);
	if (err)
		return err;
	cache_put_name(dir, name, entry, stamp);
	if (found && call.out_len == sizeof(attr))
		cache_put_attr(&attr, stamp, found);
	return 0;
}

int find_entry(uint64_t dir, const char *name, struct lookup_rep *entry)
{
	return ask_for_entry(dir, name, entry, NULL);
}

int vfs_lookup(uint64_t dir, const char *name, struct found *found)
{
	int err = check_name(name);

	for (int tries = 1; !err; tries++) {
		struct lookup_rep entry;

		err = ask_for_entry(dir, name, &entry, found);
		if (err)
			break;
		err = found->attr.ino ? 0 : vfs_getattr(entry.ino, found);
		if (!err && found->attr.nlink) {
			found->name_until_ns = vfs_name_until_ns(dir, name, entry.ino);
			break;
		}
		if ((!err || err == -ESTALE) && tries < MAX_LOOKUPS) {
			cache_drop_name(dir, name, true);
			err = 0;
		} else if (!err) {
			break;
		}
	}
	return err;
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

		if (len < sizeof(listed) || (uint32_t)i == req->most)
			return -EPROTO;
		memcpy(&listed, at, sizeof(listed));
		len -= sizeof(listed);
		if (len < listed.name_len || entry_copy_name(entries[i].name, at + sizeof(listed), listed.name_len))
			return -EPROTO;
		entries[i].ino = listed.ino;
		entries[i].cookie = listed.cookie;
		entries[i].type = listed.type;
		if (listed.leased)
			cache_put_name(req->dir, entries[i].name, &(struct lookup_rep){ listed.ino, listed.type, true },
				       stamp);
		at += sizeof(listed) + listed.name_len;
		len -= listed.name_len;
	}
	return count;
}

static int list(uint64_t dir, uint64_t cookie, struct dir_entry *entries, size_t most, bool with_leases)
{
	const struct list_req req = { dir, cookie, (uint32_t)MIN(most, MAX_LIST_BYTES), with_leases };
	struct rpc call = { .req = &req,
			    .out_cap = MIN(req.most * (sizeof(struct listed) + NAME_BYTES), MAX_LIST_BYTES) };
	struct cache_stamp stamp = cache_stamp();
	int count;

	call.out = xmalloc(call.out_cap);
	count = reclaim_call(entry_node(dir, cookie), OP_LIST, &call);
	if (count > 0)
		count = unpack_listing(&call, stamp, entries, count);
	free(call.out);
	return count;
}

int vfs_list(uint64_t dir, uint64_t cookie, struct dir_entry *entries, size_t most)
{
	return list(dir, cookie, entries, most, false);
}

int vfs_list_with_attrs(uint64_t dir, uint64_t cookie, struct dir_entry *entries, struct found *found, size_t most)
{
	int count = list(dir, cookie, entries, most, true);
	uint64_t *inos;

	if (count <= 0)
		return count;
	inos = xcalloc((size_t)count, sizeof(*inos));
	for (int i = 0; i < count; i++)
		inos[i] = entries[i].ino;
	vfs_getattr_many(inos, (size_t)count, found);
	for (int i = 0; i < count; i++)
		found[i].name_until_ns = found[i].attr.nlink ? vfs_name_until_ns(dir, entries[i].name, inos[i]) : 0;
	free(inos);
	return count;
}
