/* The FUSE operations, in tables that end with a row of zeros. */
#ifndef STAGEFS_FUSE_OPS_H
#define STAGEFS_FUSE_OPS_H

#include "fs/fuse/device.h"
#include "fs/fuse/request.h"

extern const struct fuse_op ops_names[], ops_attrs[], ops_files[], ops_locks[];

/* After the answer to a change of names. */
void ops_names_settle(const struct fuse_request *request, int result);

static inline int answer(const struct fuse_request *request, const void *body, size_t len)
{
	device_reply(request->unique, body, len);
	return ANSWERED;
}

/* Whether the process that has made the request is in the group. */
bool request_is_in_group(const struct fuse_request *request, gid_t group);

#endif
