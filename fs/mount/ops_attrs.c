/* FUSE operations on attributes, extended attributes and space. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "fs/data/handle.h"
#include "fs/mount/known.h"
#include "fs/mount/opened.h"
#include "fs/mount/ops.h"

#define BLOCK_BYTES 4096

static void op_getattr(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *info)
{
	struct found found;
	/* The kernel names a handle only when it wants the size. */
	int err = info ? vfs_getattr(ino_of(id), &found) : vfs_stat(ino_of(id), fuse_req_ctx(req)->pid, &found);

	if (!err && found.links_in_doubt)
		err = -EIO;
	if (!err || (err == -ESTALE && known_remains(ino_of(id), &found)))
		known_reply_attr(req, id, &found);
	else
		reply_status(req, err);
}

static uint32_t translate_changes(int fuse_bits)
{
	static const struct {
		int fuse;
		uint32_t ours;
	} bits[] = {
		{ FUSE_SET_ATTR_MODE, SET_MODE },
		{ FUSE_SET_ATTR_UID, SET_UID },
		{ FUSE_SET_ATTR_GID, SET_GID },
		{ FUSE_SET_ATTR_SIZE, SET_SIZE },
		{ FUSE_SET_ATTR_ATIME, SET_ATIME },
		{ FUSE_SET_ATTR_MTIME, SET_MTIME },
		{ FUSE_SET_ATTR_ATIME_NOW, SET_ATIME_NOW },
		{ FUSE_SET_ATTR_MTIME_NOW, SET_MTIME_NOW },
	};
	uint32_t what = 0;

	for (size_t i = 0; i < ARRAY_SIZE(bits); i++)
		what |= fuse_bits & bits[i].fuse ? bits[i].ours : 0;
	return what;
}

/* The kernel lets anyone call chown(-1, -1), and leaves it to us who may clear set-ID bits that way. */
static int check_empty_change(fuse_req_t req, uint64_t ino)
{
	const struct open_file *file = open_file_find(ino);
	const uid_t uid = fuse_req_ctx(req)->uid;
	struct found found;
	int err;

	if (!job.allow_other || !uid || (file && file->nr_writable))
		return 0;
	err = vfs_getattr(ino, &found);
	if (err || found.attr.uid == uid || S_ISDIR(found.attr.mode))
		return err;
	return found.attr.mode & (S_ISUID | S_ISGID) ? -EPERM : 0;
}

static void op_setattr(fuse_req_t req, fuse_ino_t id, struct stat *st, int to_set, struct fuse_file_info *info)
{
	struct attr_change change = {
		.what = translate_changes(to_set),
		.mode = st->st_mode,
		.uid = st->st_uid,
		.gid = st->st_gid,
		.size = (uint64_t)st->st_size,
		.atime_ns = timespec_to_ns(st->st_atim),
		.mtime_ns = timespec_to_ns(st->st_mtim),
	};
	struct found found;
	int err = change.what ? 0 : check_empty_change(req, ino_of(id));

	/* A request to set nothing is how the kernel asks for this before a passthrough write, or for chown(-1, -1). */
	if (ops_request().drops_setid || !change.what)
		change.what |= SET_DROP_SETID;
	if (info && change.what & SET_SIZE)
		err = vfs_check_locks(opened_handle(info->fh));
	if (!err)
		err = vfs_setattr(alias_origin(id), ino_of(id), &change, &found);
	if (!err && id == ino_of(id))
		known_take_rights(&found.attr);
	/* The kernel is sure to take the size too. */
	if (!err && id == ino_of(id) && known_size(id))
		known_size(id)->most_bytes = 0;
	if (err)
		reply_status(req, err);
	else
		known_reply_attr(req, id, &found);
}

static bool is_users(const char *name)
{
	return !strncmp(name, "user.", strlen("user."));
}

static void reply_sized(fuse_req_t req, int len, const char *value, size_t size)
{
	if (len < 0)
		reply_status(req, len);
	else if (size)
		fuse_reply_buf(req, value, (size_t)len);
	else
		fuse_reply_xattr(req, (size_t)len);
}

static void op_getxattr(fuse_req_t req, fuse_ino_t id, const char *name, size_t size)
{
	char *value = xmalloc(size);

	reply_sized(req, is_users(name) ? vfs_getxattr(ino_of(id), name, value, size) : -EOPNOTSUPP, value, size);
	free(value);
}

static void op_listxattr(fuse_req_t req, fuse_ino_t id, size_t size)
{
	char *names = xmalloc(size);

	reply_sized(req, vfs_listxattr(ino_of(id), names, size), names, size);
	free(names);
}

static void op_setxattr(fuse_req_t req, fuse_ino_t id, const char *name, const char *value, size_t size, int flags)
{
	reply_status(req, is_users(name) ? vfs_setxattr(alias_origin(id), ino_of(id), name, value, size, flags)
					 : -EOPNOTSUPP);
}

static void op_removexattr(fuse_req_t req, fuse_ino_t id, const char *name)
{
	reply_status(req, is_users(name) ? vfs_removexattr(alias_origin(id), ino_of(id), name) : -EOPNOTSUPP);
}

static void op_statfs(fuse_req_t req, fuse_ino_t id)
{
	struct statvfs fs = { .f_bsize = BLOCK_BYTES, .f_frsize = BLOCK_BYTES, .f_namemax = NAME_BYTES };
	struct space space;
	int err = vfs_space(&space);

	(void)id;
	if (err) {
		reply_status(req, err);
		return;
	}
	fs.f_blocks = (space.used_bytes + space.free_bytes) / BLOCK_BYTES;
	fs.f_bfree = fs.f_bavail = space.free_bytes / BLOCK_BYTES;
	fs.f_files = space.used_inodes + space.free_inodes;
	fs.f_ffree = fs.f_favail = space.free_inodes;
	fuse_reply_statfs(req, &fs);
}

void ops_add_attrs(struct fuse_lowlevel_ops *ops)
{
	ops->getattr = op_getattr;
	ops->setattr = op_setattr;
	ops->getxattr = op_getxattr;
	ops->listxattr = op_listxattr;
	ops->setxattr = op_setxattr;
	ops->removexattr = op_removexattr;
	ops->statfs = op_statfs;
}
