/*
 * A node's share of a change of names, and the log that lets a restart complete or undo it. txn.h has the protocol.
 *
 * A share locks its steps, checks them, and recalls what they will alter. A prepared share is in the intent log, and
 * ends only with the decider's outcome: from the coordinator, or failing that from the decider itself.
 */
#ifndef STAGEFS_META_NAMES_INTENT_H
#define STAGEFS_META_NAMES_INTENT_H

#include "fs/meta/names/step.h"

/* A change's id is its coordinator's incarnation, above a counter of this many bits. */
#define ID_COUNTER_BITS 40

/* Registers the handlers, and locks again what the log holds. */
void intent_serve(void);
/* Starts to ask for the outcome of what the log held. */
void intent_recover(void);

/*
 * The handlers, for a coordinator on this node, which alone can supply a `newborn`. Both return -EAGAIN if they would
 * have to wait for another change and may not; intent_decide() also if the change was given up in the meantime.
 */
int intent_prepare(const struct txn_req *req, const struct step *steps, size_t count, const struct newborn *newborn);
int intent_decide(const struct txn_req *req, const struct step *steps, size_t count, const struct newborn *newborn,
		  struct txn_rep *rep);

/* Waits until no prepared change would conflict with `probe`. -EIO if its decider is lost. */
int intent_wait(const struct step *probe);
/* Whether a prepared change would give the inode a name, or take one. Does not wait. */
bool intent_changes_links(uint64_t ino);
/* Waits for the changes in `dir` that may have returned to their callers long since, unless their deciders are lost. */
void intent_catch_up(uint64_t dir);
/* The pause before `node` is asked again. If it is lost, that lasts until some node has returned. */
void intent_pause(uint32_t node);
/* Whether a change that has checked its steps would conflict with `probe`. Does not wait. */
bool intent_is_held(const struct step *probe);

#endif
