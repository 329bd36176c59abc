#include "fs/data/disk.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "fs/base/loop.h"
#include "fs/job/job.h"

/* Data leaves this much of the disk to the database, so that a full node can still record a spill or a removal. */
#define SPARED_BYTES (4 * MIB)
/* The disk's free space is looked up again after this much has been written. */
#define RECHECK_BYTES (16 * MIB)

/* Files lie in 256 folders, each of which takes 4096 inodes of a home in a row. */
struct file_name {
	char text[32];
};

static struct {
	int fd;
	uint64_t block_bytes;
	uint64_t used_bytes, nr_files;
	uint64_t reserved_bytes;  /* for writes under way */
	uint64_t unchecked_bytes; /* may be written before the disk is asked again */
} disk = { .fd = -1 };

static struct file_name name_of(uint64_t ino)
{
	struct file_name name;

	snprintf(name.text, sizeof(name.text), "%02x/%" PRIx64, (unsigned int)(((ino >> 12) + ino_home(ino)) & 0xff),
		 ino);
	return name;
}

static int create_file(struct file_name name)
{
	const int flags = O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC;
	int fd = openat(disk.fd, name.text, flags, 0600);
	struct file_name folder = name;

	if (fd >= 0 || errno != ENOENT)
		return fd;
	*strchr(folder.text, '/') = '\0';
	if (mkdirat(disk.fd, folder.text, 0700) && errno != EEXIST)
		return -1;
	return openat(disk.fd, name.text, flags, 0600);
}

int disk_open_file(uint64_t ino, bool create)
{
	struct file_name name = name_of(ino);
	bool created;
	int fd;

	loop_leave(LEAVE_BRIEF);
	fd = create ? create_file(name) : -1;
	created = fd >= 0;
	/* On a full or read-only disk, a file that exists still opens. */
	if (!created) {
		int create_err = create && errno != EEXIST ? errno : ENOENT;

		fd = openat(disk.fd, name.text, O_RDWR | O_CLOEXEC);
		if (fd < 0 && errno == EROFS && !create)
			fd = openat(disk.fd, name.text, O_RDONLY | O_CLOEXEC);
		if (fd < 0 && errno == ENOENT)
			errno = create_err;
	}
	loop_enter();
	disk.nr_files += created;
	return fd < 0 ? -errno : fd;
}

void disk_count(uint64_t before_bytes, uint64_t now_bytes)
{
	/* A disk may add index blocks to a file after we have counted it, so more can come back than went out. */
	disk.used_bytes -= MIN(disk.used_bytes, before_bytes);
	disk.used_bytes += now_bytes;
	if (!disk.nr_files)
		disk.used_bytes = 0;
}

int disk_remove_files(const uint64_t *inos, const uint64_t *used_bytes, size_t count)
{
	uint64_t freed_bytes = 0, removed = 0;
	int err = 0;

	loop_leave(LEAVE_LONG);
	for (size_t i = 0; i < count; i++) {
		struct file_name name = name_of(inos[i]);
		uint64_t bytes = used_bytes[i];
		struct stat file;

		if (bytes == UNCOUNTED)
			bytes = fstatat(disk.fd, name.text, &file, 0) ? 0 : (uint64_t)file.st_blocks * S_BLKSIZE;
		if (!unlinkat(disk.fd, name.text, 0)) {
			freed_bytes += bytes;
			removed++;
		} else if (errno != ENOENT && !err) {
			err = -errno;
		}
	}
	loop_enter();
	disk.nr_files -= MIN(disk.nr_files, removed);
	disk_count(freed_bytes, 0);
	return err;
}

static uint64_t room_in_capacity(void)
{
	return job.capacity_bytes ? job.capacity_bytes - MIN(job.capacity_bytes, disk.used_bytes) : UINT64_MAX;
}

static uint64_t room_on_disk(struct statvfs *fs)
{
	uint64_t bytes;

	if (fstatvfs(disk.fd, fs))
		*fs = (struct statvfs){ 0 };
	bytes = (uint64_t)fs->f_bavail * fs->f_frsize;
	return bytes - MIN(bytes, SPARED_BYTES);
}

bool disk_reserve(uint64_t bytes)
{
	struct statvfs fs;

	if (bytes && bytes + disk.reserved_bytes > room_in_capacity())
		return false;
	if (bytes > disk.unchecked_bytes) {
		uint64_t room = room_on_disk(&fs);

		if (bytes + disk.reserved_bytes > room)
			return false;
		disk.unchecked_bytes = MIN(room - disk.reserved_bytes, bytes + RECHECK_BYTES);
	}
	disk.unchecked_bytes -= bytes;
	disk.reserved_bytes += bytes;
	return true;
}

void disk_unreserve(uint64_t bytes)
{
	disk.reserved_bytes -= bytes;
}

uint64_t disk_block_bytes(void)
{
	return disk.block_bytes;
}

struct space disk_space(void)
{
	struct statvfs fs;
	uint64_t room = room_on_disk(&fs);

	return (struct space){
		/* The capacity is for data. Index blocks that the disk adds later could carry the count past it. */
		.used_bytes = job.capacity_bytes ? job.capacity_bytes - room_in_capacity() : disk.used_bytes,
		.free_bytes = MIN(room, room_in_capacity()),
		/* A file system that makes inodes as it needs them reports none at all. */
		.free_inodes = fs.f_files ? fs.f_favail : room / disk.block_bytes,
	};
}

int disk_sync(void)
{
	int err;

	loop_leave(LEAVE_LONG);
	err = syncfs(disk.fd) ? -errno : 0;
	loop_enter();
	return err;
}

static int count_folder(unsigned int number)
{
	const struct dirent *entry;
	char name[8];
	DIR *folder;
	int fd;

	snprintf(name, sizeof(name), "%02x", number);
	fd = openat(disk.fd, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	folder = fd < 0 ? NULL : fdopendir(fd);
	if (!folder)
		return errno == ENOENT ? 0 : -errno;
	while ((entry = readdir(folder))) {
		struct stat file;

		if (!fstatat(fd, entry->d_name, &file, AT_SYMLINK_NOFOLLOW) && S_ISREG(file.st_mode)) {
			disk.nr_files++;
			disk.used_bytes += (uint64_t)file.st_blocks * S_BLKSIZE;
		}
	}
	closedir(folder);
	return 0;
}

int disk_open(int store_fd)
{
	bool is_new = !mkdirat(store_fd, "data", 0700);
	struct statvfs fs;
	int err = 0;

	if (!is_new && errno != EEXIST)
		return -errno;
	disk.fd = openat(store_fd, "data", O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	if (disk.fd < 0 || fstatvfs(disk.fd, &fs))
		return -errno;
	disk.block_bytes = MAX(fs.f_frsize, S_BLKSIZE);
	for (unsigned int number = 0; number <= 0xff && !is_new && !err; number++)
		err = count_folder(number);
	return err;
}
