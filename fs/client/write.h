/* Writing, for the other files of the client. */
#ifndef STAGEFS_CLIENT_WRITE_H
#define STAGEFS_CLIENT_WRITE_H

#include "fs/client/open_file.h"

/* Writes a range within one chunk: `data` is as merge_write() takes it. */
int handle_merge(struct handle *handle, const char *data, size_t len, uint64_t offset);

#endif
