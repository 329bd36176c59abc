/* Directory entries, at the node that holds them. They are keyed by a hash of the name, which also orders listings. */
#ifndef STAGEFS_META_NAMES_ENTRY_H
#define STAGEFS_META_NAMES_ENTRY_H

#include "fs/net/rpc.h"
#include "fs/proto/names.h"

/* -ENOENT if there is none, -ENOSPC if another name has its hash, and -EREMOTE as from shard_check(). */
int entry_get(uint64_t dir, const char *name, struct entry *entry);
/* Within a change of the database. An inode number of 0 removes the entry. */
void entry_set(uint64_t dir, const char *name, struct entry entry);
/* -ENOTEMPTY if the directory has an entry; of a split one, in this node's range. */
int entry_check_empty(uint64_t dir);
/* One above the highest hash of the directory that this node holds. */
uint64_t entry_range_end(uint64_t dir);
/* Packs a listing as the reply to LIST. Returns how many entries it holds, and tells whether they are this node's
 * last, and the cookie of the last one if there is any. With `leases_own`, only the names of its own inodes are leased.
 */
int entry_list(const struct list_req *req, struct rpc *call, bool leases_own, bool *ends, uint64_t *cookie);

/* Before `name` in `dir` is said to be missing; with NULL, before `dir` is listed or said to be empty. Waits. */
int entry_import(uint64_t dir, const char *name);

#endif
