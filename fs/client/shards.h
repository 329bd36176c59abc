/* Lists a directory, wherever its entries lie. */
#ifndef STAGEFS_CLIENT_SHARDS_H
#define STAGEFS_CLIENT_SHARDS_H

#include "fs/net/rpc.h"

/*
 * Makes a LIST call. If the directory is split, its home only leases the listing, and the entries come from one shard
 * after another. Those before a lost shard come first, and the next call fails.
 */
int shards_list(struct rpc *call);

#endif
