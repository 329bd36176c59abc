/* Finds the shared memory in which the library counts what it moves: see fs/proto/grant.h. */
#ifndef STAGEFS_PRELOAD_TALLIES_H
#define STAGEFS_PRELOAD_TALLIES_H

#include "fs/proto/grant.h"

/* Never NULL: if the grant's tally is out of reach, the daemon is told through `fd`, and nobody reads the result. */
struct grant_tally *tallies_find(int fd, const struct grant *grant);

#endif
