/* A changed file is a new one in a backing directory. Without its ACL, its group would get the rights of the mask. */
#include <linux/limits.h>
#include <stdlib.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "staging/worker/deeds.h"

#define ACL_NAME "system.posix_acl_access"

/* Returns -ENOENT too if it is no regular file. */
static int hold(int dir_fd, const char *name, struct held_file *file)
{
	const int err = file_hold(dir_fd, name, file);

	if (err || S_ISREG(file->stamp.mode))
		return err;
	close(file->fd);
	return -ENOENT;
}

/* Where we act for other users, one of them may have put another file in its place. */
static bool is_impostor(const struct deed *deed, const struct stamp *known, const struct stamp *now)
{
	return deed->to_dir.mode &&
	       (now->uid != deed->wanted.uid || now->size != known->size || now->mtime_ns != known->mtime_ns);
}

/* Returns its length, which is 0 if the file has none. */
static ssize_t read_acl(const struct task *task, const struct deed *deed, char *acl)
{
	const char *path = task->buffer + deed->elder_at;
	char *dir = path_parent(path);
	const int dir_fd = dir_open(dir, 0);
	struct held_file elder = { 0 };
	ssize_t len = dir_fd < 0 ? dir_fd : hold(dir_fd, path_name(path), &elder);

	free(dir);
	if (dir_fd >= 0)
		close(dir_fd);
	if (len)
		return len;
	if (is_impostor(deed, &deed->elder, &elder.stamp))
		len = -ENOENT;
	else if ((len = getxattr(elder.path, ACL_NAME, acl, XATTR_SIZE_MAX)) < 0)
		len = errno == ENODATA ? 0 : -errno;
	close(elder.fd);
	return len;
}

static int write_acl(struct task *task, const struct deed *deed, const struct spot *from, const char *acl, size_t len)
{
	struct held_file draft = { 0 };
	int err = hold(from->dir_fd, from->name, &draft);

	if (err)
		return err;
	if (is_impostor(deed, &deed->source, &draft.stamp))
		task->request->lost |= len ? LOST_MODES : 0;
	else if (!len && getxattr(draft.path, ACL_NAME, NULL, 0) > 0) /* the directory's default one */
		err = tolerate_loss(task, removexattr(draft.path, ACL_NAME), LOST_MODES);
	else if (len && !(err = tolerate_loss(task, setxattr(draft.path, ACL_NAME, acl, len, 0), LOST_MODES)))
		err = tolerate_loss(task, chmod(draft.path, draft.stamp.mode & ALLPERMS), LOST_MODES);
	close(draft.fd);
	return err;
}

int deed_pass_acl(struct task *task, const struct deed *deed, const struct spot *from)
{
	char *acl = xmalloc(XATTR_SIZE_MAX);
	const ssize_t len = read_acl(task, deed, acl);
	int err = len < 0 ? (int)len : write_acl(task, deed, from, acl, (size_t)len);

	free(acl);
	return len < 0 && (err == -ENOENT || err == -ENOTDIR || err == -EACCES || err == -EOPNOTSUPP || err == -ENOSYS)
		       ? 0
		       : err;
}
