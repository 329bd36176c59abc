/*
 * Which of a node's daemons and stores still count, in a job with two copies. Each has an epoch, and a command that
 * gives the node up raises what is asked of them. Every store keeps what it has heard of that in its file "lineage".
 * A lineage is a JSON object with a member for each node that was ever given up. Its numbers only rise.
 */
#ifndef STAGEFS_STAGING_RESCUE_LINEAGE_H
#define STAGEFS_STAGING_RESCUE_LINEAGE_H

#include "fs/control/json.h"

#define LINEAGE_FILE "lineage"

/* The lowest epochs that count. */
struct least_epochs {
	uint32_t daemon;
	uint32_t names; /* of a store's database, which a stand-in outdates */
	uint32_t data;	/* of a store at all, which a rebuild outdates */
};

struct least_epochs lineage_get(const json_t *lineage, uint32_t node);
/* These return whether anything has risen. `news` may be any value, or NULL. */
bool lineage_raise(json_t *lineage, uint32_t node, struct least_epochs least);
bool lineage_merge(json_t *lineage, const json_t *news);

/* These block. A store without the file gives an empty lineage. */
json_t *lineage_read(int store_fd);
/* Adds to the file in the folder `store`, and flushes it. Several processes may do so at once. */
int lineage_record(const char *store, const json_t *news);

#endif
