/* Lists a directory, wherever its entries lie. Both calls wait. */
#ifndef STAGEFS_PROTO_SHARDS_H
#define STAGEFS_PROTO_SHARDS_H

#include "fs/net/rpc.h"

/*
 * Makes a LIST call. If the directory is split, its home only leases the listing, and is asked for that with the first
 * piece alone. The entries then come as from shards_gather().
 */
int shards_list(struct rpc *call);
/*
 * Answers a LIST call from one shard after another, and leaves the reply's lease as it is. The entries before a lost
 * shard come first, and the next call fails.
 */
int shards_gather(struct rpc *call);

#endif
