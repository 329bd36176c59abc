/* Copying files out of stores that no daemon has open. */
#ifndef STAGEFS_STAGING_RESCUE_RESCUE_H
#define STAGEFS_STAGING_RESCUE_RESCUE_H

#include "fs/cluster/hosts.h"
#include "fs/cluster/launcher.h"
#include "fs/control/json.h"

struct rescue_request {
	char **stores; /* absolute */
	size_t nr_stores;
	const char *destination;
	bool overwrite;
	const char *job; /* the start of its id; or NULL */

	struct host_list hosts; /* empty if the stores are on this host */
	struct launch launch;
	bool (*is_launched)(const char *host);
	int64_t timeout_ns;
	size_t fan_out;

	void (*warn)(const char *text);
	/* Borrows the object, which docs/reference/rescue.md describes. */
	void (*problem)(const json_t *problem);
};

struct rescue_result {
	uint64_t files, directories, bytes;
	uint64_t found;	    /* of the files, those in lost+found */
	uint64_t backed;    /* files that are left to the backing directory */
	uint64_t conflicts; /* files in the way that were kept under another name */
	uint64_t incomplete, failed;
	uint64_t damaged_stores;
	json_t *missing_stores; /* objects with "node", and "disk" unless all of the node's are missing */
	bool unclean, interrupted;
};

/* Returns -errno if it has refused, or could not begin or end. Once `missing_stores` is set, the caller frees it. */
int rescue_run(const struct rescue_request *request, struct rescue_result *result, struct reason *why);

/* The rest of a run of stagefsd whose first order has this step. Returns the exit status. */
#define RESCUE_STEP "rescue"
int rescue_agent_main(const json_t *order, int order_fd, int answer_fd);

#endif
