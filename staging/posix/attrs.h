/* Giving a copy its source's attributes, permissions and times, in the order in which none undoes another. */
#ifndef STAGEFS_STAGING_POSIX_ATTRS_H
#define STAGEFS_STAGING_POSIX_ATTRS_H

#include "staging/posix/permissions.h"

enum {
	ATTRS_XATTRS = 1 << 0,
	ATTRS_PRUNE = 1 << 1, /* user attributes that the source lacks are removed */
	ATTRS_PERMISSIONS = 1 << 2,
	ATTRS_TIMES = 1 << 3,
	ATTRS_ALL = ATTRS_XATTRS | ATTRS_PERMISSIONS | ATTRS_TIMES,
	ATTRS_IN_SYNC = 1 << 4, /* see struct permissions */
	ATTRS_WRITTEN = 1 << 5, /* it has just been written through this descriptor, and has no attributes */
	ATTRS_REMADE = 1 << 6,	/* these three: see struct permissions */
	ATTRS_OWN_ACLS = 1 << 7,
	ATTRS_STAYS_OPEN = 1 << 8,
};

struct attrs {
	uint32_t what;
	struct stamp source;
	struct xattr_list xattrs;
	const struct base *base; /* for ATTRS_PERMISSIONS */
	mode_t user_umask;
};

/* Returns how many changes it has made, or -errno. What the target cannot keep is added to `lost`. */
int attrs_set(struct held_file *file, const struct attrs *attrs, uint32_t *lost);
/* The times of a link or special file, and as far as the user may, its owner. */
int attrs_set_unopened(struct named name, const struct stamp *source, uint32_t *lost);
/* Makes a directory for `source`, with its group, and leaves it open to its owner until attrs_set(). */
int attrs_make_dir(struct named name, const struct stamp *source, mode_t user_umask, uint32_t *lost);
/* The same for one that has just been made in another way, or that was there before. */
int attrs_begin_dir(struct named name, bool is_new, const struct stamp *source, mode_t user_umask, uint32_t *lost);

#endif
