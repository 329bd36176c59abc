/*
 * The store files that this daemon has made or found, and what it last knew of each. An object is sparse, and made at
 * its first write, so without this, what someone has deleted or cut off would pass for a hole. Nothing waits.
 */
#ifndef STAGEFS_STORAGE_OBJECT_INDEX_H
#define STAGEFS_STORAGE_OBJECT_INDEX_H

#include <sys/stat.h>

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

/* Whether it holds only chunks of a file that the backing directory has, and so has no second copy. */
bool object_index_is_cached(uint32_t disk, uint64_t ino);
void object_index_set_cached(uint32_t disk, uint64_t ino, bool is_cached);
/* Whether the partner is known to have had a second copy. An object's length cannot tell: a write may be under way. */
bool object_index_is_copied(uint32_t disk, uint64_t ino);
void object_index_set_copied(uint32_t disk, uint64_t ino, bool is_copied);

/* What object_index_describe() needs to be told of a file. */
#define OBJECT_STATX (STATX_BASIC_STATS | STATX_BTIME)

static inline int64_t statx_time_ns(struct statx_timestamp time)
{
	return timespec_to_ns((struct timespec){ time.tv_sec, time.tv_nsec });
}

/* See disk_has_steady_attrs(). */
struct object_index_entry object_index_describe(const struct statx *file, bool has_steady_attrs);

#endif
