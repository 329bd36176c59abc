/* Taking copies away again: for --delete, and for early copies whose files have left the mount. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "staging/worker/worker.h"

/* Only for a directory under one of this job's temporary names. Follows no link. */
static int remove_tree(int parent_fd, const char *name)
{
	const struct dirent *entry;
	int fd, err = 0;
	DIR *dir;

	if (!unlinkat(parent_fd, name, 0) || errno == ENOENT)
		return 0;
	fd = openat(parent_fd, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	dir = fd < 0 ? NULL : fdopendir(fd);
	if (!dir)
		return fd < 0 ? -errno : close_checked(fd, -errno);
	while (!err && (entry = readdir(dir)))
		if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
			err = remove_tree(fd, entry->d_name);
	closedir(dir);
	return err ? err : or_errno(unlinkat(parent_fd, name, AT_REMOVEDIR));
}

/* Another user may have given the name to a directory of ours that they could not empty themselves. */
static int discard_dir(struct task *task, struct item *item)
{
	const struct name name = request_name(task->request, item);
	const int err = file_stat(task, item);

	if (err || !S_ISDIR(item->stamp[TARGET].mode))
		return err;
	return item->stamp[TARGET].ino == item->old.ino ? remove_tree(task->dir_fd, name.text)
							: or_errno(unlinkat(task->dir_fd, name.text, AT_REMOVEDIR));
}

/* Returns 1 if something had been set aside. */
static int put_back(struct task *task, struct item *item)
{
	for (int is_foreign = 0; is_foreign < 2; is_foreign++) {
		if (!renameat(task->dir_fd, name_aside(task, item, is_foreign).text, task->dir_fd, item->name[TARGET]))
			return 1;
		if (errno != ENOENT)
			return -errno;
	}
	return 0;
}

/* Leaves the stamp of what has the name afterwards. -E_NEWER if someone has changed the target. */
static int retract(struct task *task, struct item *item)
{
	const struct stamp *found = &item->stamp[TARGET];
	int result;

	if (item->flags & ITEM_TEMP)
		return discard_dir(task, item);
	result = file_stat(task, item);
	if (result)
		return result;
	if (found->mode && (found->ino != item->old.ino || !stamp_unchanged(&item->old, found)))
		return -E_NEWER;
	if (item->flags & ITEM_SET_ASIDE)
		result = put_back(task, item);
	if (!result && found->mode)
		result = or_errno(unlinkat(task->dir_fd, item->name[TARGET], S_ISDIR(found->mode) ? AT_REMOVEDIR : 0));
	return result < 0 ? result : file_stat(task, item);
}

int names_retract(struct task *task)
{
	batch_for_each(item, task->batch)
		if (!item->err)
			item->err = retract(task, item);
	return dir_flush(task->dir_fd);
}
