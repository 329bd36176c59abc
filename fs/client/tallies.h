/* The daemon's side of the preload library's tallies: see fs/proto/grant.h. Nothing here waits. */
#ifndef STAGEFS_CLIENT_TALLIES_H
#define STAGEFS_CLIENT_TALLIES_H

#include "fs/client/open_file.h"

/* Gives the handle a tally if it has none, and names it in the grant. */
void tally_describe(struct handle *handle, struct grant *grant);
void tally_end(struct handle *handle);
/* Moves what all processes have counted so far to the node's counters. */
void tallies_collect(void);

#endif
