/* Reading and setting attributes in a backing directory. */
#include <fcntl.h>
#include <stdlib.h>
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
	const int err = symlink_read(task, (struct named){ to->dir_fd, to->name }, deed->data_at, &deed->data_len);

	task->request->data_out += deed->data_len;
	return err;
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

/* The keeper has compared, so what a deed names is to be set as it says, and nothing else. */
static struct attrs attrs_of(const struct task *task, const struct deed *deed, const struct base *own)
{
	struct attrs attrs = { .source = deed->wanted,
			       .xattrs = { task->buffer + deed->data_at, deed->xattrs_len },
			       .base = own };

	attrs.what = (deed->flags & DEED_XATTRS ? ATTRS_XATTRS | ATTRS_PRUNE : 0) |
		     (deed->flags & (DEED_MODE | DEED_OWNER) ? ATTRS_PERMISSIONS : 0) |
		     (deed->flags & DEED_TIMES ? ATTRS_TIMES : 0);
	attrs.source.marks &= MARK_SETGID_CLEARED | MARK_ATIME_SET;
	attrs.source.marks |= MARK_MADE | MARK_MODE_CHOSEN | (deed->flags & DEED_OWNER ? MARK_OWNER_CHOSEN : 0);
	return attrs;
}

static int set_and_flush(struct task *task, const struct deed *deed, struct held_file *file)
{
	const int open_fd = S_ISFIFO(file->stamp.mode) ? -1 : open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	const struct base own = base_own(&file->stamp, false);
	const struct attrs attrs = attrs_of(task, deed, &own);
	const int changes = attrs_set(file, &attrs, &task->request->lost);
	int err = MIN(changes, 0);

	/* Names that came and went on the mount alone have moved a directory's time. */
	if (err == -EROFS && S_ISDIR(file->stamp.mode) && deed->flags == DEED_TIMES)
		err = 0;
	if (open_fd < 0)
		return err;
	if (!err && fsync(open_fd) && errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP)
		err = -errno;
	close(open_fd);
	return err;
}

int deed_attrs(struct task *task, struct deed *deed, const struct spot *to)
{
	const struct named name = { to->dir_fd, to->name };
	struct held_file file = { 0 };
	int err = to->dir_fd < 0 ? to->dir_fd : file_hold(name, &file);

	if (err)
		return err == -ENOENT || err == -ENOTDIR ? -E_CHANGED : err;
	if (!stamp_unchanged(&deed->target, &file.stamp) || deed_finds_swap(deed, &deed->target, &file.stamp))
		err = -E_CHANGED;
	else if (S_ISLNK(file.stamp.mode))
		attrs_set_unopened(name, &deed->wanted, &task->request->lost);
	else
		err = set_and_flush(task, deed, &file);
	/* Half of a change moves the ctime too. */
	if (err && err != -E_CHANGED)
		stamp_opened(file.fd, &deed->result);
	close(file.fd);
	return err;
}

/* Where we act for other users, one of them may have put another file in its place. */
static bool is_impostor(const struct deed *deed, const struct stamp *known, const struct stamp *now)
{
	return !S_ISREG(now->mode) || (deed->to_dir.mode && (now->uid != known->uid || now->size != known->size ||
							     now->mtime_ns != known->mtime_ns));
}

static int find_elders_base(struct task *task, const struct deed *deed)
{
	const char *path = task->buffer + deed->elder_at;
	char *dir = path_parent(path);
	const int dir_fd = dir_open(dir, 0);
	struct stamp found;
	int err = dir_fd;

	free(dir);
	if (dir_fd >= 0)
		err = close_checked(dir_fd, base_from_old(&task->base, (struct named){ dir_fd, path_name(path) },
							  &deed->wanted, &found));
	return err == -ENOTDIR || err == -EACCES || (!err && is_impostor(deed, &deed->elder, &found)) ? -ENOENT : err;
}

static int pass_permissions(struct task *task, const struct deed *deed, const struct spot *from, struct held_file *file)
{
	const struct name trial = temp_name(job_tag(task->request->job_id), from->name);
	struct attrs attrs = { .what = ATTRS_PERMISSIONS, .source = deed->wanted, .base = &task->base };
	int err = deed->elder_at ? find_elders_base(task, deed) : -ENOENT;

	if (!err && deed->flags & DEED_IN_SYNC)
		attrs.what |= ATTRS_IN_SYNC;
	if (err == -ENOENT) {
		base_clear(&task->base);
		err = base_from_trial(&task->base, (struct named){ from->dir_fd, trial.text },
				      creation_of(&deed->wanted, 0));
	}
	return err ? err : attrs_set(file, &attrs, &task->request->lost);
}

int deed_pass_permissions(struct task *task, const struct deed *deed, const struct spot *from)
{
	struct held_file file;
	int err = from->dir_fd < 0 ? from->dir_fd : file_hold((struct named){ from->dir_fd, from->name }, &file);

	if (err)
		return err == -ENOENT || err == -ENOTDIR ? -E_CHANGED : err;
	if (is_impostor(deed, &deed->source, &file.stamp))
		task->request->lost |= LOST_MODES;
	else
		err = pass_permissions(task, deed, from, &file);
	close(file.fd);
	return MIN(err, 0);
}
