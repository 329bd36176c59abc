/*
 * Stands in for a lost shard: finds the inode here that records a given name as its own.
 *
 * No change can take that name from it without a step here, so a find is right wherever the shard is and whatever it
 * does. Finding nothing proves nothing.
 */
#ifndef STAGEFS_META_NAMES_NAMED_H
#define STAGEFS_META_NAMES_NAMED_H

void named_serve(void);

#endif
