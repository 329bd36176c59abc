/* System calls that leave errno alone, and the look-up of the functions that the wrappers hide. */
#include "fs/preload/system.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/sysmacros.h>
#include <time.h>

#define NAP_NS 100000

/* The linker defines these. */
extern struct hidden __start_stagefs_hidden[] __attribute__((visibility("hidden")));
extern struct hidden __stop_stagefs_hidden[] __attribute__((visibility("hidden")));

static struct hidden libc_syscall = { .name = "syscall" };

/* Before glibc 2.34 a look-up allocates, so a call from an allocator that is starting must not need one. */
long system_call(long number, long a, long b, long c, long d, long e, long f)
{
#if defined(__x86_64__)
	register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;

	__asm__ volatile("syscall"
			 : "+a"(number)
			 : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
			 : "rcx", "r11", "memory");
	return number;
#elif defined(__aarch64__)
	register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
	register long x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = f;

	__asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
	return x0;
#else
	int saved = errno;
	long result = ((long (*)(long, ...))system_next(&libc_syscall))(number, a, b, c, d, e, f);

	if (result == -1) {
		result = -errno;
		errno = saved;
	}
	return result;
#endif
}

bool system_stat(int fd, struct statx *info)
{
	return SYS(statx, fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO | STATX_SIZE, info) == 0;
}

bool system_is_file(int fd, uint64_t dev, uint64_t ino)
{
	struct statx info = { 0 };

	return system_stat(fd, &info) && makedev(info.stx_dev_major, info.stx_dev_minor) == dev && info.stx_ino == ino;
}

void system_nap(void)
{
	SYS(nanosleep, &(struct timespec){ .tv_nsec = NAP_NS });
}

void system_raise(_Atomic unsigned *value, unsigned least)
{
	unsigned old = atomic_load(value);

	while (old < least && !atomic_compare_exchange_weak(value, &old, least))
		;
}

/* Stands for a function that this C library is too old to have. */
static long missing(void)
{
	errno = ENOSYS;
	return -1;
}

void *system_look_up(struct hidden *hidden)
{
	int saved = errno;
	void *function = dlsym(RTLD_NEXT, hidden->name);

	if (!function) {
		function = (void *)missing;
		dlerror(); /* or the program would take our error for its own */
	}
	atomic_store_explicit(&hidden->function, function, memory_order_relaxed);
	errno = saved;
	return function;
}

void system_look_up_all(void)
{
	system_next(&libc_syscall);
	for (struct hidden *hidden = __start_stagefs_hidden; hidden < __stop_stagefs_hidden; hidden++)
		system_next(hidden);
}
