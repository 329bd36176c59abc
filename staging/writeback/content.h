/*
 * Files' content, on its way to and from the backing directory. The keeper, on node 0, decides what is written and
 * when, and gives it its name; the nodes that hold the data move it.
 */
#ifndef STAGEFS_STAGING_WRITEBACK_CONTENT_H
#define STAGEFS_STAGING_WRITEBACK_CONTENT_H

#include "fs/meta/backing.h"
#include "fs/proto/backing.h"
#include "staging/common/batch.h"
#include "staging/writeback/content_calls.h"

/* On every node. Fills in the hooks `read`, `seek` and `recheck`. */
void content_init(struct backing_hooks *hooks);

/*
 * At the keeper: makes the drafts, or brings them up to date, side by side. A file that is open for writing, or that
 * changes meanwhile, gets as far as it can without an error, and is not whole; the next call writes only what differs.
 * One call at a time for each file. Waits.
 */
void content_write(struct draft *drafts, size_t count);

/* When a draft that is not whole has been removed. Does not wait. */
void content_forget(uint64_t ino);

/* Where an edition of a file lies. */
struct source {
	char *dir; /* absolute; the caller frees it */
	struct name name;
	struct stamp stamp; /* what it must still look like, unless it is a draft */
	bool is_draft;
};

/*
 * The keeper's, at node 0. For an edition that has landed, or was found, gives the latest that has; else the draft.
 * It first waits for the renames and other changes that bear on the file. It is called during content_write() too, so
 * it must not wait for that.
 */
int keeper_locate(uint64_t ino, uint32_t number, struct source *source);

/*
 * The keeper's, at node 0, when a reader has found the file other than keeper_locate() said. Returns 0 if that was
 * our own doing, or backing_renew() has taken in the new content; else tells the user, and returns
 * -E_CHANGED_OUTSIDE. It must not wait for content_write() either.
 */
int keeper_recheck(uint64_t ino);

/* Whether the backing directory itself is there: its file system may be away for a while. Waits. */
bool keeper_top_is_there(void);

#endif
