#include "staging/posix/fstype.h"

#include <fcntl.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>
#include <sys/vfs.h>

#include "staging/posix/posix.h"

/* syncfs() has reported failed writes since Linux 5.8, and the failures of the file system's own flush since 5.17. */
static bool syncfs_reports_errors(void)
{
	struct utsname system;

	return !uname(&system) && strverscmp(system.release, "5.17") >= 0;
}

static unsigned int look_up(int fd)
{
	static const struct {
		uint32_t magic;
		unsigned int traits;
	} known[] = {
		{ 0xef53, FS_LOCAL | FS_COPIES_ITSELF | FS_SYNCS_WHOLE },     /* ext2, ext3, ext4 */
		{ 0x58465342, FS_LOCAL | FS_COPIES_ITSELF | FS_SYNCS_WHOLE }, /* XFS */
		{ 0x9123683e, FS_LOCAL | FS_COPIES_ITSELF | FS_SYNCS_WHOLE }, /* Btrfs */
		{ 0x01021994, FS_LOCAL | FS_COPIES_ITSELF | FS_SYNCS_WHOLE }, /* tmpfs */
		{ 0x2fc12fc1, FS_LOCAL | FS_COPIES_ITSELF },		      /* ZFS */
		{ 0x794c7630, FS_LOCAL | FS_COPIES_ITSELF },		      /* overlay */
		{ 0x858458f6, FS_LOCAL },				      /* ramfs */
		{ 0x6969, FS_CACHES_NAMES },				      /* NFS */
		{ 0xff534d42, FS_CACHES_NAMES | FS_OWN_NUMBERS },	      /* SMB 1 */
		{ 0xfe534d42, FS_CACHES_NAMES | FS_OWN_NUMBERS },	      /* SMB 2 and 3 */
		{ 0x65735546, FS_OWN_NUMBERS },				      /* FUSE */
	};
	struct statfs fs;

	if (fstatfs(fd, &fs))
		return 0;
	for (size_t i = 0; i < ARRAY_SIZE(known); i++)
		if (known[i].magic == (uint32_t)fs.f_type)
			return known[i].traits & (syncfs_reports_errors() ? ~0U : ~(unsigned int)FS_SYNCS_WHOLE);
	return 0;
}

/* statfs() asks the servers, so its answer is kept; but not for long, since a later mount may get the same number. */
unsigned int fs_traits(int fd)
{
	static _Thread_local struct {
		dev_t dev;
		unsigned int traits;
		int64_t until_ns;
	} last;
	struct statx info;

	if (statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, 0, &info))
		return 0;
	if (last.dev != makedev(info.stx_dev_major, info.stx_dev_minor) || last.until_ns < monotonic_ns()) {
		last.dev = makedev(info.stx_dev_major, info.stx_dev_minor);
		last.traits = look_up(fd);
		last.until_ns = monotonic_ns() + 100 * NS_PER_MS;
	}
	return last.traits;
}
