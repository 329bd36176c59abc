/* Flushes all of this node's disks. */
#ifndef STAGEFS_STORAGE_FLUSH_H
#define STAGEFS_STORAGE_FLUSH_H

/* Fails if a disk does, or if a write error has been found since the last call. Waits. */
int flush_all_objects(void);

#endif
