/* What outside files look like. */
#ifndef STAGEFS_STAGING_POSIX_STAMP_H
#define STAGEFS_STAGING_POSIX_STAMP_H

#include "staging/posix/posix.h"

struct stamp stamp_of(const struct stat *st);
/* Of a file that has just been opened, which has renewed what the client knows of it. */
int stamp_opened(int fd, struct stamp *stamp);
/*
 * Asks the server, since NFS answers stat() from its cache for up to a minute. Follows no link; the name "" stands for
 * `dir_fd` itself. After a failure the stamp is zeroed.
 */
int stamp_now(int dir_fd, const char *name, struct stamp *stamp);
/* Returns once any further change of the file is sure to show in its stamp. */
void stamp_settle(const struct stamp *stamp);

/* Directories always are. Gaining or losing another name moves a file's ctime, and is no change. */
static inline bool stamp_unchanged(const struct stamp *known, const struct stamp *now)
{
	if (!known->mode || (known->mode & S_IFMT) != (now->mode & S_IFMT))
		return false;
	return S_ISDIR(now->mode) || (known->size == now->size && known->mtime_ns == now->mtime_ns &&
				      (known->ctime_ns == now->ctime_ns || known->nlink != now->nlink));
}

/* Whether it is the same file, and could have been appended to. */
static inline bool stamp_extends(const struct stamp *now, const struct stamp *known)
{
	return S_ISREG(now->mode) && now->mode == known->mode && now->ino == known->ino && now->uid == known->uid &&
	       now->gid == known->gid && now->size >= known->size;
}

#endif
