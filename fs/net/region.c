#include "fs/net/region.h"

#include <rdma/fi_domain.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "fs/base/log.h"
#include "fs/loop/buffer.h"
#include "fs/net/conn.h"

#define KEEP_NS (2 * NS_PER_S)

/* Registering is slow on real hardware, so regions are kept while there is traffic. */
static struct pool {
	size_t size, max_spare, nr_spare;
	struct list spare;
	bool used; /* since the timer was set */
	struct timer timer;
} pools[] = {
	{ .size = NOTE_BYTES, .max_spare = 256 },
	{ .size = BUFFER_POOLED_BYTES, .max_spare = 32 },
	{ .size = RPC_MAX_PAYLOAD, .max_spare = 2 },
};

static struct pool *pool_for(size_t bytes)
{
	struct pool *pool = pools;

	while (pool->size < bytes)
		pool++;
	return pool;
}

static uint64_t random_key(void)
{
	size_t key_bytes = provider.info->domain_attr->mr_key_size;
	uint64_t key;

	randombytes_buf(&key, sizeof(key));
	return key_bytes && key_bytes < sizeof(key) ? key >> (64 - 8 * key_bytes) : key;
}

static int enroll(struct region *region)
{
	uint64_t access = region->size == NOTE_BYTES ? FI_SEND | FI_RECV : FI_READ | FI_REMOTE_READ;
	struct fid_mr *mr;
	int err, tries = 8;

	do
		err = fi_mr_reg(provider.domain, region->bytes, region->size, access, 0, random_key(), 0, &mr, NULL);
	while (err == -FI_ENOKEY && --tries);
	if (err)
		return err;
	region->mr = mr;
	if (!(provider.info->domain_attr->mr_mode & FI_MR_ENDPOINT))
		return 0;
	err = fi_mr_bind(mr, &provider.ep->fid, 0);
	return err ? err : fi_mr_enable(mr);
}

static void destroy(struct region *region)
{
	if (region->mr)
		fi_close(&region->mr->fid);
	if (region->bytes != MAP_FAILED)
		munmap(region->bytes, region->size);
	free(region);
}

static struct region *create(size_t size)
{
	struct region *region = xcalloc(1, sizeof(*region));
	int err;

	region->size = size;
	region->bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	/* After a fork, our next write would go to a copy of the page that the adapter has. */
	err = region->bytes == MAP_FAILED || madvise(region->bytes, size, MADV_DONTFORK) ? -FI_ENOMEM : enroll(region);
	if (!err)
		return region;
	log_error("cannot register %zu bytes with libfabric: %s; raise 'ulimit -l'", size, provider.strerror(-err));
	destroy(region);
	return NULL;
}

/* The one used last, which is the likeliest to be in the processor's cache. */
static struct region *take_spare(struct pool *pool)
{
	struct region *region = container_of(pool->spare.prev, struct region, link);

	list_remove(&region->link);
	pool->nr_spare--;
	return region;
}

struct region *region_get(size_t bytes)
{
	struct pool *pool = pool_for(bytes);

	pool->used = true;
	return pool->nr_spare ? take_spare(pool) : create(pool->size);
}

static void on_timer(struct timer *timer)
{
	struct pool *pool = container_of(timer, struct pool, timer);

	if (pool->used)
		timer_set(timer, monotonic_ns() + KEEP_NS, on_timer);
	else
		list_for_each(region, &pool->spare, struct region, link) {
			list_remove(&region->link);
			pool->nr_spare--;
			destroy(region);
		}
	pool->used = false;
}

void region_put(struct region *region)
{
	struct pool *pool = pool_for(region->size);

	if (region->state == REGION_POSTED) {
		region->state = REGION_ABANDONED;
	} else if (region->state == REGION_ABANDONED || pool->nr_spare == pool->max_spare) {
		destroy(region);
	} else {
		list_append(&pool->spare, &region->link);
		pool->nr_spare++;
		if (!timer_is_set(&pool->timer))
			timer_set(&pool->timer, monotonic_ns() + KEEP_NS, on_timer);
	}
}

void region_retire(struct region *region)
{
	fi_close(&region->mr->fid);
	free(region);
}

uint64_t region_address(const struct region *region)
{
	return provider.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)region->bytes : 0;
}
