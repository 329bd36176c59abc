#include "fs/meta/xattr.h"

#include <endian.h>
#include <linux/limits.h>
#include <string.h>
#include <sys/xattr.h>

#include "fs/db/db.h"
#include "fs/meta/backing.h"
#include "fs/meta/coherence/lease.h"
#include "fs/meta/inode.h"
#include "fs/net/rpc.h"

struct xattr_key {
	uint64_t ino_be;
	char name[XATTR_NAME_MAX];
};

static struct db_bytes make_key(struct xattr_key *key, uint64_t ino, const void *name, size_t name_len)
{
	key->ino_be = htobe64(ino);
	memcpy(key->name, name, name_len);
	return (struct db_bytes){ key, sizeof(key->ino_be) + name_len };
}

static bool is_private(const void *name, size_t len)
{
	return len >= strlen(XATTR_PRIVATE) && !memcmp(name, XATTR_PRIVATE, strlen(XATTR_PRIVATE));
}

bool xattr_get(uint64_t ino, const char *name, struct db_bytes *value)
{
	struct xattr_key key;

	return db_get(DB_XATTRS, make_key(&key, ino, name, strlen(name)), value);
}

void xattr_delete(uint64_t ino, const char *name)
{
	struct xattr_key key;

	db_delete(DB_XATTRS, make_key(&key, ino, name, strlen(name)));
}

void xattr_put(uint64_t ino, const char *name, const void *value, size_t len)
{
	struct xattr_key key;

	db_put(DB_XATTRS, make_key(&key, ino, name, strlen(name)), (struct db_bytes){ value, len });
}

/* Finds the inode's first attribute, or with `next` the one after the last found. */
static bool find_name(uint64_t ino, bool next, struct db_bytes *name)
{
	struct db_bytes found, value;
	struct xattr_key key;

	if (!(next ? db_next(DB_XATTRS, &found, &value)
		   : db_seek(DB_XATTRS, make_key(&key, ino, "", 0), &found, &value)))
		return false;
	*name = (struct db_bytes){ (const char *)found.data + sizeof(ino), found.len - sizeof(ino) };
	return db_key_first(found) == ino && name->len <= XATTR_NAME_MAX;
}

void xattr_delete_all(uint64_t ino)
{
	struct xattr_key key;
	struct db_bytes name;

	while (find_name(ino, false, &name))
		db_delete(DB_XATTRS, make_key(&key, ino, name.data, name.len));
}

/* Returns the list's length, and writes it if `names` is not NULL. */
static size_t list_names(uint64_t ino, char *names)
{
	struct db_bytes name;
	size_t len = 0;

	for (bool more = find_name(ino, false, &name); more; more = find_name(ino, true, &name)) {
		if (is_private(name.data, name.len))
			continue;
		if (names) {
			memcpy(names + len, name.data, name.len);
			names[len + name.len] = '\0';
		}
		len += name.len + 1;
	}
	return len;
}

static int serve_list(struct rpc *call)
{
	const struct ino_req *req = call->req;
	size_t len = list_names(req->ino, NULL);

	if (call->out_cap && len > call->out_cap)
		return -ERANGE;
	if (call->out_cap)
		call->out_len = list_names(req->ino, call->out);
	return (int)len;
}

static int check_name(const struct rpc *call)
{
	const struct xattr_req *req = call->req;

	return req->name_len && req->name_len <= XATTR_NAME_MAX && req->name_len <= call->in_len ? 0 : -ERANGE;
}

static int serve_get(struct rpc *call)
{
	const struct xattr_req *req = call->req;
	struct xattr_key key;
	struct db_bytes value;
	struct inode inode;

	if (check_name(call))
		return -ERANGE;
	if (!db_get(DB_XATTRS, make_key(&key, req->ino, call->in, req->name_len), &value))
		return inode_get(req->ino, &inode) ? -ESTALE : -ENODATA;
	if (call->out_cap && value.len > call->out_cap)
		return -ERANGE;
	if (call->out_cap) {
		memcpy(call->out, value.data, value.len);
		call->out_len = value.len;
	}
	return (int)value.len;
}

static int change(const struct rpc *call)
{
	const struct xattr_req *req = call->req;
	struct db_bytes old, value = { (const char *)call->in + req->name_len, call->in_len - req->name_len };
	struct xattr_key key_room;
	struct db_bytes key = make_key(&key_room, req->ino, call->in, req->name_len);
	bool exists = db_get(DB_XATTRS, key, &old);
	struct inode inode;
	int err = inode_get(req->ino, &inode);

	if (err)
		return err;
	if (exists && req->flags & XATTR_CREATE)
		return -EEXIST;
	if (!exists && (req->remove || req->flags & XATTR_REPLACE))
		return -ENODATA;
	/* The kernel cannot return a longer list of names. */
	if (!exists && list_names(req->ino, NULL) + req->name_len + 1 > XATTR_LIST_MAX)
		return -ENOSPC;
	err = db_begin(req->remove ? DB_FREES : DB_GROWS);
	if (err)
		return err;
	if (req->remove)
		db_delete(DB_XATTRS, key);
	else
		db_put(DB_XATTRS, key, value);
	if (!is_private(call->in, req->name_len)) {
		inode.attr.ctime_ns = realtime_ns();
		inode_put(&inode);
		backing_note_inode(req->ino);
	}
	return db_commit();
}

static int serve_set(struct rpc *call)
{
	const struct xattr_req *req = call->req;
	struct lease *barred;
	int err;

	if (check_name(call))
		return -ERANGE;
	if (call->in_len - req->name_len > XATTR_SIZE_MAX)
		return -E2BIG;
	barred = lease_bar_attr(req->ino, req->from_kernel ? call->from : NO_NODE);
	err = change(call);
	lease_unbar(barred);
	return err;
}

void xattr_serve(void)
{
	rpc_serve(OP_GETXATTR, serve_get);
	rpc_serve(OP_LISTXATTR, serve_list);
	rpc_serve(OP_SETXATTR, serve_set);
}
