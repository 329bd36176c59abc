#include "fs/fuse/writers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fs/base/proc.h"
#include "fs/client/open_file.h"

/* A thread that makes many files closes one after the other, and opening this costs more than reading it. */
static bool read_statm(pid_t thread, char *text, size_t size)
{
	static pid_t last_thread;
	static int fd = -1;

	if (thread == last_thread && proc_read_open(fd, text, size))
		return true;
	if (fd >= 0)
		close(fd);
	last_thread = thread;
	fd = proc_open(thread, "statm");
	return proc_read_open(fd, text, size);
}

/*
 * Whether the thread is ending by a signal or with a failure status, or /proc does not show it.
 *
 * `stat` takes a lock that a process holds while exec() closes its files, so it is read only once `statm` shows that
 * the thread has given up its memory. The 52nd field is the status, as wait() gives it.
 */
static bool may_have_failed(pid_t thread)
{
	char text[2 * KIB], *at;

	if (!read_statm(thread, text, sizeof(text)))
		return true;
	if (text[0] != '0')
		return false;
	if (!proc_read(thread, "stat", text, sizeof(text)))
		return true;
	at = strrchr(text, ')');
	for (int field = 3; at && field <= 52; field++)
		at = strchr(at + 1, ' ');
	return !at || strtol(at, NULL, 10) != 0;
}

static bool is_same_process(pid_t thread, pid_t other)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/task/%d", (int)thread, (int)other);
	return thread == other || access(path, F_OK) == 0;
}

/* The thread itself if /proc does not show it. Most lead their process, which costs less to ask. */
static pid_t process_of(pid_t thread)
{
	char text[256];
	const char *at;

	if (!syscall(SYS_tgkill, thread, thread, 0) || !proc_read(thread, "status", text, sizeof(text)))
		return thread;
	at = strstr(text, "\nTgid:");
	return at ? (pid_t)strtol(at + strlen("\nTgid:"), NULL, 10) : thread;
}

static size_t find_owner(const struct writers *writers, uint64_t owner)
{
	size_t at = 0;

	while (at < writers->nr_owners && writers->owners[at] != owner)
		at++;
	return at;
}

void writers_wrote(struct writers *writers, uint64_t owner, uint64_t offset, size_t len, ssize_t result)
{
	const uint64_t first = MAX(offset, writers->written_end), end = offset + len;

	if (result != (ssize_t)len) {
		vfs_tear(writers->handle);
	} else if (end > first) {
		vfs_count_written(writers->handle, end - first);
		writers->written_end = end;
	}
	writers->wrote = true;
	writers->failed_unwritten = false;
	writers->unseen |= !owner;
	if (writers->unseen || find_owner(writers, owner) < writers->nr_owners)
		return;
	writers->owners = xrealloc(writers->owners, (writers->nr_owners + 1) * sizeof(owner));
	writers->owners[writers->nr_owners++] = owner;
}

void writers_close(struct writers *writers, uint64_t owner, pid_t thread)
{
	const size_t at = find_owner(writers, owner);
	const bool has_written = at < writers->nr_owners;

	if (has_written)
		writers->owners[at] = writers->owners[--writers->nr_owners];
	if (writers->handle && thread != writers->last_closer)
		writers->last_process = writers->handle->mappable || writers->unseen ? process_of(thread) : thread;
	writers->last_closer = thread;
	if (!writers->handle || !may_have_failed(thread))
		return;
	if (has_written || writers->unseen || is_same_process(thread, writers->opener))
		vfs_tear(writers->handle);
	writers->failed_unwritten = !writers->wrote;
}

void writers_check_mapping(const struct writers *writers)
{
	const pid_t thread = writers->last_closer, process = writers->last_process;

	/* A mapping also outlives the thread that made it. */
	if (writers->handle && thread && may_have_failed(is_same_process(process, thread) ? thread : process))
		vfs_tear(writers->handle);
}

void writers_end(struct writers *writers)
{
	if (writers->failed_unwritten)
		vfs_tear(writers->handle);
	free(writers->owners);
}
