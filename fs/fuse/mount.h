/* This node's FUSE mount. Every function runs in a fiber. */
#ifndef STAGEFS_FUSE_MOUNT_H
#define STAGEFS_FUSE_MOUNT_H

#include "fs/base/util.h"

/*
 * Mounts on `path`, an empty directory, and returns the device's descriptor. `source` is the name that the mount table
 * shows. The reason for a failure holds fusermount3's own words, if it gave any.
 */
int mount_make(const char *path, const char *source, struct reason *why);

/*
 * Serves that device, or one that was mounted in a namespace, and returns once the kernel has agreed on the session.
 * `ended` is called, and must not wait, if something other than mount_stop() ends the session.
 */
int mount_start(int fd, void (*ended)(void), struct reason *why);

/* Ends the session and detaches the mount, busy or not. Calls that are under way fail. */
void mount_stop(void);

/* How many files are open or mapped here, once closes that have returned are worked off. Directories do not count. */
uint64_t mount_open_files(void);

/* Whether the kernel may use the store's files directly; `why` gets the reason, either way, in words for the user. */
bool mount_passthrough(const char **why);

#endif
