#include "fs/node/strays.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fs/client/kernel.h"
#include "fs/client/open_file.h"
#include "fs/cluster/job.h"
#include "fs/meta/inode.h"
#include "fs/proto/grant.h"
#include "fs/storage/disk.h"
#include "fs/storage/lend.h"
#include "fs/storage/object.h"
#include "fs/storage/object_table.h"
#include "fs/storage/tamper.h"

#define FIRST_CHECK_NS (50 * NS_PER_MS)
#define LAST_CHECK_NS (2 * NS_PER_S)

struct stray {
	struct list link; /* among the readers */
	uint64_t ino;
	struct object *object; /* held */
	struct handle *handle;
};

static struct list readers;

/* The kernel grants a write lease only to the one open file that an inode has. */
static bool is_open_elsewhere(int fd)
{
	if (fcntl(fd, F_SETLEASE, F_WRLCK))
		return errno == EAGAIN;
	fcntl(fd, F_SETLEASE, F_UNLCK);
	return false;
}

static void hold(void *arg)
{
	struct stray *stray = arg;
	int64_t pause_ns = FIRST_CHECK_NS;

	/* Its home may be lost, or may refuse the pin. What is here stays all the same. */
	if (!stray->handle && vfs_open_pinned(FROM_KERNEL, stray->ino, O_RDONLY, PIN_READ, &stray->handle))
		stray->handle = NULL;
	for (; is_open_elsewhere(stray->object->fd); pause_ns = MIN(2 * pause_ns, LAST_CHECK_NS))
		fiber_sleep(pause_ns);
	/* What it has written is no tampering. */
	object_check(stray->object);
	if (stray->object->is_locked_by_stray)
		object_was_locked(stray->object->fd, false);
	stray->object->is_stray = stray->object->is_locked_by_stray = false;
	object_unhold(stray->object);
	if (stray->handle)
		vfs_close(stray->handle);
	free(stray);
}

static bool may_be_written(uint64_t ino)
{
	struct inode inode;

	return home_is_here(ino) && !inode_get(ino, &inode) && inode.flags & INODE_UNSEEN &&
	       inode.flags & INODE_AT_HOME;
}

static void examine(uint32_t disk, uint64_t ino)
{
	int fd = disk_open_for_reading(disk, ino);
	bool is_stray = fd >= 0 && is_open_elsewhere(fd);
	const bool was_locked = fd >= 0 && object_was_locked(fd, is_stray);
	struct stray *stray;
	struct object *object;

	if (fd >= 0)
		close(fd);
	if (!is_stray || object_hold(ino, disk, &object))
		return;
	object->is_stray = true;
	object->is_locked_by_stray = was_locked;
	stray = xcalloc(1, sizeof(*stray));
	stray->ino = ino;
	stray->object = object;
	if (may_be_written(ino) && !vfs_open_pinned(FROM_KERNEL, ino, O_RDWR, PIN_WRITE, &stray->handle))
		fiber_spawn(hold, stray);
	else
		list_append(&readers, &stray->link);
}

/* A process that finds its epoch changed asks its own mount, which is dead, and so gets an error. */
static void end_grants(void)
{
	char *path = xasprintf("%s/epochs", job.store_path);
	int fd = open(path, O_RDWR | O_NOFOLLOW | O_CLOEXEC);
	uint32_t *epochs = xcalloc(GRANT_NR_EPOCHS, sizeof(*epochs));
	ssize_t len = fd < 0 ? 0 : read(fd, epochs, GRANT_NR_EPOCHS * sizeof(*epochs));

	for (size_t i = 0; i < GRANT_NR_EPOCHS; i++)
		epochs[i]++;
	if (len > 0 && pwrite(fd, epochs, (size_t)len, 0) < 0)
		disk_failed(0, disk_error());
	if (fd >= 0)
		close(fd);
	free(epochs);
	free(path);
}

static bool may_use_passthrough(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = { 0 };

	return !syscall(SYS_capget, &header, sets) && sets[0].effective & CAP_TO_MASK(CAP_SYS_ADMIN);
}

static void adopt_all(void)
{
	end_grants();
	/* Sent if someone opens a file in the instant for which we hold a lease on it. */
	signal(SIGIO, SIG_IGN);
	for (uint32_t disk = 0; disk < job.nr_disks && may_use_passthrough(); disk++)
		disk_each_file(disk, examine);
}

void strays_adopt(void)
{
	if (job.incarnation > 1)
		adopt_all();
	tamper_start();
}

void strays_adopt_readers(void)
{
	list_for_each(stray, &readers, struct stray, link) {
		list_remove(&stray->link);
		fiber_spawn(hold, stray);
	}
}
