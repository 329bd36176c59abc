/* Carrying out requests (request.h) on either side of a copy: in the mount, or through some node's worker. */
#ifndef STAGEFS_STAGING_COPY_SIDE_H
#define STAGEFS_STAGING_COPY_SIDE_H

#include "staging/common/lanes.h"
#include "staging/copy/share.h"

/* lane.c: the daemon's end of the worker process. */

struct lane;

/* Waits for a free lane, and starts the worker if need be. Hold one at a time. `share` may be NULL for a guest. */
int lane_get(struct share *share, bool guest, struct lane **found);
void lane_put(struct lane *lane);
struct lane_memory *lane_memory(struct lane *lane);
/* Has the worker carry out what the lane holds. Gives up if it hangs after the share has stopped. */
int lane_call(struct share *share, struct lane *lane);
/* The node has transfers, or has none left; soon after that the worker ends. */
void lanes_wake(void);
void lanes_rest(void);
/* Likewise, for users of the worker other than transfers. These two are counted. */
void lanes_hold(void);
void lanes_release(void);
/* Ends the worker now, and for good. */
void lanes_stop(void);

/* side.c */

void sides_init(void);
/*
 * Returns the request's own result; if that is an error, requests on items give it to each. `lane` is the caller's,
 * whose buffer the request uses; or NULL for a request that needs none.
 */
int side_run(struct share *share, struct batch *batch, struct request *request, struct lane *lane);
/* Through this node's worker, outside any transfer. */
int side_run_here(struct batch *batch, struct request *request, struct lane *lane);
/* For a request with nothing more to say. */
int side_do(struct share *share, struct batch *batch, enum end end, enum request_op op, uint32_t flags,
	    struct lane *lane);
/* Opens a batch's only item, and turns `request` into the one to use on its handle. */
int side_open(struct share *share, struct batch *batch, struct request *request);

/* inside.c and follow.c */

int inside_run(struct request *request, struct batch *batch, char *buffer);
/* Follows the symbolic link that an item of the mount is. Gives where it leads, which the caller frees. */
int inside_follow(struct share *share, const struct batch *batch, const struct item *item, struct folder *found);
/* Whether such a link holds an absolute path into the mount. */
bool inside_leads_in(const struct share *share, const struct item *link);

/* probe.c: which nodes see the same outside paths as the node that was asked. */

/* Collects, on the leader, one path for each outside file system that a transfer touches. */
struct scout;

struct scout *scout_begin(struct share *share);
void scout_add(struct scout *scout, enum end end, const char *path);
/* Frees the scout, and returns the "probes" of the transfer's options. */
json_t *scout_end(struct scout *scout);
/*
 * Checks that the node that was asked sees the directories that stagectl saw, which may have run on another host or in
 * a container. Returns the path of one that it does not, which the caller frees; or NULL.
 */
char *probe_witnesses(struct share *share, const json_t *witnesses);
/* Sets share->via. Without probes, everything goes through the node that was asked. */
void probe_choose_ways(struct share *share, const json_t *probes);

#endif
