/* Finds the objects that a resumed store has lost, or that have been shortened. */
#ifndef STAGEFS_NODE_OBJECT_CHECK_H
#define STAGEFS_NODE_OBJECT_CHECK_H

#include "fs/base/util.h"

void object_check_serve(void);
/* For a daemon that returns to a running job, before it serves anyone: each object waits for its home's check. */
void object_check_require(void);
/*
 * In a fiber of a daemon that has resumed a store, before it mounts: fails if an object of one of its inodes is
 * missing or too short. After object_check_require(), it checks this node's objects instead, whoever is their home.
 */
int object_check_run(struct reason *why);

#endif
