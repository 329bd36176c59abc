/* The FUSE operations. Each runs in a fiber of its own, and replies once. */
#ifndef STAGEFS_FUSE_OPS_H
#define STAGEFS_FUSE_OPS_H

#include "fs/fuse/device.h"

void ops_add_names(struct fuse_lowlevel_ops *ops);
void ops_add_attrs(struct fuse_lowlevel_ops *ops);
void ops_add_files(struct fuse_lowlevel_ops *ops);
void ops_add_locks(struct fuse_lowlevel_ops *ops);

/* Of the request whose handler has just been entered: valid until its first wait. */
struct request_info ops_request(void);

static inline void reply_status(fuse_req_t req, int64_t result)
{
	fuse_reply_err(req, result < 0 ? (int)-result : 0);
}

#endif
