/* POSIX ACLs, which the mount has in a job with a backing directory. All of these wait. */
#ifndef STAGEFS_CLIENT_ACL_H
#define STAGEFS_CLIENT_ACL_H

#include "fs/client/vfs.h"
#include "fs/proto/acl.h"

/* Returns its length, and the ACL for the caller to free; or 0 if there is none. */
int vfs_get_acl(const struct attr *attr, enum acl_kind kind, char **acl);
/* An empty one removes it. `flags` may be SET_ACL_DROPS_SETGID. */
int vfs_set_acl(enum origin origin, uint64_t ino, enum acl_kind kind, const void *acl, size_t len, uint32_t flags);

/*
 * Before a name of `dir` moves to `new_dir`, or an inode gets another name there. In the backing directory, what the
 * job has made inherits where it first arrives, so if that could change its ACLs, they become its own.
 */
int vfs_pin_acls_at(uint64_t dir, const char *name, uint64_t new_dir);
int vfs_pin_acls(uint64_t ino, uint64_t new_dir);

/* What a new inode gets from its directory's default ACL. */
struct heritage {
	bool applies;
	uint32_t flags, asked_mode;
	char *acl;
	size_t len;
};

/* Before the inode is made: if there is a default ACL, keeps `what` closed to others until heritage_end(). */
int heritage_begin(struct heritage *heritage, const struct attr *dir, struct new_inode *what);
/* `found` is the new inode, unless `err` says that there is none. Returns `err`, or its own. */
int heritage_end(struct heritage *heritage, int err, struct found *found);

#endif
