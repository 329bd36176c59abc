#include "staging/posix/dir.h"

#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#if __has_include(<linux/openat2.h>) && defined(SYS_openat2)
#include <linux/openat2.h>
#endif

#include "staging/posix/fstype.h"
#include "staging/posix/stamp.h"

#define DIR_FLAGS (O_PATH | O_DIRECTORY | O_CLOEXEC)

/* Opens as much of `*path` as one system call takes, and steps over it. -ENOSYS if the kernel cannot. */
static int open_stretch(int at, const char **path, bool follow)
{
#ifdef RESOLVE_NO_SYMLINKS
	static atomic_bool missing;
	struct open_how how = { .flags = DIR_FLAGS, .resolve = RESOLVE_NO_SYMLINKS };
	const char *start = *path + 1;
	size_t len = strnlen(start, PATH_MAX);
	char stretch[PATH_MAX];
	int fd;

	if (missing || follow)
		return -ENOSYS;
	if (len == PATH_MAX)
		len = (const char *)memrchr(start, '/', len) - start;
	*(char *)mempcpy(stretch, start, len) = '\0';
	fd = (int)syscall(SYS_openat2, at, stretch, &how, sizeof(how));
	if (fd < 0 && (errno == ENOSYS || errno == EPERM)) {
		missing = true;
		return -ENOSYS;
	}
	*path = start + len;
	return fd >= 0 ? fd : errno == ELOOP ? -ENOTDIR : -errno;
#else
	(void)at, (void)path, (void)follow;
	return -ENOSYS;
#endif
}

static int open_name(int at, const char *name, bool follow)
{
	int fd = openat(at, name, DIR_FLAGS | (follow ? 0 : O_NOFOLLOW));

	return fd < 0 ? -errno : fd;
}

static int open_cached(const char *path, bool follow)
{
	int fd = open_name(AT_FDCWD, "/", true);

	while (fd >= 0 && path[0] && path[1]) {
		char name[NAME_BYTES + 1];
		int next = open_stretch(fd, &path, follow);

		if (next == -ENOSYS && path_step(&path, name))
			next = open_name(fd, name, follow);
		close(fd);
		fd = next;
	}
	return fd;
}

void dir_refresh(int dir_fd)
{
	if (fs_traits(dir_fd) & FS_CACHES_NAMES)
		stamp_now(dir_fd, "", &(struct stamp){ 0 });
}

int dir_open_below(int dir_fd, const char *name)
{
	dir_refresh(dir_fd);
	return open_name(dir_fd, name, false);
}

static int open_refreshing(const char *path, bool follow)
{
	char name[NAME_BYTES + 1];
	int fd = open_name(AT_FDCWD, "/", true);

	while (fd >= 0) {
		int next;

		dir_refresh(fd);
		if (!path_step(&path, name))
			break;
		next = open_name(fd, name, follow);
		close(fd);
		fd = next;
	}
	return fd;
}

int dir_open(const char *path, unsigned int flags)
{
	const int fd = open_cached(path, flags & DIR_FOLLOW);

	if (flags & DIR_CACHED || (fd >= 0 && !(fs_traits(fd) & FS_CACHES_NAMES)))
		return fd;
	if (fd >= 0)
		close(fd);
	return open_refreshing(path, flags & DIR_FOLLOW);
}

int dir_open_readable(const char *path)
{
	const int dir_fd = dir_open(path, 0);
	int fd;

	if (dir_fd < 0)
		return dir_fd;
	fd = openat(dir_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	fd = fd < 0 ? -errno : fd;
	close(dir_fd);
	return fd;
}

int dir_flush(int dir_fd)
{
	int fd = openat(dir_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	int err;

	if (fd < 0 && errno == EACCES) {
		/* A drop box cannot be opened, which leaves only this. */
		sync();
		return 0;
	}
	if (fd < 0)
		return -errno;
	err = or_errno(fsync(fd));
	close(fd);
	/* File systems that change directories at once may have no flush for them. */
	return err == -EINVAL || err == -EOPNOTSUPP || err == -ENOSYS ? 0 : err;
}
