#include "fs/loop/buffer.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "fs/base/log.h"
#include "fs/base/memory.h"
#include "fs/loop/loop.h"

#define SMALL_BYTES (64 * KIB)
#define KEEP_NS (2 * NS_PER_S)

static struct {
	void *spare[32];
	size_t nr_spare;
	bool used; /* since the timer was set */
	struct timer timer;
} pool;

static bool is_pooled(size_t bytes)
{
	return bytes > SMALL_BYTES && bytes <= BUFFER_POOLED_BYTES;
}

size_t buffer_memory(size_t bytes)
{
	return is_pooled(bytes) ? BUFFER_POOLED_BYTES : bytes;
}

void *buffer_get(size_t bytes)
{
	void *buffer;

	if (bytes > BUFFER_POOLED_BYTES)
		memory_has_grown();
	if (!is_pooled(bytes))
		return xmalloc(bytes);
	pool.used = true;
	if (pool.nr_spare)
		return pool.spare[--pool.nr_spare];
	buffer = mmap(NULL, BUFFER_POOLED_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (buffer == MAP_FAILED) {
		log_error("no memory for a buffer");
		abort();
	}
	memory_has_grown();
	return buffer;
}

static void on_timer(struct timer *timer)
{
	if (pool.used)
		timer_set(timer, monotonic_ns() + KEEP_NS, on_timer);
	while (!pool.used && pool.nr_spare)
		munmap(pool.spare[--pool.nr_spare], BUFFER_POOLED_BYTES);
	pool.used = false;
}

void buffer_put(void *buffer, size_t bytes)
{
	if (!buffer || !is_pooled(bytes)) {
		free(buffer);
	} else if (pool.nr_spare == ARRAY_SIZE(pool.spare) ||
		   (pool.nr_spare >= ARRAY_SIZE(pool.spare) / 8 && memory_is_short())) {
		munmap(buffer, BUFFER_POOLED_BYTES);
	} else {
		pool.spare[pool.nr_spare++] = buffer;
		if (!timer_is_set(&pool.timer))
			timer_set(&pool.timer, monotonic_ns() + KEEP_NS, on_timer);
	}
}
