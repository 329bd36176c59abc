/* A store's identity file: a few lines of text that say whose store it is, and whether it was stopped cleanly. */
#ifndef STAGEFS_NODE_IDENTITY_H
#define STAGEFS_NODE_IDENTITY_H

#include "fs/node/store.h"

/* Opens and locks the file in the folder `dir_fd`, and marks the store as running. `is_new` says if it was made. */
int identity_take(uint32_t disk, int dir_fd, const char *path, bool *is_new, struct reason *why);
/* Once everything else in the store is on the disk. */
int identity_mark_stopped(void);

#endif
