#include "fs/storage/flush.h"

#include <fcntl.h>

#include "fs/storage/disk.h"
#include "fs/storage/object_table.h"
#include "fs/storage/write_error.h"

static struct group_commit flushes;

static void examine(uint32_t disk, uint64_t ino)
{
	struct object *object;

	if (object_get(ino, disk, false, &object))
		return;
	write_error_ask_kernel(object);
	object_put(object);
	fiber_yield();
}

int flush_disk(void *arg, size_t disk)
{
	int err = disk_sync((uint32_t)disk);

	(void)arg;
	if (err)
		disk_each_file((uint32_t)disk, examine);
	return err;
}

static int flush_disks(void *arg)
{
	int err = fiber_each(job.nr_disks, job.nr_disks, flush_disk, arg);
	const int unreported = write_error_take_unreported();

	return err ? err : unreported;
}

int flush_all_objects(void)
{
	return group_commit_join(&flushes, flush_disks, NULL);
}

static int advise_object(uint64_t ino, uint32_t disk, uint64_t offset, uint64_t len, bool drop)
{
	struct object *object;
	int fd, err = object_get(ino, disk, false, &object);

	if (err)
		return err;
	err = drop ? write_error_flush(object) : 0;
	fd = err ? -1 : object->fd;
	blocking_begin(BLOCKING_LONG);
	if (fd >= 0 && drop)
		err = -posix_fadvise(fd, (off_t)offset, (off_t)len, POSIX_FADV_DONTNEED);
	else if (fd >= 0)
		err = sync_file_range(fd, (off_t)offset, (off_t)len, SYNC_FILE_RANGE_WRITE) ? -errno : 0;
	blocking_end();
	object_put(object);
	return err;
}

int object_advise(uint64_t ino, uint64_t offset, uint64_t len, bool drop)
{
	int err = 0;

	for (uint32_t disk = 0; disk < job.nr_disks && !err; disk++)
		err = advise_object(ino, disk, offset, len, drop);
	return err;
}
