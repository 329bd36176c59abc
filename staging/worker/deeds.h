/* What deeds.c and deed_attrs.c share. */
#ifndef STAGEFS_STAGING_WORKER_DEEDS_H
#define STAGEFS_STAGING_WORKER_DEEDS_H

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

int deed_look(struct task *task, struct deed *deed, const struct spot *to);
int deed_attrs(struct task *task, struct deed *deed, const struct spot *to);
/* Gives the temporary file `from`, which is closed to others, the permissions of the file that it follows. */
int deed_pass_permissions(struct task *task, const struct deed *deed, const struct spot *from);

#endif
