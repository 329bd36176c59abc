/*
 * With two copies, `close` and `fsync` return once the owners' partners have what this node wrote. A node remembers
 * which volumes it has written to, so that a close concerns only those, and not all that hold a shared file.
 */
#ifndef STAGEFS_CLIENT_SECURE_H
#define STAGEFS_CLIENT_SECURE_H

#include "fs/client/open_file.h"

void secure_serve(void);
/* After a write to the volume, or a grant. Does not wait. */
void secure_later(struct open_file *file, uint32_t volume);
/* For a close. A failure tears the file; if writes have been lost with an owner, it spoils the open handles too. */
int secure_writes(const struct handle *handle);
/* Home has had all owners secure their objects, but only this node knows whether its writes are still in them. */
int secure_after_sync(struct open_file *file);

#endif
