/*
 * What this node has staged in, and which files it knows to have been opened for reading, for `stagectl report`. Reads
 * themselves may never reach a daemon. As counters.h, it is used under the node lock, and nothing waits.
 */
#ifndef STAGEFS_CLUSTER_INPUTS_H
#define STAGEFS_CLUSTER_INPUTS_H

#include "fs/base/util.h"

/* Bit i stands for inode `first` + i. */
struct inode_block {
	uint64_t first;
	uint32_t bits;
};

struct input {
	uint64_t ino, bytes;
	int64_t staged_ns; /* realtime_ns() */
	const char *dir;
	char *name;
};

void inputs_note_staged(uint64_t ino, uint64_t bytes, const char *dir, const char *name);
void inputs_note_opened(uint64_t ino);
/* Adds what another node has seen. */
void inputs_merge(struct inode_block block);
bool inputs_was_opened(uint64_t ino);

/* Each list only grows. These give its element `index`, which is borrowed until the next wait; or NULL at its end. */
const struct inode_block *inputs_opened(size_t index);
const struct input *inputs_staged(size_t index);

#endif
