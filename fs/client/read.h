/* Reading, for the other files of the client. */
#ifndef STAGEFS_CLIENT_READ_H
#define STAGEFS_CLIENT_READ_H

#include "fs/client/open_file.h"

ssize_t open_file_read(struct open_file *file, bool from_kernel, void *buffer, size_t len, uint64_t offset);

/* Before a read: gets a lease, if there is a replica that needs one. Waits. */
void replica_renew(struct open_file *file);
/* Whether the file has a replica here, and attributes under a lease by which to judge it. */
bool replica_is_leased(uint64_t ino, struct found *found);
/* The same, and a program may be given its bytes. */
bool replica_may_serve(const struct open_file *file, struct found *found);

#endif
