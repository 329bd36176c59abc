/* Works out a regular file's size, which stores hold which of its bytes, and which bytes are gone. */
#ifndef STAGEFS_STAGING_RESCUE_CONTENT_H
#define STAGEFS_STAGING_RESCUE_CONTENT_H

#include "staging/rescue/catalog.h"
#include "staging/rescue/copy.h"

enum loss_cause {
	LOSS_NO_STORE,
	LOSS_SHORT_OBJECT,
	LOSS_UNREADABLE,
	LOSS_UNWRITTEN,
	LOSS_NOT_COPIED,
	LOSS_IN_BACKING,
};

/* Keyed by the offset and the length. */
struct loss {
	struct row_key key;
	uint32_t volume;
	enum loss_cause cause;
};

/* What becomes of an inode that is no directory. */
struct file_outcome {
	uint64_t size;
	bool size_unknown; /* it may be longer */
	const char *doubt; /* why nothing is certain of it; or NULL */
	struct rows losses;
	struct temp_mark mark; /* if several hosts write it */
	bool has_bytes;	       /* some of them are copied */
	char *saved_as;	       /* where those lie, if it is not whole */
	int err;	       /* in writing it */
	bool has_attrs;
	bool is_begun; /* the first of its dentries has been dealt with */
};

/* Fills in `outcome`, adds to `slices`, and brings the inode's time up to date. */
void content_plan(const struct catalog *catalog, struct catalog_inode *inode, struct file_outcome *outcome,
		  struct rows *slices);
void outcome_lose(struct file_outcome *outcome, uint64_t offset, uint64_t end, uint32_t volume, enum loss_cause cause);

static inline bool outcome_is_whole(const struct file_outcome *outcome)
{
	return !outcome->doubt && !outcome->size_unknown && !outcome->losses.count;
}

#endif
