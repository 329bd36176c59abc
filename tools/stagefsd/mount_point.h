/* The directories that a node needs besides its store: the mount point and the log's. Everything here blocks. */
#ifndef STAGEFS_STAGEFSD_MOUNT_POINT_H
#define STAGEFS_STAGEFSD_MOUNT_POINT_H

#include "fs/base/util.h"
#include "fs/control/json.h"

/* Names this boot of this machine together with one of our namespaces ("mnt", "net"). */
json_t *namespace_identity(const char *kind);

/*
 * Leaves an empty directory at `path` that is fit to mount on: it clears the user's dead mounts, and makes what is
 * missing. What it makes is added to `made`, by identity rather than by name. Nodes may share parents, or the mount
 * point itself, so `up` pools these lists and whoever leaves a directory last removes it.
 */
int mount_point_prepare(const char *path, json_t *made, struct reason *why);
/*
 * From then until this, other jobs find the mount point busy, although their mount table shows nothing there. The
 * second says whether another job holds it so.
 */
void mount_point_vacate(void);
bool mount_point_is_occupied(const char *path);
/* No other daemon looks at, or mounts on, what has this name until the caller closes the result, unless that is -1. */
int lock_mount_point(const char *path);
/* Fails if another job has mounted there since. */
int mount_point_check_free(const char *path, struct reason *why);
/* Removes `path` and its parents, for as long as they are empty and in `made`. */
void remove_made(const char *path, const json_t *made);

/* Points standard error to the end of the file `name` in `directory`, which is made if it is missing. */
int log_to(const char *directory, const char *name, struct reason *why);

#endif
