#include "fs/base/filetime.h"

#include <sys/mman.h>
#include <sys/stat.h>

#define TRIES 3

static enum {
	UNTRIED,
	FOLLOWS,
	LAGS
} kernel_clock;

/* A second change within a tick, after a look at the first, gets the exact time; and no file gets an earlier one. */
void filetime_catch_up(int64_t time_ns)
{
	static int64_t reached_ns;
	static int fd = -1;
	struct stat file;

	/* A time from another host may be ahead of ours. */
	time_ns = MIN(time_ns, realtime_ns());
	if (time_ns <= reached_ns)
		return;
	if (kernel_clock == UNTRIED)
		fd = memfd_create("clock", MFD_CLOEXEC);
	for (int i = 0; i < TRIES && kernel_clock != LAGS && !futimens(fd, NULL) && !fstat(fd, &file); i++) {
		kernel_clock = FOLLOWS;
		reached_ns = timespec_to_ns(file.st_mtim);
		if (reached_ns >= time_ns)
			return;
	}
	kernel_clock = LAGS;
}

int64_t filetime_of_write(int64_t mtime_ns)
{
	struct timespec tick;
	int64_t now;

	if (kernel_clock == UNTRIED)
		filetime_catch_up(realtime_ns());
	if (kernel_clock == FOLLOWS || clock_getres(CLOCK_REALTIME_COARSE, &tick))
		return mtime_ns;
	now = realtime_ns();
	return mtime_ns >= now ? mtime_ns : MIN(mtime_ns + 2 * timespec_to_ns(tick), now);
}
