/*
 * Judging the stores and second copies of a job with two copies, from their files alone. No store can tell by itself
 * that it is out of date, so each host reads its own stores' evidence, and the command that has all of it decides.
 */
#ifndef STAGEFS_STAGING_RESCUE_EVIDENCE_H
#define STAGEFS_STAGING_RESCUE_EVIDENCE_H

#include "fs/control/json.h"

/* Of one of a node's folders, as a new object; NULL unless it is a store of a job with two copies. Blocks. */
json_t *evidence_read(int store_fd);
/* Takes over an array of those, all of one job, and returns what they say together. That has a "lineage" (lineage.h).
 */
json_t *evidence_sum(json_t *all);

enum standing {
	STORE_CURRENT,
	STORE_BEHIND,	/* a stand-in has served its node since, so the names are those of the second copy */
	STORE_GIVEN_UP, /* its node has been rebuilt */
};

enum standing evidence_standing(const json_t *sum, const json_t *evidence);
/* NULL if the second copy of `node` holds all that it has acknowledged. Else words on why it may not. */
const char *evidence_against_copy(const json_t *sum, uint32_t node, uint32_t nr_nodes);

#endif
