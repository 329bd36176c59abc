#include "staging/common/channels.h"

#include <sys/mman.h>
#include <sys/stat.h>

struct channel_memory *channels_map(const int *fds, size_t count)
{
	char *memory = mmap(NULL, CHANNELS_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct stat file;
	size_t done = 0;

	if (memory == MAP_FAILED)
		return NULL;
	for (size_t i = 0; i < count && done < CHANNELS_BYTES; i++, done += (size_t)file.st_size)
		if (fstat(fds[i], &file) || (size_t)file.st_size > CHANNELS_BYTES - done ||
		    mmap(memory + done, (size_t)file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fds[i],
			 0) == MAP_FAILED)
			break;
	if (done == CHANNELS_BYTES)
		return (struct channel_memory *)(void *)memory;
	munmap(memory, CHANNELS_BYTES);
	return NULL;
}
