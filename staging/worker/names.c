/* Giving finished files their names outside the mount. A name that existed is never missing, even for a moment. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/crash.h"
#include "staging/worker/worker.h"

static bool same_file(int dir_fd, const char *name, const struct stat *other)
{
	struct stat st;

	return !fstatat(dir_fd, name, &st, AT_SYMLINK_NOFOLLOW) && st.st_dev == other->st_dev &&
	       st.st_ino == other->st_ino;
}

static int link_from(struct task *task, struct item *item, int dir_fd, const char *name)
{
	const struct name temp = temp_name(job_tag(task->request->job_id), item->name[TARGET]);
	struct stat first;

	if (fstatat(dir_fd, name, &first, AT_SYMLINK_NOFOLLOW) || (uint64_t)first.st_size != item->stamp[SOURCE].size)
		return -E_CHANGED;
	if (same_file(task->dir_fd, item->name[TARGET], &first)) {
		item->stamp[TARGET] = stamp_of(&first);
		return 0;
	}
	unlinkat(task->dir_fd, temp.text, 0);
	if (linkat(dir_fd, name, task->dir_fd, temp.text, 0)) {
		bool cannot =
			errno == EPERM || errno == EXDEV || errno == EMLINK || errno == EOPNOTSUPP || errno == ENOSYS;

		return cannot ? -E_CANNOT_KEEP : -errno;
	}
	item->flags |= ITEM_TEMP;
	return 0;
}

int name_link(struct task *task, struct item *item)
{
	const char *path = task->buffer + item->data_at;
	char *parent;
	int dir_fd, err;

	if (!item->data_len || path[item->data_len - 1] || !path_valid(path))
		return -EPROTO;
	parent = path_parent(path);
	dir_fd = dir_open(parent, false);
	free(parent);
	if (dir_fd < 0)
		return -E_CHANGED;
	err = link_from(task, item, dir_fd, path_name(path));
	close(dir_fd);
	return err;
}

/* Gives the file that is about to be replaced a second name; or moves it, where there are no hard links. */
static int keep_aside(int dir_fd, const char *name, const char *aside)
{
	struct stat old;

	if (fstatat(dir_fd, name, &old, AT_SYMLINK_NOFOLLOW))
		return errno == ENOENT ? 0 : -errno;
	if (S_ISDIR(old.st_mode))
		return -EISDIR;
	if (unlinkat(dir_fd, aside, 0) && errno != ENOENT)
		return -errno;
	crash_point("stage-backup");
	return or_errno(linkat(dir_fd, name, dir_fd, aside, 0) ? renameat(dir_fd, name, dir_fd, aside) : 0);
}

static int land(struct task *task, struct item *item)
{
	struct name aside;
	int err = request_aside(task->request, item, &aside);

	if (err > 0)
		err = keep_aside(task->dir_fd, item->name[TARGET], aside.text);
	if (err)
		return err;
	crash_point("stage-rename");
	if (renameat(task->dir_fd, request_name(task->request, item).text, task->dir_fd, item->name[TARGET]))
		return -errno;
	item->flags &= ~ITEM_TEMP;
	err = file_stat(task, item);
	if (!err && S_ISREG(item->stamp[SOURCE].mode) && item->stamp[TARGET].size != item->stamp[SOURCE].size)
		err = -E_MISMATCH;
	return err;
}

int names_land(struct task *task)
{
	const bool later = flush_later(task);

	batch_for_each(item, task->batch)
		if (!item->err && (item->flags & ITEM_TEMP))
			item->err = land(task, item);
	return later ? 0 : flush_dir(task->dir_fd);
}

int name_discard(struct task *task, struct item *item)
{
	const struct name name = request_name(task->request, item);
	uint64_t hash;
	uint32_t tag;

	if (!temp_name_parse(name.text, &tag, &hash))
		return -EPROTO;
	return unlinkat(task->dir_fd, name.text, 0) && errno != ENOENT ? -errno : 0;
}
