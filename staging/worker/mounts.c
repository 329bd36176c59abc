/* What is mounted where. */
#include <string.h>

#include "fs/base/mountinfo.h"
#include "staging/worker/worker.h"

static int put_path(const struct mountinfo *mount, void *arg)
{
	struct task *task = arg;
	size_t len = strlen(mount->path) + 1;

	if (strcmp(mount->type, STAGEFS_MOUNT_TYPE) == 0)
		return 0;
	if (task->request->data_out + len > BLOCK_BYTES)
		return -E2BIG;
	memcpy(task->buffer + task->request->data_out, mount->path, len);
	task->request->data_out += len;
	return 0;
}

int mounts_list(struct task *task)
{
	return mountinfo_each(put_path, task);
}

static int is_stagefs_at(const struct mountinfo *mount, void *dev)
{
	return strcmp(mount->type, STAGEFS_MOUNT_TYPE) == 0 && mount->dev == *(dev_t *)dev;
}

bool mount_is_stagefs(dev_t dev)
{
	return mountinfo_each(is_stagefs_at, &dev) > 0;
}
