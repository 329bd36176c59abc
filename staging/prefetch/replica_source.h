/* A file that replicas are made of. Every function waits. */
#ifndef STAGEFS_STAGING_PREFETCH_REPLICA_SOURCE_H
#define STAGEFS_STAGING_PREFETCH_REPLICA_SOURCE_H

#include "fs/client/vfs.h"
#include "fs/storage/replicas.h"

struct replica_source {
	struct replica_id id;
	uint64_t size;
	bool sparse;
	struct handle *handle; /* once it is needed */
	struct extent extent;  /* the last that was found */
};

/* Describes the file as it is now. -EBUSY while it is being written, and then `id` has no version. */
int replica_source_begin(struct replica_source *source, uint64_t ino);
int replica_source_open(struct replica_source *source);
void replica_source_end(struct replica_source *source);

/* Moves `chunk` on to the first that holds data, and returns 1; or returns 0 if there is none before `end`. */
int replica_source_next(struct replica_source *source, uint64_t *chunk, uint64_t end, uint32_t *volume);
size_t replica_source_chunk_len(const struct replica_source *source, uint64_t chunk);
/* Reads a whole chunk, of `len` bytes. -EBUSY if the file is no longer of that version. */
int replica_source_read(const struct replica_id *id, uint64_t chunk, void *buffer, size_t len);

#endif
