/* The daemon's side of fs/proto/true_ids.h. */
#ifndef STAGEFS_FUSE_TRUE_IDS_H
#define STAGEFS_FUSE_TRUE_IDS_H

#include "fs/fuse/request.h"

bool true_ids_has_name(const char *name);
/* For such a name, as getxattr() and setxattr(). Both wait. */
int true_ids_get(const struct fuse_request *request, void *value, size_t size);
int true_ids_set(const struct fuse_request *request, const void *value, size_t len);

#endif
