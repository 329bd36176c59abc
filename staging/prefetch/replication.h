/* Bringing data to the nodes that will read it: `stagectl in --replicate`, and `stagectl prefetch`. */
#ifndef STAGEFS_STAGING_PREFETCH_REPLICATION_H
#define STAGEFS_STAGING_PREFETCH_REPLICATION_H

/* In a fiber, after staging_init() and before rpc_start(). */
void replication_init(void);
/* In a fiber, before the store is closed: ends prefetching, and frees the replicas. */
void replication_end(void);

#endif
