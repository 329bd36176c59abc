/*
 * The store files that this daemon has made or found, and what it last knew of each. A part is sparse, and made at its
 * first write, so without this, what someone has deleted or cut off would pass for a hole. Nothing waits.
 */
#ifndef STAGEFS_STORAGE_OBJECT_INDEX_H
#define STAGEFS_STORAGE_OBJECT_INDEX_H

#include "fs/base/util.h"

struct roster_entry {
	uint64_t length;   /* the file is at least so long */
	uint32_t identity; /* a hash of its inode's number and birth; 0 if unknown */
	uint32_t modified; /* a hash of its modification time; likewise */
};

void roster_add(uint32_t disk, uint64_t ino);
void roster_remove(uint32_t disk, uint64_t ino);
/* NULL if there is no such file. Borrowed until the next wait. */
struct roster_entry *roster_find(uint32_t disk, uint64_t ino);

#endif
