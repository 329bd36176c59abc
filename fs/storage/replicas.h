/*
 * This node's read-only replicas of chunks that lie elsewhere.
 *
 * A replica is of one version of a file, and is used only under a lease on the attributes that shows that version. So
 * it needs no recall of its own, and may be dropped at any moment. No record of it outlives the daemon.
 */
#ifndef STAGEFS_STORAGE_REPLICAS_H
#define STAGEFS_STORAGE_REPLICAS_H

#include <sys/types.h>

#include "fs/base/util.h"

/* Space. These do not wait. */

/* What replicas take of the node's capacity, and of one disk. */
uint64_t replicas_bytes(void);
uint64_t replicas_bytes_on(uint32_t disk);
/* Drops at least `bytes` of the least recently used replicas, or all. Returns whether there were any. */
bool replicas_shed(uint64_t bytes);
/* The same, but only those that were last used before `ns` (monotonic_ns). */
bool replicas_shed_before(uint64_t bytes, int64_t ns);
/* Drops them until disk_room(disk) is at least `bytes`. Returns whether it now is. */
bool replicas_make_room(uint32_t disk, uint64_t bytes);
/* Whether any that were last used at or after `since_ns` (monotonic_ns) have had to go. */
bool replicas_shed_since(int64_t since_ns);

/* Empties the folders of copies. They take new ones between these two calls. Both wait. */
void replicas_start(void);
void replicas_stop(void);

/* Making replicas */

/*
 * What a replica is of. A file that is still being staged in has no version yet: its replica is a draft, which nobody
 * reads, and which is known by a number that names that attempt.
 */
struct replica_id {
	uint64_t ino;
	uint64_t version; /* 0 for a draft */
	uint64_t draft;
};

struct replica_chunk {
	uint64_t chunk;
	const void *data;
	size_t len;  /* less than a chunk only at the end of the file */
	bool sparse; /* blocks of zeros become holes */
};

/* Makes room by dropping only replicas that were last used before `since_ns`; else -ENOSPC. Waits. */
int replica_put(const struct replica_id *id, const struct replica_chunk *chunk, int64_t since_ns);
/* Whether the chunk is here. That counts as a use. Given both a version and a draft, the draft becomes that version. */
bool replica_keep(const struct replica_id *id, uint64_t chunk);
/* Drops the file's replica, in the background, if it is a draft or of an older version. */
void replica_withdraw(uint64_t ino, uint64_t version);
/* Drops a few of the chunks before this one. Returns whether there were any. */
bool replica_forget_before(uint64_t ino, uint64_t chunk);
/* How many bytes of that version are here, holes aside. */
uint64_t replica_held_bytes(const struct replica_id *id);

/* The replicas of files whose home is that node, in an array that the caller frees. */
struct replica_id *replicas_list(uint32_t home, size_t *count);

/* Using them */

/* Before a read: gets a lease, if there is a replica that needs one. Waits. */
void replica_renew(uint64_t ino);
/* Whether the chunk can be read here now. */
bool replica_has(uint64_t ino, uint64_t chunk);
/* Reads within the file's size, and at most to the chunk's end. Returns how much; 0 if no replica can serve. Waits. */
size_t replica_read(uint64_t ino, void *buffer, size_t len, uint64_t offset);

struct grant;
struct handle;

/* While `stagectl prefetch --list` runs: hears how far a program has got in a file. Must not wait. */
extern void (*replicas_follower)(const struct handle *handle, uint64_t offset);

static inline void replicas_note_read(const struct handle *handle, uint64_t offset)
{
	if (replicas_follower)
		replicas_follower(handle, offset);
}

/* Fills in the run, file and time of a GRANT_LENT. Returns its bytes from the asked offset on, or 0. Does not wait. */
uint64_t replica_lend(uint64_t ino, struct grant *grant);
/* When the lease on the file's attributes is given up. Does not wait. */
void replica_end_loans(uint64_t ino);

#endif
