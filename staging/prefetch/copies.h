/* Bringing data to the nodes that will read it: `stagectl in --replicate`, and `stagectl prefetch`. */
#ifndef STAGEFS_STAGING_PREFETCH_COPIES_H
#define STAGEFS_STAGING_PREFETCH_COPIES_H

/* In a fiber, after staging_init() and before rpc_start(). */
void copies_init(void);
/* In a fiber, before the store is closed: ends prefetching, and frees the copies. */
void copies_end(void);

#endif
