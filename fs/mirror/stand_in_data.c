#include "fs/mirror/stand_in_data.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/fsck/sums.h"
#include "fs/proto/records.h"
#include "fs/storage/gaps.h"
#include "fs/storage/second_copy.h"

static int dir_fds[JOB_MAX_DISKS];

/* A short count would pass for the object's end, so a lost block fails the whole read. */
static ssize_t read_checked(uint64_t ino, uint32_t disk, void *buffer, size_t len, uint64_t offset)
{
	struct second_object object;
	ssize_t got;

	blocking_begin(BLOCKING_LONG);
	got = second_object_open(dir_fds[disk], ino, O_RDONLY, &object);
	got = got ? got : second_object_read(&object, buffer, len, offset);
	second_object_close(&object);
	blocking_end();
	if (got == -ENOENT)
		return 0;
	if (got >= 0 && ((size_t)got == len || offset + (uint64_t)got >= object.state.length))
		return got;
	if (got > 0 || (got == -EIO && offset < object.state.length)) {
		const uint64_t first = (offset + (uint64_t)MAX(got, 0)) / SUMMED_BYTES * SUMMED_BYTES;

		gaps_add(ino, disk, (struct span){ first, first + SUMMED_BYTES });
	}
	return -EIO;
}

static int find_gaps(uint32_t disk, uint64_t ino)
{
	struct second_object object;
	struct stat file;
	const int err = second_object_open(dir_fds[disk], ino, O_RDONLY, &object);

	if (err)
		return err == -ENOENT ? 0 : err;
	gaps_add(ino, disk,
		 (struct span){ fstat(object.data_fd, &file) ? 0 : (uint64_t)file.st_size, object.state.length });
	if (object.state.is_open)
		gaps_add(ino, disk, (struct span){ object.state.length, FILE_MAX_BYTES });
	second_object_close(&object);
	return 0;
}

static int open_disk(uint32_t disk)
{
	int err = 0;

	dir_fds[disk] = open(job.copy_paths[disk], O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (dir_fds[disk] < 0)
		return -errno;
	for (unsigned int folder = 0; folder < OBJECT_FOLDERS && !err; folder++) {
		uint64_t *inos;
		size_t count;

		err = objects_list(dir_fds[disk], NULL, folder, &inos, &count);
		for (size_t i = 0; i < count && !err; i++)
			err = find_gaps(disk, inos[i]);
		free(inos);
	}
	return err;
}

int stand_in_data_open(struct reason *why)
{
	stand_in_read = read_checked;
	for (uint32_t disk = 0; disk < job.nr_disks; disk++) {
		const int err = open_disk(disk);

		if (err)
			return reason_set(why, err, "cannot read the second copy in %s: %s", job.copy_paths[disk],
					  strerror(-err));
	}
	return 0;
}
