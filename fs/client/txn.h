/*
 * Changes of names, which may span homes: all or nothing, whichever node dies.
 *
 * The node that asks is the coordinator. The node of step 0 is the decider. Every other node that holds a step
 * prepares its share; then the decider takes its own steps and records the outcome in one change of its database;
 * then the others finish. So a change within one node is one call, and a create in another's directory one message.
 * Only the first node to be asked may wait for another change. A later one refuses, and the coordinator starts over.
 */
#ifndef STAGEFS_CLIENT_TXN_H
#define STAGEFS_CLIENT_TXN_H

#include "fs/proto/names.h"

struct txn {
	struct step steps[MAX_STEPS];
	size_t nr_steps;
	const struct newborn *newborn;	  /* for STEP_NEW */
	bool from_kernel, kernel_carries; /* see KERNEL_CARRIES */
	/* If set, it is called under the job-wide lock on moving directories, and an error ends the change. */
	int (*check_move)(const struct txn *txn);
	/* Results */
	int64_t time_ns;
	int64_t name_until_ns; /* the lease on the name that step 0 set */
};

/* Adds a step, and returns it for the caller to fill in further. `name` is valid, or NULL. */
struct step *txn_add(struct txn *txn, enum step_kind kind, uint64_t dir, const char *name, uint64_t ino);

/* Fails as step_check() does. After -EIO the change may still happen. */
int txn_run(struct txn *txn);

#endif
