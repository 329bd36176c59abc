/* Reads, writes and flushes, many in flight together. */
#ifndef STAGEFS_STAGING_POSIX_DISKIO_H
#define STAGEFS_STAGING_POSIX_DISKIO_H

#include "staging/posix/posix.h"

struct io {
	enum {
		IO_READ,
		IO_WRITE,
		IO_FLUSH
	} kind;
	int fd;
	char *data;
	size_t len;
	uint64_t offset;
	ssize_t result; /* bytes or -errno; less than `len` only at the end of a file that is read */
};

/* Has all of them in flight together, and waits for all. */
void io_run(struct io *ios, size_t count);
/* One, by plain system calls. Returns its result. */
ssize_t io_now(struct io io);
/* As lseek() with SEEK_DATA or SEEK_HOLE, on the descriptor that `fd` points to, and with -errno. */
int64_t fd_seek(void *fd, uint64_t offset, int whence);

#endif
