/*
 * A client's copy of parts of a file's chunk map, all of one generation. It holds no holes, and nothing that another
 * node claimed ahead. It may be out of date: then the owner refuses the generation. Nothing here waits.
 */
#ifndef STAGEFS_CLIENT_MAP_H
#define STAGEFS_CLIENT_MAP_H

#include "fs/base/util.h"
#include "fs/proto/protocol.h"

struct map {
	uint32_t generation;
	struct extent *extents; /* in order */
	size_t count, cap;
	struct give_back ahead; /* what this node claimed ahead and has not written */
	uint64_t claimed_end;	/* where its last claim ended, and how far ahead that reached */
	uint32_t last_ahead;
};

void map_free(struct map *map);
void map_forget(struct map *map);
/* Takes in a reply, unless it is of an older generation. `claimed`: it answers our own claim. */
bool map_learn(struct map *map, uint32_t generation, const struct extent *extents, size_t count, bool claimed);
/* Finds the extent that holds `chunk`. */
bool map_find(const struct map *map, uint64_t chunk, struct extent *extent);

/* Before chunks first to end - 1 are written: they will not be given back. */
void map_use(struct map *map, uint64_t first, uint64_t end);
/* Lets go of what was claimed ahead and never used. */
struct give_back map_give_back(struct map *map);
/* How far to claim ahead of chunks first to end - 1: further with each claim of a sequential writer. */
uint32_t map_plan_ahead(struct map *map, uint64_t first, uint64_t end);

#endif
