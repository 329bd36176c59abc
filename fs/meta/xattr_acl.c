#include "fs/meta/xattr_acl.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/meta/inode.h"
#include "fs/meta/xattr.h"
#include "fs/proto/backing.h"

static const char *name_of(enum acl_kind kind)
{
	return kind == ACL_POSIX_DEFAULT ? XATTR_DEFAULT_ACL : XATTR_ACL;
}

static bool has_acl(uint64_t ino, enum acl_kind kind)
{
	struct db_bytes value;

	return !xattr_get(ino, name_of(kind), &value) && value.len && *(const uint8_t *)value.data == kind;
}

static void store(struct inode *inode, enum acl_kind kind, const void *acl, size_t len, bool is_chosen)
{
	const uint64_t ino = inode->attr.ino;
	char *value = xmalloc(len + 1);
	struct db_bytes old;
	uint8_t chosen = 1 << kind;

	value[0] = (char)kind;
	if (len) {
		memcpy(value + 1, acl, len);
		xattr_put(ino, name_of(kind), value, len + 1);
	} else {
		xattr_delete(ino, name_of(kind));
	}
	free(value);
	inode->attr.marks |= MARK_ACL;
	if (!is_chosen)
		return;
	if (!xattr_get(ino, XATTR_CHOSEN_ACLS, &old) && old.len)
		chosen |= *(const uint8_t *)old.data;
	xattr_put(ino, XATTR_CHOSEN_ACLS, &chosen, sizeof(chosen));
}

int xattr_set_acl(uint64_t ino, enum acl_kind kind, const void *acl, size_t len, uint32_t flags)
{
	const uint64_t misreads = db_misreads();
	const bool is_access = kind == ACL_POSIX_ACCESS, had = has_acl(ino, kind),
		   is_chosen = !(flags & SET_ACL_INHERITED);
	char plain[PLAIN_ACL_BYTES];
	struct inode inode;
	int err = len && !posix_acl_is_valid(acl, len) ? -EINVAL : inode_get(ino, &inode);

	if (err || db_misreads() != misreads)
		return err ? err : -EIO;
	if (S_ISLNK(inode.attr.mode) || (!is_access && !S_ISDIR(inode.attr.mode)))
		return S_ISLNK(inode.attr.mode) ? -EOPNOTSUPP : len ? -EACCES : 0;
	if (!len && (flags & SET_ACL_EXACT ? had : !had))
		return 0;
	/* One that only repeats the mode takes the place of a copy's own in one step. */
	if (is_access && !len) {
		posix_acl_of_mode(plain, inode.attr.mode);
		acl = plain;
		len = sizeof(plain);
	}
	err = db_begin(DB_GROWS);
	if (err)
		return err;
	if (had || flags & SET_ACL_EXACT || len > (is_access ? PLAIN_ACL_BYTES : 0))
		store(&inode, kind, acl, len, is_chosen);
	if (is_access) {
		inode.attr.mode &= ~(ACCESSPERMS | (flags & SET_ACL_DROPS_SETGID ? S_ISGID : 0));
		inode.attr.mode |= posix_acl_mode(acl, len);
	}
	if (is_access && is_chosen)
		inode.attr.marks =
			(inode.attr.marks & ~(MARK_UMASK | MARK_NO_MODE | MARK_MODE_ADJUSTED)) | MARK_MODE_CHOSEN;
	inode.attr.ctime_ns = realtime_ns();
	inode_put(&inode);
	backing_note_inode(ino);
	return db_commit();
}
