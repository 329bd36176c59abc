/* What deeds.c, deed_attrs.c and deed_acl.c share. */
#ifndef STAGEFS_STAGING_DEEDS_H
#define STAGEFS_STAGING_DEEDS_H

#include "staging/worker/deed.h"
#include "staging/worker/worker.h"

/* One end of a deed. */
struct spot {
	int dir_fd; /* or -errno */
	char *dir;
	const char *name;
	bool changed; /* the directory has, since it was opened */
};

/* A mode of 0 if it is missing, or its directory is. */
int spot_stamp(const struct spot *spot, struct stamp *stamp);

/* A file that is reached through /proc, by a descriptor that only names it. */
struct held_file {
	int fd;
	char path[32];
	struct stamp stamp;
};

/* Follows no link. On success the caller closes `fd`. */
int file_hold(int dir_fd, const char *name, struct held_file *file);

int deed_look(struct task *task, struct deed *deed, const struct spot *to);
int deed_attrs(struct task *task, struct deed *deed, const struct spot *to);
/* Gives what was just made the owner and times that the deed wants. An owner that cannot be kept is no failure. */
int deed_dress(const struct deed *deed, int dir_fd, const char *name);
/* Gives the temporary file `from` the POSIX ACL of the deed's elder, or none if that has none. Its mode stays. */
int deed_pass_acl(struct task *task, const struct deed *deed, const struct spot *from);

#endif
