/*
 * What the kernel's write requests leave out about the call that made them, as /proc shows it: that the call has
 * RWF_APPEND, and that more of it is to come.
 *
 * The kernel splits a long append into requests, under its lock on the file. To keep them together, the node keeps its
 * turn at home (fs/meta/append.c) until another node wants it and the call has ended.
 */
#ifndef STAGEFS_DATA_CALLER_H
#define STAGEFS_DATA_CALLER_H

#include <sys/types.h>

#include "fs/net/protocol.h"

struct handle;
struct open_file;

/* The node's latest appending call on a file. */
struct append_call {
	uint64_t id;
	pid_t thread;
	int64_t nr_earlier_calls; /* the thread's finished writes, or -1 */
	uint64_t bytes, next_offset;
	bool busy, may_go_on;
	int64_t give_way_ns; /* once another node waits */
};

void caller_serve(void);

/* Whether the thread's write at `offset`, which lacks O_APPEND, is an append that the kernel may have misplaced. */
bool caller_appends(struct handle *handle, pid_t thread, uint64_t offset, size_t len, int flags);
/* Around each request of an append. The first returns the call's id, or 0 if nothing of it can follow. */
uint64_t caller_begin_append(struct open_file *file, pid_t thread, uint64_t offset, size_t len);
void caller_end_append(struct open_file *file, size_t len, ssize_t result);

#endif
