/*
 * Changes a file in the backing directory where it is, and not by way of a temporary file. That is done for a file that
 * has only grown, and for one that a new file could not stand in for: it has hard links that the mount does not know,
 * or we may write to it but not replace it.
 *
 * The file stays the same revision, with VERSION_PARTIAL until it is whole. Each block is noted before it is written,
 * and the file's stamp afterwards. So after a crash one block tells our own change from someone else's.
 */
#ifndef STAGEFS_STAGING_WRITEBACK_IN_PLACE_H
#define STAGEFS_STAGING_WRITEBACK_IN_PLACE_H

#include "staging/writeback/pass.h"

struct in_place {
	enum {
		NOT_IN_PLACE,
		APPENDS,
		OVERWRITES,
	} how;
	int err;	    /* it could not be decided */
	struct stamp found; /* the file there */
	bool shares;	    /* someone else appends to it too */
	struct attr attr;   /* what it is to become */
	/* Set by the caller for a log, which is still open: its size, and whether its start is known to be the same. */
	uint64_t open_size;
	bool is_checked;
};

/* Changes nothing, so any fiber may call it. Waits. */
void in_place_plan(struct flush_pass *pass, struct dirty_inode *file, struct in_place *plan);
/* In the flusher's fiber: first closes the file to those whom the job has shut out. Returns whether to go on. */
bool in_place_prepare(struct flush_pass *pass, struct dirty_inode *file, const struct in_place *plan);
/* While no operation is queued. -E_CHANGED: it is to be planned again. */
int in_place_write(struct dirty_inode *file, struct in_place *plan);
/* Both of those, for a closed file whose turn has come. Sets its version, or records why that is missing. */
void in_place_commit(struct flush_pass *pass, struct dirty_inode *file, struct in_place *plan);

/* Whether the file's stamp may be behind for our own doing. If so, it is at least `*size` long, which is lowered. */
bool in_place_is_under_way(uint64_t ino, uint64_t *size);

#endif
