/*
 * Inodes that have no name. Their space is freed in the background, once no node has them open, and no
 * sooner than a short grace: a node that has just looked one up can still open it, as it could on a local disk.
 */
#ifndef STAGEFS_META_NAMES_ORPHAN_H
#define STAGEFS_META_NAMES_ORPHAN_H

#include "fs/meta/inode.h"

void orphan_serve(void);
/* Queues those that an earlier run left. */
void orphan_recover(void);

/* Within the change that removes the last name, and the one that gives the first. */
void orphan_record(uint64_t ino);
void orphan_forget(uint64_t ino);
/* Queues the inode if it is an orphan. Does not wait. */
void orphan_consider(uint64_t ino);

#endif
