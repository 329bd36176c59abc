/* A node joins a pass when work first reaches it, so a small transfer involves few nodes. */
#ifndef STAGEFS_STAGING_COPY_JOIN_H
#define STAGEFS_STAGING_COPY_JOIN_H

#include "staging/copy/mover.h"

void join_init(void);
/* Returns this node's mover for the pass, and joins first if there is none. mover_put() follows. */
int mover_get(uint64_t pass, struct mover **found);

/* Takes the batch over. */
typedef int batch_handler(struct mover *mover, struct batch *batch, struct rpc *call);
/* Serves a mover_call_with_batch(), whose batch starts at `offset` in the payload. */
int mover_serve_batch(struct rpc *call, uint64_t pass, size_t offset, batch_handler *handler);

#endif
