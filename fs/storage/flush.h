/* Flushes all of this node's disks. */
#ifndef STAGEFS_STORAGE_FLUSH_H
#define STAGEFS_STORAGE_FLUSH_H

/* Fails if the disks do, or a write error has come to light since the last call. Waits. */
int flush_all_objects(void);

#endif
