/* The wrappers of the calls that read and write. */
#include <errno.h>
#include <pthread.h>

#include "fs/preload/descriptors.h"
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
#define FLAGGED_VECTOR(name, write)                                                              \
	DATA_CALL(name, (int fd, const struct iovec *parts, int count, off_t offset, int flags), \
		  (fd, parts, count, offset, flags), !flags, vector(fd, write, parts, count, offset))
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
FLAGGED_VECTOR(preadv2, READ)
FLAGGED_VECTOR(preadv64v2, READ)
FLAGGED_VECTOR(pwritev2, WRITE)
FLAGGED_VECTOR(pwritev64v2, WRITE)
PLACED_CHECKED(__pread_chk)
PLACED_CHECKED(__pread64_chk)
DATA_CALL(__read_chk, (int fd, void *data, size_t len, size_t room), (fd, data, len, room), len <= room,
	  single(fd, READ, data, len, AT_FILE_OFFSET))
