/* The wrappers of the calls that can hand descriptors to another process. fork() has a handler instead. */
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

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

static void share_rights(const struct cmsghdr *part)
{
	for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= part->cmsg_len; at += sizeof(int)) {
		int fd;

		memcpy(&fd, CMSG_DATA(part) + at, sizeof(fd));
		offsets_share(fd);
	}
}

/* The message is read only once the kernel has found it sound. */
WRAPPER(ssize_t, sendmsg, (int fd, struct msghdr *message, int flags))
{
	const ssize_t result = NEXT(sendmsg)(fd, message, flags);

	for (struct cmsghdr *part = result < 0 ? NULL : CMSG_FIRSTHDR(message); part; part = CMSG_NXTHDR(message, part))
		if (part->cmsg_level == SOL_SOCKET && part->cmsg_type == SCM_RIGHTS)
			share_rights(part);
	return result;
}
