/* The changes of names that are under way at this node, and waiting for those that conflict with another. */
#ifndef STAGEFS_META_NAMES_PENDING_H
#define STAGEFS_META_NAMES_PENDING_H

#include "fs/loop/loop.h"
#include "fs/proto/names.h"

/* Stored, up to the last step in use. */
struct intent {
	struct txn_req req;
	struct step steps[MAX_STEPS];
};

/* This node's steps of one change. */
struct share {
	struct list link;
	struct intent intent;
	size_t nr_steps;
	struct lease *bars[3 * MAX_STEPS];
	size_t nr_bars;
	bool prepared;
	struct timer overdue;
	struct waitq ended;
};

struct share *pending_add(const struct txn_req *req, const struct step *steps, size_t count);
/* Recalls the leases on what it will alter, and grants none until it ends. Waits. */
void pending_bar_leases(struct share *share);
void pending_end(struct share *share);
/* All of them, linked by `link`. */
struct list *pending_shares(void);

/* Returns once no other change conflicts. -EAGAIN if it would have to wait and may not; -EIO if one is stuck. */
int pending_admit(const struct step *steps, size_t count, bool may_wait);
/* Waits until no prepared change would conflict with `probe`. -EIO if its decider is lost. */
int pending_wait(const struct step *probe);
/* Whether a prepared change would give the inode a name, or take one. Does not wait. */
bool pending_changes_links(uint64_t ino);
/* Whether any change holds an entry of the directory. Does not wait. */
bool pending_changes_entries(uint64_t dir);
/* Waits for the changes in `dir` that may have returned to their callers long since, unless their deciders are lost. */
void pending_catch_up(uint64_t dir);
/* Whether a change that has checked its steps would conflict with `probe`. Does not wait. */
bool pending_is_held(const struct step *probe);
/* Whether the inode certainly has the name that it records, so that this can stand in for an entry that is lost. */
bool name_is_sure(const struct inode *inode);

#endif
