/* One replica, for the files behind replicas.h. */
#ifndef STAGEFS_STORAGE_REPLICA_H
#define STAGEFS_STORAGE_REPLICA_H

#include "fs/base/list.h"
#include "fs/base/table.h"
#include "fs/storage/replicas.h"

struct held_chunk {
	uint64_t chunk;
	uint32_t bytes, used_bytes;
};

/* One sparse file in a disk's folder of replicas, with the chunks at their own offsets. */
struct replica {
	struct table_link by_ino;
	struct list by_use;
	struct replica_id id;
	uint64_t serial; /* names the file */
	uint32_t disk;
	struct held_chunk *chunks; /* in order */
	size_t count, cap;
	uint64_t length;     /* of the file */
	uint64_t used_bytes; /* with those of writes under way */
	uint64_t stamp;	     /* a hash of its inode number and change time, after our last change; or 0 */
	uint64_t nr_cuts;    /* a read that overlaps a cut may have seen zeros */
	unsigned int refs, nr_writing;
	bool unasked;	/* see fs/proto/local.h */
	bool withdrawn; /* is in the table no more */
	bool removed;	/* nor on the disk */
	int64_t used_ns;
};

/* Borrowed until the next wait, unless the caller adds to `refs`. */
struct replica *replica_find(uint64_t ino);
/* Likewise, if it is of that version or draft. */
struct replica *replica_find_exactly(const struct replica_id *id);
/* An empty one, in place of any other of the file; or NULL if the node is stopping. */
struct replica *replica_make(const struct replica_id *id);
void replica_unref(struct replica *replica);
void replica_touch(struct replica *replica);
/* Makes it an ordinary replica, or an unasked one. That counts as a use. */
void replica_set_unasked(struct replica *replica, bool unasked);
void replica_discard(struct replica *replica);
void replica_count(struct replica *replica, int64_t more_bytes);
/* Discards the replica, and returns false, if someone else has shortened, replaced or written to its file. */
bool replica_check(struct replica *replica);
/* That frees the blocks even if a process has the file open. At 0 the file goes. Returns whether it worked. */
bool replica_shorten(struct replica *replica, uint64_t length);
/* Drops only unasked replicas, and those that were last used before `since_ns`. Returns whether `bytes` fit. */
bool replicas_find_room(uint32_t disk, uint64_t bytes, int64_t since_ns);
/* The same, but it drops none. */
bool replicas_have_room(uint32_t disk, uint64_t bytes);
/* Whether unasked replicas may grow now, if there is room. */
bool replicas_take_unasked(void);
/* Sets `index` to where the chunk is in replica->chunks, or would be. */
bool replica_holds(const struct replica *replica, uint64_t chunk, size_t *index);

/* These need no node lock. */
int replica_open(const struct replica *replica, int flags);
bool replica_path(const struct replica *replica, char *path, size_t size);

/* The replicas of files whose home that node serves, in an array that the caller frees. */
struct replica_id *replicas_list(uint32_t node, size_t *count);

#endif
