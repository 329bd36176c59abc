/*
 * With two copies, nothing that may depend on a change of the database leaves a node before that change would outlive
 * it. So calls, replies, and whatever else goes out pass this gate first, and leave it in the order of their arrival.
 */
#ifndef STAGEFS_NET_GATE_H
#define STAGEFS_NET_GATE_H

#include "fs/base/util.h"

extern struct gate {
	void (*wait)(void); /* NULL with one copy */
	/*
	 * Likewise. -EIO if this node may have been given up, and so must tell programs nothing and write nothing back.
	 * Either of two nodes that are cut off may be the one, and only `strictly` refuses both. May wait.
	 */
	int (*confirm)(bool strictly);
	/* Changes reach no other node, and none knows that. All passes, so that what the node has can be saved. */
	bool is_cut_off;
} gate;

/* -EIO while no change may be acknowledged to a program. Does not wait. */
static inline int gate_check(void)
{
	return gate.is_cut_off ? -EIO : 0;
}

/* Waits, and then returns gate_check(). */
static inline int gate_pass(void)
{
	if (gate.wait)
		gate.wait();
	return gate_check();
}

#endif
