#include "staging/posix/held.h"

#include <fcntl.h>
#include <stdio.h>

#include "staging/posix/stamp.h"

int file_hold_open(int fd, struct held_file *file)
{
	*file = (struct held_file){ .fd = fd, .is_open = true };
	snprintf(file->path, sizeof(file->path), "/proc/self/fd/%d", fd);
	return stamp_opened(fd, &file->stamp);
}

int file_hold(struct named name, struct held_file *file)
{
	const int fd = openat(name.dir_fd, name.name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
	int err;

	*file = (struct held_file){ .fd = fd };
	if (fd < 0)
		return -errno;
	snprintf(file->path, sizeof(file->path), "/proc/self/fd/%d", fd);
	err = stamp_now(fd, "", &file->stamp);
	if (err)
		close(fd);
	return err;
}

int tolerate_loss(int result, uint32_t what, uint32_t *lost)
{
	if (!result)
		return 0;
	if (errno != EOPNOTSUPP && errno != ENOSYS && errno != EPERM && errno != EACCES && errno != EINVAL &&
	    !(what == LOST_XATTRS && (errno == E2BIG || errno == ERANGE || errno == ENOSPC)))
		return -errno;
	*lost |= what;
	return 0;
}
