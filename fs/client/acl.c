#include "fs/client/acl.h"

#include <linux/limits.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/table.h"
#include "fs/client/cache.h"
#include "fs/proto/backing.h"
#include "fs/proto/messages.h"

#define LIST_ENTRIES 64
#define USUAL_BYTES 512
#define NR_BEQUESTS 16

/* What a directory hands down, kept for as long as the lease on its attributes so that a create need not ask home. */
static struct bequest {
	uint64_t dir, lease;
	uint8_t chosen;
	int len;
	char *acl;
} bequests[NR_BEQUESTS];

int vfs_get_acl(const struct attr *attr, enum acl_kind kind, char **acl)
{
	const char *name = kind == ACL_POSIX_DEFAULT ? XATTR_DEFAULT_ACL : XATTR_ACL;
	int len = attr->marks & MARK_ACL ? -ERANGE : -ENODATA;
	char *value = NULL;

	for (size_t size = USUAL_BYTES; len == -ERANGE && size <= XATTR_SIZE_MAX; size *= XATTR_SIZE_MAX / USUAL_BYTES)
		len = vfs_getxattr(attr->ino, name, value = xrealloc(value, size), size);
	*acl = NULL;
	if (len < 1 || value[0] != (char)kind || !posix_acl_is_valid(value + 1, (size_t)--len) ||
	    (kind == ACL_POSIX_ACCESS && len == PLAIN_ACL_BYTES)) {
		free(value);
		return len < 0 && len != -ENODATA ? len : 0;
	}
	*acl = memmove(value, value + 1, (size_t)len);
	/* A chmod changes only the inode. */
	if (kind == ACL_POSIX_ACCESS)
		posix_acl_set_mode(*acl, (size_t)len, attr->mode);
	return len;
}

static int set(enum origin origin, uint64_t ino, enum acl_kind kind, const void *acl, size_t len, uint32_t flags)
{
	return vfs_setxattr(origin, ino, kind == ACL_POSIX_DEFAULT ? POSIX_ACL_DEFAULT : POSIX_ACL_ACCESS, acl, len,
			    (int)flags);
}

/* Its copy is to have no ACL, whatever the directory that it is made in would give it. */
static int keep_without(const struct attr *attr)
{
	int err = set(FROM_DAEMON, attr->ino, ACL_POSIX_ACCESS, NULL, 0, SET_ACL_EXACT);

	if (!err && S_ISDIR(attr->mode))
		err = set(FROM_DAEMON, attr->ino, ACL_POSIX_DEFAULT, NULL, 0, SET_ACL_EXACT);
	return err == -ESTALE ? 0 : err;
}

/* A default ACL is not for what the directory holds already, which may reach the backing directory after it. */
static int spare_contents(uint64_t dir)
{
	struct dir_entry *entries = xmalloc(LIST_ENTRIES * sizeof(*entries));
	int count = 0, err = 0;

	for (uint64_t cookie = 0; !err && (count = vfs_list(dir, cookie, entries, LIST_ENTRIES)) > 0;
	     cookie = entries[count - 1].cookie) {
		for (int i = 0; i < count && !err; i++) {
			struct found found;

			if (!S_ISLNK(entries[i].type) && !vfs_getattr(entries[i].ino, &found) &&
			    found.attr.marks & MARK_MADE)
				err = keep_without(&found.attr);
		}
	}
	free(entries);
	return err ? err : count == -ENOTDIR ? 0 : MIN(count, 0);
}

int vfs_set_acl(enum origin origin, uint64_t ino, enum acl_kind kind, const void *acl, size_t len, uint32_t flags)
{
	const int err = kind == ACL_POSIX_DEFAULT && len ? spare_contents(ino) : 0;

	return err ? err : set(origin, ino, kind, acl, len, flags);
}

static int get_bequest(const struct attr *dir, uint8_t *chosen, char **acl)
{
	struct bequest *kept = &bequests[table_hash(dir->ino, 0) % NR_BEQUESTS];
	struct bequest asked = { dir->ino, cache_attr_lease(dir->ino), .len = 0 };

	if (!asked.lease || kept->dir != asked.dir || kept->lease != asked.lease) {
		asked.len = vfs_getxattr(dir->ino, XATTR_CHOSEN_ACLS, &asked.chosen, sizeof(asked.chosen));
		if (asked.len >= 0 || asked.len == -ENODATA)
			asked.len = vfs_get_acl(dir, ACL_POSIX_DEFAULT, &asked.acl);
		if (asked.len < 0)
			return asked.len;
		free(kept->acl);
		*kept = asked;
	}
	*chosen = kept->chosen;
	*acl = kept->len ? memcpy(xmalloc((size_t)kept->len), kept->acl, (size_t)kept->len) : NULL;
	return kept->len;
}

static bool has_acl(uint64_t ino, enum acl_kind kind)
{
	struct found found;
	char *acl = NULL;
	const bool has =
		(cache_get_attr(ino, &found) || !vfs_getattr(ino, &found)) && vfs_get_acl(&found.attr, kind, &acl);

	free(acl);
	return has;
}

static int pin(const struct attr *attr, enum acl_kind kind)
{
	char *acl;
	const int len = vfs_get_acl(attr, kind, &acl);
	const int err = len < 0 ? len : set(FROM_DAEMON, attr->ino, kind, acl, (size_t)len, SET_ACL_EXACT);

	free(acl);
	return err;
}

int vfs_pin_acls(uint64_t ino, uint64_t new_dir)
{
	struct found found;
	int err;

	if (!has_backing() ||
	    !(has_acl(new_dir, ACL_POSIX_DEFAULT) || has_acl(ino, ACL_POSIX_ACCESS) ||
	      has_acl(ino, ACL_POSIX_DEFAULT)) ||
	    vfs_getattr(ino, &found) || !(found.attr.marks & MARK_MADE) || S_ISLNK(found.attr.mode))
		return 0;
	err = pin(&found.attr, ACL_POSIX_ACCESS);
	if (!err && S_ISDIR(found.attr.mode))
		err = pin(&found.attr, ACL_POSIX_DEFAULT);
	return err == -ESTALE ? 0 : err;
}

int vfs_pin_acls_at(uint64_t dir, const char *name, uint64_t new_dir)
{
	struct found found;

	if (!has_backing() || dir == new_dir ||
	    !(has_acl(dir, ACL_POSIX_DEFAULT) || has_acl(new_dir, ACL_POSIX_DEFAULT)) || vfs_lookup(dir, name, &found))
		return 0;
	return vfs_pin_acls(found.attr.ino, new_dir);
}

int heritage_begin(struct heritage *heritage, const struct attr *dir, struct new_inode *what)
{
	uint8_t chosen = 0;
	int len;

	*heritage = (struct heritage){ .asked_mode = what->mode };
	if (!has_backing() || !(dir->marks & MARK_ACL) || what->is_copy || S_ISLNK(what->mode))
		return 0;
	len = get_bequest(dir, &chosen, &heritage->acl);
	if (len < 0)
		return len == -ESTALE ? -ENOENT : len;
	heritage->len = (size_t)len;
	heritage->applies = len || chosen & CHOSEN_DEFAULT_ACL;
	/* The backing directory may still have the default ACL from before the job's. */
	heritage->flags = chosen & CHOSEN_DEFAULT_ACL ? SET_ACL_EXACT : SET_ACL_INHERITED;
	if (len) {
		what->mode &= ~(uint32_t)(S_IRWXG | S_IRWXO);
		what->umask = 0;
	}
	return 0;
}

static int inherit(struct heritage *heritage, const struct attr *attr)
{
	char *acl = heritage->acl;
	const size_t len = heritage->len;
	int err = 0;

	if (!len)
		return keep_without(attr);
	if (S_ISDIR(attr->mode))
		err = set(FROM_DAEMON, attr->ino, ACL_POSIX_DEFAULT, acl, len, heritage->flags);
	posix_acl_set_mode(acl, len, posix_acl_mode(acl, len) & heritage->asked_mode);
	return err ? err : set(FROM_DAEMON, attr->ino, ACL_POSIX_ACCESS, acl, len, heritage->flags);
}

int heritage_end(struct heritage *heritage, int err, struct found *found)
{
	struct found now;

	/* The name exists, so a failure must not undo the call. It leaves the inode closed to others. */
	if (!err && heritage->applies && !inherit(heritage, &found->attr) && !vfs_getattr(found->attr.ino, &now))
		found->attr = now.attr;
	if (heritage->applies)
		found->name_until_ns = found->attr_until_ns = 0;
	free(heritage->acl);
	return err;
}
