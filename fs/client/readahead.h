/* Read-ahead for a sequential reader of other nodes' chunks: vfs_borrow() and vfs_return(). */
#ifndef STAGEFS_CLIENT_READAHEAD_H
#define STAGEFS_CLIENT_READAHEAD_H

#include "fs/client/open_file.h"

/* When the handle is closed. */
void readahead_end(struct handle *handle);

#endif
