/* POSIX ACLs, as the extended attributes by which the kernel gets and sets them. */
#ifndef STAGEFS_FUSE_ACLS_H
#define STAGEFS_FUSE_ACLS_H

#include "fs/client/acl.h"
#include "fs/fuse/request.h"

/* Returns whether the name is that of an ACL, and the mount has those. */
bool acls_find_kind(const char *name, enum acl_kind *kind);
/* As getxattr(). */
int acls_get(uint64_t ino, enum acl_kind kind, char *value, size_t size);
/* Adds their names to a listxattr() that has given `len`, which may be -errno. */
int acls_list(uint64_t ino, char *names, size_t size, int len);
/* With a length of 0, removes it. The kernel has checked that the caller may. */
int acls_set(const struct fuse_request *request, enum acl_kind kind, const void *acl, size_t len);

#endif
