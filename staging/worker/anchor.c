/* Keeps a backing directory apart from what lies beneath its mount: see struct anchor. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "staging/worker/worker.h"

/* Of the directory that is the first `len` bytes of `path`. It asks no server. */
static int identify(const char *path, size_t len, struct statx *info)
{
	char *dir = xasprintf("%.*s", (int)MAX(len, 1), path);
	const int fd = dir_open(dir, DIR_CACHED);
	int err;

	free(dir);
	if (fd < 0)
		return fd;
	err = or_errno(statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO, info));
	close(fd);
	return err;
}

static size_t parent_len(const char *path, size_t len)
{
	return (size_t)((const char *)memrchr(path, '/', len) - path);
}

/* Returns 1, 0 or -errno. */
static int is_mount_point(const char *path, size_t len)
{
	struct statx here = { 0 }, above = { 0 };
	int err = identify(path, len, &here);

	if (!err)
		err = identify(path, parent_len(path, len), &above);
	return err ? err : here.stx_dev_major != above.stx_dev_major || here.stx_dev_minor != above.stx_dev_minor;
}

int anchor_find_mount(struct task *task)
{
	const char *path = task->batch->dir[TARGET].path;
	size_t len = strlen(path);
	struct statx top = { 0 };
	int found = identify(path, len, &top);

	while (!found && len && !(found = is_mount_point(path, len)))
		len = parent_len(path, len);
	task->request->anchor = (struct anchor){ top.stx_ino, (uint32_t)strlen(path), (uint32_t)len };
	return MIN(found, 0);
}

/* The same directory may come with another mount point, as in a container, and with another number after a new mount.
 */
static int check_anchor(const struct anchor *anchor, const char *path)
{
	struct statx top = { 0 };
	int result;

	if (anchor->mount_len > anchor->top_len || anchor->top_len > strlen(path))
		return -EPROTO;
	result = is_mount_point(path, anchor->mount_len);
	if (result)
		return MIN(result, 0);
	result = identify(path, anchor->top_len, &top);
	return result || top.stx_ino == anchor->top_ino ? result : -ENOENT;
}

int dir_open_anchored(const struct task *task, const char *path, unsigned int flags)
{
	const struct request *request = task->request;
	const int fd = dir_open(path, flags);
	int err;

	if (fd < 0 || !request->anchor.mount_len)
		return fd;
	err = check_anchor(&request->anchor, task->batch->dir[request->end].path);
	if (err)
		close(fd);
	return err ? err : fd;
}
