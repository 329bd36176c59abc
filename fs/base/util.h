/* Small helpers that every part uses: clocks, allocation, and errno that is safe in a fiber. */
#ifndef STAGEFS_BASE_UTIL_H
#define STAGEFS_BASE_UTIL_H

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/param.h>
#include <time.h>

/*
 * A fiber may wake on another thread, but the C library lets the compiler keep errno's address across calls. This
 * form asks for the address each time, so every file whose code runs in fibers includes this header.
 */
int *errno_address(void);
#undef errno
#define errno (*errno_address())

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define container_of(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

#define KIB (1ULL << 10)
#define MIB (1ULL << 20)
#define NS_PER_US 1000LL
#define NS_PER_MS 1000000LL
#define NS_PER_S 1000000000LL

int64_t monotonic_ns(void);
int64_t realtime_ns(void);
/* Times beyond what 64 bits of nanoseconds hold (the years 1678 to 2262) become the nearest that fits. */
int64_t timespec_to_ns(struct timespec time);
struct timespec ns_to_timespec(int64_t ns);

/* These end the process when memory is out: a store survives that, and a half-made change might not. */
void *xmalloc(size_t bytes) __attribute__((malloc, returns_nonnull));
void *xcalloc(size_t count, size_t bytes) __attribute__((malloc, returns_nonnull));
void *xrealloc(void *old, size_t bytes) __attribute__((returns_nonnull));
char *xstrdup(const char *text) __attribute__((malloc, returns_nonnull));
char *xasprintf(const char *format, ...) __attribute__((malloc, returns_nonnull, format(printf, 1, 2)));

/* Why a start-up step failed, in words for the user: the path, the cause and what to do. */
struct reason {
	char text[1024];
};

/* Fills in `why` and returns `err`, so that a failing step can end in one statement. */
int reason_set(struct reason *why, int err, const char *format, ...) __attribute__((format(printf, 3, 4)));

#endif
