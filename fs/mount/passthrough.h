/* What the daemon can still learn of, and do to, files in passthrough, whose use it does not see. Both wait. */
#ifndef STAGEFS_MOUNT_PASSTHROUGH_H
#define STAGEFS_MOUNT_PASSTHROUGH_H

#include <sys/types.h>

#include "fs/base/util.h"

/* Whether the process has a shared mapping of the file that it can write to; if so, from which byte to which. */
bool passthrough_find_mapping(pid_t pid, uint64_t ino, uint64_t *first, uint64_t *last);

#endif
