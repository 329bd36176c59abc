#include "staging/posix/acl.h"

#include <endian.h>
#include <linux/limits.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>

/* RFC 7530, section 6.2.1 */
#define NFS4_ALLOW 0
#define NFS4_INHERIT_ONLY 0x8
#define NFS4_READ 0x1
#define NFS4_WRITE 0x2
#define NFS4_EXECUTE 0x20

static const char *const names[] = {
	[ACL_POSIX_ACCESS] = POSIX_ACL_ACCESS,
	[ACL_POSIX_DEFAULT] = POSIX_ACL_DEFAULT,
	[ACL_NFS4] = "system.nfs4_acl",
};

static ssize_t read_kind(const struct held_file *file, enum acl_kind kind, char *data, size_t size)
{
	const ssize_t len = file->is_open ? fgetxattr(file->fd, names[kind], data + 1, size - 1)
					  : getxattr(file->path, names[kind], data + 1, size - 1);

	data[0] = (char)kind;
	return len < 0 ? -errno : len + 1;
}

static ssize_t read_access(const struct held_file *file, char *data, size_t size)
{
	const ssize_t len = read_kind(file, ACL_POSIX_ACCESS, data, size);

	return len == -EOPNOTSUPP ? read_kind(file, ACL_NFS4, data, size) : len;
}

static bool means_none(ssize_t err)
{
	return err == -ENODATA || err == -EOPNOTSUPP || err == -ENOSYS;
}

int acl_read(const struct held_file *file, struct acl *acl)
{
	ssize_t len = -ERANGE;

	/* The kernel clears as much memory as it is offered. */
	*acl = (struct acl){ 0 };
	for (size_t size = KIB; len == -ERANGE && size <= XATTR_SIZE_MAX; size *= 8) {
		acl->data = xrealloc(acl->data, size);
		len = read_access(file, acl->data, size);
	}
	acl->len = MAX(len, 0);
	return len >= 0 || means_none(len) ? 0 : (int)len;
}

int acl_write(const struct held_file *file, struct acl acl)
{
	if (!acl.len)
		return removexattr(file->path, names[ACL_POSIX_ACCESS]);
	if ((unsigned char)acl.data[0] < ARRAY_SIZE(names))
		return setxattr(file->path, names[(unsigned char)acl.data[0]], acl.data + 1, acl.len - 1, 0);
	errno = EINVAL;
	return -1;
}

void acl_remove_default(const struct held_file *file)
{
	removexattr(file->path, names[ACL_POSIX_DEFAULT]);
}

static bool follows_mode(const struct posix_acl_xattr_entry *entry)
{
	const uint16_t tag = le16toh(entry->e_tag);

	return tag == ACL_USER_OBJ || tag == ACL_MASK || tag == ACL_OTHER;
}

bool acl_same_but_for_mode(struct acl a, struct acl b)
{
	struct posix_acl_xattr_entry left, right;

	if (!a.len || a.len != b.len || a.data[0] != ACL_POSIX_ACCESS || b.data[0] != ACL_POSIX_ACCESS)
		return a.len == b.len && (!a.len || !memcmp(a.data, b.data, a.len));
	for (size_t at = 1 + sizeof(struct posix_acl_xattr_header); at + sizeof(left) <= a.len; at += sizeof(left)) {
		memcpy(&left, a.data + at, sizeof(left));
		memcpy(&right, b.data + at, sizeof(right));
		if (left.e_tag != right.e_tag || left.e_id != right.e_id ||
		    (left.e_perm != right.e_perm && !follows_mode(&left)))
			return false;
	}
	return true;
}

static bool is_called(const char *who, uint32_t len, const char *name)
{
	return len == strlen(name) && !memcmp(who, name, len);
}

/* After their count, each entry is a type, flags, rights and a name. Sets `plain` if none names a user or group. */
static uint32_t nfs4_group_rights(struct acl acl, bool *plain)
{
	uint32_t head[4], allowed = 0, decided = 0;

	*plain = true;
	for (size_t at = 1 + sizeof(*head); at + sizeof(head) <= acl.len;) {
		const char *who = acl.data + at + sizeof(head);
		uint32_t len;

		memcpy(head, acl.data + at, sizeof(head));
		len = be32toh(head[3]);
		if (len > acl.len - at - sizeof(head))
			break;
		at += sizeof(head) + roundup(len, sizeof(*head));
		if (!is_called(who, len, "GROUP@") && !is_called(who, len, "EVERYONE@")) {
			*plain &= is_called(who, len, "OWNER@");
		} else if (!(be32toh(head[1]) & NFS4_INHERIT_ONLY)) {
			allowed |= be32toh(head[0]) == NFS4_ALLOW ? be32toh(head[2]) & ~decided : 0;
			decided |= be32toh(head[2]);
		}
	}
	return (allowed & NFS4_READ ? R_OK : 0) | (allowed & NFS4_WRITE ? W_OK : 0) |
	       (allowed & NFS4_EXECUTE ? X_OK : 0);
}

uint32_t acl_safe_mode(struct acl acl, uint32_t mode)
{
	uint32_t rights = S_IRWXO;
	bool plain;

	if (acl.len && acl.data[0] == ACL_POSIX_ACCESS)
		return posix_acl_safe_mode(acl.data + 1, acl.len - 1, mode);
	if (acl.len && acl.data[0] == ACL_NFS4)
		rights = nfs4_group_rights(acl, &plain);
	return mode & ~(S_IRWXG & ~(rights << 3));
}

static ssize_t list_names(void *held, char *list, size_t size)
{
	const struct held_file *file = held;
	const ssize_t len = file->is_open ? flistxattr(file->fd, list, size) : listxattr(file->path, list, size);
	size_t used = 0;

	if (len <= 0 || !size)
		return len >= 0 ? len : errno == EACCES ? 0 : -errno;
	/* Each of our names is shorter than the one that it stands for. */
	for (size_t at = 0; at < (size_t)len;) {
		const char *name = list + at;

		at += strlen(name) + 1;
		if (!strcmp(name, names[ACL_POSIX_ACCESS]) || !strcmp(name, names[ACL_NFS4]))
			name = XATTR_ACL;
		else if (!strcmp(name, names[ACL_POSIX_DEFAULT]))
			name = XATTR_DEFAULT_ACL;
		used += strlen(memmove(list + used, name, strlen(name) + 1)) + 1;
	}
	return (ssize_t)used;
}

/* NFSv4 shows a list for every file, if only one that repeats its mode. */
static ssize_t get_acl(const struct held_file *file, bool is_default, char *value, size_t size)
{
	const ssize_t len =
		is_default ? read_kind(file, ACL_POSIX_DEFAULT, value, size) : read_access(file, value, size);
	bool plain = false;

	if (len > 0 && value[0] == ACL_NFS4)
		nfs4_group_rights((struct acl){ value, (size_t)len }, &plain);
	return plain || means_none(len) ? -ENODATA : len;
}

/* Those of a file that the user may not read are left out. */
static ssize_t get_value(void *held, const char *name, void *value, size_t size)
{
	const struct held_file *file = held;
	ssize_t len;

	if (xattr_is_acl(name)) {
		len = get_acl(file, !strcmp(name, XATTR_DEFAULT_ACL), value, size);
	} else {
		len = file->is_open ? fgetxattr(file->fd, name, value, size) : getxattr(file->path, name, value, size);
		len = len < 0 ? -errno : len;
	}
	return len == -EACCES && !file->is_open ? -ENODATA : len;
}

struct xattr_source acl_and_xattrs_of(struct held_file *file)
{
	return (struct xattr_source){ list_names, get_value, file };
}
