/* `stagectl in --replicate`: see struct replicator in staging/engine/engine.h. */
#ifndef STAGEFS_STAGING_COPIES_REPLICATE_H
#define STAGEFS_STAGING_COPIES_REPLICATE_H

void replicate_init(void);

#endif
