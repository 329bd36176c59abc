#include "fs/fuse/acls.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/client/cache.h"
#include "fs/fuse/inode_table.h"
#include "fs/fuse/ops.h"
#include "fs/fuse/own_ids.h"
#include "fs/proto/backing.h"

bool acls_find_kind(const char *name, enum acl_kind *kind)
{
	*kind = strcmp(name, POSIX_ACL_DEFAULT) ? ACL_POSIX_ACCESS : ACL_POSIX_DEFAULT;
	return has_backing() && (*kind == ACL_POSIX_DEFAULT || !strcmp(name, POSIX_ACL_ACCESS));
}

int acls_get(uint64_t ino, enum acl_kind kind, char *value, size_t size)
{
	struct found found;
	char *acl = NULL;
	int len = cache_get_attr(ino, &found) ? 0 : vfs_getattr(ino, &found);

	len = len ? len : vfs_get_acl(&found.attr, kind, &acl);
	if (len > 0)
		len = (int)posix_acl_drop_unmapped(acl, (size_t)len);
	if (len > PLAIN_ACL_BYTES && job.hides_ids)
		len = (int)own_ids_show_acl(acl, (size_t)len, found.attr.gid);
	if (acl && len > 0 && (size_t)len <= size)
		memcpy(value, acl, (size_t)len);
	free(acl);
	return !len ? -ENODATA : len > 0 && size && (size_t)len > size ? -ERANGE : len;
}

int acls_list(uint64_t ino, char *names, size_t size, int len)
{
	static const char *const acls[] = {
		[ACL_POSIX_ACCESS] = POSIX_ACL_ACCESS, [ACL_POSIX_DEFAULT] = POSIX_ACL_DEFAULT
	};

	for (size_t kind = 0; has_backing() && len >= 0 && kind < ARRAY_SIZE(acls); kind++) {
		const size_t more = strlen(acls[kind]) + 1;
		const int found = acls_get(ino, (enum acl_kind)kind, NULL, 0);

		if (found == -ENODATA)
			continue;
		if (found < 0 || (size && (size_t)len + more > size))
			return found < 0 ? found : -ERANGE;
		if (size)
			memcpy(names + len, acls[kind], more);
		len += (int)more;
	}
	return len;
}

int acls_set(const struct fuse_request *request, enum acl_kind kind, const void *acl, size_t len)
{
	const uint64_t ino = ino_of(request->node_id);
	struct found found;
	int err = vfs_getattr(ino, &found);
	const bool drops =
		!err && found.attr.mode & S_ISGID && request->uid && !request_is_in_group(request, found.attr.gid);
	char *old = NULL, *merged = NULL;
	const int old_len = !err && job.hides_ids && len > PLAIN_ACL_BYTES ? vfs_get_acl(&found.attr, kind, &old) : 0;

	if (old_len > 0)
		acl = merged = own_ids_take_acl(acl, &len, old, (size_t)old_len);
	err = err ? err : old_len > 0 && !merged ? -EINVAL : MIN(old_len, 0);
	if (!err)
		err = own_ids_check_owner(ino);
	if (!err)
		err = vfs_set_acl(alias_origin(request->node_id), ino, kind, acl, len,
				  drops ? SET_ACL_DROPS_SETGID : 0);
	free(merged);
	free(old);
	if (!err && request->node_id == ino && !vfs_getattr(ino, &found))
		inode_table_take_rights(&found.attr);
	return err;
}
