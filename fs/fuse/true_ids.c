#include "fs/fuse/true_ids.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "fs/client/acl.h"
#include "fs/client/cache.h"
#include "fs/fuse/alias.h"
#include "fs/fuse/inode_table.h"
#include "fs/fuse/own_ids.h"
#include "fs/loop/loop.h"
#include "fs/proto/backing.h"
#include "fs/proto/true_ids.h"

#define LINK_ROOM 64

bool true_ids_has_name(const char *name)
{
	return job.hides_ids && strncmp(name, TRUE_PREFIX, strlen(TRUE_PREFIX)) == 0;
}

static bool begins(const char *name, const char *start)
{
	return strncmp(name, start, strlen(start)) == 0;
}

static enum acl_kind kind_of(const char *name)
{
	return begins(name, TRUE_DEFAULT_ACL) ? ACL_POSIX_DEFAULT : ACL_POSIX_ACCESS;
}

static int give(const void *what, int len, void *value, size_t size)
{
	if (len > 0 && (size_t)len <= size)
		memcpy(value, what, (size_t)len);
	return !len ? -ENODATA : len > 0 && size && (size_t)len > size ? -ERANGE : len;
}

static const char *kernels_name(const char *name)
{
	return kind_of(name) == ACL_POSIX_DEFAULT ? POSIX_ACL_DEFAULT : POSIX_ACL_ACCESS;
}

/* Whether the request is about a file outside the mount. If so, fills in LINK_ROOM bytes with a path to that. */
static bool find_outside(const struct fuse_request *request, char *path)
{
	const char *number = strchr(request->data + strlen(TRUE_PREFIX), '.');

	if (number)
		snprintf(path, LINK_ROOM, "/proc/%d/fd/%d", (int)request->pid, (int)strtol(number + 1, NULL, 10));
	return number;
}

/* The caller has just read the same, so the kernel has it at hand. */
static int get_outside(const struct fuse_request *request, const char *path, void *value, size_t size)
{
	const bool wants_ids = begins(request->data, TRUE_IDS);
	struct statx info = { 0 };
	int len;

	blocking_begin(BLOCKING_LONG);
	len = wants_ids ? statx(AT_FDCWD, path, AT_STATX_DONT_SYNC, STATX_BASIC_STATS, &info)
			: (int)getxattr(path, kernels_name(request->data), value, size);
	len = len < 0 && errno == ERANGE ? -ERANGE : len < 0 ? -ENODATA : len;
	blocking_end();
	if (len < 0 || !wants_ids)
		return len;
	return give(&(struct true_ids){ info.stx_ino, info.stx_uid, info.stx_gid, info.stx_mode, geteuid() },
		    sizeof(struct true_ids), value, size);
}

int true_ids_get(const struct fuse_request *request, void *value, size_t size)
{
	const char *name = request->data;
	const uint64_t ino = ino_of(request->node_id);
	struct found found;
	char *acl = NULL, path[LINK_ROOM];
	int len;

	if (find_outside(request, path))
		return get_outside(request, path, value, size);
	len = cache_get_attr(ino, &found) ? 0 : vfs_getattr(ino, &found);
	if (len)
		return len;
	if (begins(name, TRUE_IDS))
		return give(&(struct true_ids){ ino, found.attr.uid, found.attr.gid, found.attr.mode, geteuid() },
			    sizeof(struct true_ids), value, size);
	len = has_backing() ? vfs_get_acl(&found.attr, kind_of(name), &acl) : -EOPNOTSUPP;
	len = give(acl, len, value, size);
	free(acl);
	return len;
}

static int set_group(const struct attr *attr, const void *value, size_t len)
{
	struct attr_change change = { .what = SET_GID | (S_ISDIR(attr->mode) ? 0 : SET_DROP_SETID) };

	if (len != sizeof(change.gid))
		return -EINVAL;
	memcpy(&change.gid, value, len);
	if (change.gid != attr->gid && !own_ids_is_member(change.gid))
		return -EPERM;
	return vfs_setattr(FROM_DAEMON, attr->ino, &change, NULL);
}

static int set_acl(const struct attr *attr, enum acl_kind kind, const void *acl, size_t len)
{
	const bool drops = attr->mode & S_ISGID && !own_ids_is_member(attr->gid);
	char *copy = memcpy(xmalloc(len), acl, len);
	const bool is_valid = posix_acl_is_valid(acl, len) && posix_acl_drop_unmapped(copy, len) == len;

	free(copy);
	if (!has_backing() || S_ISLNK(attr->mode))
		return -EOPNOTSUPP;
	if (!is_valid || (kind == ACL_POSIX_DEFAULT && !S_ISDIR(attr->mode)))
		return is_valid ? -EACCES : -EINVAL;
	return vfs_set_acl(FROM_DAEMON, attr->ino, kind, acl, len, drops ? SET_ACL_DROPS_SETGID : 0);
}

static int set_outside(const char *name, const char *path, const void *value, size_t len)
{
	const bool sets_group = begins(name, TRUE_IDS);
	uint32_t gid;
	int err;

	if (sets_group && len != sizeof(gid))
		return -EINVAL;
	memcpy(&gid, value, MIN(len, sizeof(gid)));
	blocking_begin(BLOCKING_LONG);
	err = (sets_group ? chown(path, (uid_t)-1, gid) : setxattr(path, kernels_name(name), value, len, 0)) ? -errno
													     : 0;
	blocking_end();
	return err;
}

/* The kernel checks nothing for these names, and does not learn from them what has changed. */
int true_ids_set(const struct fuse_request *request, const void *value, size_t len)
{
	const char *name = request->data;
	const uint64_t ino = ino_of(request->node_id);
	struct found found;
	char path[LINK_ROOM];
	int err;

	if (find_outside(request, path))
		return set_outside(name, path, value, len);
	err = vfs_getattr(ino, &found);
	if (err || found.attr.uid != geteuid())
		return err ? err : -EPERM;
	if (strcmp(name, TRUE_IDS) == 0)
		return set_group(&found.attr, value, len);
	if (strcmp(name, TRUE_ACCESS_ACL) == 0 || strcmp(name, TRUE_DEFAULT_ACL) == 0)
		return set_acl(&found.attr, kind_of(name), value, len);
	return -EOPNOTSUPP;
}
