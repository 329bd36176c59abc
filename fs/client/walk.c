#include "fs/client/walk.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "fs/base/proc.h"
#include "fs/client/caller.h"
#include "fs/client/lookup.h"
#include "fs/loop/loop.h"

#define GLANCE_NS NS_PER_MS
/* A busy machine may need long. But where each execve() makes us wait in vain, we cannot afford that. */
#define LOOK_NS (may_wait_for_us() ? 50 * NS_PER_MS : NS_PER_S)
/* Each may hold a thread. */
#define MAX_LOOKS 4

/* What /proc shows of a thread's call. */
struct look {
	pid_t thread;
	bool is_done, is_left;
	struct waitq ended;
	bool shows_no_times;
	bool follows;
	char path[2 * PATH_MAX]; /* of a stat(), from the root; else empty */
	size_t given_at;	 /* where the caller's own part of it begins */
};

static unsigned int nr_looks;
static struct waitq turns;

/* Before Linux 5.7, a look waits for a lock that execve() holds while it walks the path, and so for our own reply. */
static bool may_wait_for_us(void)
{
	static long version;
	struct utsname kernel;
	char *at;

	if (!version && !uname(&kernel)) {
		version = 1000 * strtol(kernel.release, &at, 10);
		version += *at ? strtol(at + 1, NULL, 10) : 0;
	}
	return version < 5007;
}

static bool shows_no_times(long number)
{
	switch (number) {
#ifdef SYS_open
	case SYS_open:
	case SYS_creat:
	case SYS_mkdir:
	case SYS_rmdir:
	case SYS_link:
	case SYS_symlink:
	case SYS_unlink:
	case SYS_rename:
	case SYS_access:
	case SYS_chmod:
	case SYS_readlink:
#endif
#ifdef SYS_renameat
	case SYS_renameat:
#endif
#ifdef SYS_faccessat2
	case SYS_faccessat2:
#endif
	case SYS_openat:
	case SYS_mkdirat:
	case SYS_mknodat:
	case SYS_linkat:
	case SYS_symlinkat:
	case SYS_unlinkat:
	case SYS_renameat2:
	case SYS_faccessat:
	case SYS_fchmodat:
	case SYS_readlinkat:
	case SYS_truncate:
	case SYS_utimensat:
		return true;
	default:
		return false;
	}
}

/* Rewrites any stat() of a path as fstatat(), and returns whether it is one. */
static bool as_fstatat(struct system_call *call)
{
	switch (call->number) {
#ifdef SYS_stat
	case SYS_stat:
	case SYS_lstat:
		*call = (struct system_call){ .arguments = { (unsigned long)AT_FDCWD, call->arguments[0], 0,
							     call->number == SYS_lstat ? AT_SYMLINK_NOFOLLOW : 0 } };
		return true;
#endif
	case SYS_statx:
		call->arguments[3] = call->arguments[2];
		return true;
	case SYS_newfstatat:
		return true;
	default:
		return false;
	}
}

/* Blocks. */
static bool read_path(struct look *look, int base, unsigned long address)
{
	const pid_t thread = look->thread;
	char given[PATH_MAX], link[64];
	const int memory = proc_open(thread, "mem");
	ssize_t len = memory < 0 ? -1 : pread(memory, given, sizeof(given), (off_t)address);

	if (memory >= 0)
		close(memory);
	if (len <= 0 || !*given || !memchr(given, '\0', (size_t)len))
		return false;
	if (base == AT_FDCWD)
		snprintf(link, sizeof(link), "/proc/%d/cwd", (int)thread);
	else
		snprintf(link, sizeof(link), "/proc/%d/fd/%d", (int)thread, base);
	len = *given == '/' ? 0 : readlink(link, look->path, PATH_MAX);
	if (len < 0 || len == PATH_MAX)
		return false;
	look->given_at = (size_t)len;
	snprintf(look->path + len, PATH_MAX + 1, "%s%s", len ? "/" : "", given);
	return true;
}

static void take_look(struct look *look)
{
	struct system_call call = caller_look(look->thread, LOOK_NS);

	look->shows_no_times = shows_no_times(call.number);
	if (!as_fstatat(&call))
		return;
	look->follows = !(call.arguments[3] & AT_SYMLINK_NOFOLLOW);
	blocking_begin(BLOCKING_BRIEF);
	if (!read_path(look, (int)call.arguments[0], call.arguments[1]))
		*look->path = '\0';
	blocking_end();
}

static void look_in_background(void *arg)
{
	struct look *look = arg;

	while (nr_looks == MAX_LOOKS)
		waitq_wait(&turns, NO_DEADLINE);
	nr_looks++;
	if (!look->is_left)
		take_look(look);
	nr_looks--;
	waitq_wake_one(&turns);
	look->is_done = true;
	waitq_wake_all(&look->ended);
	if (look->is_left)
		free(look);
}

/* Whoever holds it up may be waiting for our reply. Returns whether it has ended in time; if not, it frees itself. */
static bool look_with_patience(struct look *look)
{
	fiber_spawn(look_in_background, look);
	waitq_wait(&look->ended, monotonic_ns() + LOOK_NS);
	look->is_left = !look->is_done;
	return look->is_done;
}

static const char *below(const char *path, const char *top)
{
	const size_t len = top ? strlen(top) : 0;

	return top && !strncmp(path, top, len) && path[len] == '/' ? path + len : NULL;
}

/*
 * Whether the caller's part of the path leads through the directory to something else. Only a link or ".." could lead
 * back, as it must have if that part begins below it.
 */
static bool ends_below(struct look *look, uint64_t dir)
{
	char *path = look->path;
	const char *inside = below(path, job.mount_path) ? below(path, job.mount_path) : below(path, job.backing_path);
	struct lookup_rep entry = { .ino = ROOT_INO, .type = S_IFDIR };
	char *rest = inside ? path + (inside - path) : NULL;
	bool is_below = false;

	for (const char *name; (name = strsep(&rest, "/"));) {
		int err;

		if (!*name || !strcmp(name, "."))
			continue;
		if (!S_ISDIR(entry.type) || check_name(name))
			return false;
		is_below |= entry.ino == dir && name >= path + look->given_at;
		if (!rest && !(is_below && look->follows))
			return is_below;
		err = find_entry(entry.ino, name, &entry);
		if (err)
			return is_below && err == -ENOENT;
	}
	return is_below && !S_ISLNK(entry.type);
}

bool walk_needs_no_times(pid_t thread, uint64_t dir)
{
	struct look *look;
	bool result;

	/* For a directory in one piece, asking its home is as cheap as anything more than a glance. */
	if (!dir_is_split(dir))
		return !may_wait_for_us() && shows_no_times(caller_look(thread, GLANCE_NS).number);
	look = xcalloc(1, sizeof(*look));
	look->thread = thread;
	if (!look_with_patience(look))
		return false;
	result = look->shows_no_times || ends_below(look, dir);
	free(look);
	return result;
}
