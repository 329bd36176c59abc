/* Objects that processes use without the daemon, by a grant or by passthrough. See also fs/proto/local.h. */
#ifndef STAGEFS_STORAGE_LEND_H
#define STAGEFS_STORAGE_LEND_H

#include "fs/proto/local.h"

/* Whether an earlier daemon left the store file marked by object_mark_locked(). The mark stays only if `is_open`. */
bool object_was_locked(int fd, bool is_open);

#endif
