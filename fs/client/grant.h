/* The daemon's side of grants to the preload library: see fs/proto/grant.h. */
#ifndef STAGEFS_CLIENT_GRANT_H
#define STAGEFS_CLIENT_GRANT_H

#include "fs/client/handle.h"

/* Has this node's processes ask again for their grants on the file. Does not wait. */
void grant_revoke(uint64_t ino);
/* Brings file->written_ns up to date with writes that were made under grants. Does not wait. */
void grant_notice_writes(struct open_file *file);
/* The length of the longest object that has been granted for writing. Does not wait. */
uint64_t grant_written_length(const struct open_file *file);
/* At every close() of one of the handle's descriptors, and at the last. */
void grant_flush(const struct handle *handle);
void grant_end(struct handle *handle);

#endif
