/* Makes the same call to some nodes: directly if they are few, and else along a tree of those nodes (broadcast.h). */
#ifndef STAGEFS_NET_MULTICAST_H
#define STAGEFS_NET_MULTICAST_H

#include "fs/net/rpc.h"

/*
 * As rpc_ask() to each of `nodes`, for a call that does no harm if it comes twice or late. Fills in a result for each,
 * and unless `reps` is NULL, a reply for each that succeeds. Returns the first error.
 */
int multicast_ask(const uint32_t *nodes, size_t count, uint32_t op, const void *req, int *results, void *reps);

#endif
