#include "staging/posix/stamp.h"

#include <fcntl.h>
#include <sys/sysmacros.h>

struct stamp stamp_of(const struct stat *st)
{
	return (struct stamp){
		.ino = st->st_ino,
		.dev = st->st_dev,
		.size = st->st_size,
		.used_bytes = (uint64_t)st->st_blocks * 512,
		.atime_ns = timespec_to_ns(st->st_atim),
		.mtime_ns = timespec_to_ns(st->st_mtim),
		.ctime_ns = timespec_to_ns(st->st_ctim),
		.mode = st->st_mode,
		.nlink = st->st_nlink,
		.uid = st->st_uid,
		.gid = st->st_gid,
	};
}

int stamp_opened(int fd, struct stamp *stamp)
{
	struct stat st;

	if (fstat(fd, &st))
		return -errno;
	*stamp = stamp_of(&st);
	return 0;
}

static int64_t time_ns(struct statx_timestamp time)
{
	return timespec_to_ns((struct timespec){ time.tv_sec, time.tv_nsec });
}

int stamp_now(int dir_fd, const char *name, struct stamp *stamp)
{
	const int flags = AT_STATX_FORCE_SYNC | AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT | AT_EMPTY_PATH;
	struct statx info;

	*stamp = (struct stamp){ 0 };
	if (statx(dir_fd, name, flags, STATX_BASIC_STATS, &info))
		return -errno;
	*stamp = (struct stamp){
		.ino = info.stx_ino,
		.dev = makedev(info.stx_dev_major, info.stx_dev_minor),
		.size = info.stx_size,
		.used_bytes = info.stx_blocks * 512,
		.atime_ns = time_ns(info.stx_atime),
		.mtime_ns = time_ns(info.stx_mtime),
		.ctime_ns = time_ns(info.stx_ctime),
		.mode = info.stx_mode,
		.nlink = info.stx_nlink,
		.uid = info.stx_uid,
		.gid = info.stx_gid,
	};
	return 0;
}

/*
 * A file system's clock moves in ticks, whole seconds on Lustre. A second change within the tick of the first leaves
 * the stamp as it was, so a file is read only when that tick is over.
 */
void stamp_settle(const struct stamp *stamp)
{
	const int64_t over_ns = stamp->ctime_ns + (stamp->ctime_ns % NS_PER_S ? 1 : NS_PER_S);

	for (;;) {
		struct timespec now, pause;
		int64_t left_ns;

		clock_gettime(CLOCK_REALTIME_COARSE, &now);
		left_ns = over_ns - timespec_to_ns(now);
		if (left_ns <= 0 || left_ns > 2 * NS_PER_S)
			return;
		pause = ns_to_timespec(MAX(left_ns, NS_PER_MS));
		nanosleep(&pause, NULL);
	}
}
