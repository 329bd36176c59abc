/* Whether the daemon is running short of memory. For the holder of the node lock. */
#ifndef STAGEFS_BASE_MEMORY_H
#define STAGEFS_BASE_MEMORY_H

#include "fs/base/util.h"

/*
 * Whether `ulimit -v`, `ulimit -d` or the kernel leave only enough to finish what has been begun. Requests then start a
 * few at a time, and whatever would hold memory for long is refused.
 */
bool memory_is_short(void);
/* Whether so much more could be mapped, and leave half of that. */
bool memory_has_room(size_t bytes);
/* Whether a cache that holds `size` has reached its limit: `most`, or a small part of that before memory gets short. */
bool memory_bounds(size_t size, size_t most);
/* After mapping some. */
void memory_has_grown(void);

#endif
