/* Requests on the job's own file system: what a copy there takes from its source, and passes on. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "staging/copy/mount_ops.h"

/* What a user namespace shows for every group that it does not map. The mount could not use a file that had it. */
#define OVERFLOW_GID 65534

/* The daemon's never change, and asking for each file would show in a stage-in of many. */
static struct {
	uid_t uid;
	gid_t gid, *groups;
	int nr_groups;
} user;

static void know_user(void)
{
	const int count = getgroups(0, NULL);

	user.uid = geteuid();
	user.gid = getegid();
	user.groups = xcalloc(MAX(count, 1), sizeof(*user.groups));
	user.nr_groups = getgroups(count, user.groups);
}

static struct new_inode owner_for(const struct stamp *source)
{
	bool is_member = false;

	if (!user.groups)
		know_user();
	if (!user.uid)
		return (struct new_inode){ .uid = source->uid, .gid = source->gid };
	for (int i = 0; i < user.nr_groups; i++)
		is_member |= user.groups[i] == source->gid && source->gid != OVERFLOW_GID;
	return (struct new_inode){ .uid = user.uid, .gid = is_member ? source->gid : user.gid };
}

struct new_inode mount_new_inode(const struct stamp *source, uint32_t mode)
{
	struct new_inode what = owner_for(source);

	what.mode = what.gid == source->gid || !job.allow_other ? mode : mode_for_other_group(mode);
	what.is_copy = true;
	return what;
}

/* The mount lists no private attribute. */
static ssize_t list_xattrs(void *file, char *names, size_t size)
{
	static const char acls[] = XATTR_ACL_NAMES;
	const struct stamp *stamp = file;
	const ssize_t len = vfs_listxattr(stamp->ino, names, size);

	if (len < 0 || !(stamp->marks & MARK_ACL) || (size && size - (size_t)len < sizeof(acls)))
		return len;
	if (size)
		memcpy(names + len, acls, sizeof(acls));
	return len + (ssize_t)sizeof(acls);
}

static ssize_t get_xattr(void *file, const char *name, void *value, size_t size)
{
	return vfs_getxattr(((const struct stamp *)file)->ino, name, value, size);
}

int mount_load_xattrs(struct mount_task *task, struct item *item)
{
	return xattrs_load(task->request, item, task->buffer,
			   &(struct xattr_source){ list_xattrs, get_xattr, &item->stamp[SOURCE] });
}

static bool has_xattr(uint64_t ino, const struct xattr *xattr)
{
	char *value = xmalloc(xattr->len + 1);
	bool has = vfs_getxattr(ino, xattr->name, value, xattr->len + 1) == (int)xattr->len &&
		   !memcmp(value, xattr->value, xattr->len);

	free(value);
	return has;
}

static int set_xattrs(struct mount_task *task, const struct item *item)
{
	const uint64_t ino = item->stamp[TARGET].ino;
	struct xattr xattr;

	for (size_t done = 0; xattrs_next(xattrs_of(item, task->buffer), &done, &xattr);) {
		int err = has_xattr(ino, &xattr)
				  ? 0
				  : vfs_setxattr(FROM_DAEMON, ino, xattr.name, xattr.value, xattr.len, 0);

		if (err == -EOPNOTSUPP || err == -E2BIG || err == -ERANGE)
			task->request->lost |= LOST_XATTRS;
		else if (err)
			return err;
	}
	return 0;
}

/* What the job has chosen stays, and so does what a backing directory has. */
static bool keeps_own_permissions(const struct mount_task *task, const struct item *item, const struct stamp *now)
{
	if (item->flags & ITEM_TEMP || (S_ISDIR(now->mode) && task->batch->flags & BATCH_FRESH))
		return false;
	return now->marks & MARKS_CHOSEN || (S_ISDIR(now->mode) && job.backing_path);
}

static void plan_permissions(const struct stamp *source, const struct stamp *now, struct attr_change *change)
{
	const struct new_inode owner = mount_new_inode(source, source->mode);
	struct stamp copy = *source;

	copy.mode = owner.mode;
	/* A directory that the job has made is not opened up. */
	if ((now->marks & (MARK_MADE | MARK_NO_MODE)) == MARK_MADE)
		copy.mode &= now->mode | ~(S_IRWXG | S_IRWXO);
	change->gid = owner.gid;
	change->mode = mode_to_keep(&copy, now->uid, owner.gid);
	change->marks = (source->marks & MARK_ACL) | (owner.gid == source->gid ? 0 : MARK_GROUP_LOST);
	if (change->mode != (now->mode & ALLPERMS) && !S_ISLNK(source->mode))
		change->what |= SET_MODE;
	if (change->gid != now->gid)
		change->what |= SET_GID;
}

int mount_copy_attrs(struct mount_task *task, struct item *item)
{
	const struct stamp *source = &item->stamp[SOURCE];
	struct stamp *target = &item->stamp[TARGET], now;
	struct attr_change change = { .atime_ns = source->atime_ns, .mtime_ns = source->mtime_ns };
	struct found found;
	int err = set_xattrs(task, item);

	if (!err)
		err = mount_restamp(target->ino, &now);
	if (err)
		return err;
	change.marks = now.marks;
	if (!keeps_own_permissions(task, item, &now))
		plan_permissions(source, &now, &change);
	/* A directory's times may lag, so they are always set. */
	if (now.mtime_ns != source->mtime_ns || S_ISDIR(source->mode))
		change.what |= SET_ATIME | SET_MTIME;
	change.saved_version = now.version | mount_copy_mark(task->batch, item) | SAVED_FROM_IN;
	if (item->flags & ITEM_TEMP)
		change.what |= SET_SAVED;
	if (change.what || change.marks != now.marks) {
		change.what |= SET_MARKS;
		err = vfs_setattr(FROM_DAEMON, target->ino, &change, &found);
		if (!err)
			err = mount_stamp(&found, &now);
	}
	if (!(item->flags & ITEM_TEMP))
		now.version = target->version;
	*target = now;
	return err;
}
