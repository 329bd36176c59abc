#include "fs/fuse/own_ids.h"

#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/util.h"
#include "fs/cluster/job.h"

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
static bool is_member(gid_t gid)
{
	for (int i = 0; i < user.nr_groups; i++)
		if (user.groups[i] == gid)
			return true;
	return false;
}

struct fuse_attr own_ids_show(struct fuse_attr attr)
{
	if (!job.own_ids_only)
		return attr;
	if (!user.groups)
		learn_user();
	if (attr.uid != user.uid) {
		const uint32_t rights = (is_member(attr.gid) ? attr.mode >> 3 : attr.mode) & S_IRWXO;

		attr.mode = (attr.mode & ~(S_IRWXU | S_ISUID)) | rights << 6;
	}
	attr.uid = user.uid;
	attr.gid = user.groups[0];
	return attr;
}
