/*
 * A stand-in serves a lost node from its second copy, so that `out`, `flush` and `down` find everything. It is a daemon
 * that the node's partner starts, with no mount and no control socket. Its own store is thrown away: it changes no
 * data, and its changes of names go to the second copy, from which the node takes them when it returns.
 */
#ifndef STAGEFS_STAGEFSD_STAND_IN_H
#define STAGEFS_STAGEFSD_STAND_IN_H

#include "fs/base/util.h"
#include "fs/control/json.h"

/* In a fiber: gives up each node that does not answer and can have a stand-in. Returns whether any has got one. */
bool stand_ins_start(void);
/* In a fiber: ends the one that this node has started. */
void stand_in_end(void);
void stand_in_init(void);

/* The stand-in's own first step, in place of "prepare". */
int order_stand_in(const json_t *order, json_t *answer, struct reason *why);

#endif
