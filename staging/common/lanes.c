#include "staging/common/lanes.h"

#include <sys/mman.h>
#include <sys/stat.h>

struct lane_memory *lanes_map(const int *fds, size_t count)
{
	char *memory = mmap(NULL, LANES_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct stat file;
	size_t done = 0;

	if (memory == MAP_FAILED)
		return NULL;
	for (size_t i = 0; i < count && done < LANES_BYTES; i++, done += (size_t)file.st_size)
		if (fstat(fds[i], &file) || (size_t)file.st_size > LANES_BYTES - done ||
		    mmap(memory + done, (size_t)file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fds[i],
			 0) == MAP_FAILED)
			break;
	if (done == LANES_BYTES)
		return (struct lane_memory *)(void *)memory;
	munmap(memory, LANES_BYTES);
	return NULL;
}
