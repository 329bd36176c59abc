/* Requests to this node's staging worker (staging/common/request.h) that belong to no transfer. */
#ifndef STAGEFS_STAGING_WRITEBACK_BACKING_IO_H
#define STAGEFS_STAGING_WRITEBACK_BACKING_IO_H

#include "staging/common/channels.h"

struct worker_channel;

/* For every request. Each node finds its own, since their mounts may differ. The flusher's is stored. */
extern struct anchor backing_anchor;

/* Sets it to where the backing directory is now. Waits. */
int backing_find_anchor(void);
/* Whether this node is known to lack the backing directory itself, rather than to fail on it. Waits. */
bool backing_root_is_gone(void);

/* Waits for a channel, whose buffer requests then use. Hold one at a time, and never across a call that may read a
 * file.
 */
int backing_io_begin(struct worker_channel **channel);
char *backing_io_buffer(struct worker_channel *channel);
void backing_io_end(struct worker_channel *channel);

/* Returns the request's own result, which items without one get too. `channel` may be NULL if no buffer is needed. */
int backing_io_run(struct worker_channel *channel, struct batch *batch, struct request *request);

/* An empty batch with the absolute path `dir` at both ends. */
struct batch *backing_io_batch(const char *dir);

#endif
