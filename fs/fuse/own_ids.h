/*
 * What the command's user namespace needs, which has no ID but the user's own. If the mount was made in there, the
 * kernel would change no inode with another owner or group, such as a project's. And wherever it was made, the kernel
 * lets the command set no ACL that names another, so that `cp -p` would fail on each file that has inherited one.
 *
 * This is the kernel's view. Programs that have our library get past it: see fs/proto/true_ids.h.
 */
#ifndef STAGEFS_FUSE_OWN_IDS_H
#define STAGEFS_FUSE_OWN_IDS_H

#include "fs/base/util.h"
#include "fs/fuse/wire.h"

/* Whether the user is in that group, outside. */
bool own_ids_is_member(uint32_t gid);
/* If the mount was made inside, shows a file as the user's, with the rights that they really have. */
struct fuse_attr own_ids_show(struct fuse_attr attr, bool has_acl);
/* So the kernel lets them do all that only an owner may. This gives -EPERM unless they are that. Waits. */
int own_ids_check_owner(uint64_t ino);
/* Hides the entries of others, and returns the new length. */
size_t own_ids_show_acl(char *acl, size_t len, uint32_t file_gid);
/*
 * What to store for an ACL that the command sets over `old`, which it changes: the file keeps its hidden entries, bar
 * those that the ACL's source may have lacked. Updates *len. The caller frees the result. That is NULL if `old` has
 * hidden entries and the ACL is no copy of one that was shown.
 */
char *own_ids_take_acl(const void *acl, size_t *len, char *old, size_t old_len);

#endif
