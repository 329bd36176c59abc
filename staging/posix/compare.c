#include "staging/posix/compare.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "fs/cluster/launcher.h"
#include "staging/posix/diskio.h"
#include "staging/posix/stamp.h"

/* Most files that differ do so at once. */
#define FIRST_BYTES (4 * KIB)
#define MOST_BYTES MIB

static bool links_agree(struct named a, struct named b)
{
	char left[PATH_MAX], right[PATH_MAX];
	const ssize_t len = readlinkat(a.dir_fd, a.name, left, sizeof(left));

	return len >= 0 && readlinkat(b.dir_fd, b.name, right, sizeof(right)) == len && !memcmp(left, right, len);
}

static bool special_files_agree(struct named a, struct named b)
{
	struct stat left, right;

	return !fstatat(a.dir_fd, a.name, &left, AT_SYMLINK_NOFOLLOW) &&
	       !fstatat(b.dir_fd, b.name, &right, AT_SYMLINK_NOFOLLOW) && !S_ISDIR(left.st_mode) &&
	       !((left.st_mode ^ right.st_mode) & S_IFMT) && left.st_rdev == right.st_rdev;
}

/* The first offset from `at` on where either file may have data. */
static uint64_t next_data(int fds[2], uint64_t at)
{
	uint64_t next = UINT64_MAX;

	for (int i = 0; i < 2; i++) {
		const int64_t data = fd_seek(&fds[i], at, SEEK_DATA);

		if (data != -ENXIO)
			next = MIN(next, data < 0 ? at : (uint64_t)data);
	}
	return next;
}

static bool bytes_agree(int fds[2], const struct stamp *part)
{
	const bool sparse = part->used_bytes < part->size;
	const size_t room = MIN(part->size, MOST_BYTES);
	char *buffer = xmalloc(2 * room + 1);
	bool agree = true;

	for (uint64_t at = 0, len = FIRST_BYTES; agree && (at = sparse ? next_data(fds, at) : at) < part->size;
	     at += len, len = MOST_BYTES) {
		len = MIN(len, part->size - at);
		for (int i = 0; i < 2; i++)
			agree &= io_now((struct io){ IO_READ, fds[i], buffer + i * room, len, at, 0 }) == (ssize_t)len;
		agree = agree && !memcmp(buffer, buffer + room, len);
	}
	free(buffer);
	return agree;
}

static bool files_agree(int fds[2], const struct stamp *part)
{
	struct stamp whole, after;

	if (fds[0] < 0 || fds[1] < 0 || stamp_opened(fds[1], &whole) || !S_ISREG(whole.mode) || whole.size < part->size)
		return false;
	return bytes_agree(fds, part) && !stamp_now(fds[0], "", &after) && stamp_unchanged(part, &after);
}

bool content_within(struct named part, const struct stamp *stamp, struct named whole)
{
	const int flags = O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
	bool within;
	int fds[2];

	if (!S_ISREG(stamp->mode))
		return S_ISLNK(stamp->mode) ? links_agree(part, whole) : special_files_agree(part, whole);
	fds[0] = openat(part.dir_fd, part.name, flags);
	fds[1] = openat(whole.dir_fd, whole.name, flags);
	within = files_agree(fds, stamp);
	close_once(&fds[0]);
	close_once(&fds[1]);
	return within;
}
