/*
 * Passes a file's data and its chunk map down the tree of nodes whose root is its home (fs/cluster/tree.h).
 *
 * A request names a version of the file, and only home judges whether what it reads is of that version. So the nodes in
 * between need no lease and no recall, and may forget anything at any moment. Each asks its parent once for all who
 * want a chunk, and keeps that as an unasked replica, or for a few seconds in memory.
 *
 * Home gives data only if some node on the way has seen many readers of it, or the reader presumes so. Every failure
 * means only that the reader must go the ordinary way.
 */
#ifndef STAGEFS_CLIENT_PARCEL_H
#define STAGEFS_CLIENT_PARCEL_H

#include "fs/client/open_file.h"

/* Smaller files are judged as a whole, since each is read before anything could be learnt of it. */
#define SPREAD_LARGE_BYTES (8 * MIB)
/* A map is passed on only as far as this. */
#define PARCEL_MOST_EXTENTS 4096

/* How home reads what it passes on. */
typedef ssize_t parcel_reader(struct open_file *file, bool from_kernel, void *buffer, size_t len, uint64_t offset);

void parcels_serve(parcel_reader *reader);

/* Whether the chunk is in memory here, or on its way. Does not wait. */
bool parcel_is_here(const struct attr *attr, uint64_t chunk);

/* These wait. */

/* Reads within the file's size and one chunk. Returns `len`; -ENODATA if too few nodes want it; or another error. */
int parcel_read(const struct attr *attr, void *buffer, size_t len, uint64_t offset, bool is_presumed, bool *is_shared);
/*
 * Sets `extents` to the start of the map, in an array that the caller frees, and returns their number. If some of it
 * lies in the backing directory, home has done within LEASE_NS what it does before an open.
 */
int parcel_map(const struct attr *attr, uint32_t *generation, struct extent **extents);

#endif
