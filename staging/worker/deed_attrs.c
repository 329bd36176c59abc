/*
 * Reading and setting attributes in a backing directory. Files are reached through /proc, by descriptors that only
 * name them: that follows no link, opens no FIFO, and needs no right to read.
 */
#include <fcntl.h>
#include <linux/limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "staging/worker/deeds.h"

static ssize_t list_xattrs(void *path, char *names, size_t size)
{
	ssize_t len = llistxattr(path, names, size);

	return len >= 0 ? len : errno == EACCES ? 0 : -errno;
}

static ssize_t get_xattr(void *path, const char *name, void *value, size_t size)
{
	ssize_t len = lgetxattr(path, name, value, size);

	return len >= 0 ? len : errno == EACCES ? -ENODATA : -errno;
}

static int read_target(struct task *task, struct deed *deed, const struct spot *to)
{
	ssize_t len;

	if (deed->data_at + PATH_MAX > BLOCK_BYTES)
		return -E_NO_ROOM;
	len = readlinkat(to->dir_fd, to->name, task->buffer + deed->data_at, PATH_MAX - 1);
	if (len < 0)
		return -errno;
	task->buffer[deed->data_at + len] = '\0';
	deed->data_len = len + 1;
	task->request->data_out += deed->data_len;
	return 0;
}

static int read_xattrs(struct task *task, struct deed *deed, const struct spot *to)
{
	char *path = xasprintf("/proc/self/fd/%d/%s", to->dir_fd, to->name);
	struct item item = { .data_at = deed->data_at };
	int err =
		xattrs_load(task->request, &item, task->buffer, &(struct xattr_source){ list_xattrs, get_xattr, path });

	deed->xattrs_len = item.xattrs_len;
	free(path);
	return err;
}

static uint32_t find_granted(const struct spot *to, const struct stamp *found)
{
	const bool in_group = found->gid == getegid() || group_member(found->gid);
	const uint32_t shown = found->mode >> (in_group ? 3 : 0) & S_IRWXO;
	/* The group's bits of a file with an ACL are its mask. */
	const uint32_t possible = found->mode >> 3 & S_IRWXO & ~shown;
	uint32_t more = 0;

	if (!geteuid() || found->uid == geteuid() || S_ISLNK(found->mode))
		return 0;
	for (uint32_t right = X_OK; right <= R_OK; right *= 2)
		if (possible & right && !faccessat(to->dir_fd, to->name, (int)right, 0))
			more |= right;
	return more ? shown | more : 0;
}

int deed_look(struct task *task, struct deed *deed, const struct spot *to)
{
	const struct stamp *found = &deed->result;
	int err = spot_stamp(to, &deed->result);

	if (err || !found->mode || !(deed->flags & DEED_ALL_ABOUT))
		return err;
	if (S_ISDIR(found->mode) && dir_is_ours(task, to->dir_fd, to->dir, to->name, found))
		return -E_OURS;
	if (!S_ISDIR(found->mode))
		stamp_settle(found);
	deed->granted = find_granted(to, found);
	deed->data_at = task->request->data_out;
	return S_ISLNK(found->mode) ? read_target(task, deed, to) : read_xattrs(task, deed, to);
}

int deed_dress(const struct deed *deed, int dir_fd, const char *name)
{
	const struct stamp *wanted = &deed->wanted;
	const struct timespec times[2] = { ns_to_timespec(wanted->atime_ns), ns_to_timespec(wanted->mtime_ns) };

	if (!S_ISDIR(wanted->mode))
		utimensat(dir_fd, name, times, AT_SYMLINK_NOFOLLOW);
	if (geteuid() && wanted->gid == getegid())
		return 0;
	return or_errno(fchownat(dir_fd, name, geteuid() ? (uid_t)-1 : wanted->uid, wanted->gid, AT_SYMLINK_NOFOLLOW));
}

static bool is_wanted(const struct task *task, const struct item *item, const char *name)
{
	struct xattr xattr;

	for (size_t done = 0; xattrs_next(item, task->buffer, &done, &xattr);)
		if (!strcmp(xattr.name, name))
			return true;
	return false;
}

static int set_xattrs(struct task *task, const struct deed *deed, const char *path)
{
	const struct item item = { .data_at = deed->data_at, .xattrs_len = deed->xattrs_len };
	char *names = xmalloc(XATTR_LIST_MAX);
	const ssize_t len = listxattr(path, names, XATTR_LIST_MAX);
	int err = tolerate_loss(task, len < 0, LOST_XATTRS);
	struct xattr xattr;

	for (ssize_t i = 0; !err && i < len; i += (ssize_t)strlen(names + i) + 1)
		if (!strncmp(names + i, "user.", strlen("user.")) && !is_wanted(task, &item, names + i))
			err = tolerate_loss(task, removexattr(path, names + i), LOST_XATTRS);
	for (size_t done = 0; !err && xattrs_next(&item, task->buffer, &done, &xattr);)
		err = tolerate_loss(task, setxattr(path, xattr.name, xattr.value, xattr.len, 0), LOST_XATTRS);
	free(names);
	return err;
}

static int set_all(struct task *task, const struct deed *deed, const char *path, struct stamp now)
{
	const struct stamp *wanted = &deed->wanted;
	const struct timespec times[2] = { ns_to_timespec(wanted->atime_ns), ns_to_timespec(wanted->mtime_ns) };
	const uint32_t old_mode = now.mode & ALLPERMS, uid = geteuid() ? now.uid : wanted->uid;
	uint32_t mode;
	int err = 0, mode_err = 0;

	if (deed->flags & DEED_XATTRS) {
		if (!(now.mode & S_IWUSR) && !chmod(path, old_mode | S_IWUSR))
			now.mode |= S_IWUSR;
		err = set_xattrs(task, deed, path);
	}
	if (deed->flags & DEED_OWNER && (now.uid != uid || now.gid != wanted->gid) && !chown(path, uid, wanted->gid)) {
		now.uid = uid;
		now.gid = wanted->gid;
		now.mode &= ~(S_ISUID | S_ISGID);
	}
	mode = deed->flags & DEED_MODE ? mode_to_keep(wanted, now.uid, now.gid) : old_mode;
	if (mode != (now.mode & ALLPERMS))
		mode_err = tolerate_loss(task, chmod(path, mode), LOST_MODES);
	if (!err && !mode_err && deed->flags & DEED_TIMES && now.mtime_ns != wanted->mtime_ns)
		err = tolerate_loss(task, utimensat(AT_FDCWD, path, times, 0), LOST_TIMES);
	/* Names that came and went on the mount alone have moved a directory's time. */
	if (err == -EROFS && S_ISDIR(now.mode) && deed->flags == DEED_TIMES)
		err = 0;
	return err ? err : mode_err;
}

static int set_and_flush(struct task *task, const struct deed *deed, const struct held_file *file)
{
	const int open_fd = S_ISFIFO(file->stamp.mode) ? -1 : open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	int err = set_all(task, deed, file->path, file->stamp);

	if (open_fd < 0)
		return err;
	if (!err && fsync(open_fd) && errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP)
		err = -errno;
	close(open_fd);
	return err;
}

int file_hold(int dir_fd, const char *name, struct held_file *file)
{
	struct stat st;
	int err;

	file->fd = openat(dir_fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
	if (file->fd < 0)
		return -errno;
	err = or_errno(fstat(file->fd, &st));
	if (err) {
		close(file->fd);
		return err;
	}
	snprintf(file->path, sizeof(file->path), "/proc/self/fd/%d", file->fd);
	file->stamp = stamp_of(&st);
	return 0;
}

int deed_attrs(struct task *task, struct deed *deed, const struct spot *to)
{
	struct held_file file = { 0 };
	int err = to->dir_fd < 0 ? to->dir_fd : file_hold(to->dir_fd, to->name, &file);
	struct stat st;

	if (err)
		return err == -ENOENT || err == -ENOTDIR ? -E_CHANGED : err;
	if (!stamp_unchanged(&deed->target, &file.stamp) || deed_finds_swap(deed, &deed->target, &file.stamp))
		err = -E_CHANGED;
	else if (S_ISLNK(file.stamp.mode))
		deed_dress(deed, to->dir_fd, to->name);
	else
		err = set_and_flush(task, deed, &file);
	/* Half of a change moves the ctime too. */
	if (err && err != -E_CHANGED && !fstat(file.fd, &st))
		deed->result = stamp_of(&st);
	close(file.fd);
	return err;
}
