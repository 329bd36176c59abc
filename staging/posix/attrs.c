#include "staging/posix/attrs.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>

static bool has_xattr(const struct held_file *file, const struct xattr *xattr)
{
	char *value = xmalloc(xattr->len + 1);
	const bool has = getxattr(file->path, xattr->name, value, xattr->len + 1) == (ssize_t)xattr->len &&
			 !memcmp(value, xattr->value, xattr->len);

	free(value);
	return has;
}

/* Attributes take the right to write. attrs_set() puts the mode back. */
static void open_up(struct held_file *file)
{
	if (!(file->stamp.mode & S_IWUSR) && !chmod(file->path, (file->stamp.mode & ALLPERMS) | S_IWUSR))
		file->stamp.mode |= S_IWUSR;
}

/* These return how many changes they have made. */
static int prune_xattrs(struct held_file *file, struct xattr_list wanted, uint32_t *lost)
{
	char *names = xmalloc(XATTR_LIST_MAX);
	const ssize_t len = listxattr(file->path, names, XATTR_LIST_MAX);
	int changes = 0, err = 0;
	struct xattr xattr;

	for (const char *name = names; !err && name - names < len; name += strlen(name) + 1) {
		if (!xattr_is_users(name) || xattrs_find(wanted, name, &xattr))
			continue;
		open_up(file);
		err = tolerate_loss(removexattr(file->path, name), LOST_XATTRS, lost);
		changes++;
	}
	free(names);
	return err ? err : changes;
}

static int set_xattrs(struct held_file *file, const struct attrs *attrs, uint32_t *lost)
{
	int changes = attrs->what & ATTRS_PRUNE ? prune_xattrs(file, attrs->xattrs, lost) : 0, err = MIN(changes, 0);
	struct xattr xattr;

	for (size_t done = 0; !err && xattrs_next(attrs->xattrs, &done, &xattr);) {
		if (!xattr_is_users(xattr.name) || (!(attrs->what & ATTRS_WRITTEN) && has_xattr(file, &xattr)))
			continue;
		open_up(file);
		err = tolerate_loss(setxattr(file->path, xattr.name, xattr.value, xattr.len, 0), LOST_XATTRS, lost);
		changes++;
	}
	return err ? err : changes;
}

static struct acl stored_acl(const struct attrs *attrs, const char *name)
{
	struct xattr xattr;

	return xattrs_find(attrs->xattrs, name, &xattr) ? (struct acl){ (char *)xattr.value, xattr.len }
							: (struct acl){ 0 };
}

/* A copy has just been used, unless the job has said otherwise: sites purge scratch space by that time. */
static void times_of(const struct stamp *source, struct timespec times[2])
{
	times[0] = source->marks & MARK_ATIME_SET ? ns_to_timespec(source->atime_ns)
						  : (struct timespec){ .tv_nsec = UTIME_OMIT };
	times[1] = ns_to_timespec(source->mtime_ns);
}

/* A network file system may still move the time of a file as it writes the data back, unless the time was set. */
static bool times_differ(const struct held_file *file, const struct attrs *attrs)
{
	const struct stamp *source = &attrs->source;

	return attrs->what & ATTRS_WRITTEN || file->stamp.mtime_ns != source->mtime_ns ||
	       (source->marks & MARK_ATIME_SET && !S_ISDIR(source->mode) && file->stamp.atime_ns != source->atime_ns);
}

static int set_times(const struct held_file *file, const struct stamp *source, uint32_t *lost)
{
	struct timespec times[2];

	times_of(source, times);
	return tolerate_loss(file->is_open ? futimens(file->fd, times) : utimensat(AT_FDCWD, file->path, times, 0),
			     LOST_TIMES, lost);
}

int attrs_set(struct held_file *file, const struct attrs *attrs, uint32_t *lost)
{
	const struct base own = base_own(&file->stamp, false);
	const bool sets_times = attrs->what & ATTRS_TIMES && times_differ(file, attrs);
	const struct acl chosen = stored_acl(attrs, XATTR_CHOSEN_ACLS);
	struct permissions wanted = {
		.source = &attrs->source,
		.acl = stored_acl(attrs, XATTR_ACL),
		.default_acl = stored_acl(attrs, XATTR_DEFAULT_ACL),
		.chosen_acls = chosen.len ? (uint8_t)chosen.data[0] : 0,
		.base = attrs->base,
		.user_umask = attrs->user_umask,
		.in_sync = attrs->what & ATTRS_IN_SYNC,
		.is_remade = attrs->what & ATTRS_REMADE,
		.keeps_own_acls = attrs->what & ATTRS_OWN_ACLS,
		.stays_open = attrs->what & ATTRS_STAYS_OPEN,
		/* A Lustre client that has written keeps the file open, and its late close brings its time back. A
		 * chmod makes it close now (LU-13374). */
		.always_chmod = sets_times && S_ISREG(file->stamp.mode) && !(attrs->what & ATTRS_WRITTEN),
	};
	const struct stamp unchanged = file->stamp;
	const int xattrs = attrs->what & ATTRS_XATTRS ? set_xattrs(file, attrs, lost) : 0;
	int changes, err;

	if (!(attrs->what & ATTRS_PERMISSIONS))
		wanted = (struct permissions){ &unchanged, .base = &own, .in_sync = true,
					       .always_chmod = wanted.always_chmod };
	changes = permissions_set(file, &wanted, lost);
	err = MIN(xattrs, 0) ? xattrs : MIN(changes, 0);
	if (!err && sets_times)
		err = set_times(file, &attrs->source, lost);
	return err ? err : xattrs + changes + sets_times;
}

int attrs_set_unopened(struct named name, const struct stamp *source, uint32_t *lost)
{
	struct timespec times[2];

	times_of(source, times);
	if ((!geteuid() || source->marks & MARK_OWNER_CHOSEN) &&
	    fchownat(name.dir_fd, name.name, geteuid() ? (uid_t)-1 : source->uid, source->gid, AT_SYMLINK_NOFOLLOW) &&
	    errno == EIO)
		return -EIO;
	return tolerate_loss(utimensat(name.dir_fd, name.name, times, AT_SYMLINK_NOFOLLOW), LOST_TIMES, lost);
}

int attrs_begin_dir(struct named name, bool is_new, const struct stamp *source, mode_t user_umask, uint32_t *lost)
{
	struct held_file dir;
	struct base own;
	int err = file_hold(name, &dir);

	if (err)
		return err;
	own = base_own(&dir.stamp, is_new);
	err = !S_ISDIR(dir.stamp.mode)
		      ? -ENOTDIR
		      : permissions_set(&dir,
					&(struct permissions){ source, .base = &own, .user_umask = user_umask,
							       .stays_open = true },
					lost);
	close(dir.fd);
	return MIN(err, 0);
}

int attrs_make_dir(struct named name, const struct stamp *source, mode_t user_umask, uint32_t *lost)
{
	const int err = create_dir(name, creation_of(source, user_umask));

	if (err || (permissions_are_plain(source) && !(source->mode & (S_ISGID | S_ISVTX)) &&
		    !(source->marks & MARK_MODE_CHOSEN) && (geteuid() || !source->uid)))
		return err;
	return attrs_begin_dir(name, true, source, user_umask, lost);
}
