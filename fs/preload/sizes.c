#include "fs/preload/sizes.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "fs/preload/descriptors.h"
#include "fs/preload/mounts.h"
#include "fs/preload/system.h"
#include "fs/proto/grant.h"

static _Atomic bool has_inflated;
static _Atomic bool just_wrote[NR_FDS];

bool sizes_inflate(int fd)
{
	struct rlimit limit = { 0, 0 };

	/* Under a limit, the kernel would send SIGXFSZ. */
	SYS(prlimit64, 0, RLIMIT_FSIZE, NULL, &limit);
	if (limit.rlim_cur != RLIM_INFINITY)
		return false;
	has_inflated = true;
	return SYS(fallocate, fd, 0, GRANT_INFLATED_BYTES - 1, 1) == 0;
}

void sizes_deflate(int fd)
{
	struct statx info;

	if (has_inflated && system_stat(fd, &info) && info.stx_size >= GRANT_INFLATED_BYTES)
		SYS(statx, fd, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_SIZE, &info);
}

bool sizes_begin_append(int fd)
{
	if (!descriptors_may_matter(fd) || mounts_file_size(fd) < 0)
		return false;
	sizes_deflate(fd);
	return SYS(ioctl, fd, GRANT_NOTE_IOCTL, (&(struct grant_note){ .kind = NOTE_APPENDING, .len = 1 })) == 0;
}

static long correct_offset(int fd, long offset)
{
	struct grant_note note = { .kind = NOTE_TELL, .offset = (uint64_t)offset };

	if (SYS(ioctl, fd, GRANT_NOTE_IOCTL, &note) || note.offset == (uint64_t)offset)
		return offset;
	return SYS(lseek, fd, note.offset, SEEK_SET) < 0 ? offset : (long)note.offset;
}

void sizes_end_append(int fd, bool moved_offset)
{
	SYS(ioctl, fd, GRANT_NOTE_IOCTL, &(struct grant_note){ .kind = NOTE_APPENDING });
	if (moved_offset)
		correct_offset(fd, SYS(lseek, fd, 0, SEEK_CUR));
}

void sizes_note_move(int fd, bool by_write)
{
	if ((unsigned)fd < NR_FDS)
		atomic_store_explicit(&just_wrote[fd], by_write, memory_order_relaxed);
}

long sizes_sought(int fd, long distance, int whence, long result)
{
	if (result < 0 || !descriptors_may_matter(fd))
		return result;
	/* After an append that no wrapper saw. */
	if (has_inflated && (uint64_t)result > GRANT_INFLATED_BYTES && whence == SEEK_CUR && mounts_file_size(fd) >= 0)
		return correct_offset(fd, result);
	if (!just_wrote[fd])
		return result;
	sizes_note_move(fd, false);
	if (distance || whence != SEEK_CUR || !(SYS(fcntl, fd, F_GETFL) & O_APPEND) || mounts_file_size(fd) < 0)
		return result;
	return correct_offset(fd, result);
}
