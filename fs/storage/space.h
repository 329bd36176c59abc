/* This node's space, where replicas give way to everything else. */
#ifndef STAGEFS_STORAGE_SPACE_H
#define STAGEFS_STORAGE_SPACE_H

#include "fs/proto/local.h"

void space_serve(void);

/* As disk_reserve(), but drops replicas if need be. */
bool space_reserve(uint32_t disk, uint64_t bytes);

/* What the node holds, and what more it can take. */
struct store_space {
	uint64_t used_bytes, free_bytes;
	uint64_t used_inodes, free_inodes;
};

struct store_space store_space(void);

#endif
