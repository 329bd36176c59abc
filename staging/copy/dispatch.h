/* Carrying out requests (request.h) at either end of a copy: in the mount, or through some node's worker. */
#ifndef STAGEFS_STAGING_COPY_DISPATCH_H
#define STAGEFS_STAGING_COPY_DISPATCH_H

#include "staging/common/channels.h"
#include "staging/copy/mover.h"

/* channel.c: the daemon's end of the worker process. */

struct worker_channel;

/* Waits for a free channel, and starts the worker if need be. Hold one at a time. `mover` may be NULL for another
 * node's request. */
int channel_get(struct mover *mover, bool remote, struct worker_channel **found);
void channel_put(struct worker_channel *channel);
struct channel_memory *channel_memory(struct worker_channel *channel);
/* Has the worker carry out what the channel holds. Gives up if it hangs after the mover has stopped. */
int channel_call(struct mover *mover, struct worker_channel *channel);
/* These count the users of the worker, which ends soon after the last has gone. */
void channels_hold(void);
void channels_release(void);
/* Ends the worker now, and for good. */
void channels_stop(void);

/* dispatch.c */

void dispatch_init(void);
/*
 * Returns the request's own result; if that is an error, requests on items give it to each. `channel` is the caller's,
 * whose buffer the request uses; or NULL for a request that needs none.
 */
int dispatch(struct mover *mover, struct batch *batch, struct request *request, struct worker_channel *channel);
/* Through this node's worker, outside any transfer. */
int dispatch_here(struct batch *batch, struct request *request, struct worker_channel *channel);
/* For a request with nothing more to say. */
int dispatch_op(struct mover *mover, struct batch *batch, enum end end, enum request_op op, uint32_t flags,
		struct worker_channel *channel);
/* Opens a batch's only item, and turns `request` into the one to use on its handle. */
int dispatch_open(struct mover *mover, struct batch *batch, struct request *request);

/* mount_ops.c and follow.c */

int mount_run(struct request *request, struct batch *batch, char *buffer);
/* Follows the symbolic link that an item of the mount is. Gives where it leads, which the caller frees. */
int mount_follow(struct mover *mover, const struct batch *batch, const struct item *item, struct folder *found);
/* Whether such a link holds an absolute path into the mount. */
bool mount_leads_in(const struct mover *mover, const struct item *link);

/* probe.c: which nodes see the same external paths as the node that was asked. */

/* Collects, on the leader, one path for each external file system that a transfer touches. */
struct probe_set;

struct probe_set *probe_set_begin(struct mover *mover);
void probe_set_add(struct probe_set *set, enum end end, const char *path);
/* Frees the set, and returns the "probes" of the transfer's options. */
json_t *probe_set_end(struct probe_set *set);
/*
 * Checks that the node that was asked sees the directories that stagectl saw, which may have run on another host or in
 * a container. Returns the path of one that it does not, which the caller frees; or NULL.
 */
char *probe_witnesses(struct mover *mover, const json_t *witnesses);
/* --max-writers: the first so many nodes, counted from the one that was asked, write for all. */
uint32_t probe_writer_for(const struct options *options, uint32_t node);
/* Sets mover->via. Without probes, everything goes through the node that was asked. */
void probe_choose_ways(struct mover *mover, const json_t *probes, uint32_t guide);

/*
 * The tag of a transfer's temporary files. Write-back's have the job's own, and may hold the only copy of their data.
 * So where both can meet, a transfer's differ, and it may remove all that have this one.
 */
uint32_t transfer_tag(bool in_mount);

#endif
