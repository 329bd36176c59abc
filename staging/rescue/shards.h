/* Split directories, whose entries lie in all stores: which of those count, and what stands in for the lost ones. */
#ifndef STAGEFS_STAGING_RESCUE_SHARDS_H
#define STAGEFS_STAGING_RESCUE_SHARDS_H

#include "staging/rescue/catalog.h"

/* After catalog_close(): finds the split directories, gives them their times, and drops leftover entries. */
void shards_settle(struct catalog *catalog);
/* After catalog_settle(): makes the entries of lost shards again, from the names that inodes record. */
void shards_restore_names(struct catalog *catalog);

/* These need shards_settle(). */
bool dir_was_split(const struct catalog *catalog, uint64_t dir);
/* Whether that entry may be missing, or wrong. */
bool entry_is_in_gap(const struct catalog *catalog, uint64_t dir, uint64_t hash);
/* The same of any entry of the directory. */
bool dir_has_gap(const struct catalog *catalog, uint64_t dir);
/* The latest time at which the entry is known to have been right; or 0. */
int64_t entry_changed_ns(const struct catalog *catalog, const struct catalog_entry *entry);

#endif
