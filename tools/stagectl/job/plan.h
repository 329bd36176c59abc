/*
 * What `up` decides once every node has described itself. `nodes` is the array of their answers to "prepare", each
 * with its "node" and "host" added. Each function that fails has said why, and returns the exit status.
 */
#ifndef STAGEFS_STAGECTL_JOB_PLAN_H
#define STAGEFS_STAGECTL_JOB_PLAN_H

#include "fs/control/json.h"

/* Prints the nodes' warnings: each once, however many nodes have it. */
void plan_warn(const json_t *nodes);
/* Refuses nodes that would mount on top of each other. */
int plan_check_mounts(const json_t *nodes);
/* With two copies, and all of a job's nodes: that no node shares its host with its partner, unless all do. */
int plan_check_partners(const json_t *nodes, bool only_warns);
/* Sets each node's "address". */
int plan_addresses(json_t *nodes);
/* The same for a node that had the address `old`, and is to meet one that has the address `running`. */
int plan_return_address(json_t *node, json_t *old, const json_t *running);

/* plan_resume.c. Here `hosts` are the answers to "discover" or "prepare", in the order typed, each with its "host". */

/* Warns of the newest kept job but that of `except`, which may be NULL. */
void plan_warn_of_old_stores(const json_t *hosts, const char *except);
/* How many nodes the job has that plan_resume() will try; 0 if there is none. */
int64_t plan_count_kept_nodes(const json_t *hosts);
/* The ID of that job, borrowed; NULL if there is none with a node for each host. */
const char *plan_job_to_resume(const json_t *hosts);
/* Picks the newest job that can be resumed, and sets each host's "row" to the one of its "kept" that it is to open. */
int plan_resume(json_t *hosts, uint8_t *job_id);
/* The row in a host's "kept" for that node of that job, or NULL. */
json_t *find_store_row(const json_t *host, const char *job_id, int64_t node);

#endif
