/*
 * Decides when a file is opened and read along the tree of nodes (parcel.h), and not at its home and its owners.
 *
 * That is tried only under a lease that many nodes hold. Even then each may want other bytes, as in a restart. So a
 * reader that is refused goes the ordinary way for longer and longer before it tries again, and one that has met
 * others presumes for a while that they will follow.
 */
#ifndef STAGEFS_CLIENT_SPREAD_H
#define STAGEFS_CLIENT_SPREAD_H

#include "fs/client/open_file.h"

/* Whether the file's next read would be tried that way. Does not wait. */
bool spread_is_likely(struct open_file *file);
/* Many have read the small file that this node has just opened the ordinary way. Does not wait. */
void spread_note_company(void);

/* These wait. */

/* Learns the start of the map, once while the file is open. Returns whether it has, and the lease still holds. */
bool spread_learn_map(struct open_file *file);
/* Before a first open: does what home would have to be asked for. Returns whether a leased open will do then. */
bool spread_prepare_open(struct open_file *file, enum pin wanted);
/* If many nodes hold the lease, keeps it going, and returns when it ends; else 0. */
int64_t spread_extend_lease(struct open_file *file);
/* Reads at most to the chunk's end. Returns how much; 0 if the ordinary way is to be taken. */
size_t spread_read(struct open_file *file, void *buffer, size_t len, uint64_t offset);

#endif
