#include "staging/posix/temp.h"

#include <sodium.h>

#include "staging/posix/fstype.h"
#include "staging/posix/stamp.h"

#define MOST_EXTRA_BYTES 4096

int temp_resize(int fd, uint64_t size, struct temp_mark *mark)
{
	uint64_t length = size + 1 + randombytes_uniform(MOST_EXTRA_BYTES);
	struct stamp now;
	int err = stamp_opened(fd, &now);

	/* What lay beyond the new end must not show if it grows again. */
	if (!err && now.size > size)
		err = or_errno(ftruncate(fd, (off_t)size));
	/* The content may be as long as a file can be. */
	if (!err && (length > INT64_MAX || ftruncate(fd, (off_t)length)))
		err = or_errno(ftruncate(fd, (off_t)(length = size)));
	if (!err)
		*mark = (struct temp_mark){ now.ino, length };
	return err;
}

int temp_check(int fd, const struct stamp *now, const struct temp_mark *mark)
{
	if (!S_ISREG(now->mode))
		return -E_TAMPERED;
	if (!mark->ino)
		return 0;
	return now->size == mark->length && (now->ino == mark->ino || fs_traits(fd) & FS_OWN_NUMBERS) ? 0 : -E_TAMPERED;
}

bool temp_fits(const struct stamp *now, uint64_t size)
{
	return now->size >= size && now->size - size <= MOST_EXTRA_BYTES;
}

int temp_finish(int fd, uint64_t size, struct temp_mark *mark)
{
	struct stamp now;
	int err = stamp_now(fd, "", &now);

	if (!err)
		err = temp_check(fd, &now, mark);
	if (!err && now.size != size)
		err = or_errno(ftruncate(fd, (off_t)size));
	if (!err)
		*mark = (struct temp_mark){ now.ino, size };
	return err;
}
