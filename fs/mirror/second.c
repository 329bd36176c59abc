#include "fs/mirror/second.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/fsck/scan.h"
#include "fs/fsck/sums.h"
#include "fs/loop/loop.h"
#include "fs/mirror/editions.h"
#include "fs/proto/records.h"
#include "fs/proto/superblock.h"

static struct {
	int dir_fds[JOB_MAX_DISKS];
	bool is_open;
} second;

int (*second_flush_data)(void);

int second_dir_fd(uint32_t disk)
{
	return second.dir_fds[disk];
}

static int write_identity(uint32_t disk, bool stopped)
{
	const int fd = openat(second.dir_fds[disk], SUPERBLOCK_FILE, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
	struct superblock superblock;
	int err;

	if (fd < 0)
		return -errno;
	superblock_describe(disk, stopped, &superblock);
	superblock.node = ward_of(job.self, job.nr_nodes);
	superblock.is_second = true;
	superblock.epoch = 0;
	err = superblock_write(fd, &superblock);
	close(fd);
	return err;
}

/* Whether the folder is as its last daemon left it. */
static bool is_intact(uint32_t disk, const char *path)
{
	const int fd = store_open_file(second.dir_fds[disk], SUPERBLOCK_FILE, 0);
	struct superblock superblock;
	struct reason why;
	const bool is_read = fd >= 0 && !superblock_read(fd, path, &superblock, &why);

	if (fd >= 0)
		close(fd);
	return is_read && !superblock_is_unclean(&superblock);
}

/* An object's state may have reached the disk without its bytes, and catching up would go by that. */
static int distrust(int dir_fd)
{
	int err = editions_set_copy(0);

	for (unsigned int folder = 0; folder < OBJECT_FOLDERS && !err; folder++) {
		uint64_t *inos;
		size_t count;

		err = objects_list(dir_fd, SUMS_FOLDER, folder, &inos, &count);
		for (size_t i = 0; i < count && !err; i++)
			err = second_object_forget(dir_fd, inos[i]);
		free(inos);
	}
	return err;
}

static int open_folder(uint32_t disk, const char *path)
{
	int err;

	if (mkdir(path, 0700) && errno != EEXIST)
		return -errno;
	second.dir_fds[disk] = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	if (second.dir_fds[disk] < 0)
		return -errno;
	err = is_intact(disk, path) ? 0 : distrust(second.dir_fds[disk]);
	return err ? err : write_identity(disk, false);
}

int second_open(struct reason *why)
{
	int err = editions_open();

	if (err)
		return reason_set(why, err, "cannot write to the store %s: %s", job.store_path, strerror(-err));
	for (uint32_t disk = 0; disk < job.nr_disks && !err; disk++) {
		char *path = xasprintf("%s/" SECOND_FOLDER, job.disk_paths[disk]);

		err = open_folder(disk, path);
		if (err)
			reason_set(why, err, "cannot set up the second copy in %s: %s", path, strerror(-err));
		free(path);
	}
	second.is_open = !err;
	return err;
}

int second_check(void)
{
	return second.is_open ? 0 : -ESHUTDOWN;
}

void second_refuse(void)
{
	second.is_open = false;
}

int second_mark_stopped(void)
{
	int err = 0;

	blocking_begin(BLOCKING_LONG);
	for (uint32_t disk = 0; disk < job.nr_disks && !err; disk++)
		err = fsync(second.dir_fds[disk]) ? -errno : write_identity(disk, true);
	blocking_end();
	return err;
}
