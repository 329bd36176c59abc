/*
 * Whether those who write through one of the kernel's open files close it cleanly. If not, the file is torn.
 *
 * Processes share an open file by inheriting it, and each sends a flush when it closes a descriptor or ends. The
 * failure of one tears the file if it opened the file or wrote to it, or if the file was never written at all.
 */
#ifndef STAGEFS_FUSE_WRITERS_H
#define STAGEFS_FUSE_WRITERS_H

#include "fs/client/kernel.h"

/* Processes are known by the kernel's lock owner, and threads by their ID. */
struct writers {
	struct handle *handle; /* NULL if it is open only for reading */
	pid_t opener, last_closer;
	pid_t last_process; /* the last closer's, where there may be a mapping */
	uint64_t *owners;   /* have written since they last closed a descriptor */
	size_t nr_owners;
	uint64_t written_end;
	bool wrote;
	bool unseen;	       /* anyone may be writing: by passthrough, a grant or a mapping */
	bool failed_unwritten; /* a process failed before anything was written, and nothing has been since */
};

/* After a write of `len` bytes that gave `result`. `owner` is 0 if it is not known. */
void writers_wrote(struct writers *writers, uint64_t owner, uint64_t offset, size_t len, ssize_t result);
/* For a flush, before it is answered: `thread` waits meanwhile. */
void writers_close(struct writers *writers, uint64_t owner, pid_t thread);
/* A mapping is still in use, or has just ended. It may have outlived its process's descriptors. */
void writers_check_mapping(const struct writers *writers);
/* Before vfs_close(). */
void writers_end(struct writers *writers);

#endif
