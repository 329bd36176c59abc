/*
 * What the kernel's requests leave out about the call that made them, as /proc shows it: which call it is, its flags
 * and buffers, and that more of it is to come.
 *
 * The kernel splits a long append into requests, under its lock on the file. To keep them together, the node keeps its
 * turn at home (fs/meta/layout/append.c) until another node wants it and the call has ended. A call that stalls loses
 * the turn, and ends short.
 */
#ifndef STAGEFS_CLIENT_CALLER_H
#define STAGEFS_CLIENT_CALLER_H

#include <sys/types.h>

#include "fs/client/open_file.h"

struct system_call {
	long number; /* -1 if /proc does not tell */
	unsigned long arguments[6];
};

void caller_serve(void);
/* The call in which the thread waits. If it is still running, it is given so long to go to sleep. */
struct system_call caller_look(pid_t thread, int64_t patience_ns);
/* The call in which the thread waits for a request on a descriptor with these flags. */
struct system_call caller_find_call(pid_t thread, int flags);

/* Whether the thread's write at `offset` is an append that the kernel may have misplaced. */
bool caller_appends(struct handle *handle, pid_t thread, uint64_t offset, size_t len, int flags);
/* Around each request of an append. `id` is the call's, or 0 if nothing of it can follow. -EIO if it has stalled. */
int caller_begin_append(struct open_file *file, pid_t thread, uint64_t offset, size_t len, uint64_t *id);
void caller_end_append(struct open_file *file, size_t len, ssize_t result);

#endif
