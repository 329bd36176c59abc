/*
 * An object in a second copy: its data file, and a file of sums that says which of those bytes can be trusted.
 * docs/internals/store-format.md has the format. Everything here blocks, and needs neither a daemon nor a lock.
 */
#ifndef STAGEFS_FSCK_SUMS_H
#define STAGEFS_FSCK_SUMS_H

#include <sys/types.h>

#include "fs/proto/types.h"

#define DATA_FOLDER "data"
#define SUMS_FOLDER "sums"
#define SUMMED_BYTES (4 * KIB)

/* Stored, with a sum of its own. */
struct second_state {
	uint64_t length;  /* every write below this that has returned is in the copy */
	int64_t mtime_ns; /* of the owner's object when the two were equal; else 0 */
	uint64_t is_open; /* it was being written, so all that lies beyond `length` may be missing */
};

struct second_object {
	uint64_t ino;
	int data_fd, sums_fd; /* -1 if that file is missing */
	struct second_state state;
	bool has_state; /* if that is missing or damaged, the object is open and of length 0: all of it is lost */
};

/* In the copy's folder on one disk. `flags` is O_RDONLY, or O_RDWR | O_CREAT. -ENOENT if both files are missing. */
int second_object_open(int dir_fd, uint64_t ino, int flags, struct second_object *object);
void second_object_close(struct second_object *object);
/*
 * Returns how many bytes it has read and found right, which are fewer than `len` before a lost one or the end; 0 at
 * the end of an object that is not open; or -EIO if the first is lost. So is then the rest of its block.
 */
ssize_t second_object_read(const struct second_object *object, void *buffer, size_t len, uint64_t offset);
/* From `offset` up to the result, which is at most its length, the object is sure to hold only zeros. */
uint64_t second_object_seek_data(const struct second_object *object, uint64_t offset);
/* The inodes that have a file in one folder below `name`, or with NULL below either, in order. The caller frees them.
 */
int objects_list(int dir_fd, const char *name, unsigned int folder, uint64_t **inos, size_t *count);

/* For those who write a second copy. */

/* One sum for each block of `data`, whose last may be short. `offset` is that of a block. A block of zeros has 0. */
void sums_compute(const void *data, size_t len, uint64_t offset, uint64_t *sums);
uint64_t sums_digest(const uint64_t *sums, size_t count);
/* Where the sum of the block at `offset` lies in the file of sums. */
uint64_t sum_position(uint64_t offset);
int second_object_set_state(struct second_object *object, struct second_state state);
/* Removes its sums, so that nothing in it is trusted any more. */
int second_object_forget(int dir_fd, uint64_t ino);
/* Adds what its data took to `used_bytes`. A missing file is no error. */
int second_object_remove(int dir_fd, uint64_t ino, uint64_t *used_bytes);

#endif
