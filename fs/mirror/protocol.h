/* What a node asks of its partner, and of its witnesses. */
#ifndef STAGEFS_MIRROR_PROTOCOL_H
#define STAGEFS_MIRROR_PROTOCOL_H

#include "fs/net/rpc.h"

/* The gate waits for these, so they must wait for nothing that waits at the gate. */
#define RPC_MIRROR (RPC_UNHELD | RPC_UNGATED)

/* Numbers from 220. */
#define MIRROR_NAMES_OPS(X)

/* Numbers from 225. */
#define MIRROR_DATA_OPS(X)

#define MIRROR_OPS(X) MIRROR_NAMES_OPS(X) MIRROR_DATA_OPS(X)

#endif
