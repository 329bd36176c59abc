/* Batches that wait for a later phase, in no order. Beyond a few MiB they go to a nameless file in the store. */
#ifndef STAGEFS_STAGING_COPY_SPOOL_H
#define STAGEFS_STAGING_COPY_SPOOL_H

#include "fs/loop/loop.h"
#include "staging/common/batch.h"

/* Zeroed, it is empty. */
struct spool {
	struct spool_page *top;
	size_t nr_pages;
	struct mutex mutex;
	bool has_file;
	int fd;
	uint64_t file_bytes;
	int err; /* some batches could not be read back */
};

/* Frees the batch, which may be NULL or empty. */
void spool_put(struct spool *spool, struct batch *batch);
/* Returns NULL once it is empty. */
struct batch *spool_take(struct spool *spool);
void spool_clear(struct spool *spool);

#endif
