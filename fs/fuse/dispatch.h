/* Takes the kernel's requests apart, and has their handlers answer them. */
#ifndef STAGEFS_FUSE_DISPATCH_H
#define STAGEFS_FUSE_DISPATCH_H

#include "fs/fuse/request.h"

/* Returns the request's operation. `request` borrows the bytes. Does not wait. */
const struct fuse_op *dispatch_parse(const char *bytes, size_t len, struct fuse_request *request);
void dispatch_run(const struct fuse_op *op, struct fuse_request *request);

#endif
