/* The daemon's side of grants to the preload library: see fs/proto/grant.h. */
#ifndef STAGEFS_CLIENT_GRANT_H
#define STAGEFS_CLIENT_GRANT_H

#include "fs/client/open_file.h"

/* At every close() of one of the handle's descriptors, and at the last. */
void grant_flush(const struct handle *handle);
void grant_end(struct handle *handle);

#endif
