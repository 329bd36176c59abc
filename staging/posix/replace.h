/*
 * Giving a finished file its name. What has that name is lost only if the caller expects it there, nobody has changed
 * it since, and the new file is whole; or if the new file has all of its content. Else it is kept beside the new one.
 * A name that existed is never missing, even for a moment, where the file system has hard links.
 */
#ifndef STAGEFS_STAGING_POSIX_REPLACE_H
#define STAGEFS_STAGING_POSIX_REPLACE_H

#include "staging/posix/compare.h"

enum {
	REPLACE_FOREIGN = 1 << 0,    /* what is expected there is not the new file's predecessor */
	REPLACE_TORN = 1 << 1,	     /* the new file may be half written */
	REPLACE_BACKUP = 1 << 2,     /* the user wants NAME.prev */
	REPLACE_DROP_PREV = 1 << 3,  /* an existing NAME.prev may go; else the old file gets a conflict name */
	REPLACE_OVERWRITE = 1 << 4,  /* the user wants no copy, but for a backup */
	REPLACE_DIRS = 1 << 5,	     /* a directory in the way is treated like a file; else it gives -EISDIR */
	REPLACE_SHIFT_PREV = 1 << 6, /* an existing NAME.prev gets the conflict name itself */
};

struct replacement {
	struct stamp expected; /* a mode of 0 if nothing is */
	uint32_t flags;
	uint32_t mark; /* for conflict_name(). It is raised while that name is taken. */
	enum kept kept;
	bool was_expected; /* what replace() has found in the way */
	const char *aside; /* optional: whatever is in the way is kept, and under this name if that is free */
	/* Optional: whether the caller may touch an unexpected file. Returns 0, or the error. */
	int (*permit)(const struct replacement *how, struct named name, const struct stamp *found);
};

int replace(struct named from, struct named to, struct replacement *how);
/* Frees a name for a directory, or for good. Returns 1 if it has left there a file that may be removed. */
int replace_make_way(struct named name, struct replacement *how);
/* For a file that replace() has kept as `aside`, and that `name` has replaced: removes it, or keeps it as is due. */
int replace_settle(struct named name, const char *aside, struct replacement *how);

#endif
