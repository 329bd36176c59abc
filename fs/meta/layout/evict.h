/*
 * Frees chunks that the backing directory holds too, at their file's home. As in a spill, the owner is fenced first,
 * and gives up its bytes only when the map no longer points to them.
 */
#ifndef STAGEFS_META_LAYOUT_EVICT_H
#define STAGEFS_META_LAYOUT_EVICT_H

#include "fs/meta/file.h"

void evict_serve(void);
/* For the holder of the mutex: all of a file that is INODE_BACKED. -EBUSY if some of it is in direct use. */
int evict_all(struct file *file);

/* Chunks of a file that may be open for writing, and have been copied to a temporary file. */
struct temp_range {
	uint64_t ino, first, end;
	uint32_t revision;
	/* Whether the temporary file has what `volume`, which is fenced, holds of the chunk. Waits. */
	bool (*is_in_temp)(const struct temp_range *range, uint32_t volume, uint64_t chunk);
};

/* Returns how many bytes that has freed, or -errno. */
int64_t evict_to_temp(const struct temp_range *range);

#endif
