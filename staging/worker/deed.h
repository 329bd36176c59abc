/*
 * DO_DEEDS: what the keeper of a backing directory has the worker do there. The buffer starts with `len` deeds, which
 * are done in order, and their texts follow. After a change that fails, the rest get -EAGAIN. The batch names the
 * backing directory.
 *
 * What a deed replaces or removes is kept as staging/posix/replace.h says.
 */
#ifndef STAGEFS_STAGING_WORKER_DEED_H
#define STAGEFS_STAGING_WORKER_DEED_H

#include <sys/stat.h>

#include "staging/posix/stamp.h"

/* The numbers are stored. */
enum deed_kind {
	DEED_LOOK = 1, /* stamps `to`; a mode of 0 says that it is missing */
	DEED_MOVE,     /* renames `from` to `to`; -E_CHANGED if `from` is not `source` */
	DEED_LINK,     /* the same, but `from` stays */
	DEED_MAKE,     /* `to` becomes a directory, FIFO or symbolic link, like `wanted` */
	DEED_REMOVE,   /* of `to` */
	DEED_ATTRS,    /* gives `to` those attributes of `wanted` that the flags name */
	DEED_FLUSH,    /* of the directory `to` */
};

/* The numbers are stored. */
enum {
	DEED_ALL_ABOUT = 1 << 0, /* LOOK: also a link's text and the user attributes, once the stamp has settled */
	DEED_OURS = 1 << 1,	 /* it is a temporary file, which nobody else changes */
	DEED_MODE = 1 << 2,	 /* MOVE and LINK: `from` first gets its permissions, by `elder` and `wanted` */
	DEED_OWNER = 1 << 3,
	DEED_TIMES = 1 << 4,
	DEED_XATTRS = 1 << 5,
	DEED_IN_DOUBT = 1 << 6, /* was cut short: only finds out whether it was done, and gives -ECANCELED if not */
	DEED_TORN = 1 << 7,	/* MOVE, LINK: the file may be half written, so what it replaces is kept */

	DEED_IN_SYNC = 1 << 15, /* the permissions on the mount are as they were for `elder` */

	/* Results */
	DEED_SET_ASIDE = 1 << 8, /* under conflict_name(), with the mark as it is now */
	DEED_WAS_THERE = 1 << 9, /* MAKE found the directory; REMOVE left one that is not empty */
	DEED_UNFLUSHED = 1 << 10,
	DEED_KEPT_PREV = 1 << 11, /* what it has replaced is NAME.prev */
};

struct deed {
	uint32_t kind, flags;
	int32_t err;
	uint32_t mark;				/* for conflict_name() */
	uint32_t from_at, to_at;		/* absolute paths */
	uint32_t elder_at;			/* likewise an earlier edition of `from`; or 0 */
	uint32_t data_at, data_len, xattrs_len; /* as in struct item */
	uint32_t granted; /* by LOOK: our R_OK, W_OK and X_OK, if an ACL gives more than the mode shows; else 0 */
	struct stamp source, target;   /* what `from` and `to` are expected to be */
	struct stamp from_dir, to_dir; /* likewise their directories, if we act for other users; else zeroed */
	struct stamp elder, wanted;
	struct stamp result; /* of `to` */
};

/* A user may rename a directory that is closed to them into the place of their own. */
static inline bool deed_finds_swap(const struct deed *deed, const struct stamp *known, const struct stamp *now)
{
	if (!deed->to_dir.mode || !S_ISDIR(known->mode) || !S_ISDIR(now->mode))
		return false;
	return known->uid != now->uid ||
	       (known->ino != now->ino && (known->gid != now->gid || known->mode != now->mode));
}

#endif
