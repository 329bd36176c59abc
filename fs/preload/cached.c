#include "fs/preload/cached.h"

#include <fcntl.h>

#include "fs/preload/system.h"

#ifndef SYS_cachestat
#define SYS_cachestat 451
#endif

#define NR_SAMPLES 4

/* Or -errno, as before Linux 6.5. */
static long cached_pages(int fd, uint64_t offset, uint64_t len)
{
	const uint64_t range[2] = { offset, len };
	uint64_t counts[5] = { 0 };
	const long err = SYS(cachestat, fd, range, counts, 0);

	return err ? err : (long)counts[0];
}

bool cached_serves_better(int fd, uint64_t size, bool has_read)
{
	if (size < CACHED_SMALL_BYTES && !has_read)
		return true;
	if ((SYS(fcntl, fd, F_GETFL) & O_ACCMODE) != O_RDONLY)
		return false;
	if (size < CACHED_SMALL_BYTES)
		return cached_pages(fd, 0, size) != 0;
	for (uint64_t i = 0; i < NR_SAMPLES; i++)
		if (cached_pages(fd, size / NR_SAMPLES * i + size / NR_SAMPLES / 2, 1) <= 0)
			return false;
	return true;
}
