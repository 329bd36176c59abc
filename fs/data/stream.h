/* Read-ahead for a sequential reader of other nodes' chunks: vfs_borrow() and vfs_return(). */
#ifndef STAGEFS_DATA_STREAM_H
#define STAGEFS_DATA_STREAM_H

#include "fs/data/handle.h"

/* When the handle is closed. */
void stream_end(struct handle *handle);

#endif
