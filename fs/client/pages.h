/* The client's side of keeping the kernels' page caches coherent: see fs/meta/coherence/pages.h. */
#ifndef STAGEFS_CLIENT_PAGES_H
#define STAGEFS_CLIENT_PAGES_H

#include "fs/client/open_file.h"

void pages_serve_client(void);

/* Some kernel has begun to cache the file's pages. */
void open_file_watched(struct open_file *file);
/* After every change of the file's data. With `written_back`, this node's own pages are its source. */
int open_file_wrote(struct open_file *file, uint64_t offset, uint64_t len, bool written_back);

#endif
