/* The wrapper of mmap(), for kernels before 6.6: see GRANT_MAPPING_FLAGS. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fs/preload/mounts.h"
#include "fs/preload/system.h"
#include "fs/proto/grant.h"

typedef void *mapper(void *address, size_t len, int rights, int flags, int fd, off_t offset);

/* Returns a descriptor, or -errno. */
static int open_for_mapping(int fd)
{
	char path[32];

	if (mounts_file_size(fd) < 0)
		return -ENODEV;
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	return (int)SYS(openat, AT_FDCWD, path, GRANT_MAPPING_FLAGS | O_CLOEXEC);
}

static void *map_by_kernel(void *address, size_t len, int rights, int flags, int fd, off_t offset)
{
	const long result = SYS(mmap, address, len, rights, flags, fd, offset);

	if (result >= 0)
		return (void *)result; /* NOLINT(performance-no-int-to-ptr): the kernel gives it as a number */
	errno = (int)-result;
	return MAP_FAILED;
}

/* With MAP_FIXED the kernel unmaps what is there before it refuses, and another thread could take the place. */
static bool would_unmap_in_vain(int flags, int fd)
{
	long trial;

	if ((flags & (MAP_FIXED | MAP_SHARED | MAP_ANONYMOUS)) != (MAP_FIXED | MAP_SHARED) || mounts_file_size(fd) < 0)
		return false;
	trial = SYS(mmap, NULL, 1, PROT_NONE, MAP_SHARED, fd, 0);
	if (trial >= 0)
		SYS(munmap, trial, 1);
	return trial == -ENODEV;
}

static void *map(const struct hidden *hidden, void *address, size_t len, int rights, int flags, int fd, off_t offset)
{
	/* An allocator may map memory before our constructor is done, and a look-up may call that allocator. */
	mapper *next = hidden->function ? (mapper *)hidden->function : map_by_kernel;
	const int saved = errno;
	void *mapped;

	if (!would_unmap_in_vain(flags, fd)) {
		mapped = next(address, len, rights, flags, fd, offset);
		if (mapped != MAP_FAILED || errno != ENODEV)
			return mapped;
	}
	fd = open_for_mapping(fd);
	errno = fd < 0 ? ENODEV : saved;
	if (fd < 0)
		return MAP_FAILED;
	mapped = next(address, len, rights, flags, fd, offset);
	SYS(close, fd);
	return mapped;
}

#define MAPS(name)                                                                                      \
	WRAPPER(void *, name, (void *address, size_t len, int rights, int flags, int fd, off_t offset)) \
	{                                                                                               \
		return map(&hidden_##name, address, len, rights, flags, fd, offset);                    \
	}

MAPS(mmap)
MAPS(mmap64)
