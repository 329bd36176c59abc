/* `stagectl in --replicate`: see struct replicator in staging/copy/engine.h. */
#ifndef STAGEFS_STAGING_PREFETCH_REPLICATE_H
#define STAGEFS_STAGING_PREFETCH_REPLICATE_H

void replicate_init(void);

#endif
