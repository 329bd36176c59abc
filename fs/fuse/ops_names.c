/* FUSE operations on names and directories. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/client/kernel.h"
#include "fs/fuse/inode_table.h"
#include "fs/fuse/isize.h"
#include "fs/fuse/ops.h"
#include "fs/fuse/passthrough.h"

/* The least room that an entry takes in a listing, without and with attributes. */
#define DIRENT_BYTES 32
#define DIRENT_PLUS_BYTES 160
#define MAX_LISTED 512

static void reply_entry(fuse_req_t req, fuse_ino_t dir, const char *name, int err, const struct found *found)
{
	struct fuse_entry_param entry;

	if (err) {
		reply_status(req, err);
		return;
	}
	entry = inode_table_entry(fuse_req_ctx(req)->pid, dir, name, found);
	if (fuse_reply_entry(req, &entry))
		inode_table_forget(entry.ino, 1);
}

static void op_lookup(fuse_req_t req, fuse_ino_t dir, const char *name)
{
	const uint64_t named = isize_named(ino_of(dir), name);
	struct found found = { 0 };
	int err;

	if (passthrough_answer_lookup(req, ino_of(dir), name))
		return;
	err = named ? vfs_getattr(named, &found) : vfs_lookup(ino_of(dir), name, &found);
	if (named)
		alias_end_sighting(fuse_req_ctx(req)->pid);
	else if (err == -EIO)
		err = vfs_lookup_damaged(ino_of(dir), name, &found);
	reply_entry(req, dir, name, err, &found);
}

static void op_forget(fuse_req_t req, fuse_ino_t ino, uint64_t count)
{
	inode_table_forget(ino, count);
	fuse_reply_none(req);
}

static void op_forget_multi(fuse_req_t req, size_t count, struct fuse_forget_data *forgets)
{
	for (size_t i = 0; i < count; i++)
		inode_table_forget(forgets[i].ino, forgets[i].nlookup);
	fuse_reply_none(req);
}

static void make(fuse_req_t req, fuse_ino_t dir, const char *name, struct new_inode what)
{
	struct found found;

	what.uid = fuse_req_ctx(req)->uid;
	what.gid = fuse_req_ctx(req)->gid;
	what.umask = what.target ? 0 : fuse_req_ctx(req)->umask & ACCESSPERMS;
	reply_entry(req, dir, name, vfs_make(alias_origin(dir), ino_of(dir), name, &what, &found), &found);
}

static void op_mknod(fuse_req_t req, fuse_ino_t dir, const char *name, mode_t mode, dev_t rdev)
{
	make(req, dir, name, (struct new_inode){ .mode = mode, .rdev = rdev });
}

static void op_mkdir(fuse_req_t req, fuse_ino_t dir, const char *name, mode_t mode)
{
	make(req, dir, name, (struct new_inode){ .mode = S_IFDIR | (mode & ALLPERMS) });
}

static void op_symlink(fuse_req_t req, const char *target, fuse_ino_t dir, const char *name)
{
	make(req, dir, name, (struct new_inode){ .mode = S_IFLNK | ACCESSPERMS, .target = target });
}

static void op_readlink(fuse_req_t req, fuse_ino_t ino)
{
	char target[PATH_MAX];
	int len = vfs_readlink(ino_of(ino), target);

	if (len < 0)
		reply_status(req, len);
	else
		fuse_reply_readlink(req, target);
}

static void op_link(fuse_req_t req, fuse_ino_t ino, fuse_ino_t dir, const char *name)
{
	struct found found;

	alias_end_sighting(fuse_req_ctx(req)->pid);
	reply_entry(req, dir, name, vfs_link(alias_origin(dir), ino_of(ino), ino_of(dir), name, &found), &found);
}

/* Without --allow-other there is nobody to guard a name from. */
static uid_t caller_of(fuse_req_t req)
{
	return job.allow_other ? fuse_req_ctx(req)->uid : 0;
}

static void op_unlink(fuse_req_t req, fuse_ino_t dir, const char *name)
{
	reply_status(req, vfs_remove_for(caller_of(req), alias_origin(dir), ino_of(dir), name, false));
}

static void op_rmdir(fuse_req_t req, fuse_ino_t dir, const char *name)
{
	reply_status(req, vfs_remove_for(caller_of(req), alias_origin(dir), ino_of(dir), name, true));
}

static void op_rename(fuse_req_t req, fuse_ino_t dir, const char *name, fuse_ino_t new_dir, const char *new_name,
		      unsigned int flags)
{
	enum origin origin = alias_origin(dir) == FROM_KERNEL ? alias_origin(new_dir) : FROM_DAEMON;
	int err = vfs_rename_for(caller_of(req), origin, ino_of(dir), name, ino_of(new_dir), new_name, flags);

	alias_end_sighting(fuse_req_ctx(req)->pid);
	if (!err)
		alias_renamed(dir, name, new_dir, new_name, flags & RENAME_EXCHANGE);
	reply_status(req, err);
}

struct listing {
	fuse_req_t req;
	fuse_ino_t dir;
	bool plus;
	char *buffer;
	size_t size, used;
};

/* Returns whether there was room. `found` may be NULL. */
static bool add_entry(struct listing *listing, const struct dir_entry *entry, const struct found *found)
{
	struct fuse_entry_param param = { .attr = { .st_ino = entry->ino, .st_mode = entry->type } };
	size_t len, room = listing->size - listing->used;
	char *at = listing->buffer + listing->used;

	/* A directory may have moved, and only a lookup tells whether the kernel could follow. */
	if (found && !S_ISDIR(entry->type))
		param = inode_table_entry(0, listing->dir, entry->name, found);
	if (listing->plus)
		len = fuse_add_direntry_plus(listing->req, at, room, entry->name, &param, (off_t)entry->cookie);
	else
		len = fuse_add_direntry(listing->req, at, room, entry->name, &param.attr, (off_t)entry->cookie);
	if (len <= room)
		listing->used += len;
	else if (param.ino)
		inode_table_forget(param.ino, 1);
	return len <= room;
}

static int add_dots(struct listing *listing, uint64_t dir, uint64_t cookie)
{
	struct found found;
	int err = vfs_getattr(dir, &found);

	if (err)
		return err == -ESTALE ? -ENOENT : err;
	if (!cookie)
		add_entry(listing, &(struct dir_entry){ dir, 1, S_IFDIR, "." }, NULL);
	add_entry(listing, &(struct dir_entry){ found.attr.parent, 2, S_IFDIR, ".." }, NULL);
	return 0;
}

static int add_entries(struct listing *listing, uint64_t dir, uint64_t cookie)
{
	size_t most = MIN(listing->size / (listing->plus ? DIRENT_PLUS_BYTES : DIRENT_BYTES), MAX_LISTED);
	struct dir_entry *entries = xmalloc(most * sizeof(*entries));
	struct found *found = listing->plus ? xmalloc(most * sizeof(*found)) : NULL;
	int count =
		found ? vfs_list_with_attrs(dir, cookie, entries, found, most) : vfs_list(dir, cookie, entries, most);

	for (int i = 0; i < count; i++)
		if (!add_entry(listing, &entries[i], found && found[i].name_until_ns ? &found[i] : NULL))
			break;
	free(found);
	free(entries);
	return MIN(count, 0);
}

static void list(fuse_req_t req, fuse_ino_t dir, size_t size, off_t offset, bool plus)
{
	struct listing listing = { .req = req, .dir = dir, .plus = plus, .buffer = xmalloc(size), .size = size };
	int err = offset < FIRST_COOKIE - 1 ? add_dots(&listing, ino_of(dir), (uint64_t)offset) : 0;

	if (!err)
		err = add_entries(&listing, ino_of(dir), (uint64_t)offset);
	if (err)
		reply_status(req, err);
	else
		fuse_reply_buf(req, listing.buffer, listing.used);
	free(listing.buffer);
}

static void op_readdir(fuse_req_t req, fuse_ino_t dir, size_t size, off_t offset, struct fuse_file_info *info)
{
	(void)info;
	list(req, dir, size, offset, false);
}

static void op_readdirplus(fuse_req_t req, fuse_ino_t dir, size_t size, off_t offset, struct fuse_file_info *info)
{
	(void)info;
	list(req, dir, size, offset, true);
}

static void op_fsyncdir(fuse_req_t req, fuse_ino_t dir, int data_only, struct fuse_file_info *info)
{
	(void)data_only;
	(void)info;
	reply_status(req, vfs_fsync_dir(ino_of(dir)));
}

void ops_add_names(struct fuse_lowlevel_ops *ops)
{
	ops->lookup = op_lookup;
	ops->forget = op_forget;
	ops->forget_multi = op_forget_multi;
	ops->mknod = op_mknod;
	ops->mkdir = op_mkdir;
	ops->symlink = op_symlink;
	ops->readlink = op_readlink;
	ops->link = op_link;
	ops->unlink = op_unlink;
	ops->rmdir = op_rmdir;
	ops->rename = op_rename;
	ops->readdir = op_readdir;
	ops->readdirplus = op_readdirplus;
	ops->fsyncdir = op_fsyncdir;
}
