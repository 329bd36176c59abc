/*
 * fsync at a file's home: flushes its objects, its records, and those of every directory on the path to it. Such an
 * inode gets a mark, which tells a rescue what was promised, and keeps its data from being freed ahead of the records.
 */
#ifndef STAGEFS_META_SYNC_H
#define STAGEFS_META_SYNC_H

#include "fs/meta/inode.h"

void sync_serve(void);
/* The inode has got a name here, so the next fsync of a directory flushes its home too. */
void sync_note_entry(uint64_t ino);

/*
 * Before some of a file's data is freed: flushes the records that say so, if the file has a mark. A disk that fails
 * must not keep anyone from making room, so that is no error. Waits.
 */
void sync_before_freeing(uint64_t ino);
/* The same for a file that the backing directory holds, which needs that only once. */
void sync_before_evicting(uint64_t ino);
/*
 * Before `count` orphans are deleted: returns how many nodes must flush before their data is freed, so that no name
 * that was flushed leads to it. `nodes` has room for 2 * count + 1. Does not wait.
 */
size_t sync_list_nodes(const uint64_t *inos, size_t count, uint32_t *nodes);
/* Passes over those that fail, or are slow to answer. */
void sync_nodes(const uint32_t *nodes, size_t count);

#endif
