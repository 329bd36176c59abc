#include "fs/storage/merge.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

/* It fits any pipe, and has at most IOV_MAX runs of changed bytes. */
#define STRETCH_BYTES (2 * (size_t)IOV_MAX)

static bool rewrite(int fd, const char *data, const char *twin, size_t len, off_t offset)
{
	char *merged = xcalloc(1, len);
	ssize_t result = 1;

	for (size_t done = 0; done < len && result > 0; done += (size_t)result)
		result = pread(fd, merged + done, len - done, offset + (off_t)done);
	for (size_t i = 0; i < len; i++)
		merged[i] = (char)(data[i] == twin[i] ? merged[i] : data[i]);
	for (size_t done = 0; done < len && result >= 0; done += (size_t)result)
		result = pwrite(fd, merged + done, len - done, offset + (off_t)done);
	free(merged);
	return result >= 0;
}

/* The kernel does the storing, and so a failing disk gives an error where a store of ours would raise SIGBUS. */
static bool store_stretch(const int ends[2], char *target, const char *data, const char *twin, size_t len)
{
	struct iovec runs[IOV_MAX];
	char changed[STRETCH_BYTES];
	ssize_t count = 0;
	int nr_runs = 0;

	for (size_t i = 0; i < len; i++) {
		if (data[i] == twin[i])
			continue;
		if (!nr_runs || data[i - 1] == twin[i - 1])
			runs[nr_runs++] = (struct iovec){ target + i, 0 };
		runs[nr_runs - 1].iov_len++;
		changed[count++] = data[i];
	}
	if (!count || (write(ends[1], changed, (size_t)count) == count && readv(ends[0], runs, nr_runs) == count))
		return true;
	errno = EIO;
	return false;
}

/* A pwrite() for each run would take a thousand calls for a page of small integers. */
static bool store(int fd, const char *data, const char *twin, size_t len, off_t offset)
{
	const size_t skip = (size_t)(offset % getpagesize());
	char *pages;
	int ends[2];
	bool good;

	/* A mapping can neither extend a file nor tell of a full disk. */
	if (pwrite(fd, data + len - 1, 1, offset + (off_t)len - 1) < 0 ||
	    (fallocate(fd, FALLOC_FL_KEEP_SIZE, offset, (off_t)len) && errno != EOPNOTSUPP) || pipe2(ends, O_CLOEXEC))
		return false;
	pages = mmap(NULL, skip + len, PROT_WRITE, MAP_SHARED, fd, offset - (off_t)skip);
	good = pages != MAP_FAILED;
	for (size_t at = 0; at < len - 1 && good; at += STRETCH_BYTES)
		good = store_stretch(ends, pages + skip + at, data + at, twin + at, MIN(len - 1 - at, STRETCH_BYTES));
	if (pages != MAP_FAILED)
		munmap(pages, skip + len);
	close(ends[0]);
	close(ends[1]);
	return good;
}

ssize_t merge_write(int fd, const char *data, size_t len, uint64_t offset, bool unseen_writers)
{
	return (unseen_writers ? store : rewrite)(fd, data, data + len, len, (off_t)offset) ? (ssize_t)len : -1;
}
