/* Finds a volume with room, for chunks that do not fit where they belong. */
#ifndef STAGEFS_META_LAYOUT_PLACE_H
#define STAGEFS_META_LAYOUT_PLACE_H

#include "fs/base/util.h"

/* Asks now for a volume other than `except` with `bytes` free: on the same node, else the roomiest that was asked. */
uint32_t place_find_room(uint64_t bytes, uint32_t except);
/* For new chunks, where a wrong guess only costs a spill: reuses a recent answer. */
uint32_t place_guess_room(uint64_t bytes);

#endif
