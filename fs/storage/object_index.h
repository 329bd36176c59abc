/*
 * The store files that this daemon has made or found, and what it last knew of each. An object is sparse, and made at
 * its first write, so without this, what someone has deleted or cut off would pass for a hole. Nothing waits.
 */
#ifndef STAGEFS_STORAGE_OBJECT_INDEX_H
#define STAGEFS_STORAGE_OBJECT_INDEX_H

#include "fs/base/util.h"

struct object_index_entry {
	uint64_t length;   /* the file is at least so long */
	uint32_t identity; /* a hash of its inode's number and birth; 0 if unknown */
	uint32_t modified; /* a hash of its modification time; likewise */
};

void object_index_add(uint32_t disk, uint64_t ino);
void object_index_remove(uint32_t disk, uint64_t ino);
/* NULL if there is no such file. Borrowed until the next wait. */
struct object_index_entry *object_index_find(uint32_t disk, uint64_t ino);

#endif
