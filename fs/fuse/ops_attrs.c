/* FUSE operations on attributes, extended attributes and space. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/client/open_file.h"
#include "fs/fuse/acls.h"
#include "fs/fuse/arrival.h"
#include "fs/fuse/file_table.h"
#include "fs/fuse/inode_table.h"
#include "fs/fuse/ops.h"
#include "fs/fuse/own_ids.h"
#include "fs/fuse/padding.h"
#include "fs/fuse/true_ids.h"
#include "fs/net/gate.h"
#include "fs/proto/backing.h"

#define BLOCK_BYTES 4096

static int reply_attr(const struct fuse_request *request, struct found found)
{
	const int64_t began_ns = monotonic_ns();
	struct fuse_attr_out out;

	found.attr_until_ns = arrival_cache_until_ns(request->node_id, found.attr_until_ns);
	out = inode_table_attr(request, &found);
	arrival_expect_attr(request, &out, began_ns);
	device_reply_leased(request->unique, &out, sizeof(out), false, began_ns);
	return ANSWERED;
}

static int get_attr(const struct fuse_request *request, struct found *found)
{
	const uint64_t ino = ino_of(request->node_id);
	/* The kernel names a handle only when it wants the size, or is about to read from its cache. */
	struct handle *handle = request->handles[0] ? file_table_handle(request->handles[0]) : NULL;

	if (!handle)
		return vfs_stat(ino, request->pid, found);
	return handle->cached ? vfs_getattr_for_reading(handle, found) : vfs_getattr(ino, found);
}

static int op_getattr(struct fuse_request *request)
{
	const uint64_t ino = ino_of(request->node_id);
	struct found found;
	int err;

	arrival_check_directory(request->node_id);
	err = get_attr(request, &found);
	if (!err && backing_use_inode(&found.attr))
		err = get_attr(request, &found);
	if (!err && inode_table_shows_padding(ino, found.attr.size)) {
		padding_drop(ino, found.attr.size);
		err = get_attr(request, &found);
	}
	if (!err && found.links_in_doubt)
		err = -EIO;
	if (err && (err != -ESTALE || !inode_table_remains(ino, &found)))
		return err;
	return reply_attr(request, found);
}

static uint32_t translate_changes(uint32_t fuse_bits)
{
	static const struct {
		uint32_t fuse;
		uint32_t ours;
	} bits[] = {
		{ FATTR_MODE, SET_MODE },
		{ FATTR_UID, SET_UID },
		{ FATTR_GID, SET_GID },
		{ FATTR_SIZE, SET_SIZE },
		{ FATTR_ATIME, SET_ATIME },
		{ FATTR_MTIME, SET_MTIME },
		{ FATTR_ATIME_NOW, SET_ATIME_NOW },
		{ FATTR_MTIME_NOW, SET_MTIME_NOW },
	};
	uint32_t what = 0;

	for (size_t i = 0; i < ARRAY_SIZE(bits); i++)
		what |= fuse_bits & bits[i].fuse ? bits[i].ours : 0;
	/* These can only be the IDs that the file shows already, as when cp -p copies them from its neighbour. */
	return job.own_ids_only ? what & ~(uint32_t)(SET_UID | SET_GID) : what;
}

/* The kernel lets anyone call chown(-1, -1), and leaves it to us who may clear set-ID bits that way. */
static int check_empty_change(uid_t uid, uint64_t ino)
{
	const struct open_file *file = open_file_find(ino);
	struct found found;
	int err;

	if (!job.allow_other || !uid || (file && file->nr_writable))
		return 0;
	err = vfs_getattr(ino, &found);
	if (err || found.attr.uid == uid || S_ISDIR(found.attr.mode))
		return err;
	return found.attr.mode & (S_ISUID | S_ISGID) ? -EPERM : 0;
}

static int op_setattr(struct fuse_request *request)
{
	const struct fuse_setattr_in *in = &request->in.setattr;
	const uint64_t id = request->node_id;
	struct attr_change change = {
		.what = translate_changes(in->valid),
		.mode = in->mode,
		.uid = in->uid,
		.gid = in->gid,
		.size = in->size,
		.atime_ns = timespec_to_ns((struct timespec){ (time_t)in->atime, in->atimensec }),
		.mtime_ns = timespec_to_ns((struct timespec){ (time_t)in->mtime, in->mtimensec }),
	};
	struct found found;
	int err = change.what ? 0 : check_empty_change(request->uid, ino_of(id));

	/* A request to set nothing is how the kernel asks for this before a passthrough write, or for chown(-1, -1). */
	if (in->valid & SETATTR_DROPS_SETID || !change.what)
		change.what |= SET_DROP_SETID;
	if (in->valid & FATTR_FH && change.what & SET_SIZE)
		err = vfs_check_locks(file_table_handle(in->fh));
	if (!err && change.what & SET_MODE && !(change.what & SET_SIZE))
		err = own_ids_check_owner(ino_of(id));
	if (!err)
		err = vfs_setattr(alias_origin(id), ino_of(id), &change, &found);
	if (!err)
		err = gate_check_since(request->nr_cuts);
	if (err)
		return err;
	if (id == ino_of(id))
		inode_table_take_rights(&found.attr);
	/* The kernel is sure to take the size too. */
	if (id == ino_of(id) && known_size(id)) {
		known_size(id)->most_bytes = 0;
		known_size_may_reach(known_size(id), found.attr.size);
	}
	/* Older kernels take this reply even if a drop has overtaken it. */
	found.attr_until_ns = 0;
	return reply_attr(request, found);
}

static bool is_users(const char *name)
{
	return !strncmp(name, "user.", strlen("user."));
}

/* LISTXATTR too. A size of 0 asks for the length. */
static int op_getxattr(struct fuse_request *request)
{
	const uint64_t ino = ino_of(request->node_id);
	const size_t size = request->in.getxattr.size;
	char *value = xmalloc(size);
	enum acl_kind kind;
	int result;

	if (request->opcode == FUSE_LISTXATTR)
		result = acls_list(ino, value, size, vfs_listxattr(ino, value, size));
	else if (acls_find_kind(request->data, &kind))
		result = acls_get(ino, kind, value, size);
	else if (true_ids_has_name(request->data))
		result = true_ids_get(request, value, size);
	else
		result = is_users(request->data) ? vfs_getxattr(ino, request->data, value, size) : -EOPNOTSUPP;
	if (result >= 0 && size)
		result = answer(request, value, (size_t)result);
	else if (result >= 0)
		result = answer(request, &(struct fuse_getxattr_out){ .size = (uint32_t)result },
				sizeof(struct fuse_getxattr_out));
	free(value);
	return result;
}

static int op_setxattr(struct fuse_request *request)
{
	const struct setxattr_in *in = &request->in.setxattr;
	const char *name = request->data;
	enum acl_kind kind;

	if (acls_find_kind(name, &kind))
		return acls_set(request, kind, name + strlen(name) + 1, in->size);
	if (true_ids_has_name(name))
		return true_ids_set(request, name + strlen(name) + 1, in->size);
	if (!is_users(name))
		return -EOPNOTSUPP;
	return vfs_setxattr(alias_origin(request->node_id), ino_of(request->node_id), name, name + strlen(name) + 1,
			    in->size, (int)in->flags);
}

static int op_removexattr(struct fuse_request *request)
{
	enum acl_kind kind;

	if (acls_find_kind(request->data, &kind))
		return acls_set(request, kind, NULL, 0);
	if (!is_users(request->data))
		return -EOPNOTSUPP;
	return vfs_removexattr(alias_origin(request->node_id), ino_of(request->node_id), request->data);
}

static int op_statfs(struct fuse_request *request)
{
	struct fuse_kstatfs fs = { .bsize = BLOCK_BYTES, .frsize = BLOCK_BYTES, .namelen = NAME_BYTES };
	struct space space;
	const int err = vfs_statfs(&space);

	if (err)
		return err;
	fs.blocks = (space.used_bytes + space.free_bytes) / BLOCK_BYTES;
	fs.bfree = fs.bavail = space.free_bytes / BLOCK_BYTES;
	fs.files = space.used_inodes + space.free_inodes;
	fs.ffree = space.free_inodes;
	return answer(request, &fs, sizeof(fs));
}

const struct fuse_op ops_attrs[] = {
	{ FUSE_GETATTR, op_getattr, sizeof(struct fuse_getattr_in), CALL_STAT, 0 },
	{ FUSE_SETATTR, op_setattr, sizeof(struct fuse_setattr_in), CALL_SET_ATTRIBUTES, CHANGES_INODE },
	{ FUSE_GETXATTR, op_getxattr, sizeof(struct fuse_getxattr_in), CALL_OTHER, 0 },
	{ FUSE_LISTXATTR, op_getxattr, sizeof(struct fuse_getxattr_in), CALL_OTHER, 0 },
	{ FUSE_SETXATTR, op_setxattr, sizeof(struct setxattr_in), CALL_OTHER, CHANGES_INODE },
	{ FUSE_REMOVEXATTR, op_removexattr, 0, CALL_OTHER, CHANGES_INODE },
	{ FUSE_STATFS, op_statfs, 0, CALL_OTHER, 0 },
	{ 0 },
};
