/* In a job with two copies, a node may be found twice: in its own store, and in its partner's. */
#ifndef STAGEFS_STAGING_RESCUE_CHOOSE_H
#define STAGEFS_STAGING_RESCUE_CHOOSE_H

#include "staging/rescue/catalog.h"

/*
 * Leaves in catalog.stores either each node's own folders or those of its second copy, and tells `warn` why where
 * that is news. Returns whether it had to take a store whose names are out of date.
 */
bool choose_copies(struct catalog *catalog, void (*warn)(const char *text));

#endif
