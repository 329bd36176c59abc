/* Brings chunks from the backing directory into this node's store; fs/meta/layout/load.h has home's side. All may wait.
 */
#ifndef STAGEFS_STORAGE_LOAD_H
#define STAGEFS_STORAGE_LOAD_H

#include <sys/types.h>

#include "fs/base/util.h"

/* A load's own requests to its object pass every fence: load_void() stops those that must not. */
#define LOAD_GENERATION UINT32_MAX

void loads_serve(void);

/*
 * Loads chunk `first`, and up to `end` if it can, or waits for whoever is loading it. After 0 the caller looks for the
 * chunk again. -ENOSPC if no room can be made by evicting.
 */
int load_chunks(uint64_t ino, uint64_t first, uint64_t end);
/* The chunk at `offset`, which is to be changed: waits for room, and else has another node load it. */
int load_for_writing(uint64_t ino, uint64_t offset);
/* Reads within one chunk, and keeps nothing. Returns how much; -ESTALE if the caller must look for the chunk again. */
int load_past_store(uint64_t ino, void *buffer, size_t len, uint64_t offset);

/* Before a range of an object is cut or punched: loads that began earlier write no more to it. */
void load_void(uint64_t ino, uint32_t disk, uint64_t offset, uint64_t len);
/* Whether loads hold room just now. Does not wait. */
bool load_is_busy(void);

#endif
