/* Which nodes hold replicas of a file, as its home remembers it: see fs/proto/replicas.h. Nothing here waits. */
#ifndef STAGEFS_META_COHERENCE_REPLICA_HOLDERS_H
#define STAGEFS_META_COHERENCE_REPLICA_HOLDERS_H

#include "fs/proto/replicas.h"

/* The version of a file that is gone. */
#define VERSION_GONE UINT64_MAX

void replica_holders_serve(void);
/* `version` is the file's present one. */
void replica_holders_add(const struct replica_id *id, uint64_t version, uint32_t node);
/* At every change of an inode's record: has the replicas of other versions withdrawn. */
void replica_holders_note(uint64_t ino, uint64_t version);

#endif
