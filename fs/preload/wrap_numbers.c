/*
 * The wrappers of the calls that change what a descriptor number means, and the library's start.
 *
 * Those that close keep the table right. Those that hand out a number are a second line of defence, for a number that
 * was closed where no wrapper could see it.
 */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "fs/preload/descriptors.h"
#include "fs/preload/offsets.h"
#include "fs/preload/sizes.h"
#include "fs/preload/streams.h"
#include "fs/preload/system.h"

#ifndef SYS_close_range
#define SYS_close_range 436
#endif
#ifndef SYS_dup2
#define SYS_dup2 (-1)
#endif
#ifndef SYS_fork
#define SYS_fork (-1)
#endif
#ifndef SYS_clone3
#define SYS_clone3 435
#endif
#ifndef CLOSE_RANGE_CLOEXEC
#define CLOSE_RANGE_CLOEXEC 4
#endif

__attribute__((constructor)) static void start(void)
{
	int saved = errno;

	system_look_up_all();
	descriptors_start();
	offsets_start();
	streams_start();
	errno = saved;
}

WRAPPER(int, close, (int fd))
{
	int result;

	descriptors_bar(fd);
	offsets_closed(fd);
	result = NEXT(close)(fd);
	descriptors_forget(fd);
	return result;
}

static void before_close_range(unsigned first, unsigned last, long flags)
{
	if (!(flags & CLOSE_RANGE_CLOEXEC))
		descriptors_bar_range(first, last);
}

static void after_close_range(unsigned first, unsigned last, long flags)
{
	if (!(flags & CLOSE_RANGE_CLOEXEC))
		descriptors_forget_range(first, last);
}

WRAPPER(int, close_range, (unsigned first, unsigned last, int flags))
{
	int result;

	before_close_range(first, last, flags);
	result = NEXT(close_range)(first, last, flags);
	after_close_range(first, last, flags);
	return result;
}

WRAPPER(void, closefrom, (int first))
{
	descriptors_bar_range(first < 0 ? 0 : (unsigned)first, UINT_MAX);
	NEXT(closefrom)(first);
	descriptors_forget_range(first < 0 ? 0 : (unsigned)first, UINT_MAX);
}

static void before_replacing(int fd)
{
	if (descriptors_are_ours())
		descriptors_bar(fd);
}

static void after_replacing(int from, int fd, long result)
{
	if (result >= 0)
		offsets_copied(from, fd);
	if (!descriptors_are_ours())
		return;
	descriptors_forget(fd);
	if (fd <= STDERR_FILENO)
		streams_notice(fd);
}

#define REPLACES(name, parameters, arguments)      \
	WRAPPER(int, name, parameters)             \
	{                                          \
		int result;                        \
                                                   \
		before_replacing(fd);              \
		result = NEXT(name) arguments;     \
		after_replacing(from, fd, result); \
		return result;                     \
	}

REPLACES(dup2, (int from, int fd), (from, fd))
REPLACES(dup3, (int from, int fd, int flags), (from, fd, flags))

/* Programs that are older than a wrapper in the C library, or wary of it, come this way. */
WRAPPER(long, syscall, (long number, long a, long b, long c, long d, long e, long f))
{
	long result;

	if (number == SYS_close) {
		descriptors_bar((int)a);
		offsets_closed((int)a);
		result = NEXT(syscall)(number, a, b, c, d, e, f);
		descriptors_forget((int)a);
	} else if (number == SYS_dup2 || number == SYS_dup3) {
		before_replacing((int)b);
		result = NEXT(syscall)(number, a, b, c, d, e, f);
		after_replacing((int)a, (int)b, result);
	} else if (number == SYS_close_range) {
		before_close_range((unsigned)a, (unsigned)b, c);
		result = NEXT(syscall)(number, a, b, c, d, e, f);
		after_close_range((unsigned)a, (unsigned)b, c);
	} else {
		if (number == SYS_fork || number == SYS_clone || number == SYS_clone3)
			offsets_share_all();
		return NEXT(syscall)(number, a, b, c, d, e, f);
	}
	return result;
}

static int handed_out(int fd)
{
	descriptors_forget(fd);
	offsets_opened(fd);
	return fd;
}

static int copied(int from, int fd)
{
	descriptors_forget(fd);
	if (fd >= 0)
		offsets_copied(from, fd);
	return fd;
}

/* The library's descriptors must not be what keeps the program from getting one. */
static bool made_room(void)
{
	return errno == EMFILE && descriptors_let_go();
}

static int after_fcntl(int fd, int command, long argument, int result)
{
	if (command == F_DUPFD || command == F_DUPFD_CLOEXEC)
		return copied(fd, result);
	if (command == F_SETFL && argument & O_APPEND)
		sizes_deflate(fd);
	/* Flags belong to the open file, which other numbers may share. */
	if (command == F_SETFL && argument & (O_APPEND | O_DIRECT))
		descriptors_let_go();
	else if (command == F_SETFL)
		descriptors_forget(fd);
	return result;
}

#define CONTROLS(name)                                                                        \
	WRAPPER(int, name, (int fd, int command, ...))                                        \
	{                                                                                     \
		TAKE_LAST(long, argument, command);                                           \
		return after_fcntl(fd, command, argument, NEXT(name)(fd, command, argument)); \
	}

CONTROLS(fcntl)
CONTROLS(fcntl64)

#define OPEN_WITH_ROOM(call)           \
	int new_fd = call;             \
	if (new_fd < 0 && made_room()) \
		new_fd = call;         \
	return handed_out(new_fd)

#define HANDS_OUT(name, parameters, arguments)        \
	WRAPPER(int, name, parameters)                \
	{                                             \
		OPEN_WITH_ROOM(NEXT(name) arguments); \
	}
#define OPENS(name, parameters, arguments)            \
	WRAPPER(int, name, parameters)                \
	{                                             \
		TAKE_LAST(mode_t, mode, flags);       \
		OPEN_WITH_ROOM(NEXT(name) arguments); \
	}

OPENS(open, (const char *path, int flags, ...), (path, flags, mode))
OPENS(open64, (const char *path, int flags, ...), (path, flags, mode))
OPENS(openat, (int dir, const char *path, int flags, ...), (dir, path, flags, mode))
OPENS(openat64, (int dir, const char *path, int flags, ...), (dir, path, flags, mode))
HANDS_OUT(__open_2, (const char *path, int flags), (path, flags))
HANDS_OUT(__open64_2, (const char *path, int flags), (path, flags))
HANDS_OUT(__openat_2, (int dir, const char *path, int flags), (dir, path, flags))
HANDS_OUT(__openat64_2, (int dir, const char *path, int flags), (dir, path, flags))
HANDS_OUT(creat, (const char *path, mode_t mode), (path, mode))
HANDS_OUT(creat64, (const char *path, mode_t mode), (path, mode))
HANDS_OUT(socket, (int domain, int type, int protocol), (domain, type, protocol))
HANDS_OUT(accept, (int fd, void *address, void *len), (fd, address, len))
HANDS_OUT(accept4, (int fd, void *address, void *len, int flags), (fd, address, len, flags))

WRAPPER(int, dup, (int from))
{
	int fd = NEXT(dup)(from);

	if (fd < 0 && made_room())
		fd = NEXT(dup)(from);
	return copied(from, fd);
}

/* A failure spoils the pattern, so there is no second try. */
#define MAKES_TEMPORARY(name, parameters, arguments)     \
	WRAPPER(int, name, parameters)                   \
	{                                                \
		return handed_out(NEXT(name) arguments); \
	}

MAKES_TEMPORARY(mkstemp, (char *pattern), (pattern))
MAKES_TEMPORARY(mkstemp64, (char *pattern), (pattern))
MAKES_TEMPORARY(mkostemp, (char *pattern, int flags), (pattern, flags))
MAKES_TEMPORARY(mkostemp64, (char *pattern, int flags), (pattern, flags))

#define HANDS_OUT_PAIR(name, parameters, arguments)    \
	WRAPPER(int, name, parameters)                 \
	{                                              \
		int result = NEXT(name) arguments;     \
                                                       \
		if (result < 0 && made_room())         \
			result = NEXT(name) arguments; \
		for (int i = 0; !result && i < 2; i++) \
			descriptors_forget(fds[i]);    \
		return result;                         \
	}

HANDS_OUT_PAIR(pipe, (int fds[2]), (fds))
HANDS_OUT_PAIR(pipe2, (int fds[2], int flags), (fds, flags))
HANDS_OUT_PAIR(socketpair, (int domain, int type, int protocol, int fds[2]), (domain, type, protocol, fds))

/* fileno() would set errno for a stream that has no descriptor; such a stream has a negative number here. */
static int number_of(const FILE *stream)
{
	return stream ? stream->_fileno : -1;
}

static FILE *new_stream(FILE *stream)
{
	if (stream) {
		descriptors_forget(number_of(stream));
		streams_notice(number_of(stream));
	}
	return stream;
}

#define OPENS_STREAM(name, parameters, arguments)      \
	WRAPPER(FILE *, name, parameters)              \
	{                                              \
		FILE *stream = NEXT(name) arguments;   \
                                                       \
		if (!stream && made_room())            \
			stream = NEXT(name) arguments; \
		offsets_opened(number_of(stream));     \
		return new_stream(stream);             \
	}

OPENS_STREAM(fopen, (const char *path, const char *mode), (path, mode))
OPENS_STREAM(fopen64, (const char *path, const char *mode), (path, mode))

/* Mode "a" sets O_APPEND, as fcntl() would. */
WRAPPER(FILE *, fdopen, (int fd, const char *mode))
{
	FILE *stream = NEXT(fdopen)(fd, mode);

	if (stream && mode[0] == 'a') {
		descriptors_let_go();
		sizes_deflate(fd);
	}
	return new_stream(stream);
}

#define REOPENS_STREAM(name)                                                      \
	WRAPPER(FILE *, name, (const char *path, const char *mode, FILE *stream)) \
	{                                                                         \
		int fd = number_of(stream);                                       \
                                                                                  \
		descriptors_bar(fd);                                              \
		stream = NEXT(name)(path, mode, stream);                          \
		descriptors_forget(fd);                                           \
		offsets_opened(number_of(stream));                                \
		return new_stream(stream);                                        \
	}

REOPENS_STREAM(freopen)
REOPENS_STREAM(freopen64)

/* The number is free before fclose() returns, so it is barred from the start, and the last bytes use the mount. */
WRAPPER(int, fclose, (FILE * stream))
{
	int result, fd = number_of(stream);

	descriptors_bar(fd);
	offsets_closed(fd);
	result = NEXT(fclose)(stream);
	descriptors_forget(fd);
	return result;
}
