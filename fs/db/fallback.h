/*
 * Where the database goes on while its disk fails: a copy in /dev/shm, which outlives the daemon as the page cache
 * does. A note beside it says that the copy on the disk is out of date.
 */
#ifndef STAGEFS_DB_FALLBACK_H
#define STAGEFS_DB_FALLBACK_H

#include "fs/base/util.h"

/*
 * Comes first. Returns the descriptor of what an earlier daemon left for the database at `path`, and sets `cause` to
 * the disk's error then; or -ENOENT; or another error, and `why`, if the store can no longer be trusted.
 */
int fallback_find(const char *path, int *cause, struct reason *why);

/*
 * Copies a mapping of the file `disk_fd`, of which the first `used_bytes` must be readable, and returns the copy's
 * descriptor or -errno. A signal handler may call it.
 */
int fallback_make(int disk_fd, const char *map, size_t used_bytes, size_t map_bytes, int cause);

/*
 * For a reader of the store in `dir_fd` that changes nothing; needs no loop. Returns the descriptor of that node's
 * fallback; -ENOENT if the database on the disk is the current one; or -ESTALE if it is not, and the fallback is gone.
 */
int fallback_open(int dir_fd, const uint8_t *job_id, uint32_t node);
/* Removes that node's fallback, if it has one. Needs no loop. */
void fallback_drop(const uint8_t *job_id, uint32_t node);

#endif
