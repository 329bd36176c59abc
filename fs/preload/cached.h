/* Tells when reads are best left to the kernel's cache of the mount. A wrong answer costs only time. */
#ifndef STAGEFS_PRELOAD_CACHED_H
#define STAGEFS_PRELOAD_CACHED_H

#include <stdbool.h>
#include <stdint.h>

/* For a smaller file, a grant at each open would cost much of the time that it takes to read it from the cache. */
#define CACHED_SMALL_BYTES (2 << 20)

/* `has_read` if the descriptor has had a few calls, which would have left pages in the cache. */
bool cached_serves_better(int fd, uint64_t size, bool has_read);

#endif
