#include <errno.h>

/* Defined before util.h replaces errno. The empty asm keeps link-time optimisation from finding it constant. */
static inline int *thread_errno(void)
{
	int *address = &errno;

	__asm__ volatile("" : "+r"(address));
	return address;
}

#include "fs/base/util.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((noinline)) int *errno_address(void)
{
	return thread_errno();
}

static int64_t clock_ns(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * NS_PER_S + now.tv_nsec;
}

int64_t monotonic_ns(void)
{
	return clock_ns(CLOCK_MONOTONIC);
}

int64_t realtime_ns(void)
{
	return clock_ns(CLOCK_REALTIME);
}

int64_t timespec_to_ns(struct timespec time)
{
	const int64_t most_s = INT64_MAX / NS_PER_S - 1;

	if (time.tv_sec > most_s)
		return most_s * NS_PER_S;
	if (time.tv_sec < -most_s)
		return -most_s * NS_PER_S;
	return time.tv_sec * NS_PER_S + time.tv_nsec;
}

struct timespec ns_to_timespec(int64_t ns)
{
	struct timespec time = { .tv_sec = ns / NS_PER_S, .tv_nsec = ns % NS_PER_S };

	if (time.tv_nsec < 0) {
		time.tv_sec--;
		time.tv_nsec += NS_PER_S;
	}
	return time;
}

static void *must_have(void *memory)
{
	if (!memory) {
		fputs("stagefs: out of memory\n", stderr);
		abort();
	}
	return memory;
}

void *xmalloc(size_t bytes)
{
	return must_have(malloc(bytes ? bytes : 1));
}

void *xcalloc(size_t count, size_t bytes)
{
	return must_have(calloc(count ? count : 1, bytes ? bytes : 1));
}

void *xrealloc(void *old, size_t bytes)
{
	return must_have(realloc(old, bytes ? bytes : 1));
}

char *xstrdup(const char *text)
{
	return must_have(strdup(text));
}

char *xasprintf(const char *format, ...)
{
	va_list args;
	char *text;

	va_start(args, format);
	if (vasprintf(&text, format, args) < 0)
		text = NULL;
	va_end(args);
	return must_have(text);
}

int reason_set(struct reason *why, int err, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(why->text, sizeof(why->text), format, args);
	va_end(args);
	return err;
}
