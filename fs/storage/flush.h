/* Flushes all of this node's disks. */
#ifndef STAGEFS_STORAGE_FLUSH_H
#define STAGEFS_STORAGE_FLUSH_H

#include <stddef.h>

/* For fiber_each(). What could not be written is noted, and still fails the next flush_all_objects(). */
int flush_disk(void *arg, size_t disk);
/* Fails if a disk does, or if a write error has been found since the last call. Waits. */
int flush_all_objects(void);

#endif
