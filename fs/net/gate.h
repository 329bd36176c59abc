/*
 * With two copies, nothing that may depend on a change of the database leaves a node before that change would outlive
 * it. So calls, replies, and whatever else goes out pass this gate first, and leave it in the order of their arrival.
 */
#ifndef STAGEFS_NET_GATE_H
#define STAGEFS_NET_GATE_H

#include "fs/base/util.h"

extern struct gate {
	void (*wait)(void); /* NULL with one copy */
	/* Likewise. -EIO if this node may have been given up: it must tell programs nothing, and write nothing back. */
	int (*confirm)(void);
	/* Changes reach no other node, and none knows that. What saves the node's files passes, and no more. */
	bool is_cut_off;
	uint64_t nr_cuts; /* how often it has become so */
} gate;

/* -EIO while no change may be acknowledged to a program. Does not wait. */
static inline int gate_check(void)
{
	return gate.is_cut_off ? -EIO : 0;
}

/* For a change that began at `nr_cuts`. It may have passed the open gate, even if that holds again by now. */
static inline int gate_check_since(uint64_t nr_cuts)
{
	return gate.nr_cuts == nr_cuts ? gate_check() : -EIO;
}

/* Waits, and then returns gate_check(). */
static inline int gate_pass(void)
{
	if (gate.wait)
		gate.wait();
	return gate_check();
}

#endif
