/*
 * Which descriptors have a file offset that only this process moves.
 *
 * The library moves an offset and the data in two steps, where the kernel does both under one lock. That is the same
 * only if nobody looks in between. So it takes a call at the file's offset only if the process opened the descriptor
 * itself and has handed it to no other, and leaves the rest to the mount.
 */
#ifndef STAGEFS_PRELOAD_OFFSETS_H
#define STAGEFS_PRELOAD_OFFSETS_H

#include <stdbool.h>

void offsets_start(void);

void offsets_opened(int fd);
void offsets_copied(int from, int fd);
void offsets_closed(int fd);

/* Before another process gets the descriptor; all of them; or those that are not close-on-exec. */
void offsets_share(int fd);
void offsets_share_all(void);
void offsets_share_inherited(void);

bool offsets_is_private(int fd);
/* Around a call at the offset. Two threads that meet there use the mount from then on: the first then returns false. */
bool offsets_begin_call(int fd, unsigned *ticket);
void offsets_end_call(unsigned ticket);

#endif
