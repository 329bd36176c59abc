#include "fs/storage/page_cache.h"

#include <fcntl.h>
#include <ftw.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/cgroup.h"
#include "fs/proto/local.h"
#include "fs/storage/disk.h"
#include "fs/storage/flush.h"

#define LOOK_NS (50 * NS_PER_MS)
/* The cache is emptied when less than one part in so many of the memory is left, */
#define SPARED_SHARE 4
/* and the job has grown by this part since the last time: else the memory is the program's own. */
#define GROWTH_SHARE 64
#define OPEN_FOLDERS 4

static struct {
	uint64_t fatal_bytes;
	bool is_emptying;
	struct waitq emptied;
} cache;

/* Pages that could not be written stay, since they are the only copy. */
static void drop_object(uint32_t disk, uint64_t ino)
{
	(void)disk;
	if (cache.fatal_bytes)
		object_advise(ino, 0, 0, true);
	fiber_yield();
}

/* Replicas and second copies lie in folders beside that of the objects. */
static int drop_other(const char *path, const struct stat *info, int type, struct FTW *place)
{
	int fd;

	if (place->level == 1 && (type != FTW_D || strcmp(path + place->base, "data") == 0))
		return type == FTW_D ? FTW_SKIP_SUBTREE : FTW_CONTINUE;
	fd = type == FTW_F && S_ISREG(info->st_mode) ? open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1;
	if (fd >= 0) {
		posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
		close(fd);
	}
	return FTW_CONTINUE;
}

static void empty(void)
{
	cache.is_emptying = true;
	/* One flush of all makes that of each object cheap. */
	fiber_each(job.nr_disks, job.nr_disks, flush_disk, NULL);
	for (uint32_t disk = 0; disk < job.nr_disks; disk++) {
		disk_each_file(disk, drop_object);
		blocking_begin(BLOCKING_LONG);
		nftw(job.disk_paths[disk], drop_other, OPEN_FOLDERS, FTW_PHYS | FTW_ACTIONRETVAL);
		blocking_end();
	}
	cache.is_emptying = false;
	waitq_wake_all(&cache.emptied);
}

static void watch(void *unused)
{
	(void)unused;
	for (uint64_t least_bytes = 0; cache.fatal_bytes; fiber_sleep(LOOK_NS)) {
		const uint64_t bytes = cgroup_batch_job_bytes();

		least_bytes = MIN(least_bytes, bytes);
		if (bytes > cache.fatal_bytes - cache.fatal_bytes / SPARED_SHARE &&
		    bytes > least_bytes + cache.fatal_bytes / GROWTH_SHARE) {
			empty();
			least_bytes = MIN(bytes, cgroup_batch_job_bytes());
		}
	}
}

void page_cache_watch(uint64_t fatal_bytes)
{
	cache.fatal_bytes = fatal_bytes;
	if (fatal_bytes)
		fiber_spawn(watch, NULL);
}

void page_cache_stop(void)
{
	cache.fatal_bytes = 0;
	page_cache_await();
}

void page_cache_await(void)
{
	while (cache.is_emptying)
		waitq_wait(&cache.emptied, NO_DEADLINE);
}
