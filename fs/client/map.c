#include "fs/client/map.h"

#include <stdlib.h>
#include <string.h>

#include "fs/cluster/job.h"

#define MAX_EXTENTS 16384
/* Each claim takes the next disk, so with several they are kept short. */
#define MAX_AHEAD (job.nr_disks > 1 ? 8U : 128U)

void map_free(struct map *map)
{
	free(map->extents);
}

void map_forget(struct map *map)
{
	map->count = 0;
}

/* The index of the first extent that ends after `chunk`. */
static size_t search(const struct map *map, uint64_t chunk)
{
	size_t low = 0, high = map->count;

	while (low < high) {
		size_t middle = low + (high - low) / 2;

		if (map->extents[middle].end <= chunk)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

bool map_find(const struct map *map, uint64_t chunk, struct extent *extent)
{
	size_t at = search(map, chunk);

	if (at == map->count || map->extents[at].first > chunk)
		return false;
	*extent = map->extents[at];
	return true;
}

/* Puts `with` in place of whatever is known of its range; with NO_VOLUME, nothing. */
static void replace(struct map *map, struct extent with)
{
	size_t from = search(map, with.first), to = from, count = 0;
	struct extent pieces[3];

	while (to < map->count && map->extents[to].first < with.end)
		to++;
	if (from < to && map->extents[from].first < with.first)
		pieces[count++] = (struct extent){ map->extents[from].first, with.first, map->extents[from].volume, 0 };
	if (with.volume != NO_VOLUME)
		pieces[count++] = with;
	if (from < to && map->extents[to - 1].end > with.end)
		pieces[count++] = (struct extent){ with.end, map->extents[to - 1].end, map->extents[to - 1].volume, 0 };
	if (map->count + ARRAY_SIZE(pieces) > map->cap) {
		map->cap = 2 * map->cap + ARRAY_SIZE(pieces);
		map->extents = xrealloc(map->extents, map->cap * sizeof(with));
	}
	memmove(&map->extents[from + count], &map->extents[to], (map->count - to) * sizeof(with));
	memcpy(&map->extents[from], pieces, count * sizeof(with));
	map->count = map->count + count - (to - from);
}

bool map_learn(struct map *map, uint32_t generation, const struct extent *extents, size_t count, bool claimed)
{
	if (generation < map->generation)
		return false;
	if (generation > map->generation || map->count > MAX_EXTENTS)
		map_forget(map);
	map->generation = generation;
	for (size_t i = 0; i < count; i++) {
		bool ours = claimed && volume_node(extents[i].volume) == job.self;

		if (extents[i].first >= extents[i].end || (extents[i].tentative && !ours) ||
		    volume_is_backing(extents[i].volume))
			continue;
		if (extents[i].tentative)
			map->ahead = (struct give_back){ extents[i].first, extents[i].end };
		replace(map, extents[i]);
	}
	return true;
}

void map_use(struct map *map, uint64_t first, uint64_t end)
{
	if (first < map->ahead.end && end > map->ahead.first)
		map->ahead.first = MIN(end, map->ahead.end);
}

struct give_back map_give_back(struct map *map)
{
	struct give_back unused = map->ahead;

	if (unused.first < unused.end)
		replace(map, (struct extent){ .first = unused.first, .end = unused.end, .volume = NO_VOLUME });
	map->ahead = (struct give_back){ 0 };
	return unused;
}

uint32_t map_plan_ahead(struct map *map, uint64_t first, uint64_t end)
{
	bool sequential = first && first <= map->claimed_end && first + map->last_ahead >= map->claimed_end;

	map->last_ahead = sequential ? MIN(2 * map->last_ahead + 2, MAX_AHEAD) : 0;
	map->claimed_end = end + map->last_ahead;
	return map->last_ahead;
}
