/* Reads the kernel's table of mounts, /proc/self/mountinfo. */
#ifndef STAGEFS_BASE_MOUNTINFO_H
#define STAGEFS_BASE_MOUNTINFO_H

#include <sys/types.h>

#include "fs/base/util.h"

#define STAGEFS_MOUNT_TYPE "fuse.stagefs"

/* The strings last until the visitor returns. */
struct mountinfo {
	dev_t dev;
	const char *root, *path, *type, *source;
	const char *options; /* the file system's own: see mountinfo_option() */
};

/* A mount comes after those that it covers. Stops at the first result that is not 0, and returns it; or -errno. */
int mountinfo_each(int (*visit)(const struct mountinfo *mount, void *arg), void *arg);
/* The value of the option "name=value", which the caller frees; NULL if the mount has none. */
char *mountinfo_option(const struct mountinfo *mount, const char *name);

#endif
