/*
 * What `up` decides once every node has described itself. `nodes` is the array of their answers to "prepare", each
 * with its "host" added. Each function that fails has said why, and returns the exit status.
 */
#ifndef STAGEFS_STAGECTL_PLAN_H
#define STAGEFS_STAGECTL_PLAN_H

#include "fs/control/json.h"

/* Prints the nodes' warnings: each once, however many nodes have it. */
void plan_warn(const json_t *nodes);
/* Refuses nodes that would mount on top of each other. */
int plan_check_mounts(const json_t *nodes);
/* Sets each node's "address". */
int plan_addresses(json_t *nodes);
/* Fills in `job_id`: a new one or, for --resume, that of the newest kept job, with each node's "folder". */
int plan_stores(json_t *nodes, bool resume, uint8_t *job_id);

#endif
