#include "fs/meta/xattr_ops.h"

#include <linux/limits.h>
#include <string.h>
#include <sys/xattr.h>

#include "fs/meta/coherence/lease.h"
#include "fs/meta/inode.h"
#include "fs/meta/xattr.h"
#include "fs/meta/xattr_acl.h"
#include "fs/proto/backing.h"
#include "fs/proto/protocol.h"

static bool is_private(const void *name, size_t len)
{
	return len >= strlen(XATTR_PRIVATE) && !memcmp(name, XATTR_PRIVATE, strlen(XATTR_PRIVATE));
}

/* Returns the list's length, and writes it if `names` is not NULL. */
static int list_names(uint64_t ino, char *names)
{
	struct db_bytes name;
	size_t len = 0;
	int err = xattr_find_name(ino, false, &name);

	for (; !err; err = xattr_find_name(ino, true, &name)) {
		if (is_private(name.data, name.len))
			continue;
		if (names) {
			memcpy(names + len, name.data, name.len);
			names[len + name.len] = '\0';
		}
		len += name.len + 1;
	}
	return unless_absent(err) ? err : (int)len;
}

static int serve_list(struct rpc *call)
{
	const struct ino_req *req = call->req;
	int len = list_names(req->ino, NULL);

	if (len < 0 || !call->out_cap)
		return len;
	if ((size_t)len > call->out_cap)
		return -ERANGE;
	len = list_names(req->ino, call->out);
	call->out_len = (size_t)MAX(len, 0);
	return len;
}

/* `name` has XATTR_NAME_MAX + 1 bytes. */
static int take_name(const struct rpc *call, char *name)
{
	const struct xattr_req *req = call->req;

	if (!req->name_len || req->name_len > XATTR_NAME_MAX || req->name_len > call->in_len)
		return -ERANGE;
	*(char *)mempcpy(name, call->in, req->name_len) = '\0';
	return 0;
}

static int serve_get(struct rpc *call)
{
	const struct xattr_req *req = call->req;
	char name[XATTR_NAME_MAX + 1];
	struct db_bytes value;
	struct inode inode;
	int err = take_name(call, name);

	err = err ? err : xattr_get(req->ino, name, &value);
	if (err == -ENOENT && !(err = inode_get(req->ino, &inode)))
		err = -ENODATA;
	if (err)
		return err;
	if (call->out_cap && value.len > call->out_cap)
		return -ERANGE;
	if (call->out_cap) {
		memcpy(call->out, value.data, value.len);
		call->out_len = value.len;
	}
	return (int)value.len;
}

static int change(const struct rpc *call, const char *name)
{
	const struct xattr_req *req = call->req;
	struct db_bytes old;
	const int found = xattr_get(req->ino, name, &old);
	const bool exists = !found;
	struct inode inode;
	int listed, err = unless_absent(found) ? found : inode_get(req->ino, &inode);

	if (err)
		return err;
	if (exists && req->flags & XATTR_CREATE)
		return -EEXIST;
	if (!exists && (req->remove || req->flags & XATTR_REPLACE))
		return -ENODATA;
	/* The kernel cannot return a longer list of names. */
	listed = exists ? 0 : list_names(req->ino, NULL);
	if (listed < 0 || (size_t)listed + req->name_len + 1 > XATTR_LIST_MAX)
		return listed < 0 ? listed : -ENOSPC;
	err = db_begin(req->remove ? DB_FREES : DB_GROWS);
	if (err)
		return err;
	if (req->remove)
		xattr_delete(req->ino, name);
	else
		xattr_put(req->ino, name, (const char *)call->in + req->name_len, call->in_len - req->name_len);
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
	char name[XATTR_NAME_MAX + 1];
	struct lease *barred;
	int err;

	if (take_name(call, name))
		return -ERANGE;
	if (call->in_len - req->name_len > XATTR_SIZE_MAX)
		return -E2BIG;
	barred = lease_bar_attr(req->ino, req->from_kernel ? call->from : NO_NODE);
	if (!strcmp(name, POSIX_ACL_ACCESS) || !strcmp(name, POSIX_ACL_DEFAULT))
		err = xattr_set_acl(req->ino, strcmp(name, POSIX_ACL_ACCESS) ? ACL_POSIX_DEFAULT : ACL_POSIX_ACCESS,
				    (const char *)call->in + req->name_len, call->in_len - req->name_len, req->flags);
	else
		err = change(call, name);
	lease_unbar(barred);
	return err;
}

void xattr_serve(void)
{
	rpc_serve(OP_GETXATTR, serve_get);
	rpc_serve(OP_LISTXATTR, serve_list);
	rpc_serve(OP_SETXATTR, serve_set);
}
