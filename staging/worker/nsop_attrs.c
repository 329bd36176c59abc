/* Reading and setting attributes in a backing directory. */
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "staging/worker/nsop_run.h"

static int read_target(struct task *task, struct nsop *op, const struct op_path *to)
{
	const int err = symlink_read(task, (struct named){ to->dir_fd, to->name }, op->data_at, &op->data_len);

	task->request->data_out += op->data_len;
	return err;
}

static int read_xattrs(struct task *task, struct nsop *op, const struct op_path *to)
{
	struct held_file file;
	const struct xattr_source source = acl_and_xattrs_of(&file);
	struct item item = { .data_at = op->data_at };
	int err = file_hold((struct named){ to->dir_fd, to->name }, &file);

	if (err)
		return err;
	err = xattrs_load(task->request, &item, task->buffer, &source);
	op->xattrs_len = item.xattrs_len;
	close(file.fd);
	return err;
}

static uint32_t find_granted(const struct op_path *to, const struct stamp *found)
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

int nsop_stat(struct task *task, struct nsop *op, const struct op_path *to)
{
	const struct stamp *found = &op->result;
	int err = op_path_stamp(to, &op->result);

	if (!err && (S_ISREG(found->mode) || S_ISDIR(found->mode)) && op->flags & NSOP_PROBE)
		op->flags |= nsop_probe(to, found);
	if (err || !found->mode || !(op->flags & NSOP_FULL_STAT))
		return err;
	if (S_ISDIR(found->mode) && dir_is_ours(task, to->dir_fd, to->dir, to->name, found))
		return -E_OURS;
	if (!S_ISDIR(found->mode))
		stamp_settle(found);
	op->granted = find_granted(to, found);
	op->data_at = task->request->data_out;
	return S_ISLNK(found->mode) ? read_target(task, op, to) : read_xattrs(task, op, to);
}

static struct xattr_list xattrs_in(const struct task *task, const struct nsop *op)
{
	return (struct xattr_list){ task->buffer + op->data_at, op->xattrs_len };
}

/* The flusher has compared, so what a namespace op names is to be set as it says, and nothing else. */
static struct attrs attrs_of(const struct task *task, const struct nsop *op, const struct base *own)
{
	struct attrs attrs = { .source = op->wanted, .xattrs = xattrs_in(task, op), .base = own };

	attrs.what = (op->flags & NSOP_XATTRS ? ATTRS_XATTRS | ATTRS_PRUNE : 0) |
		     (op->flags & (NSOP_MODE | NSOP_OWNER) ? ATTRS_PERMISSIONS : 0) |
		     (op->flags & NSOP_TIMES ? ATTRS_TIMES : 0);
	attrs.source.marks &= MARK_SETGID_CLEARED | MARK_ATIME_SET | MARK_MODE_ADJUSTED;
	attrs.source.marks |= MARK_MADE | MARK_MODE_CHOSEN | (op->flags & NSOP_OWNER ? MARK_OWNER_CHOSEN : 0);
	return attrs;
}

static int set_and_flush(struct task *task, const struct nsop *op, struct held_file *file)
{
	const int open_fd = S_ISFIFO(file->stamp.mode) ? -1 : open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	const struct base own = base_own(&file->stamp, false);
	const struct attrs attrs = attrs_of(task, op, &own);
	const int changes = attrs_set(file, &attrs, &task->request->lost);
	int err = MIN(changes, 0);

	/* Names that came and went on the mount alone have moved a directory's time. */
	if (err == -EROFS && S_ISDIR(file->stamp.mode) && op->flags == NSOP_TIMES)
		err = 0;
	if (open_fd < 0)
		return err;
	if (!err && fsync(open_fd) && errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP)
		err = -errno;
	close(open_fd);
	return err;
}

int nsop_setattr(struct task *task, struct nsop *op, const struct op_path *to)
{
	const struct named name = { to->dir_fd, to->name };
	struct held_file file = { 0 };
	int err = to->dir_fd < 0 ? to->dir_fd : file_hold(name, &file);

	if (err)
		return err == -ENOENT || err == -ENOTDIR ? -E_CHANGED : err;
	if (!stamp_unchanged(&op->target, &file.stamp) || nsop_finds_swap(op, &op->target, &file.stamp))
		err = -E_CHANGED;
	else if (S_ISLNK(file.stamp.mode))
		attrs_set_unopened(name, &op->wanted, &task->request->lost);
	else
		err = set_and_flush(task, op, &file);
	/* Half of a change moves the ctime too. */
	if (err && err != -E_CHANGED)
		stamp_opened(file.fd, &op->result);
	close(file.fd);
	return err;
}

/* Where we act for other users, one of them may have put another file in its place. */
static bool is_impostor(const struct nsop *op, const struct stamp *known, const struct stamp *now)
{
	return !S_ISREG(now->mode) || (op->to_dir.mode && (now->uid != known->uid || now->size != known->size ||
							   now->mtime_ns != known->mtime_ns));
}

static int find_previous_base(struct task *task, const struct nsop *op)
{
	const char *path = task->buffer + op->previous_at;
	char *dir = path_parent(path);
	const int dir_fd = dir_open(dir, 0);
	struct stamp found;
	int err = dir_fd;

	free(dir);
	if (dir_fd >= 0)
		err = close_checked(dir_fd, base_from_old(&task->base, (struct named){ dir_fd, path_name(path) },
							  &op->wanted, &found));
	return err == -ENOTDIR || err == -EACCES || (!err && is_impostor(op, &op->previous, &found)) ? -ENOENT : err;
}

static int pass_permissions(struct task *task, const struct nsop *op, const struct op_path *from,
			    struct held_file *file)
{
	const struct name trial = temp_name(task->request->temp_tag, from->name);
	struct attrs attrs = { .what = ATTRS_PERMISSIONS, .source = op->wanted, .base = &task->base };
	int err = op->previous_at ? find_previous_base(task, op) : -ENOENT;

	if (!err && op->flags & NSOP_IN_SYNC)
		attrs.what |= ATTRS_IN_SYNC;
	if (err == -ENOENT || xattrs_find(xattrs_in(task, op), XATTR_CHOSEN_ACLS, &(struct xattr){ 0 }))
		attrs.xattrs = xattrs_in(task, op);
	if (err == -ENOENT) {
		base_clear(&task->base);
		err = base_from_trial(&task->base, (struct named){ from->dir_fd, trial.text },
				      creation_of(&op->wanted, 0));
	}
	return err ? err : attrs_set(file, &attrs, &task->request->lost);
}

int nsop_pass_permissions(struct task *task, const struct nsop *op, const struct op_path *from)
{
	struct held_file file;
	int err = from->dir_fd < 0 ? from->dir_fd : file_hold((struct named){ from->dir_fd, from->name }, &file);

	if (err)
		return err == -ENOENT || err == -ENOTDIR ? -E_CHANGED : err;
	if (is_impostor(op, &op->source, &file.stamp))
		task->request->lost |= LOST_MODES;
	else
		err = pass_permissions(task, op, from, &file);
	close(file.fd);
	return MIN(err, 0);
}

int nsop_make_dir(struct task *task, const struct nsop *op, struct named name)
{
	struct attrs attrs = { .what = ATTRS_PERMISSIONS | ATTRS_STAYS_OPEN,
			       .source = op->wanted,
			       .xattrs = xattrs_in(task, op) };
	struct held_file dir;
	struct base own;
	int err = attrs_make_dir(name, &op->wanted, 0, &task->request->lost);

	if (err || !op->xattrs_len || (err = file_hold(name, &dir)))
		return err;
	own = base_own(&dir.stamp, true);
	attrs.base = &own;
	err = S_ISDIR(dir.stamp.mode) ? attrs_set(&dir, &attrs, &task->request->lost) : -ENOTDIR;
	close(dir.fd);
	return MIN(err, 0);
}
