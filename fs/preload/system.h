/*
 * The library's two ways down: to the kernel for its own work, and to the next library for a call that it wraps.
 *
 * The library runs inside any program, in signal handlers too. So after its constructor it allocates nothing, takes no
 * lock that it would wait for, and leaves errno alone until a wrapper reports a failure.
 */
#ifndef STAGEFS_PRELOAD_SYSTEM_H
#define STAGEFS_PRELOAD_SYSTEM_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/syscall.h>

/* Returns the call's result or -errno. No cancellation point, and unseen by other preloaded libraries. */
long system_call(long number, long a, long b, long c, long d, long e, long f);
#define SYSTEM_CALL(number, a, b, c, d, e, f, ...) \
	system_call(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
#define SYS(name, ...) SYSTEM_CALL(SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)

/* From the kernel's cache, so it never waits for a server; the size may be out of date. */
bool system_stat(int fd, struct statx *info);
bool system_is_file(int fd, uint64_t dev, uint64_t ino);

/* A call that was left by longjmp() never ends, so a wait for one takes at most so many naps. */
#define MAX_NAPS 20000
void system_nap(void);
void system_raise(_Atomic unsigned *value, unsigned least);

/* A function that the library hides. All lie in one section, so that they can be looked up before any signal comes. */
struct hidden {
	const char *name;
	void *_Atomic function;
};

void *system_look_up(struct hidden *hidden);
void system_look_up_all(void);

static inline void *system_next(struct hidden *hidden)
{
	void *function = atomic_load_explicit(&hidden->function, memory_order_relaxed);

	return function ? function : system_look_up(hidden);
}

/* Starts the definition of an exported function. Its name in C differs, so libc's headers cannot rename it. */
#define WRAPPER(type, symbol, parameters)                                                            \
	static struct hidden hidden_##symbol                                                         \
		__attribute__((section("stagefs_hidden"), used, aligned(16))) = { .name = #symbol }; \
	__attribute__((visibility("default"))) type wrap_##symbol parameters __asm__(#symbol);       \
	type wrap_##symbol parameters

/* A last argument that the caller left out is passed on as whatever was in its place, as the C library does. */
#define TAKE_LAST(type, name, after) \
	va_list rest;                \
	type name;                   \
	va_start(rest, after);       \
	name = va_arg(rest, type);   \
	va_end(rest)

#define NEXT(name) ((__typeof__(&wrap_##name))system_next(&hidden_##name))

#endif
