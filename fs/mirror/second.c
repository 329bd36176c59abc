#include "fs/mirror/second.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/proto/superblock.h"

static struct {
	int dir_fds[JOB_MAX_DISKS];
} second;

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

static int open_folder(uint32_t disk, const char *path)
{
	if (mkdir(path, 0700) && errno != EEXIST)
		return -errno;
	second.dir_fds[disk] = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	return second.dir_fds[disk] < 0 ? -errno : write_identity(disk, false);
}

int second_open(struct reason *why)
{
	int err = 0;

	for (uint32_t disk = 0; disk < job.nr_disks && !err; disk++) {
		char *path = xasprintf("%s/" SECOND_FOLDER, job.disk_paths[disk]);

		err = open_folder(disk, path);
		if (err)
			reason_set(why, err, "cannot set up the second copy in %s: %s", path, strerror(-err));
		free(path);
	}
	return err;
}
