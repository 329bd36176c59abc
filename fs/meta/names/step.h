/* What each step of a change of names requires and does, at the node that holds its record. Nothing here waits. */
#ifndef STAGEFS_META_NAMES_STEP_H
#define STAGEFS_META_NAMES_STEP_H

#include "fs/meta/inode.h"

/* A rename has the most: two entries and two inodes. */
#define MAX_STEPS 4

/* What STEP_NEW brings into being. Its home is the coordinator, so this never travels. */
struct newborn {
	struct inode inode;
	const char *target; /* of a symbolic link */
};

uint32_t step_node(const struct step *step);
/* Whether a step that came in a message or from the store is well formed. */
bool step_is_valid(const struct step *step);
/* Whether two changes that have these steps must wait for each other. */
bool step_conflicts(const struct step *a, const struct step *b);
/* Whether the step needs new room in the database. */
bool step_grows(const struct step *step);
/* Whether it changes its directory's link count. */
bool step_changes_links(const struct step *step);

/* Whether the step can be taken now. -ESTALE: the entry is no longer what the coordinator found. */
int step_check(const struct step *step);

/* These three work within a change of the database. A new inode exists from before its name is decided. */
void step_prepare(const struct newborn *newborn);
void step_undo(const struct step *step);
void step_apply(const struct step *step, const struct txn_req *req);
/* After the change that applied it is committed. */
void step_applied(const struct step *step);

#endif
