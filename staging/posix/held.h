/* A file that is reached through /proc: that follows no link, opens no FIFO, and needs no right to read. */
#ifndef STAGEFS_STAGING_POSIX_HELD_H
#define STAGEFS_STAGING_POSIX_HELD_H

#include "staging/posix/posix.h"

struct held_file {
	int fd;
	bool is_open; /* else the descriptor only names it */
	char path[32];
	struct stamp stamp;
};

/* Follows no link. On success the caller closes `fd`. */
int file_hold(struct named name, struct held_file *file);
/* For a file that is open already. */
int file_hold_open(int fd, struct held_file *file);

/* Turns "this file system, or this user, cannot keep that", after a call that gave `result`, into a LOST_ bit. */
int tolerate_loss(int result, uint32_t what, uint32_t *lost);

#endif
