/* The daemon's side of the job's own mount namespace (fs/control/namespace.h). */
#ifndef STAGEFS_STAGEFSD_NAMESPACE_H
#define STAGEFS_STAGEFSD_NAMESPACE_H

#include "fs/base/util.h"

#define NAMESPACE_HELPER_FLAG "--namespace"

/* Of a mount that was made inside: two descriptors of /dev/fuse, and one of its root. */
struct inner_mount {
	int device_fd, spare_fd, root_fd;
};

/*
 * Makes the namespace, or joins the one that another node on this host has made. With `source`, mounts on the mount
 * point in there, and fills in `mount`. In place, shows the mount at the backing directory's path. Blocks.
 */
int namespace_make(const char *source, struct inner_mount *mount, struct reason *why);
/* The whole of a run with the flag above, given the words after it. Returns the exit status. */
int namespace_helper_main(int argc, char **argv);

/* The helper's steps, for a process with one thread. */
int namespace_unshare(struct reason *why);
int namespace_mount(const char *path, const char *source, struct inner_mount *inner, struct reason *why);

/* Registers its commands. */
void namespace_init(void);

#endif
