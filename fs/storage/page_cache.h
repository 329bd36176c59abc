/*
 * Some batch systems end a job for the size of its page cache, and give the kernel no limit at which to shrink it.
 * There the daemon does that itself, for the files of its store.
 */
#ifndef STAGEFS_STORAGE_PAGE_CACHE_H
#define STAGEFS_STORAGE_PAGE_CACHE_H

#include <stdint.h>

/* In a fiber. Keeps the batch job's memory on this host below `fatal_bytes`, unless that is 0. */
void page_cache_watch(uint64_t fatal_bytes);
/* Before the store closes. Waits. */
void page_cache_stop(void);
/* Before something adds to the cache: waits while that is being emptied, since programs are faster than disks. */
void page_cache_await(void);

#endif
