/* Carries out one read or write of the program, each part of it where its bytes are. */
#ifndef STAGEFS_PRELOAD_TRANSFER_H
#define STAGEFS_PRELOAD_TRANSFER_H

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>
#include <sys/uio.h>

/* As an offset: the descriptor's own, which the call moves. preadv2() gives -1 the same meaning. */
#define AT_FILE_OFFSET (-1)
/* As a result: nothing was done, and the call should take its usual way. */
#define DECLINED LONG_MIN

/* Returns the number of bytes, -errno or DECLINED. It is no cancellation point. */
ssize_t transfer(int fd, bool write, const struct iovec *parts, int nr_parts, off_t offset);

#endif
