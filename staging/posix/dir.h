/* Opening and flushing directories. */
#ifndef STAGEFS_STAGING_POSIX_DIR_H
#define STAGEFS_STAGING_POSIX_DIR_H

#include "staging/posix/posix.h"

enum {
	DIR_FOLLOW = 1 << 0, /* else a link in the path is an error */
	DIR_CACHED = 1 << 1, /* the caller checks what it finds, so names that the client has cached will do */
};

/*
 * Returns an O_PATH descriptor. The path may exceed PATH_MAX. It means what it means at the server now, and so do the
 * names in the directory, whatever other hosts have renamed.
 */
int dir_open(const char *path, unsigned int flags);
/* The same, for a descriptor that can list and flush. */
int dir_open_readable(const char *path);
/* One step of that, without following a link. */
int dir_open_below(int dir_fd, const char *name);
/* Has the client forget the directory's names, if another host has changed any. */
void dir_refresh(int dir_fd);
int dir_flush(int dir_fd);

#endif
