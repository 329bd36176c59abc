/*
 * Writing a reply wakes its caller, which takes longer than most handlers do. So a reply is copied, and its thread
 * writes it once it has given up the node lock. The handler does not wait, and so stays atomic.
 */
#ifndef STAGEFS_FUSE_OUTBOX_H
#define STAGEFS_FUSE_OUTBOX_H

#include <stdint.h>
#include <sys/uio.h>

/* A message that is not written by `due_ns` (monotonic_ns), as when the daemon was stopped, first has all but its first
 * piece amended. */
struct deadline {
	int64_t due_ns;
	void (*amend)(char *bytes, size_t len); /* without the node lock; NULL if there is no deadline */
};

/* Under the node lock. The pieces go to `fd` in one call, whose failure nobody hears of. */
void outbox_put(int fd, const struct iovec *pieces, size_t count, struct deadline deadline);
/* Returns when all that any thread has put so far is written. Needs no node lock, and does not give it up. */
void outbox_flush(void);

#endif
