/* POSIX ACLs in the form that the kernel's extended attributes have, and how an inode's are stored. */
#ifndef STAGEFS_PROTO_ACL_H
#define STAGEFS_PROTO_ACL_H

#include "fs/base/util.h"

#define POSIX_ACL_ACCESS "system.posix_acl_access"
#define POSIX_ACL_DEFAULT "system.posix_acl_default"

/* The private attributes of an inode with MARK_ACL. The first two are a byte for the kind, and then the ACL. */
#define XATTR_ACL "stagefs.acl"
#define XATTR_DEFAULT_ACL "stagefs.default_acl"
#define XATTR_CHOSEN_ACLS "stagefs.chosen_acls"
/* As listxattr() would have them, with sizeof. */
#define XATTR_ACL_NAMES XATTR_ACL "\0" XATTR_DEFAULT_ACL "\0" XATTR_CHOSEN_ACLS

/* The numbers are stored. */
enum acl_kind {
	ACL_POSIX_ACCESS,
	ACL_POSIX_DEFAULT,
	ACL_NFS4,
};

/* The byte of XATTR_CHOSEN_ACLS: those that the job has set or removed, which therefore replace a copy's own. */
enum {
	CHOSEN_ACCESS_ACL = 1 << ACL_POSIX_ACCESS,
	CHOSEN_DEFAULT_ACL = 1 << ACL_POSIX_DEFAULT,
};

/* Of one that says no more than a mode. */
#define PLAIN_ACL_BYTES 28

bool posix_acl_is_valid(const void *acl, size_t len);
/* The permission bits that go with it. */
uint32_t posix_acl_mode(const void *acl, size_t len);
/* Changes it as chmod does. */
void posix_acl_set_mode(void *acl, size_t len, uint32_t mode);
/* Writes PLAIN_ACL_BYTES. */
void posix_acl_of_mode(void *acl, uint32_t mode);
/* `mode`, less all rights of the group and of others that the ACL withholds from anyone whom they would cover. */
uint32_t posix_acl_safe_mode(const void *acl, size_t len, uint32_t mode);
/* Leaves out the users and groups that this user namespace has no number for. Returns the new length. */
size_t posix_acl_drop_unmapped(void *acl, size_t len);

/* A process in a user namespace can name no user or group but its own. */
struct acl_viewer {
	uint32_t uid, gid;
	bool (*is_member)(uint32_t gid);
};

/*
 * Leaves out the entries that name others, and gives the viewer one instead if groups among them applied. Changes
 * nothing if one of them withholds a right, since a copy would then give too much. Returns the new length.
 */
size_t posix_acl_hide(void *acl, size_t len, const struct acl_viewer *viewer, uint32_t file_gid);
/* Removes each entry that names a user or group, unless `other` has it too. Returns the new length. */
size_t posix_acl_keep_common(void *acl, size_t len, const void *other, size_t other_len);
/* Writes `acl` with the hidden entries of `old` to `merged`, which has room for both. Returns its length. */
size_t posix_acl_unhide(void *merged, const void *acl, size_t len, const void *old, size_t old_len,
			const struct acl_viewer *viewer);

#endif
