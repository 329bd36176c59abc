/* What copies.c, which keeps the copies, shares with copy_read.c, which uses them. */
#ifndef STAGEFS_DATA_COPY_H
#define STAGEFS_DATA_COPY_H

#include "fs/base/list.h"
#include "fs/base/table.h"
#include "fs/data/copies.h"

struct held_chunk {
	uint64_t chunk;
	uint32_t bytes, used_bytes;
};

/* One sparse file in a disk's folder of copies, with the chunks at their own offsets. */
struct copy {
	struct table_link by_ino;
	struct list by_use;
	struct copy_id id;
	uint64_t serial; /* names the file */
	uint32_t disk;
	struct held_chunk *chunks; /* in order */
	size_t count, cap;
	uint64_t length;     /* of the file */
	uint64_t used_bytes; /* with those of writes under way */
	uint64_t nr_cuts;    /* a read that overlaps a cut may have seen zeros */
	unsigned int refs, nr_writing;
	bool withdrawn; /* is in the table no more */
	bool removed;	/* nor on the disk */
	int64_t used_ns, paused_until_ns;
};

/* Borrowed until the next wait, unless the caller adds to `refs`. */
struct copy *copy_find(uint64_t ino);
void copy_unref(struct copy *copy);
void copy_touch(struct copy *copy);
void copy_discard(struct copy *copy);
/* Sets `index` to where the chunk is in copy->chunks, or would be. */
bool copy_holds(const struct copy *copy, uint64_t chunk, size_t *index);

/* These need no node lock. */
int copy_open(const struct copy *copy, int flags);
bool copy_path(const struct copy *copy, char *path, size_t size);

#endif
