/*
 * Namespace operations (DO_NSOPS): what the flusher has the worker do in the backing directory, which the batch names.
 * The buffer starts with `len` of them, followed by their paths and data. They run in order, and after a change that
 * fails the rest get -EAGAIN.
 *
 * What an operation replaces or removes is kept as staging/posix/replace.h says.
 */
#ifndef STAGEFS_STAGING_WORKER_NSOP_H
#define STAGEFS_STAGING_WORKER_NSOP_H

#include <sys/stat.h>

#include "staging/posix/stamp.h"

/* The numbers are stored. */
enum nsop_kind {
	NSOP_STAT = 1, /* stamps `to`; a mode of 0 says that it is missing */
	NSOP_RENAME,   /* renames `from` to `to`; -E_CHANGED if `from` is not `source` */
	NSOP_LINK,     /* the same, but `from` stays */
	NSOP_CREATE,   /* `to` becomes a directory, FIFO or symbolic link, like `wanted` */
	NSOP_REMOVE,   /* of `to` */
	NSOP_SETATTR,  /* gives `to` those attributes of `wanted` that the flags name */
	NSOP_FSYNC,    /* of the directory `to` */
	/* These two are never logged. They give -E_CHANGED unless `to` is `target`. */
	NSOP_READ,  /* the data at `offset`; without any, sets `offset` to where the next begins */
	NSOP_WRITE, /* and flushes, the data at `offset`; without any, makes that the file's size */
};

/* The numbers are stored. */
enum {
	NSOP_FULL_STAT = 1 << 0, /* STAT: also a link's text and the user attributes, once the stamp has settled */
	NSOP_OURS = 1 << 1,	 /* it is a temporary file, which nobody else changes */
	NSOP_MODE = 1 << 2,	 /* RENAME and LINK: `from` first gets its permissions, by `previous` and `wanted` */
	NSOP_OWNER = 1 << 3,
	NSOP_TIMES = 1 << 4,
	NSOP_XATTRS = 1 << 5,
	NSOP_IN_DOUBT = 1 << 6, /* was cut short: only finds out whether it was done, and gives -ECANCELED if not */
	NSOP_TORN = 1 << 7,	/* RENAME, LINK: the file may be half written, so what it replaces is kept */

	NSOP_IN_SYNC = 1 << 15, /* the permissions on the mount are as they were for `previous` */

	NSOP_FOREIGN = 1 << 16,	 /* the job has not read `target`, so that is kept */
	NSOP_PROBE = 1 << 17,	 /* STAT: also NSOP_WRITABLE, NSOP_FIXED and NSOP_CLOSED_DIR */
	NSOP_APPEND = 1 << 18,	 /* WRITE: at the end, wherever that is by then */
	NSOP_MAY_GROW = 1 << 19, /* READ, WRITE: someone else may have appended to `target` */
	NSOP_NO_FLUSH = 1 << 20, /* WRITE: a later one flushes it */
	NSOP_MAKES = 1 << 22,	 /* WRITE: `to` is new, and only for its owner */
	/* Results */
	NSOP_SET_ASIDE = 1 << 8, /* under conflict_name(), with the mark as it is now */
	NSOP_WAS_THERE = 1 << 9, /* CREATE found the directory; REMOVE left one that is not empty */
	NSOP_UNFLUSHED = 1 << 10,
	NSOP_KEPT_PREV = 1 << 11,   /* what it has replaced is NAME.prev */
	NSOP_AS_EXPECTED = 1 << 12, /* what it has replaced was `target` */
	NSOP_WRITABLE = 1 << 13,    /* we may write to the file, or give ourselves that right */
	NSOP_FIXED = 1 << 14,	    /* we may not replace it */
	NSOP_CLOSED_DIR = 1 << 21,  /* ... nor make a file beside it */
};

struct nsop {
	uint32_t kind, flags;
	int32_t err;
	uint32_t mark;				/* for conflict_name() */
	uint32_t from_at, to_at;		/* absolute paths */
	uint32_t previous_at;			/* likewise an earlier revision of `from`; or 0 */
	uint32_t data_at, data_len, xattrs_len; /* as in struct item */
	uint32_t granted; /* by STAT: our R_OK, W_OK and X_OK, if an ACL gives more than the mode shows; else 0 */
	uint64_t offset;
	struct stamp source, target;   /* what `from` and `to` are expected to be */
	struct stamp from_dir, to_dir; /* likewise their directories, if we act for other users; else zeroed */
	struct stamp previous, wanted;
	struct stamp result; /* of `to` */
};

/* A user may rename a directory that is closed to them into the place of their own. */
static inline bool nsop_finds_swap(const struct nsop *op, const struct stamp *known, const struct stamp *now)
{
	if (!op->to_dir.mode || !S_ISDIR(known->mode) || !S_ISDIR(now->mode))
		return false;
	return known->uid != now->uid ||
	       (known->ino != now->ino && (known->gid != now->gid || known->mode != now->mode));
}

#endif
