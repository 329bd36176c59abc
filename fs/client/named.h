/* Finds a name whose shard is lost, by the inode that records it (fs/meta/names/named.h). */
#ifndef STAGEFS_CLIENT_NAMED_H
#define STAGEFS_CLIENT_NAMED_H

#include "fs/proto/messages.h"

/* After a lookup gave -EIO. Gives that too unless the name's shard is lost and the inode is found. Waits. */
int find_named(uint64_t dir, const char *name, struct lookup_rep *entry);

#endif
