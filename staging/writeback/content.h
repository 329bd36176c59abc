/*
 * Files' content, on its way to and from the backing directory. The keeper, on node 0, decides what is written and
 * when, and gives it its name; the nodes that hold the data move it.
 */
#ifndef STAGEFS_STAGING_WRITEBACK_CONTENT_H
#define STAGEFS_STAGING_WRITEBACK_CONTENT_H

#include "fs/meta/backing.h"
#include "fs/proto/backing.h"
#include "staging/common/batch.h"
#include "staging/common/path.h"

/* On every node. Fills in the hooks `read` and `seek`. */
void content_init(struct backing_hooks *hooks);

/* A regular file's next edition, under a temporary name. */
struct draft {
	uint64_t ino;
	uint32_t edition; /* above every one that has landed */
	const char *dir;  /* absolute; it must not move during the call */
	/*
	 * Frees the chunks of a file that is open for writing, once the draft has them. From then on the draft holds
	 * the only copy, and must stay until it lands or the inode is gone.
	 */
	bool evict;
	/* Where the edition that it builds on is lost, leaves holes rather than fail with -E_CHANGED_OUTSIDE. */
	bool with_gaps;
	/* Of a file that is open for writing, copies only what the draft has never had, and not what was overwritten.
	 */
	bool quick;
	/* A file that is resting counts as closed. */
	bool may_rest;
	/* It gets no permissions yet. */
	bool stays_private;
	/* If it changes meanwhile, its writers may be held up for a moment: see holds.h. */
	bool may_hold;

	/* Results */
	int err;	    /* -ESTALE: the inode is gone. The draft may exist whatever the error. */
	bool whole;	    /* it is exactly `version`, with mode, times and attributes, and is flushed: it may land */
	bool torn;	    /* that version was not closed in good order */
	uint64_t version;   /* for backing_landed() */
	struct stamp stamp; /* of a draft that is whole */
	uint64_t written_bytes, freed_bytes;
};

/* Beside those of batch.h: chunks lie in a file that someone else has changed or removed. */
#define E_CHANGED_OUTSIDE 350
/* Chunks were evicted to a draft that someone else has removed. */
#define E_DRAFT_LOST 351
/* A node that was to write it lacks the backing directory. */
#define E_UNMOUNTED 352

/* Listings of the worker's leave it out, and temp_name_parse() knows it. */
struct name draft_name(uint64_t ino, uint32_t edition);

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
