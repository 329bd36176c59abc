/* Shared mappings that can write, where their pages pass through the daemon. The mount's calls are in kernel.h. */
#ifndef STAGEFS_CLIENT_MAPPING_H
#define STAGEFS_CLIENT_MAPPING_H

#include "fs/client/open_file.h"

void mapping_serve(void);
/* When the handle is closed. Waits. */
void mapping_end(struct handle *handle);

#endif
