#include "fs/storage/disk.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>

#include "fs/base/cgroup.h"
#include "fs/base/log.h"
#include "fs/cluster/job.h"
#include "fs/db/dbfile.h"
#include "fs/proto/records.h"
#include "fs/storage/object_index.h"

/* Data leaves this much of the disk to the database, so that a full node can still record a spill or a removal. */
#define SPARED_BYTES (4 * MIB)
/* The disk's free space is looked up again after this much has been written. */
#define RECHECK_BYTES (16 * MIB)
/* With two copies, writes that are not counted yet matter only below this much room. */
#define AMPLE_BYTES (4096 * MIB)
#define RETEST_NS (200 * NS_PER_MS)
#define TELL_AGAIN_NS (10 * NS_PER_S)
/* A copy of this size takes long enough to be worth waking another thread. */
#define LONG_BYTES (128 * KIB)
#define TEST_FILE "test"
#define END_MARK_OFFSET ((off_t)1 << 62)
/* A store in memory leaves the rest of the job one part in so many of its limit, beyond what that has taken. */
#define SPARED_MEMORY_SHARE 8
#define MOST_SPARED_MEMORY_BYTES (1024 * MIB)
#define MEMORY_LOOK_NS (5 * NS_PER_MS)

struct file_name {
	char text[32];
};

struct disk {
	int fd;
	dev_t device;
	bool is_memory, has_steady_attrs, speculates;
	int fault;
	uint64_t used_bytes, replica_bytes, second_bytes;
	bool is_short;
	uint64_t reserved_bytes;  /* for writes under way */
	uint64_t unchecked_bytes; /* may be written before the disk is asked again */
};

static struct disk disks[JOB_MAX_DISKS];

/* Of all disks together. */
static struct {
	uint64_t block_bytes, stand_in_bytes;
	uint64_t used_bytes, replica_bytes, reserved_bytes, nr_files;
	uint64_t total_bytes;
	uint32_t turn;
	bool knows_shares;
	struct shares at_partner;
} all;

static struct file_name name_of(uint64_t ino)
{
	struct file_name name;

	snprintf(name.text, sizeof(name.text), "%02x/%" PRIx64, object_folder(ino), ino);
	return name;
}

bool disk_path(uint32_t disk, uint64_t ino, char *path, size_t size)
{
	return (size_t)snprintf(path, size, "%s/data/%s", job.disk_paths[disk], name_of(ino).text) < size;
}

int disk_error(void)
{
	return errno == EDQUOT ? -ENOSPC : -errno;
}

static bool is_failure(int err)
{
	return err == -EIO || err == -EROFS || err == -EUCLEAN || err == -EBADMSG;
}

static int test_disk(int dir_fd)
{
	int fd = openat(dir_fd, TEST_FILE, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);
	int err = fd < 0 || write(fd, "", 1) < 0 || fdatasync(fd) ? disk_error() : 0;

	if (fd >= 0) {
		close(fd);
		unlinkat(dir_fd, TEST_FILE, 0);
	}
	return err;
}

static void await_recovery(void *arg)
{
	struct disk *disk = arg;
	const char *path = job.disk_paths[disk - disks];
	int err = disk->fault;

	log_error("the disk of %s fails: %s", path, strerror(-err));
	while (is_failure(err)) {
		disk->fault = err;
		if (disk == disks)
			db_check_disk();
		fiber_sleep(RETEST_NS);
		blocking_begin(BLOCKING_LONG);
		err = test_disk(disk->fd);
		blocking_end();
	}
	disk->fault = 0;
	log_info("the disk of %s takes writes again", path);
}

int disk_failed(uint32_t disk, int err)
{
	/* Someone else has taken the room that we last saw. */
	if (err == -ENOSPC)
		disks[disk].unchecked_bytes = 0;
	if (is_failure(err) && !disks[disk].fault) {
		disks[disk].fault = err;
		fiber_spawn(await_recovery, &disks[disk]);
	}
	return err;
}

int disk_fault(uint32_t disk)
{
	return disks[disk].fault;
}

static int create_file(int dir_fd, struct file_name name)
{
	const int flags = O_RDWR | O_CREAT | O_EXCL | O_NOATIME | O_CLOEXEC;
	int fd = openat(dir_fd, name.text, flags, 0600);
	struct file_name folder = name;

	if (fd >= 0 || errno != ENOENT)
		return fd;
	*strchr(folder.text, '/') = '\0';
	if (mkdirat(dir_fd, folder.text, 0700) && errno != EEXIST)
		return -1;
	return openat(dir_fd, name.text, flags, 0600);
}

static int tell_of_deletion(uint32_t disk, uint64_t ino)
{
	static int64_t told_ns;

	if (!told_ns || monotonic_ns() > told_ns + TELL_AGAIN_NS) {
		log_error("%s/data/%s has been deleted by someone else, and that data is lost", job.disk_paths[disk],
			  name_of(ino).text);
		told_ns = monotonic_ns();
	}
	return -EIO;
}

int disk_open_file(uint32_t disk, uint64_t ino, bool create)
{
	struct file_name name = name_of(ino);
	const bool was_there = object_index_find(disk, ino);
	bool created;
	int fd;

	create &= !was_there;
	blocking_begin(BLOCKING_BRIEF);
	fd = create ? create_file(disks[disk].fd, name) : -1;
	created = fd >= 0;
	/* On a full disk, a file that exists still opens. */
	if (!created) {
		int create_err = create && errno != EEXIST ? errno : ENOENT;

		fd = openat(disks[disk].fd, name.text, O_RDWR | O_NOATIME | O_CLOEXEC);
		/* Only a file's owner may leave its time of access alone. */
		if (fd < 0 && errno == EPERM)
			fd = openat(disks[disk].fd, name.text, O_RDWR | O_CLOEXEC);
		if (fd < 0 && errno == ENOENT)
			errno = create_err;
	}
	blocking_end();
	if (created)
		disk_count_new_file(disk, ino, 0);
	if (fd < 0 && errno == ENOENT && was_there && object_index_find(disk, ino))
		return tell_of_deletion(disk, ino);
	return fd < 0 ? disk_failed(disk, disk_error()) : fd;
}

int disk_open_for_reading(uint32_t disk, uint64_t ino)
{
	struct file_name name = name_of(ino);
	int fd;

	blocking_begin(BLOCKING_BRIEF);
	fd = openat(disks[disk].fd, name.text, O_RDONLY | O_CLOEXEC);
	blocking_end();
	return fd >= 0 ? fd : errno == ENOENT && object_index_find(disk, ino) ? -EIO : -errno;
}

enum blocking disk_blocking_for(size_t bytes)
{
	return bytes >= LONG_BYTES ? BLOCKING_COPY : BLOCKING_BRIEF;
}

/*
 * What is cached is copied with no change of thread. For the rest another thread takes over at once, and may start the
 * next read. RWF_NOWAIT is only a hint here: tmpfs refuses it, and Linux 5.9 and 5.10 may give 0 before the end.
 */
ssize_t disk_read(int fd, void *buffer, size_t len, uint64_t offset)
{
	size_t done = 0;
	ssize_t got;

	while ((got = preadv2(fd, &(struct iovec){ (char *)buffer + done, len - done }, 1, (off_t)(offset + done),
			      RWF_NOWAIT)) > 0 &&
	       (done += (size_t)got) < len)
		continue;
	if (got < 0 && errno == EAGAIN) {
		blocking_end();
		blocking_begin(BLOCKING_LONG);
	}
	/* A short read may be an error part of the way, which only the next one tells from the end. */
	while (done < len && (got = pread(fd, (char *)buffer + done, len - done, (off_t)(offset + done))) > 0)
		done += (size_t)got;
	return got < 0 && done < len ? -errno : (ssize_t)done;
}

bool disk_speculates(uint32_t disk)
{
	return disks[disk].speculates;
}

/*
 * XFS speculates only beyond a file's last extent. An extent size hint would stop it too, but ends delayed allocation:
 * a small hint slows small writes and scatters them over the disk, and a large one is what each small file takes.
 */
void disk_mark_end(int fd)
{
	fallocate(fd, FALLOC_FL_KEEP_SIZE, END_MARK_OFFSET, 1);
}

int disk_create_file(uint32_t disk, uint64_t ino)
{
	return create_file(disks[disk].fd, name_of(ino));
}

void disk_count_new_file(uint32_t disk, uint64_t ino, uint64_t used_bytes)
{
	object_index_add(disk, ino);
	all.nr_files++;
	disk_count(disk, 0, used_bytes);
}

void disk_count(uint32_t disk, uint64_t before_bytes, uint64_t now_bytes)
{
	/* A disk may add index blocks to a file after we have counted it, so more can come back than went out. */
	all.used_bytes -= MIN(all.used_bytes, before_bytes);
	all.used_bytes += now_bytes;
	disks[disk].used_bytes += now_bytes - MIN(disks[disk].used_bytes, before_bytes);
	if (all.nr_files)
		return;
	all.used_bytes = 0;
	for (uint32_t each = 0; each < job.nr_disks; each++)
		disks[each].used_bytes = 0;
}

bool disk_needs_exact_count(uint32_t disk)
{
	return job.capacity_bytes || disks[disk].is_short;
}

uint64_t second_bytes(void)
{
	uint64_t bytes = 0;

	for (uint32_t disk = 0; disk < job.nr_disks; disk++)
		bytes += disks[disk].second_bytes;
	return bytes;
}

void disk_count_second(uint32_t disk, int64_t more_bytes)
{
	disks[disk].second_bytes = (uint64_t)MAX((int64_t)disks[disk].second_bytes + more_bytes, 0);
}

int disk_remove_files(uint32_t disk, const uint64_t *inos, const uint64_t *used_bytes, size_t count)
{
	uint64_t freed_bytes = 0, removed = 0;
	int err = 0;

	for (size_t i = 0; i < count; i++)
		object_index_remove(disk, inos[i]);
	blocking_begin(BLOCKING_LONG);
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
	blocking_end();
	all.nr_files -= MIN(all.nr_files, removed);
	disk_count(disk, freed_bytes, 0);
	return disk_failed(disk, err);
}

uint64_t replicas_bytes(void)
{
	return all.replica_bytes;
}

uint64_t replicas_bytes_on(uint32_t disk)
{
	return disks[disk].replica_bytes;
}

void disk_count_replicas(uint32_t disk, int64_t more_bytes)
{
	disks[disk].replica_bytes += (uint64_t)more_bytes;
	all.replica_bytes += (uint64_t)more_bytes;
}

static uint64_t own_capacity(void)
{
	const uint64_t half = job.capacity_bytes / 2;

	if (!job_is_mirrored())
		return job.capacity_bytes;
	return all.at_partner.capacity_bytes ? MIN(half, all.at_partner.capacity_bytes) : half;
}

static uint64_t room_in_capacity(void)
{
	uint64_t used_bytes = all.used_bytes + replicas_bytes();

	return job.capacity_bytes ? own_capacity() - MIN(own_capacity(), used_bytes) : UINT64_MAX;
}

/* Files on tmpfs count as the job's memory, and beyond its limit the kernel kills where a disk would give ENOSPC. */
static uint64_t room_in_memory(void)
{
	static int64_t look_ns;
	static uint64_t room;

	if (room != UINT64_MAX && monotonic_ns() >= look_ns) {
		const struct cgroup_limits limits = cgroup_limits();
		const uint64_t share =
			limits.memory_bytes == UINT64_MAX ? 0 : limits.memory_bytes / SPARED_MEMORY_SHARE;
		const uint64_t spared = MIN(share, MOST_SPARED_MEMORY_BYTES);

		room = limits.memory_left_bytes - MIN(limits.memory_left_bytes, spared);
		look_ns = monotonic_ns() + MEMORY_LOOK_NS;
	}
	return room;
}

static uint64_t free_on_disk(uint32_t disk, struct statvfs *fs)
{
	uint64_t bytes;

	if (fstatvfs(disks[disk].fd, fs))
		*fs = (struct statvfs){ 0 };
	bytes = (uint64_t)fs->f_bavail * fs->f_frsize;
	if (disks[disk].is_memory)
		bytes = MIN(bytes, room_in_memory());
	/* The journal takes up to twice as much as the records do. */
	return bytes - MIN(bytes, SPARED_BYTES + (disk ? 0 : 2 * db_used_bytes() + all.stand_in_bytes));
}

void disk_spare_for_stand_in(uint64_t journal_bytes)
{
	all.stand_in_bytes = 3 * journal_bytes;
}

/* What a disk's device holds for this node, which may have several folders on it. */
struct holdings {
	uint64_t own_bytes, replica_bytes, second_bytes;
};

static struct holdings holdings_on(uint32_t disk)
{
	struct holdings held = { 0 };

	for (const struct disk *each = disks; each < disks + job.nr_disks; each++) {
		if (each->device != disks[disk].device)
			continue;
		held.own_bytes += each->used_bytes;
		held.replica_bytes += each->replica_bytes;
		held.second_bytes += each->second_bytes;
	}
	return held;
}

static uint64_t half_of(struct holdings held, uint64_t free_bytes)
{
	return (free_bytes + held.own_bytes + held.replica_bytes + held.second_bytes) / 2;
}

static uint64_t room_on_disk(uint32_t disk, struct statvfs *fs)
{
	const uint64_t free_bytes = free_on_disk(disk, fs);
	struct holdings held;
	uint64_t room;

	if (!job_is_mirrored())
		return free_bytes;
	if (job.stands_in)
		return 0;
	held = holdings_on(disk);
	room = half_of(held, free_bytes);
	room = MIN(room - MIN(room, held.own_bytes + held.replica_bytes), free_bytes);
	if (all.knows_shares)
		room = MIN(room,
			   all.at_partner.disk_bytes[disk] - MIN(all.at_partner.disk_bytes[disk], held.own_bytes));
	disks[disk].is_short = room < AMPLE_BYTES;
	return room;
}

struct shares disk_shares_for_ward(void)
{
	struct shares shares = { .capacity_bytes = job.capacity_bytes / 2 };

	for (uint32_t disk = 0; disk < job.nr_disks; disk++) {
		const struct holdings held = holdings_on(disk);
		const uint64_t free_bytes = free_on_disk(disk, &(struct statvfs){ 0 });

		shares.disk_bytes[disk] =
			MIN(half_of(held, free_bytes), free_bytes + held.replica_bytes + held.second_bytes);
	}
	return shares;
}

void disk_take_shares(const struct shares *at_partner)
{
	for (uint32_t disk = 0; disk < job.nr_disks; disk++) {
		const uint64_t bytes = at_partner->disk_bytes[disk];

		if (bytes < disks[disk].used_bytes + AMPLE_BYTES && bytes != all.at_partner.disk_bytes[disk])
			disks[disk].unchecked_bytes = 0;
	}
	all.at_partner = *at_partner;
	all.knows_shares = true;
}

bool disk_takes_second(uint32_t disk, uint64_t bytes)
{
	struct statvfs fs;

	return fstatvfs(disks[disk].fd, &fs) || (uint64_t)fs.f_bavail * fs.f_frsize >= bytes + SPARED_BYTES / 4;
}

uint64_t disk_room(uint32_t disk)
{
	struct statvfs fs;
	uint64_t room = room_on_disk(disk, &fs);

	return disks[disk].fault || (fs.f_files && !fs.f_favail) ? 0 : MIN(room, room_in_capacity());
}

bool disk_is_down_to_spared(void)
{
	struct statvfs fs;

	disks[0].unchecked_bytes = 0;
	return !free_on_disk(0, &fs);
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
	if (!has_room(disk, bytes))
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

uint32_t disk_next(uint64_t bytes, uint32_t *failing)
{
	for (uint32_t tries = 0; tries < job.nr_disks; tries++) {
		all.turn = (all.turn + 1) % job.nr_disks;
		if (!has_room(all.turn, bytes))
			continue;
		if (!disks[all.turn].fault)
			return all.turn;
		*failing = all.turn;
	}
	return NO_VOLUME;
}

bool disk_hides_mapped_writes(uint32_t disk)
{
	return disks[disk].is_memory;
}

bool disk_any_is_memory(void)
{
	for (uint32_t disk = 0; disk < job.nr_disks; disk++)
		if (disks[disk].is_memory)
			return true;
	return false;
}

bool disk_has_steady_attrs(uint32_t disk)
{
	return disks[disk].has_steady_attrs;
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
	struct space space = { .used_bytes = job.capacity_bytes ? MIN(all.used_bytes + replicas_bytes(),
								      job.capacity_bytes / MAX(job.copies, 1))
								: all.used_bytes + replicas_bytes() };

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

uint64_t disk_total_bytes(void)
{
	if (!all.total_bytes) {
		const struct space space = disk_space();

		all.total_bytes = space.used_bytes + space.free_bytes;
	}
	return all.total_bytes;
}

int disk_sync(uint32_t disk)
{
	struct statvfs fs = { 0 };
	int err;

	blocking_begin(BLOCKING_LONG);
	err = syncfs(disks[disk].fd) || fstatvfs(disks[disk].fd, &fs) ? disk_error() : 0;
	/* syncfs() does nothing there, and calls that a success. */
	if (!err && fs.f_flag & ST_RDONLY)
		err = -EROFS;
	blocking_end();
	return disk_failed(disk, err);
}

static int each_in_folder(uint32_t disk, unsigned int number, void (*visit)(uint32_t disk, uint64_t ino))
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
		char *end;
		uint64_t ino = strtoull(entry->d_name, &end, 16);

		if (!*end)
			visit(disk, ino);
	}
	closedir(folder);
	return 0;
}

int disk_each_file(uint32_t disk, void (*visit)(uint32_t disk, uint64_t ino))
{
	int err = 0;

	for (unsigned int number = 0; number < OBJECT_FOLDERS && !err; number++)
		err = each_in_folder(disk, number, visit);
	return err;
}

static void count_file(uint32_t disk, uint64_t ino)
{
	struct statx file;

	if (statx(disks[disk].fd, name_of(ino).text, AT_SYMLINK_NOFOLLOW, OBJECT_STATX, &file) ||
	    !S_ISREG(file.stx_mode))
		return;
	disk_count_new_file(disk, ino, file.stx_blocks * S_BLKSIZE);
	*object_index_find(disk, ino) = object_index_describe(&file, disks[disk].has_steady_attrs);
}

bool disk_take_back(uint32_t disk, uint64_t ino)
{
	char *path = xasprintf("%s/" UNLISTED_FOLDER "/%" PRIx64, job.disk_paths[disk], ino);
	const bool is_back =
		!object_index_find(disk, ino) && !renameat(AT_FDCWD, path, disks[disk].fd, name_of(ino).text);

	free(path);
	if (is_back)
		count_file(disk, ino);
	return is_back;
}

int disk_open(uint32_t disk, int store_fd)
{
	bool is_new = !mkdirat(store_fd, "data", 0700);
	struct statvfs fs;
	struct statfs kind = { 0 };
	struct stat folder;

	if (!is_new && errno != EEXIST)
		return -errno;
	/* A stand-in's is a link to the second copy's. */
	disks[disk].fd =
		openat(store_fd, "data", O_RDONLY | O_DIRECTORY | (job.stands_in ? 0 : O_NOFOLLOW) | O_CLOEXEC);
	if (disks[disk].fd < 0 || fstatvfs(disks[disk].fd, &fs) || fstat(disks[disk].fd, &folder))
		return -errno;
	disks[disk].device = folder.st_dev;
	disks[disk].is_memory =
		fstatfs(disks[disk].fd, &kind) || kind.f_type == TMPFS_MAGIC || kind.f_type == RAMFS_MAGIC;
	disks[disk].has_steady_attrs = kind.f_type == EXT4_SUPER_MAGIC || kind.f_type == XFS_SUPER_MAGIC ||
				       (uint32_t)kind.f_type == BTRFS_SUPER_MAGIC || kind.f_type == TMPFS_MAGIC;
	disks[disk].speculates = kind.f_type == XFS_SUPER_MAGIC;
	all.block_bytes = MAX(MAX(fs.f_frsize, S_BLKSIZE), all.block_bytes);
	return is_new ? 0 : disk_each_file(disk, count_file);
}
