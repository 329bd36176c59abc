/* Opens, locks and rewrites a store's superblock (fs/proto/superblock.h), which is its file "identity". */
#ifndef STAGEFS_NODE_IDENTITY_H
#define STAGEFS_NODE_IDENTITY_H

#include "fs/proto/superblock.h"

/*
 * Reads what a store says of itself, changing nothing; needs no loop. Returns -ENOENT if `path` holds no store, and
 * another error for one that cannot be resumed: of a newer format, damaged, or left unclean by an earlier boot.
 * `in_use` says whether a daemon has it open now, even after an error.
 */
int store_identify(const char *path, struct superblock *superblock, bool *in_use, struct reason *why);

/* Opens and locks the file in the folder `dir_fd`, and marks the store as running. `is_new` says if it was made. */
int identity_take(uint32_t disk, int dir_fd, const char *path, bool *is_new, struct reason *why);
/* Once everything else in the store is on the disk. */
int identity_mark_stopped(void);

#endif
