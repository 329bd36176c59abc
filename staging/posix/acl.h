/* Access control lists, POSIX and NFSv4, as the kernel's extended attributes give them. */
#ifndef STAGEFS_STAGING_POSIX_ACL_H
#define STAGEFS_STAGING_POSIX_ACL_H

#include "staging/posix/held.h"

/* A byte for the kind, and then the attribute's value; empty if there is none. The mount stores this form. */
struct acl {
	char *data;
	size_t len;
};

/* The one that decides who may use the file, of whichever kind. The caller frees `data`, whatever this returns. */
int acl_read(const struct held_file *file, struct acl *acl);
/* An empty one removes the POSIX ACL that the file has. As setxattr(), it returns -1 and sets errno. */
int acl_write(const struct held_file *file, struct acl acl);
/* Of a directory. It does nothing where there are no POSIX ACLs. */
void acl_remove_default(const struct held_file *file);
/* Whether they differ in no more than a chmod changes in a POSIX ACL. */
bool acl_same_but_for_mode(struct acl a, struct acl b);

/*
 * The group's bits of a file with an ACL are the most that any entry gives. Returns the mode in which they are the
 * rights of the file's own group, and nobody whom it names gains any: the one that is safe without the ACL.
 */
uint32_t acl_safe_mode(struct acl acl, uint32_t mode);

/* As xattrs_load() wants them: a file's user attributes, and under XATTR_ACL and XATTR_DEFAULT_ACL its ACLs. */
struct xattr_source acl_and_xattrs_of(struct held_file *file);

#endif
