#include "fs/fuse/own_ids.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/util.h"
#include "fs/client/vfs.h"
#include "fs/cluster/job.h"
#include "fs/proto/acl.h"

/* With more different ACLs than this, further ones are shown as they are. */
#define MOST_SHOWN 1024

static struct {
	uid_t uid;
	gid_t *groups; /* the first is the effective one */
	int nr_groups;
} user;

static void learn_user(void)
{
	int count = getgroups(0, NULL);

	user.uid = geteuid();
	user.groups = xcalloc((size_t)MAX(count, 0) + 1, sizeof(*user.groups));
	user.groups[0] = getegid();
	count = getgroups(count, user.groups + 1);
	user.nr_groups = 1 + MAX(count, 0);
}

/* group_member() takes more than a fiber's stack. */
bool own_ids_is_member(uint32_t gid)
{
	if (!user.groups)
		learn_user();
	for (int i = 0; i < user.nr_groups; i++)
		if (user.groups[i] == gid)
			return true;
	return false;
}

struct fuse_attr own_ids_show(struct fuse_attr attr, bool has_acl)
{
	if (!job.own_ids_only)
		return attr;
	if (!user.groups)
		learn_user();
	if (attr.uid != user.uid) {
		/* The kernel reads no ACL for an owner. The mask is the most that it gives, and the directory decides.
		 */
		const uint32_t group = attr.mode >> 3 & S_IRWXO, others = attr.mode & S_IRWXO;
		const uint32_t rights = own_ids_is_member(attr.gid) ? group : has_acl ? group | others : others;

		attr.mode = (attr.mode & ~(S_IRWXU | S_ISUID)) | rights << 6;
	}
	attr.uid = user.uid;
	attr.gid = user.groups[0];
	return attr;
}

/* Any of these may be the source of an ACL that is set. */
static struct shown_acl {
	char *whole, *shown;
	size_t whole_len, shown_len;
} shown[MOST_SHOWN];
static size_t nr_shown;

static struct acl_viewer viewer(void)
{
	if (!user.groups)
		learn_user();
	return (struct acl_viewer){ user.uid, user.groups[0], own_ids_is_member };
}

static bool is_same(const void *one, size_t one_len, const void *other, size_t other_len)
{
	return one_len == other_len && memcmp(one, other, one_len) == 0;
}

size_t own_ids_show_acl(char *acl, size_t len, uint32_t file_gid)
{
	const struct acl_viewer us = viewer();
	char *whole = memcpy(xmalloc(len), acl, len);
	const size_t new_len = posix_acl_hide(acl, len, &us, file_gid);
	size_t i = 0;

	while (i < nr_shown && !(is_same(whole, len, shown[i].whole, shown[i].whole_len) &&
				 is_same(acl, new_len, shown[i].shown, shown[i].shown_len)))
		i++;
	if (i == nr_shown && i < MOST_SHOWN) {
		shown[nr_shown++] = (struct shown_acl){ whole, memcpy(xmalloc(new_len), acl, new_len), len, new_len };
		return new_len;
	}
	if (i == MOST_SHOWN)
		memcpy(acl, whole, len);
	free(whole);
	return i == MOST_SHOWN ? len : new_len;
}

char *own_ids_take_acl(const void *acl, size_t *len, char *old, size_t old_len)
{
	const struct acl_viewer us = viewer();
	char *merged = xmalloc(*len + old_len);
	const size_t given_len = *len;
	bool is_copy = false;

	for (size_t i = 0; i < nr_shown; i++)
		if (is_same(acl, *len, shown[i].shown, shown[i].shown_len)) {
			old_len = posix_acl_keep_common(old, old_len, shown[i].whole, shown[i].whole_len);
			is_copy = true;
		}
	*len = posix_acl_unhide(merged, acl, *len, old, old_len, &us);
	/* Its maker did not know of the hidden entries, so they can be neither kept under its mask nor dropped. */
	if (!is_copy && *len != given_len) {
		free(merged);
		return NULL;
	}
	return merged;
}

int own_ids_check_owner(uint64_t ino)
{
	struct found found;
	int err;

	if (!job.own_ids_only)
		return 0;
	err = vfs_getattr(ino, &found);
	return err || found.attr.uid == geteuid() ? err : -EPERM;
}
