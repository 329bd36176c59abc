#include "fs/data/disk.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "fs/base/loop.h"
#include "fs/data/copies.h"
#include "fs/job/job.h"

/* Data leaves this much of the disk to the database, so that a full node can still record a spill or a removal. */
#define SPARED_BYTES (4 * MIB)
/* The disk's free space is looked up again after this much has been written. */
#define RECHECK_BYTES (16 * MIB)

/* Files lie in 256 folders, each of which takes 4096 inodes of a home in a row. */
struct file_name {
	char text[32];
};

struct disk {
	int fd;
	dev_t device;
	bool hides_mapped_writes;
	uint64_t reserved_bytes;  /* for writes under way */
	uint64_t unchecked_bytes; /* may be written before the disk is asked again */
};

static struct disk disks[JOB_MAX_DISKS];

/* Of all disks together. */
static struct {
	uint64_t block_bytes;
	uint64_t used_bytes, reserved_bytes, nr_files;
	uint32_t turn;
} all;

static struct file_name name_of(uint64_t ino)
{
	struct file_name name;

	snprintf(name.text, sizeof(name.text), "%02x/%" PRIx64, (unsigned int)(((ino >> 12) + ino_home(ino)) & 0xff),
		 ino);
	return name;
}

bool disk_path(uint32_t disk, uint64_t ino, char *path, size_t size)
{
	return (size_t)snprintf(path, size, "%s/data/%s", job.disk_paths[disk], name_of(ino).text) < size;
}

static int create_file(int dir_fd, struct file_name name)
{
	const int flags = O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC;
	int fd = openat(dir_fd, name.text, flags, 0600);
	struct file_name folder = name;

	if (fd >= 0 || errno != ENOENT)
		return fd;
	*strchr(folder.text, '/') = '\0';
	if (mkdirat(dir_fd, folder.text, 0700) && errno != EEXIST)
		return -1;
	return openat(dir_fd, name.text, flags, 0600);
}

int disk_open_file(uint32_t disk, uint64_t ino, bool create)
{
	struct file_name name = name_of(ino);
	bool created;
	int fd;

	loop_leave(LEAVE_BRIEF);
	fd = create ? create_file(disks[disk].fd, name) : -1;
	created = fd >= 0;
	/* On a full or read-only disk, a file that exists still opens. */
	if (!created) {
		int create_err = create && errno != EEXIST ? errno : ENOENT;

		fd = openat(disks[disk].fd, name.text, O_RDWR | O_CLOEXEC);
		if (fd < 0 && errno == EROFS && !create)
			fd = openat(disks[disk].fd, name.text, O_RDONLY | O_CLOEXEC);
		if (fd < 0 && errno == ENOENT)
			errno = create_err;
	}
	loop_enter();
	all.nr_files += created;
	return fd < 0 ? -errno : fd;
}

int disk_create_file(uint32_t disk, uint64_t ino)
{
	return create_file(disks[disk].fd, name_of(ino));
}

void disk_count_new_file(uint64_t used_bytes)
{
	all.nr_files++;
	disk_count(0, used_bytes);
}

void disk_count(uint64_t before_bytes, uint64_t now_bytes)
{
	/* A disk may add index blocks to a file after we have counted it, so more can come back than went out. */
	all.used_bytes -= MIN(all.used_bytes, before_bytes);
	all.used_bytes += now_bytes;
	if (!all.nr_files)
		all.used_bytes = 0;
}

int disk_remove_files(uint32_t disk, const uint64_t *inos, const uint64_t *used_bytes, size_t count)
{
	uint64_t freed_bytes = 0, removed = 0;
	int err = 0;

	loop_leave(LEAVE_LONG);
	for (size_t i = 0; i < count; i++) {
		struct file_name name = name_of(inos[i]);
		uint64_t bytes = used_bytes[i];
		struct stat file;

		if (bytes == UNCOUNTED)
			bytes = fstatat(disks[disk].fd, name.text, &file, 0) ? 0 : (uint64_t)file.st_blocks * S_BLKSIZE;
		if (!unlinkat(disks[disk].fd, name.text, 0)) {
			freed_bytes += bytes;
			removed++;
		} else if (errno != ENOENT && !err) {
			err = -errno;
		}
	}
	loop_enter();
	all.nr_files -= MIN(all.nr_files, removed);
	disk_count(freed_bytes, 0);
	return err;
}

static uint64_t room_in_capacity(void)
{
	uint64_t used_bytes = all.used_bytes + copies_bytes();

	return job.capacity_bytes ? job.capacity_bytes - MIN(job.capacity_bytes, used_bytes) : UINT64_MAX;
}

static uint64_t room_on_disk(uint32_t disk, struct statvfs *fs)
{
	uint64_t bytes;

	if (fstatvfs(disks[disk].fd, fs))
		*fs = (struct statvfs){ 0 };
	bytes = (uint64_t)fs->f_bavail * fs->f_frsize;
	return bytes - MIN(bytes, SPARED_BYTES);
}

uint64_t disk_room(uint32_t disk)
{
	struct statvfs fs;
	uint64_t room = room_on_disk(disk, &fs);

	return fs.f_files && !fs.f_favail ? 0 : MIN(room, room_in_capacity());
}

static bool has_room(uint32_t disk, uint64_t bytes)
{
	struct disk *at = &disks[disk];
	struct statvfs fs;
	uint64_t room;

	if (bytes && bytes + all.reserved_bytes > room_in_capacity())
		return false;
	if (bytes <= at->unchecked_bytes)
		return true;
	room = room_on_disk(disk, &fs);
	if (bytes + at->reserved_bytes > room)
		return false;
	at->unchecked_bytes = MIN(room - at->reserved_bytes, bytes + RECHECK_BYTES);
	return true;
}

bool disk_fits(uint32_t disk, uint64_t bytes)
{
	return disk_room(disk) && has_room(disk, bytes);
}

bool disk_reserve(uint32_t disk, uint64_t bytes)
{
	while (!has_room(disk, bytes))
		if (!copies_shed(bytes))
			return false;
	disks[disk].unchecked_bytes -= bytes;
	disks[disk].reserved_bytes += bytes;
	all.reserved_bytes += bytes;
	return true;
}

void disk_unreserve(uint32_t disk, uint64_t bytes)
{
	disks[disk].reserved_bytes -= bytes;
	all.reserved_bytes -= bytes;
}

uint32_t disk_next(uint64_t bytes)
{
	do {
		for (uint32_t tries = 0; tries < job.nr_disks; tries++) {
			all.turn = (all.turn + 1) % job.nr_disks;
			if (has_room(all.turn, bytes))
				return all.turn;
		}
	} while (copies_shed(bytes));
	return NO_SITE;
}

bool disk_hides_mapped_writes(uint32_t disk)
{
	return disks[disk].hides_mapped_writes;
}

uint64_t disk_block_bytes(void)
{
	return all.block_bytes;
}

static bool repeats_a_device(uint32_t disk)
{
	for (uint32_t earlier = 0; earlier < disk; earlier++)
		if (disks[earlier].device == disks[disk].device)
			return true;
	return false;
}

struct space disk_space(void)
{
	/* The capacity is for data. Index blocks that a disk adds later could carry the count past it. */
	struct space space = { .used_bytes = job.capacity_bytes ? job.capacity_bytes - room_in_capacity()
								: all.used_bytes + copies_bytes() };

	for (uint32_t disk = 0; disk < job.nr_disks; disk++) {
		struct statvfs fs;
		uint64_t room = room_on_disk(disk, &fs);

		if (repeats_a_device(disk))
			continue;
		space.free_bytes += room;
		/* A file system that makes inodes as it needs them reports none at all. */
		space.free_inodes += fs.f_files ? fs.f_favail : room / all.block_bytes;
	}
	space.free_bytes = MIN(space.free_bytes, room_in_capacity());
	return space;
}

static int sync_disk(void *arg, size_t disk)
{
	int err;

	(void)arg;
	loop_leave(LEAVE_LONG);
	err = syncfs(disks[disk].fd) ? -errno : 0;
	loop_enter();
	return err;
}

int disk_sync(void)
{
	return fiber_each(job.nr_disks, job.nr_disks, sync_disk, NULL);
}

static int count_folder(uint32_t disk, unsigned int number)
{
	const struct dirent *entry;
	char name[8];
	DIR *folder;
	int fd;

	snprintf(name, sizeof(name), "%02x", number);
	fd = openat(disks[disk].fd, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	folder = fd < 0 ? NULL : fdopendir(fd);
	if (!folder)
		return errno == ENOENT ? 0 : -errno;
	while ((entry = readdir(folder))) {
		struct stat file;

		if (!fstatat(fd, entry->d_name, &file, AT_SYMLINK_NOFOLLOW) && S_ISREG(file.st_mode)) {
			all.nr_files++;
			all.used_bytes += (uint64_t)file.st_blocks * S_BLKSIZE;
		}
	}
	closedir(folder);
	return 0;
}

int disk_open(uint32_t disk, int store_fd)
{
	bool is_new = !mkdirat(store_fd, "data", 0700);
	struct statvfs fs;
	struct statfs kind;
	struct stat folder;
	int err = 0;

	if (!is_new && errno != EEXIST)
		return -errno;
	disks[disk].fd = openat(store_fd, "data", O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	if (disks[disk].fd < 0 || fstatvfs(disks[disk].fd, &fs) || fstat(disks[disk].fd, &folder))
		return -errno;
	disks[disk].device = folder.st_dev;
	disks[disk].hides_mapped_writes =
		fstatfs(disks[disk].fd, &kind) || kind.f_type == TMPFS_MAGIC || kind.f_type == RAMFS_MAGIC;
	all.block_bytes = MAX(MAX(fs.f_frsize, S_BLKSIZE), all.block_bytes);
	for (unsigned int number = 0; number <= 0xff && !is_new && !err; number++)
		err = count_folder(disk, number);
	return err;
}
