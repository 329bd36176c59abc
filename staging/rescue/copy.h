/* Copies ranges of this host's objects into the files of the work directory, and flushes them. */
#ifndef STAGEFS_STAGING_RESCUE_COPY_H
#define STAGEFS_STAGING_RESCUE_COPY_H

#include <stdatomic.h>

#include "staging/posix/temp.h"
#include "staging/rescue/rows.h"

/* Keyed by the inode and the offset. */
struct slice {
	struct row_key key;
	uint64_t len, file_size;
	uint32_t volume;
	uint32_t index; /* of the store, among its host's */
	int32_t read_err, write_err;
	uint32_t creates; /* no other host writes to the file, so this one makes it */
	uint32_t unused;
};

/* An inode's name in the work directory. */
struct work_name {
	char text[24];
};

struct work_name work_name(uint64_t ino);
/* Makes the file with its final size. Returns a descriptor or -errno. */
int work_file_create(int work_fd, uint64_t ino, uint64_t size, struct temp_mark *mark);

/* A file's slices are next to each other. Fills in their errors, which are -errno. */
void copy_slices(int work_fd, struct slice *slices, size_t count);

/* Once set, even by a signal handler, slices that are not done fail with EINTR. */
extern atomic_bool copy_interrupted;

#endif
