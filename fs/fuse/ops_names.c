/* FUSE operations on names and directories. */
#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/client/acl.h"
#include "fs/client/kernel.h"
#include "fs/fuse/arrival.h"
#include "fs/fuse/inode_table.h"
#include "fs/fuse/notify.h"
#include "fs/fuse/ops.h"
#include "fs/fuse/passthrough.h"
#include "fs/net/gate.h"
#include "fs/proto/backing.h"

/* The least room that an entry takes in a listing, without and with attributes. */
#define DIRENT_BYTES 32
#define DIRENT_PLUS_BYTES 160
#define MAX_LISTED 512

static int reply_entry(const struct fuse_request *request, const struct found *found)
{
	const int64_t began_ns = monotonic_ns();
	struct fuse_entry_out entry = inode_table_entry(request->pid, request->node_id, request->data, found);

	arrival_expect_entry(request, request->data, &entry, began_ns);
	if (device_reply(request->unique, &entry, sizeof(entry)))
		inode_table_forget(entry.nodeid, 1);
	return ANSWERED;
}

/* `found` is NULL if the name is absent. */
static int reply_lookup(const struct fuse_request *request, const struct found *found)
{
	const int64_t began_ns = monotonic_ns();
	struct fuse_entry_out entry = found ? inode_table_found(request->pid, request->node_id, request->data, found)
					    : inode_table_absent(request->node_id, request->data);

	arrival_expect_entry(request, request->data, &entry, began_ns);
	if (device_reply_leased(request->unique, &entry, sizeof(entry), true, began_ns) && found)
		inode_table_forget(entry.nodeid, 1);
	return ANSWERED;
}

static int op_lookup(struct fuse_request *request)
{
	const uint64_t dir = ino_of(request->node_id), named = notify_named_inode(dir, request->data);
	struct found found = { 0 };
	int err;

	if (passthrough_answer_lookup(request->unique, dir, request->data))
		return ANSWERED;
	err = named ? vfs_getattr(named, &found) : vfs_lookup_ahead(dir, request->data, &found);
	if (!named &&
	    (err == -ENOENT ? backing_use_absent(dir, request->data) : !err && backing_use_inode(&found.attr)))
		err = vfs_lookup(dir, request->data, &found);
	if (named)
		alias_end_sighting(request->pid);
	else if (err == -EIO)
		err = vfs_lookup_damaged(dir, request->data, &found);
	if (err == -ENOENT && !named)
		return reply_lookup(request, NULL);
	return err ? err : reply_lookup(request, &found);
}

static int op_forget(struct fuse_request *request)
{
	inode_table_forget(request->node_id, request->in.forget.nlookup);
	return ANSWERED;
}

static int op_batch_forget(struct fuse_request *request)
{
	struct fuse_forget_one one;

	for (size_t i = 0; i < MIN(request->in.batch_forget.count, request->data_len / sizeof(one)); i++) {
		memcpy(&one, request->data + i * sizeof(one), sizeof(one));
		inode_table_forget(one.nodeid, one.nlookup);
	}
	return ANSWERED;
}

static int make(const struct fuse_request *request, struct new_inode what)
{
	struct found found;
	int err;

	what.uid = request->uid;
	what.gid = request->gid;
	what.umask &= ACCESSPERMS;
	err = vfs_make(alias_origin(request->node_id), ino_of(request->node_id), request->data, &what, &found);
	err = err ? err : gate_check_since(request->nr_cuts);
	return err ? err : reply_entry(request, &found);
}

static const char *second_name(const struct fuse_request *request)
{
	return request->data + strlen(request->data) + 1;
}

static int op_mknod(struct fuse_request *request)
{
	const struct fuse_mknod_in *in = &request->in.mknod;

	return make(request, (struct new_inode){ .mode = in->mode, .rdev = in->rdev, .umask = in->umask });
}

static int op_mkdir(struct fuse_request *request)
{
	const struct fuse_mkdir_in *in = &request->in.mkdir;

	return make(request, (struct new_inode){ .mode = S_IFDIR | (in->mode & ALLPERMS), .umask = in->umask });
}

static int op_symlink(struct fuse_request *request)
{
	return make(request, (struct new_inode){ .mode = S_IFLNK | ACCESSPERMS, .target = second_name(request) });
}

static int op_readlink(struct fuse_request *request)
{
	char target[PATH_MAX];
	const int len = vfs_readlink(ino_of(request->node_id), target);

	return len < 0 ? len : answer(request, target, (size_t)len);
}

static int op_link(struct fuse_request *request)
{
	const uint64_t dir = request->node_id;
	struct found found;
	int err;

	alias_end_sighting(request->pid);
	err = vfs_pin_acls(ino_of(request->in.link.oldnodeid), ino_of(dir));
	if (!err)
		err = vfs_link(alias_origin(dir), ino_of(request->in.link.oldnodeid), ino_of(dir), request->data,
			       &found);
	err = err ? err : gate_check_since(request->nr_cuts);
	return err ? err : reply_entry(request, &found);
}

/* Without --allow-other there is nobody to guard a name from. */
static uid_t caller_of(const struct fuse_request *request)
{
	return job.allow_other ? request->uid : 0;
}

static int op_remove(struct fuse_request *request)
{
	const int err = vfs_remove_for(caller_of(request), alias_origin(request->node_id), ino_of(request->node_id),
				       request->data, request->opcode == FUSE_RMDIR);

	if (!err)
		arrival_removed(request->node_id, request->data);
	return err;
}

static int op_rename(struct fuse_request *request)
{
	const uint64_t dir = request->node_id, new_dir = request->in.rename.newdir;
	const char *name = request->data, *new_name = second_name(request);
	const unsigned int flags = request->in.rename.flags;
	const enum origin origin = alias_origin(dir) == FROM_KERNEL ? alias_origin(new_dir) : FROM_DAEMON;
	int err = vfs_pin_acls_at(ino_of(dir), name, ino_of(new_dir));

	if (!err && flags & RENAME_EXCHANGE)
		err = vfs_pin_acls_at(ino_of(new_dir), new_name, ino_of(dir));
	if (!err)
		err = vfs_rename_for(caller_of(request), origin, ino_of(dir), name, ino_of(new_dir), new_name, flags);
	alias_end_sighting(request->pid);
	if (err)
		return err;
	alias_renamed(dir, name, new_dir, new_name, flags & RENAME_EXCHANGE);
	arrival_renamed(dir, name, new_dir, new_name, flags & RENAME_EXCHANGE);
	return 0;
}

/* The change may have happened though the kernel was not told so, and home recalls nothing from the node that asked. */
void ops_names_settle(const struct fuse_request *request, int result)
{
	const bool renames = request->opcode == FUSE_RENAME || request->opcode == FUSE_RENAME2;

	if (!request->abandoned && result != -EIO &&
	    (request->opcode != FUSE_CREATE || result >= 0 || result == -EEXIST))
		return;
	if (!request->data_len || !kernel_hooks)
		return;
	notify_drop_name_soon(ino_of(request->node_id), request->data);
	if (renames)
		notify_drop_name_soon(ino_of(request->in.rename.newdir), second_name(request));
}

struct listing {
	uint64_t dir;
	bool plus;
	char *buffer;
	size_t size, used;
	int64_t filled_ns;
	const struct fuse_request *request;
};

/* Returns whether there was room. `found` may be NULL. */
static bool add_entry(struct listing *listing, const struct dir_entry *entry, const struct found *found)
{
	const struct fuse_dirent dirent = { entry->ino, entry->cookie, (uint32_t)strlen(entry->name),
					    IFTODT(entry->type) };
	struct fuse_entry_out plus = { 0 };
	const size_t plus_len = listing->plus ? sizeof(plus) : 0, len = plus_len + FUSE_DIRENT_SIZE(&dirent);
	char *at = listing->buffer + listing->used;

	if (len > listing->size - listing->used)
		return false;
	/* A directory may have moved, and only a lookup tells whether the kernel could follow. */
	if (found && !S_ISDIR(entry->type)) {
		plus = inode_table_found(0, listing->dir, entry->name, found);
		arrival_expect_entry(listing->request, entry->name, &plus, listing->filled_ns);
	}
	at = mempcpy(memset(at, 0, len), &plus, plus_len);
	memcpy(mempcpy(at, &dirent, FUSE_NAME_OFFSET), entry->name, dirent.namelen);
	listing->used += len;
	return true;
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

	listing->filled_ns = monotonic_ns();
	for (int i = 0; i < count; i++)
		if (!add_entry(listing, &entries[i], found && found[i].name_until_ns ? &found[i] : NULL))
			break;
	free(found);
	free(entries);
	return MIN(count, 0);
}

static int op_readdir(struct fuse_request *request)
{
	const struct fuse_read_in *in = &request->in.read;
	struct listing listing = { request->node_id, request->opcode == FUSE_READDIRPLUS, xmalloc(in->size),
				   .size = in->size, .request = request };
	int result = in->offset < FIRST_COOKIE - 1 ? add_dots(&listing, ino_of(listing.dir), in->offset) : 0;

	if (!result && !in->offset)
		backing_use_listing(ino_of(listing.dir));
	if (!result)
		result = add_entries(&listing, ino_of(listing.dir), in->offset);
	if (!result && listing.plus)
		device_reply_leased(request->unique, listing.buffer, listing.used, true, listing.filled_ns);
	else if (!result)
		device_reply(request->unique, listing.buffer, listing.used);
	free(listing.buffer);
	return result ? result : ANSWERED;
}

static int op_fsyncdir(struct fuse_request *request)
{
	return vfs_fsync_dir(ino_of(request->node_id));
}

/* An open directory needs no state: its offset says where a listing goes on. */
static int op_opendir(struct fuse_request *request)
{
	return answer(request, &(struct open_out){ 0 }, sizeof(struct open_out));
}

static int op_releasedir(struct fuse_request *request)
{
	(void)request;
	return 0;
}

const struct fuse_op ops_names[] = {
	{ FUSE_LOOKUP, op_lookup, 0, CALL_LOOKUP, 0 },
	{ FUSE_FORGET, op_forget, sizeof(struct fuse_forget_in), CALL_UNCOUNTED, 0 },
	{ FUSE_BATCH_FORGET, op_batch_forget, sizeof(struct fuse_batch_forget_in), CALL_UNCOUNTED, 0 },
	{ FUSE_MKNOD, op_mknod, sizeof(struct fuse_mknod_in), CALL_CREATE, CHANGES_INODE },
	{ FUSE_MKDIR, op_mkdir, sizeof(struct fuse_mkdir_in), CALL_CREATE, CHANGES_INODE },
	{ FUSE_SYMLINK, op_symlink, 0, CALL_CREATE, CHANGES_INODE },
	{ FUSE_READLINK, op_readlink, 0, CALL_OTHER, 0 },
	{ FUSE_LINK, op_link, sizeof(struct fuse_link_in), CALL_CREATE, CHANGES_INODE },
	{ FUSE_UNLINK, op_remove, 0, CALL_REMOVE, CHANGES_INODE },
	{ FUSE_RMDIR, op_remove, 0, CALL_REMOVE, CHANGES_INODE },
	{ FUSE_RENAME, op_rename, sizeof(struct fuse_rename_in), CALL_RENAME, CHANGES_INODE },
	{ FUSE_RENAME2, op_rename, sizeof(struct fuse_rename2_in), CALL_RENAME, CHANGES_INODE },
	{ FUSE_OPENDIR, op_opendir, 0, CALL_OTHER, 0 },
	{ FUSE_READDIR, op_readdir, sizeof(struct fuse_read_in), CALL_LIST, 0 },
	{ FUSE_READDIRPLUS, op_readdir, sizeof(struct fuse_read_in), CALL_LIST, 0 },
	{ FUSE_FSYNCDIR, op_fsyncdir, 0, CALL_SYNC, 0 },
	{ FUSE_RELEASEDIR, op_releasedir, 0, CALL_UNCOUNTED, 0 },
	{ 0 },
};
