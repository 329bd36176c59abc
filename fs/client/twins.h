/*
 * A twin is a page as the kernel was given it, or last gave it back. The kernel writes back whole pages, and only the
 * twin tells which bytes a mapping has changed.
 *
 * Twins are kept in blocks: one of zeros takes no room, the first few lie in memory, and the rest in a file with no
 * name in the store, while that has room to spare. Each function may wait.
 */
#ifndef STAGEFS_CLIENT_TWINS_H
#define STAGEFS_CLIENT_TWINS_H

#include "fs/loop/loop.h"

#define TWIN_BLOCK_BYTES (128 * KIB)

/* Of one file. Zeroed and given its inode, it is ready for use. */
struct twins {
	uint64_t ino;
	struct mutex mutex; /* its user holds this for each call that takes the twins */
	struct list blocks;
	bool has_file;
	int fd;
};

/* Any range; `data` is NULL for zeros. `is_new` if the kernel is about to be given it. */
int twins_put(struct twins *twins, const char *data, size_t len, uint64_t offset, bool is_new);
/* A range within one block. -ENOENT if there is no twin. */
int twins_get(struct twins *twins, char *data, size_t len, uint64_t offset);
void twins_clear(struct twins *twins);

/* Whether any file has some. Does not wait. */
bool twins_exist(void);
/* Whether all files' twins take more than they should; with `by_far`, so much that no more should be added. */
bool twins_are_too_many(bool by_far);
/* Picks the range whose twins are the oldest, for the kernel to drop. Does not wait. Returns its length. */
uint64_t twins_pick(uint64_t *ino, uint64_t *offset);
/* After the drop: frees those of them that have not been given to the kernel again. */
void twins_drop_picked(struct twins *twins, uint64_t offset, uint64_t len);

#endif
