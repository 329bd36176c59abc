/*
 * Lets a file that the backing directory holds be changed while a node that has cached some of it is lost.
 *
 * That node cannot be fenced, and may return with its object. So its chunks go back to the backing directory only if
 * every node that has the file open has dropped its map and its grants, as one does whose session has lapsed. The
 * volume is then OWNER_STALE until its object has been cut, and meanwhile gets no chunk of the file.
 */
#ifndef STAGEFS_META_LAYOUT_DISOWN_H
#define STAGEFS_META_LAYOUT_DISOWN_H

#include "fs/meta/file.h"

/* For the holder of the mutex, before a change of content. If it cannot be done, the lost chunks give EIO. Waits. */
void disown_lost(struct file *file);
/* Likewise, but only for nodes that were rebuilt, from a second copy that lacked what was only cached. */
void disown_rebuilt(struct file *file);
/* Likewise, before a volume gets chunks: cuts its object if it is stale. */
int disown_cut_stale(uint64_t ino, uint32_t volume);

#endif
