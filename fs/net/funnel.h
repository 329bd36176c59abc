/*
 * For a small call that many nodes make to one. It climbs a tree whose root is the callee, and each relay passes on in
 * one bundle what has come to it within a few milliseconds. So the callee hears from only a few nodes.
 *
 * Only a success counts on that way. After anything else, or a tenth of the timeout, the caller makes the call itself.
 * So failures are those of rpc_call(), but the handler may run twice, and after the caller has gone on.
 */
#ifndef STAGEFS_NET_FUNNEL_H
#define STAGEFS_NET_FUNNEL_H

#include "fs/net/rpc.h"

/* As rpc_call(), also in `from`. A handler that waits holds up the calls of that operation that came with it. */
int funnel_call(uint32_t node, uint32_t op, struct rpc *call);

/* Before rpc_start(): has this node relay the calls of others, and take in their bundles. */
void funnel_serve(void);

#endif
