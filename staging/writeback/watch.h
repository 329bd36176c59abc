/*
 * Shows on the mount what someone else changes in the backing directory. Nothing is polled: a node that uses a name, an
 * inode or a listing has node 0 look at it again, if that was not done lately. So an idle job costs nothing.
 *
 *   watch.c          asks, and answers; or passes a question on, as a relay (fs/client/relay.h)
 *   watch_budget.c   decides which uses are worth a look, on each node and once more at node 0 for the whole job
 *   refresh.c        at node 0: looks, and decides what follows for the mount
 *   adopt.c          at node 0: changes the mount's names and the backing index together
 */
#ifndef STAGEFS_STAGING_WRITEBACK_WATCH_H
#define STAGEFS_STAGING_WRITEBACK_WATCH_H

#include "fs/proto/backing.h"
#include "staging/writeback/oplog_pack.h"

/* On every node. Fills in the hook `use`. */
void backing_watch_init(struct backing_hooks *hooks);
/* At node 0: an inode has just been imported or written back, or a directory listed, so it needs no look yet. */
void watch_note_current(const struct attr *attr);
void watch_note_listed(uint64_t dir);
/*
 * At node 0, before a name is looked for in a directory that is not listed: whether it has been missed so often just
 * now that the answer is to stand for a moment.
 */
bool watch_is_polled(uint64_t dir, const char *name);
void watch_note_missed(uint64_t dir, const char *name);

/* refresh.c. These wait. -EBUSY: the job has changed it too, and write-back comes first. */
int refresh_inode(uint64_t ino);
int refresh_name(uint64_t dir, const char *name);
/* Lists the directory unless its change time is `*listed_ns`, and sets that. Returns how many names it has read. */
int64_t refresh_listing(uint64_t dir, int64_t *listed_ns);
/* The mode for an inode that goes on with the ACL that it has: their ACL's mask must not pass for the group's rights.
 */
uint32_t refresh_mode(uint64_t ino, const struct stat_query *query);

/* A change of one name on the mount, to what the backing directory has there. */
struct adoption {
	uint64_t dir;
	const char *name;
	struct backing_dentry old; /* `ino` is 0 if the name is new */
	uint64_t old_version;	   /* of a file: it is left alone unless it still has this, and no writer */
	bool keeps_old;		   /* under a conflict name */
	const struct stat_query *found;
};

/* Around adopt() and the look that it rests on: no pass goes on from its notes meanwhile. */
void adoptions_lock(void);
void adoptions_unlock(void);
int adopt(const struct adoption *adoption);
/* Returns once the backing index has every name that the mount has taken in; or with `ino`, that inode's. */
void adoptions_settle(uint64_t ino);

#endif
