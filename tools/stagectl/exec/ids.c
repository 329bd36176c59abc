/*
 * The part of libstagefs-enter.so that gives programs the true groups and ACLs of files, which the user namespace hides
 * (fs/proto/true_ids.h). Without it, `cp -p` and its like would give a copy another group, or lose entries of its ACL.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <link.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "fs/cluster/job.h"
#include "fs/proto/acl.h"
#include "fs/proto/true_ids.h"
#include "tools/stagectl/exec/enter.h"

/* No fiber runs here. */
#undef errno
#define errno (*__errno_location())

#define NO_ID ((uint32_t)-1)
#define NAME_ROOM 64

/* As the calls that end in "at" name one. */
struct file {
	int dir_fd;
	const char *path;
	int flags;
};

#define BY_PATH(path) ((struct file){ AT_FDCWD, path, 0 })
#define BY_LINK(path) ((struct file){ AT_FDCWD, path, AT_SYMLINK_NOFOLLOW })
#define BY_FD(fd) ((struct file){ fd, "", AT_EMPTY_PATH })
#define BY_DIR(fd, path, flags) ((struct file){ fd, path, flags })

/* The same, held open. */
struct held {
	int fd;
	bool is_ours_to_close, is_on_mount;
	char link[32];
};

static char mount_path[PATH_MAX];
static bool copies_owners;
static atomic_bool is_needless; /* the mount hides nothing from this process */

static int look_for_chown(struct dl_phdr_info *program, size_t size, void *found)
{
	uintptr_t names = 0;
	size_t len = 0;

	(void)size;
	/* NOLINTBEGIN(performance-no-int-to-ptr) */
	for (const ElfW(Phdr) *part = program->dlpi_phdr; part < program->dlpi_phdr + program->dlpi_phnum; part++)
		for (const ElfW(Dyn) *entry = (const void *)(program->dlpi_addr + part->p_vaddr);
		     part->p_type == PT_DYNAMIC && entry->d_tag != DT_NULL; entry++) {
			names = entry->d_tag == DT_STRTAB ? entry->d_un.d_ptr : names;
			len = entry->d_tag == DT_STRSZ ? entry->d_un.d_val : len;
		}
	/* Not every loader relocates it. */
	names += names < program->dlpi_addr ? program->dlpi_addr : 0;
	*(bool *)found = names && memmem((const void *)names, len, "chown", strlen("chown"));
	/* NOLINTEND(performance-no-int-to-ptr) */
	return 1;
}

/* To correct a stat() takes a call to the daemon. So it is left out where no copy depends on it. */
static bool may_copy_owners(void)
{
	static const char *const never[] = { "python*", "*sh", "stagectl", "stagefs*" };
	bool found = false;

	for (size_t i = 0; i < ARRAY_SIZE(never); i++)
		if (fnmatch(never[i], program_invocation_short_name, 0) == 0)
			return false;
	dl_iterate_phdr(look_for_chown, &found);
	return found;
}

__attribute__((constructor)) static void find_mount(void)
{
	const char *value = either_form(NAMESPACE_VARIABLE), *path = value ? strchr(value, ':') : NULL;

	path = !path ? NULL : path[1] ? path + 1 : getenv("STAGEFS_MOUNT");
	if (!path || strlen(path) >= sizeof(mount_path))
		return;
	memcpy(mount_path, path, strlen(path) + 1);
	copies_owners = may_copy_owners();
}

/* It asks no daemon or server. 0 if it fails. */
static dev_t device_of(int fd, const char *path)
{
	struct statx info;

	if (syscall(SYS_statx, fd, path, AT_EMPTY_PATH | AT_STATX_DONT_SYNC, 0, &info) != 0)
		return 0;
	return makedev(info.stx_dev_major, info.stx_dev_minor);
}

static dev_t mounts_device(void)
{
	static _Atomic dev_t device;

	if (!device)
		device = device_of(AT_FDCWD, mount_path);
	return device;
}

static void let_go(const struct held *held)
{
	if (held->is_ours_to_close)
		syscall(SYS_close, held->fd);
}

/* To close a descriptor of this kind drops no lock. */
static bool hold(struct file file, struct held *held)
{
	const int flags = O_PATH | O_CLOEXEC | (file.flags & AT_SYMLINK_NOFOLLOW ? O_NOFOLLOW : 0);
	const bool has_path = !(file.flags & AT_EMPTY_PATH) || (file.path && *file.path);
	dev_t device;

	if (!*mount_path || is_needless || !mounts_device())
		return false;
	held->is_ours_to_close = has_path || file.dir_fd == AT_FDCWD;
	held->fd = held->is_ours_to_close ? (int)syscall(SYS_openat, file.dir_fd, has_path ? file.path : ".", flags)
					  : file.dir_fd;
	if (held->fd < 0)
		return false;
	device = device_of(held->fd, "");
	held->is_on_mount = device == mounts_device();
	snprintf(held->link, sizeof(held->link), "/proc/self/fd/%d", held->fd);
	if (!device)
		let_go(held);
	return device;
}

/* Fills in NAME_ROOM bytes with the attribute that stands for `what` of this file, and returns the path that has it. */
static const char *address(const struct held *held, const char *what, char *name)
{
	snprintf(name, NAME_ROOM, held->is_on_mount ? "%s" : "%s.%d", what, held->fd);
	return held->is_on_mount ? held->link : mount_path;
}

/* These two return -errno. */
static ssize_t ask(const struct held *held, const char *what, void *value, size_t size)
{
	char name[NAME_ROOM];
	const ssize_t len = syscall(SYS_getxattr, address(held, what, name), name, value, size);

	return len < 0 ? -errno : len;
}

static int tell(const struct held *held, const char *what, const void *value, size_t len)
{
	char name[NAME_ROOM];

	return syscall(SYS_setxattr, address(held, what, name), name, value, len, 0) != 0 ? -errno : 0;
}

static bool ask_ids(const struct held *held, struct true_ids *ids)
{
	const ssize_t len = ask(held, TRUE_IDS, ids, sizeof(*ids));

	if (len == -EOPNOTSUPP)
		is_needless = true;
	return len == sizeof(*ids) && ids->user == geteuid();
}

/* Outside the mount, the one group that the namespace has shows as it is. */
static void correct(struct file file, dev_t device, uint64_t ino, uint32_t *uid, uint32_t *gid, uint32_t *mode)
{
	const int saved = errno;
	struct true_ids ids;
	struct held held;

	if (copies_owners && !is_needless && (device == mounts_device() || *gid != getegid()) && hold(file, &held)) {
		if (ask_ids(&held, &ids) && ids.ino == ino) {
			*uid = ids.uid;
			*gid = ids.gid;
			*mode = ids.mode;
		}
		let_go(&held);
	}
	errno = saved;
}

/* This and set_acl() return 1 if the call is the kernel's to do, and else 0 or -errno. */
static int change_owner(struct file file, uid_t uid, gid_t gid)
{
	struct true_ids ids;
	struct held held;
	int result = 1;

	/* A program that has not been given the true group may only be passing on the one that all files show. */
	if (gid == NO_ID || (!copies_owners && gid == getegid()) || !hold(file, &held))
		return result;
	if ((held.is_on_mount || gid != getegid()) && ask_ids(&held, &ids))
		result = uid != NO_ID && uid != ids.uid ? -EPERM : tell(&held, TRUE_IDS, &gid, sizeof(gid));
	let_go(&held);
	return result;
}

/* An enum acl_kind, or -1. */
static int kind_of(const char *name)
{
	if (name && strcmp(name, POSIX_ACL_ACCESS) == 0)
		return ACL_POSIX_ACCESS;
	return name && strcmp(name, POSIX_ACL_DEFAULT) == 0 ? ACL_POSIX_DEFAULT : -1;
}

static const char *true_name(int kind)
{
	return kind == ACL_POSIX_DEFAULT ? TRUE_DEFAULT_ACL : TRUE_ACCESS_ACL;
}

static int set_acl(struct file file, const char *name, const void *acl, size_t len)
{
	const int kind = kind_of(name);
	struct true_ids ids;
	struct held held;
	int result = 1;

	if (kind < 0 || !acl || len < PLAIN_ACL_BYTES || !hold(file, &held))
		return result;
	if ((held.is_on_mount || len > PLAIN_ACL_BYTES) && ask_ids(&held, &ids))
		result = tell(&held, true_name(kind), acl, len);
	let_go(&held);
	return result;
}

static int finish(int result)
{
	if (result < 0)
		errno = -result;
	return result < 0 ? -1 : 0;
}

/* After the kernel has answered with `len`, as getxattr() does. It refuses an ACL whose IDs the mount's namespace
 * lacks. */
static ssize_t correct_acl(struct file file, const char *name, void *acl, size_t size, ssize_t len)
{
	const int kind = kind_of(name), saved = errno;
	struct true_ids ids;
	struct held held;
	ssize_t true_len = -ENODATA;

	if (kind >= 0 && (len >= 0 || saved == ERANGE || saved == EINVAL) && hold(file, &held)) {
		if (ask_ids(&held, &ids))
			true_len = ask(&held, true_name(kind), acl, size);
		let_go(&held);
	}
	errno = true_len == -ERANGE ? ERANGE : saved;
	return true_len == -ERANGE ? -1 : true_len < 0 ? len : true_len;
}

/* The C library's function that one of ours takes the place of. */
struct next {
	void *_Atomic function; /* NULL if there is none */
	atomic_bool is_known;
};

static void *look_up(struct next *next, const char *name)
{
	if (!next->is_known) {
		const int saved = errno;

		next->function = dlsym(RTLD_NEXT, name);
		if (!next->function)
			dlerror(); /* or the program would take our error for its own */
		next->is_known = true;
		errno = saved;
	}
	return next->function;
}

/*
 * Begins such a function, which the C library's headers may rename. dlsym() locks and allocates, and a signal handler
 * may call stat(). So it is looked up at the start, or at a call from an earlier constructor.
 */
#define WRAP(type, name, ...)                                      \
	type wrap_##name(__VA_ARGS__) __asm__(#name);              \
	static struct next next_##name;                            \
	__attribute__((constructor)) static void find_##name(void) \
	{                                                          \
		look_up(&next_##name, #name);                      \
	}                                                          \
	type wrap_##name(__VA_ARGS__)
#define NEXT(name) ((__typeof__(&wrap_##name))look_up(&next_##name, #name))

#define WRAP_CHOWN(name, file, arguments, ...)                             \
	WRAP(int, name, __VA_ARGS__)                                       \
	{                                                                  \
		const int result = change_owner(file, uid, gid);           \
                                                                           \
		return result > 0 ? NEXT(name) arguments : finish(result); \
	}

WRAP_CHOWN(chown, BY_PATH(path), (path, uid, gid), const char *path, uid_t uid, gid_t gid)
WRAP_CHOWN(lchown, BY_LINK(path), (path, uid, gid), const char *path, uid_t uid, gid_t gid)
WRAP_CHOWN(fchown, BY_FD(fd), (fd, uid, gid), int fd, uid_t uid, gid_t gid)
WRAP_CHOWN(fchownat, BY_DIR(fd, path, flags), (fd, path, uid, gid, flags), int fd, const char *path, uid_t uid,
	   gid_t gid, int flags)

#define WRAP_XATTRS(get, set, type, by)                                                                \
	WRAP(ssize_t, get, type where, const char *name, void *value, size_t size)                     \
	{                                                                                              \
		return correct_acl(by(where), name, value, size, NEXT(get)(where, name, value, size)); \
	}                                                                                              \
	WRAP(int, set, type where, const char *name, const void *value, size_t len, int flags)         \
	{                                                                                              \
		const int result = set_acl(by(where), name, value, len);                               \
                                                                                                       \
		return result > 0 ? NEXT(set)(where, name, value, len, flags) : finish(result);        \
	}

WRAP_XATTRS(getxattr, setxattr, const char *, BY_PATH)
WRAP_XATTRS(lgetxattr, lsetxattr, const char *, BY_LINK)
WRAP_XATTRS(fgetxattr, fsetxattr, int, BY_FD)

WRAP(int, statx, int fd, const char *path, int flags, unsigned int mask, struct statx *info)
{
	const int result = NEXT(statx)(fd, path, flags, mask, info);
	uint32_t mode;

	if (result != 0)
		return result;
	mode = info->stx_mode;
	correct(BY_DIR(fd, path, flags), makedev(info->stx_dev_major, info->stx_dev_minor), info->stx_ino,
		&info->stx_uid, &info->stx_gid, &mode);
	info->stx_mode = (uint16_t)mode;
	return 0;
}

/* Only here is there but one struct stat. */
#if defined(SYS_newfstatat) && __WORDSIZE == 64
static int correct_stat(struct file file, struct stat *info, int result)
{
	if (result == 0)
		correct(file, info->st_dev, info->st_ino, &info->st_uid, &info->st_gid, &info->st_mode);
	return result;
}

static int stat_directly(struct file file, struct stat *info)
{
	return (int)syscall(SYS_newfstatat, file.dir_fd, file.path, info, file.flags);
}

/* Before glibc 2.33 only the names with an "x" exist, and since then dlsym() may not find those. */
#define WRAP_STAT(name, file, arguments, ...)                                                                   \
	WRAP(int, name, __VA_ARGS__)                                                                            \
	{                                                                                                       \
		return correct_stat(file, info, NEXT(name) ? NEXT(name) arguments : stat_directly(file, info)); \
	}
#define LIST(...) __VA_ARGS__
#define WRAP_STATS(name, old_name, file, arguments, ...)                               \
	WRAP_STAT(name, file, arguments, __VA_ARGS__)                                  \
	WRAP_STAT(name##64, file, arguments, __VA_ARGS__)                              \
	WRAP_STAT(old_name, file, (version, LIST arguments), int version, __VA_ARGS__) \
	WRAP_STAT(old_name##64, file, (version, LIST arguments), int version, __VA_ARGS__)

WRAP_STATS(stat, __xstat, BY_PATH(path), (path, info), const char *path, struct stat *info)
WRAP_STATS(lstat, __lxstat, BY_LINK(path), (path, info), const char *path, struct stat *info)
WRAP_STATS(fstat, __fxstat, BY_FD(fd), (fd, info), int fd, struct stat *info)
WRAP_STATS(fstatat, __fxstatat, BY_DIR(fd, path, flags), (fd, path, info, flags), int fd, const char *path,
	   struct stat *info, int flags)
#endif
