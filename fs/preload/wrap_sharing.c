/* The wrappers of the calls that can hand descriptors to another process. fork() has a handler instead. */
#include <alloca.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fs/preload/offsets.h"
#include "fs/preload/system.h"

/* The exec functions matter in a child of vfork(), which shares its parent's memory. */
#define STARTS_PROGRAM(type, name, parameters, arguments) \
	WRAPPER(type, name, parameters)                   \
	{                                                 \
		offsets_share_inherited();                \
		return NEXT(name) arguments;              \
	}

STARTS_PROGRAM(int, system, (const char *command), (command))
STARTS_PROGRAM(FILE *, popen, (const char *command, const char *mode), (command, mode))
STARTS_PROGRAM(int, execv, (const char *path, char *const *words), (path, words))
STARTS_PROGRAM(int, execvp, (const char *path, char *const *words), (path, words))
STARTS_PROGRAM(int, execve, (const char *path, char *const *words, char *const *env), (path, words, env))
STARTS_PROGRAM(int, execvpe, (const char *path, char *const *words, char *const *env), (path, words, env))
STARTS_PROGRAM(int, fexecve, (int fd, char *const *words, char *const *env), (fd, words, env))
#if __GLIBC_PREREQ(2, 34)
STARTS_PROGRAM(int, execveat, (int dir, const char *path, char *const *words, char *const *env, int flags),
	       (dir, path, words, env, flags))

WRAPPER(pid_t, _Fork, (void))
{
	offsets_share_all();
	return NEXT(_Fork)();
}
#endif

static size_t count_words(const char *first, va_list rest)
{
	size_t count = 0;

	for (const char *word = first; word; word = va_arg(rest, const char *))
		count++;
	return count;
}

/* These have no form that passes a list on, so they become their twins that take an array. */
#define STARTS_LISTED(name, twin, env)                                           \
	WRAPPER(int, name, (const char *path, const char *first, ...))           \
	{                                                                        \
		va_list rest;                                                    \
		char **words;                                                    \
		int result;                                                      \
                                                                                 \
		va_start(rest, first);                                           \
		words = alloca((count_words(first, rest) + 1) * sizeof(*words)); \
		va_end(rest);                                                    \
		va_start(rest, first);                                           \
		words[0] = (char *)first;                                        \
		for (size_t i = 0; words[i]; i++)                                \
			words[i + 1] = va_arg(rest, char *);                     \
		result = wrap_##twin(path, words, env);                          \
		va_end(rest);                                                    \
		return result;                                                   \
	}

STARTS_LISTED(execl, execve, environ)
STARTS_LISTED(execlp, execvpe, environ)
STARTS_LISTED(execle, execve, va_arg(rest, char *const *))

WRAPPER(int, clone, (int (*run)(void *), void *stack, int flags, void *arg, ...))
{
	void *more[3];
	va_list rest;

	va_start(rest, arg);
	for (int i = 0; i < 3; i++)
		more[i] = va_arg(rest, void *);
	va_end(rest);
	offsets_share_all();
	return NEXT(clone)(run, stack, flags, arg, more[0], more[1], more[2]);
}

/* File actions may copy any descriptor. */
#define SPAWNS(name)                                                                         \
	WRAPPER(int, name,                                                                   \
		(pid_t * pid, const char *path, const posix_spawn_file_actions_t *actions,   \
		 const posix_spawnattr_t *attributes, char *const *words, char *const *env)) \
	{                                                                                    \
		if (actions)                                                                 \
			offsets_share_all();                                                 \
		else                                                                         \
			offsets_share_inherited();                                           \
		return NEXT(name)(pid, path, actions, attributes, words, env);               \
	}

SPAWNS(posix_spawn)
SPAWNS(posix_spawnp)

static void for_each_passed(struct msghdr *message, void (*note)(int fd))
{
	for (struct cmsghdr *part = CMSG_FIRSTHDR(message); part; part = CMSG_NXTHDR(message, part)) {
		if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS)
			continue;
		for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= part->cmsg_len; at += sizeof(int)) {
			int fd;

			memcpy(&fd, CMSG_DATA(part) + at, sizeof(fd));
			note(fd);
		}
	}
}

/* The message is read only once the kernel has found it sound. */
#define PASSES(name, note)                                                  \
	WRAPPER(ssize_t, name, (int fd, struct msghdr *message, int flags)) \
	{                                                                   \
		const ssize_t result = NEXT(name)(fd, message, flags);      \
                                                                            \
		if (result >= 0)                                            \
			for_each_passed(message, note);                     \
		return result;                                              \
	}

PASSES(sendmsg, offsets_share)
/* The number may have been one of our own, and closed where no wrapper saw it. */
PASSES(recvmsg, offsets_closed)

WRAPPER(int, sendmmsg, (int fd, struct mmsghdr *messages, unsigned count, int flags))
{
	const int result = NEXT(sendmmsg)(fd, messages, count, flags);

	for (int i = 0; i < result; i++)
		for_each_passed(&messages[i].msg_hdr, offsets_share);
	return result;
}
