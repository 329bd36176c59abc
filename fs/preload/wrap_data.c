/* The wrappers of the calls that read, write and seek, and of those that ask about terminals. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <sys/ioctl.h>

#include "fs/preload/descriptors.h"
#include "fs/preload/mounts.h"
#include "fs/preload/sizes.h"
#include "fs/preload/system.h"
#include "fs/preload/transfer.h"

_Static_assert(sizeof(long) == 8, "the calls with and without 64 in their names must be the same");

#define READ false
#define WRITE true

/* Returns DECLINED, or what the C library would. */
static ssize_t vector(int fd, bool write, const struct iovec *parts, int nr_parts, off_t offset)
{
	ssize_t result;

	if (!descriptors_may_matter(fd))
		return DECLINED;
	pthread_testcancel();
	result = transfer(fd, write, parts, nr_parts, offset);
	if (result >= 0 || result == DECLINED)
		return result;
	errno = (int)-result;
	return -1;
}

static ssize_t single(int fd, bool write, const void *data, size_t len, off_t offset)
{
	return vector(fd, write, &(struct iovec){ (void *)data, len }, 1, offset);
}

/* Defines `name`, which makes `attempt` if `usual` holds, and else passes its arguments on. */
#define DATA_CALL(name, parameters, arguments, usual, attempt)             \
	WRAPPER(ssize_t, name, parameters)                                 \
	{                                                                  \
		ssize_t result = (usual) ? (attempt) : DECLINED;           \
                                                                           \
		return result == DECLINED ? NEXT(name) arguments : result; \
	}

#define PLAIN(name, write)                                                       \
	DATA_CALL(name, (int fd, void *data, size_t len), (fd, data, len), true, \
		  single(fd, write, data, len, AT_FILE_OFFSET))
#define PLACED(name, write)                                                                                   \
	DATA_CALL(name, (int fd, void *data, size_t len, off_t offset), (fd, data, len, offset), offset >= 0, \
		  single(fd, write, data, len, offset))
#define VECTOR(name, write)                                                                       \
	DATA_CALL(name, (int fd, const struct iovec *parts, int count), (fd, parts, count), true, \
		  vector(fd, write, parts, count, AT_FILE_OFFSET))
#define PLACED_VECTOR(name, write)                                                                                \
	DATA_CALL(name, (int fd, const struct iovec *parts, int count, off_t offset), (fd, parts, count, offset), \
		  offset >= 0, vector(fd, write, parts, count, offset))
#define FLAGGED_READ(name)                                                                       \
	DATA_CALL(name, (int fd, const struct iovec *parts, int count, off_t offset, int flags), \
		  (fd, parts, count, offset, flags), !flags, vector(fd, READ, parts, count, offset))
#define FLAGGED_WRITE(name)                                                                             \
	WRAPPER(ssize_t, name, (int fd, const struct iovec *parts, int count, off_t offset, int flags)) \
	{                                                                                               \
		ssize_t result = flags ? DECLINED : vector(fd, WRITE, parts, count, offset);            \
		const bool appends = flags & RWF_APPEND && sizes_begin_append(fd);                      \
                                                                                                        \
		if (result == DECLINED)                                                                 \
			result = NEXT(name)(fd, parts, count, offset, flags);                           \
		if (appends)                                                                            \
			sizes_end_append(fd, result > 0 && offset == AT_FILE_OFFSET);                   \
		return result;                                                                          \
	}
/* What _FORTIFY_SOURCE makes of pread(). The C library reports an overflow. */
#define PLACED_CHECKED(name)                                                                                        \
	DATA_CALL(name, (int fd, void *data, size_t len, off_t offset, size_t room), (fd, data, len, offset, room), \
		  offset >= 0 && len <= room, single(fd, READ, data, len, offset))

PLAIN(read, READ)
PLAIN(write, WRITE)
PLACED(pread, READ)
PLACED(pread64, READ)
PLACED(pwrite, WRITE)
PLACED(pwrite64, WRITE)
VECTOR(readv, READ)
VECTOR(writev, WRITE)
PLACED_VECTOR(preadv, READ)
PLACED_VECTOR(preadv64, READ)
PLACED_VECTOR(pwritev, WRITE)
PLACED_VECTOR(pwritev64, WRITE)
FLAGGED_READ(preadv2)
FLAGGED_READ(preadv64v2)
FLAGGED_WRITE(pwritev2)
FLAGGED_WRITE(pwritev64v2)
PLACED_CHECKED(__pread_chk)
PLACED_CHECKED(__pread64_chk)
DATA_CALL(__read_chk, (int fd, void *data, size_t len, size_t room), (fd, data, len, room), len <= room,
	  single(fd, READ, data, len, AT_FILE_OFFSET))

#define SEEKS(name)                                                                          \
	WRAPPER(off_t, name, (int fd, off_t distance, int whence))                           \
	{                                                                                    \
		return sizes_sought(fd, distance, whence, NEXT(name)(fd, distance, whence)); \
	}

SEEKS(lseek)
SEEKS(lseek64)

/* With an inflated size, these could fail where they should come up short. */
#define GOES_BY_SIZE(name, parameters, arguments) \
	WRAPPER(ssize_t, name, parameters)        \
	{                                         \
		sizes_deflate(from);              \
		return NEXT(name) arguments;      \
	}

GOES_BY_SIZE(sendfile, (int to, int from, off_t *offset, size_t len), (to, from, offset, len))
GOES_BY_SIZE(sendfile64, (int to, int from, off_t *offset, size_t len), (to, from, offset, len))
GOES_BY_SIZE(splice, (int from, off_t *from_offset, int to, off_t *to_offset, size_t len, unsigned flags),
	     (from, from_offset, to, to_offset, len, flags))
GOES_BY_SIZE(copy_file_range, (int from, off_t *from_offset, int to, off_t *to_offset, size_t len, unsigned flags),
	     (from, from_offset, to, to_offset, len, flags))

/* Python, Perl and Fortran ask this of each file that they open, and the kernel would ask the daemon. Sets errno. */
static bool is_surely_no_terminal(int fd)
{
	if (!descriptors_may_matter(fd) || mounts_file_size(fd) < 0 || SYS(fcntl, fd, F_GETFL) & O_PATH)
		return false;
	errno = ENOTTY;
	return true;
}

WRAPPER(int, isatty, (int fd))
{
	return is_surely_no_terminal(fd) ? 0 : NEXT(isatty)(fd);
}

WRAPPER(int, tcgetattr, (int fd, void *settings))
{
	return is_surely_no_terminal(fd) ? -1 : NEXT(tcgetattr)(fd, settings);
}

WRAPPER(int, ioctl, (int fd, unsigned long command, ...))
{
	TAKE_LAST(void *, argument, command);
	if (command == TIOCGWINSZ && is_surely_no_terminal(fd))
		return -1;
	if (command == FIONREAD && descriptors_may_matter(fd))
		sizes_deflate(fd);
	return NEXT(ioctl)(fd, command, argument);
}
