#include "fs/base/memory.h"

#include <sys/mman.h>

#include "fs/base/log.h"

#define MARGIN_BYTES (48 * MIB)
/* The heap grows without telling. */
#define LOOK_NS (20 * NS_PER_MS)
#define SMALL_CACHE_DIVISOR 32

static struct {
	int64_t look_ns, cache_look_ns;
	bool is_short, told, is_ample;
} memory;

static bool can_map(size_t bytes)
{
	void *trial = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	return trial != MAP_FAILED && !munmap(trial, bytes);
}

bool memory_has_room(size_t bytes)
{
	return can_map(bytes + MARGIN_BYTES / 2);
}

bool memory_is_short(void)
{
	const int64_t now_ns = monotonic_ns();

	if (now_ns < memory.look_ns)
		return memory.is_short;
	memory.look_ns = now_ns + LOOK_NS;
	memory.is_short = !can_map(MARGIN_BYTES);
	if (memory.is_short && !memory.told)
		log_warning("short of memory, so this node is slower and refuses to wait for locks; raise 'ulimit -v'");
	memory.told |= memory.is_short;
	return memory.is_short;
}

bool memory_bounds(size_t size, size_t most)
{
	if (size >= most || size < most / SMALL_CACHE_DIVISOR)
		return size >= most;
	if (monotonic_ns() >= memory.cache_look_ns) {
		memory.cache_look_ns = monotonic_ns() + LOOK_NS;
		memory.is_ample = can_map(2 * MARGIN_BYTES);
	}
	return !memory.is_ample;
}

void memory_has_grown(void)
{
	memory.look_ns = 0;
}
