/* A home's side of --backing, for files that the backing directory holds. Without one, these do nothing. */
#ifndef STAGEFS_META_BACKING_H
#define STAGEFS_META_BACKING_H

#include "fs/meta/file.h"

void backing_serve(void);

/* When the last node that had the file open for writing has closed it. */
void backing_note_closed(uint64_t ino);
/* Before an open: attributes and cached data must be of the file that the rest will come from. Waits. */
void backing_before_open(uint64_t ino);
/* Before an open for writing. -EINPROGRESS: its node is to ask again in a moment, and to serve readers meanwhile. */
int backing_admit_writer(uint64_t ino);
/* Waits for the same reason. */
void backing_before_truncate(uint64_t ino);

/* Within a change: gives a new regular file, which the caller puts, all its content in revision 0. */
void backing_fill(struct inode *inode);

#endif
