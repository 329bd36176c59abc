/* Sets an inode's POSIX ACLs, and with them its mode: see fs/proto/acl.h. */
#ifndef STAGEFS_META_XATTR_ACL_H
#define STAGEFS_META_XATTR_ACL_H

#include "fs/proto/acl.h"

/* A change of its own. An empty `acl` removes it. `flags` are the SET_ACL_ bits of struct xattr_req. Does not wait. */
int xattr_set_acl(uint64_t ino, enum acl_kind kind, const void *acl, size_t len, uint32_t flags);

#endif
