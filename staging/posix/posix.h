/*
 * The one library that changes files outside the mount. Staging, write-back and rescue all go through it, so its rules
 * hold for each of them:
 *
 *   dir.h, stamp.h, temp.h   what is read or written is the very file that was meant, whatever a client caches
 *   replace.h                a file is replaced without a copy only by its own, whole successor
 *   attrs.h, create.h        a copy is never more open, or less the project's, than the user chose
 *
 * It is plain blocking code, for any number of threads. Functions fail with -errno, or a cause from batch.h.
 */
#ifndef STAGEFS_STAGING_POSIX_POSIX_H
#define STAGEFS_STAGING_POSIX_POSIX_H

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "staging/common/request.h"

/* A name in a directory. */
struct named {
	int dir_fd;
	const char *name;
};

static inline int or_errno(long result)
{
	return result < 0 ? -errno : 0;
}

/* Returns `err`, or else the failure of the close: that is where NFS reports a full quota. */
static inline int close_checked(int fd, int err)
{
	return close(fd) && !err && errno != EINTR ? -errno : err;
}

#endif
