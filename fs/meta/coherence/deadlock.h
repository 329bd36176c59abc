/*
 * Finds cycles of processes that wait for each other's fcntl locks. A file's home knows who holds its locks, and a
 * process's node what it waits for, so the search goes from one to the other.
 */
#ifndef STAGEFS_META_COHERENCE_DEADLOCK_H
#define STAGEFS_META_COHERENCE_DEADLOCK_H

#include "fs/proto/lockset.h"

/* At home: whether a holder that stands in the way of `wanted` waits, in the end, for the search's origin. Waits. */
bool deadlock_search(struct list *held, const struct lock *wanted, struct deadlock_req search);

#endif
