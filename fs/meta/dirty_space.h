/*
 * How much room the files of this home take that the backing directory does not hold. All other data can be evicted, so
 * statfs counts it as free. Nothing is kept until somebody first asks.
 */
#ifndef STAGEFS_META_DIRTY_SPACE_H
#define STAGEFS_META_DIRTY_SPACE_H

void dirty_space_serve(void);

#endif
