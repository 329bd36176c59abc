/*
 * What the preload library asks of the daemon: an ioctl on an open file of the mount.
 *
 * The answer is about the run of chunks that starts at the asked offset. If it is granted, the process may read (and,
 * if it asked to write, write) that run in the store's file, at the file's own offsets. The chunks stay in that store
 * file until the kernel releases the handle, whatever is truncated meanwhile, so a stopped process holds nobody up.
 * A read that comes up short says nothing about the end of the file: only the mount knows that.
 *
 * Before each use the process compares the epoch with its word in the epochs file, and asks again if they differ.
 * That is how it learns that it should let go: reserved space was freed, or a kernel has begun to cache pages.
 *
 * A read-only copy (fs/data/copies.h) is only lent. The loan ends with the node's lease on the file, and the copy may
 * be cut at any moment: so a read counts only if it began in time, and the epoch is still the same after it.
 */
#ifndef STAGEFS_BASE_GRANT_H
#define STAGEFS_BASE_GRANT_H

#include <stdint.h>
#include <sys/ioctl.h>

#define GRANT_VERSION 1
#define GRANT_PATH_BYTES 1024
/* The epochs file is an array of this many uint32_t, to be mapped shared and read-only. */
#define GRANT_NR_EPOCHS 1024

enum grant_answer {
	GRANT_GIVEN = 1, /* bytes first to end - 1, which include the asked offset */
	GRANT_NOT_HERE,	 /* use the mount for bytes first to end - 1, which include the asked offset */
	GRANT_NEVER,	 /* use the mount for this kind of access (reading, or writing) through this handle */
	GRANT_LENT,	 /* as GRANT_GIVEN, for reading a copy */
};

/* A file's name, and what fstat() must say of it: in a container, the name may mean another file. */
struct grant_file {
	uint64_t dev, ino;
	char path[GRANT_PATH_BYTES];
};

struct grant {
	/* The question */
	uint32_t version;
	uint32_t write; /* 1 only if the process is about to write these bytes */
	uint64_t offset, len;
	/* The answer */
	uint32_t answer;
	uint32_t epoch, epoch_index;
	uint32_t valid_us; /* with GRANT_LENT: for how long, from before the question */
	uint64_t first, end;
	struct grant_file store;  /* with GRANT_GIVEN. A file may have one on each of the node's disks */
	struct grant_file epochs; /* the same for all files of a mount */
};

/* Any failure means: use the mount. */
#define GRANT_IOCTL _IOWR('S', 0xb5, struct grant)

#endif
