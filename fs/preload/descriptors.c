/*
 * The table of descriptor numbers. A number is looked at only when its calls become many or large, so it does not
 * matter how the program got it, and small files cost nothing.
 *
 * Invariants: a number that leads to a file is barred before the kernel frees it, so no call lands in the wrong file.
 * If it is closed where no wrapper sees it, the daemon still does, and changes the epoch: then it is looked at again.
 * A file's own descriptors are closed by its last user, unless the program has taken their numbers.
 */
#include "fs/preload/descriptors.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/sysmacros.h>

#include "fs/preload/cached.h"
#include "fs/preload/mounts.h"
#include "fs/preload/system.h"
#include "fs/proto/grant.h"

#define NR_FILES 256
#define SMALL_CALLS 3 /* as many as a grant costs */
/* A descriptor that is left to the kernel's cache is looked at again after so many small calls, or fewer large ones. */
#define RESTING_CALLS 512
/* Above what select() can watch; much higher, and each fork would copy a large table. */
#define HIGH_FD 1024

/* An entry below these counts the small calls so far. */
enum {
	FIRST_RESTING = SMALL_CALLS + 1, /* counts on while the kernel's cache serves it */
	FOREIGN = FIRST_RESTING + RESTING_CALLS,
	BARRED,
	FIRST_FILE,			   /* the program's descriptor of files[entry - FIRST_FILE] */
	FIRST_OWN = FIRST_FILE + NR_FILES, /* a store's descriptor of files[entry - FIRST_OWN] */
};

static _Atomic uint16_t table[NR_FDS];
static _Atomic unsigned table_end; /* entries from here on are 0 */
static struct preload_file files[NR_FILES];
static long our_pid;
static bool eager;

static _Thread_local struct {
	int depth;	  /* calls under way: above 1 in a signal handler */
	bool maybe_child; /* a child of vfork() has run on this thread, and may still */
} thread __attribute__((tls_model("initial-exec")));

bool descriptors_are_ours(void)
{
	thread.maybe_child = SYS(getpid, 0) != our_pid;
	return !thread.maybe_child;
}

static void extend_table(int fd)
{
	system_raise(&table_end, (unsigned)fd + 1);
}

static bool replace(int fd, unsigned from, unsigned to)
{
	uint16_t expected = (uint16_t)from;

	return atomic_compare_exchange_strong(&table[fd], &expected, (uint16_t)to);
}

static unsigned index_of(const struct preload_file *file)
{
	return (unsigned)(file - files);
}

static void clear(struct preload_file *file)
{
	for (int i = 0; i < file->nr_stores; i++) {
		int fd = atomic_exchange(&file->stores[i].fd, -1);

		if (fd >= 0) {
			if (system_is_file(fd, file->stores[i].dev, file->stores[i].ino))
				SYS(close, fd);
			replace(fd, FIRST_OWN + index_of(file), 0);
		}
	}
	if (file->epochs)
		SYS(munmap, file->epochs, GRANT_EPOCHS_BYTES);
	file->epochs = NULL;
	file->tally = NULL;
	file->nr_stores = 0;
	file->asking = false;
	file->changes = 0;
	file->run_first = file->run_end = file->last_first = file->last_end = 0;
	for (int write = 0; write < 2; write++) {
		file->access[write].allowed = false;
		file->access[write].nr_runs = 0;
	}
	file->taken = false;
}

static bool hold(struct preload_file *file)
{
	int refs = atomic_load(&file->refs);

	while (refs && !atomic_compare_exchange_weak(&file->refs, &refs, refs + 1))
		;
	return refs;
}

static void release(struct preload_file *file)
{
	if (atomic_fetch_sub(&file->refs, 1) == 1)
		clear(file);
}

/* In a signal handler, the call that it would wait for may be the one that it interrupted. */
static void wait_for_calls(struct preload_file *file)
{
	for (int naps = 0; atomic_load(&file->refs) > 1 && !thread.depth && naps < MAX_NAPS; naps++)
		system_nap();
}

/* The program wants the number of a store's descriptor: the file is dropped, but that number is not closed. */
static void surrender(int fd, struct preload_file *file)
{
	unsigned own = FIRST_OWN + index_of(file);

	if (!hold(file)) {
		for (int naps = 0; table[fd] == own && naps < MAX_NAPS; naps++)
			system_nap(); /* it is being closed */
		return;
	}
	if (replace(file->fd, FIRST_FILE + index_of(file), 0))
		release(file);
	wait_for_calls(file);
	for (int i = 0; i < file->nr_stores; i++)
		atomic_compare_exchange_strong(&file->stores[i].fd, &(int){ fd }, -1);
	release(file);
}

static void set_entry(int fd, unsigned to)
{
	unsigned entry;

	if ((unsigned)fd >= NR_FDS)
		return;
	do {
		entry = table[fd];
		if (entry == to || (entry >= FIRST_FILE && !descriptors_are_ours()))
			return;
		if (entry >= FIRST_OWN)
			surrender(fd, &files[entry - FIRST_OWN]);
	} while (!replace(fd, entry, to));
	if (entry >= FIRST_FILE && entry < FIRST_OWN) {
		wait_for_calls(&files[entry - FIRST_FILE]);
		release(&files[entry - FIRST_FILE]);
	}
}

void descriptors_bar(int fd)
{
	if ((unsigned)fd < NR_FDS)
		extend_table(fd);
	set_entry(fd, BARRED);
}

void descriptors_forget(int fd)
{
	set_entry(fd, 0);
}

static void set_range(unsigned first, unsigned last, unsigned to)
{
	if (descriptors_are_ours())
		for (unsigned fd = first; fd <= last && fd < table_end; fd++)
			set_entry((int)fd, to);
}

void descriptors_bar_range(unsigned first, unsigned last)
{
	set_range(first, last, BARRED);
}

void descriptors_forget_range(unsigned first, unsigned last)
{
	set_range(first, last, 0);
}

bool descriptors_let_go(void)
{
	bool any = false;

	for (int fd = 0; fd < (int)table_end; fd++) {
		if (table[fd] >= FIRST_FILE && table[fd] < FIRST_OWN) {
			descriptors_forget(fd);
			any = true;
		}
	}
	return any;
}

static long lowest_own_fd(void)
{
	struct rlimit limit = { 0, 0 };

	SYS(prlimit64, 0, RLIMIT_NOFILE, NULL, &limit);
	return (long)MIN(HIGH_FD, limit.rlim_cur - limit.rlim_cur / 4);
}

int descriptors_keep(struct preload_file *file, int fd)
{
	int high = (int)SYS(fcntl, fd, F_DUPFD_CLOEXEC, lowest_own_fd());
	unsigned entry;

	if (high < 0)
		return high;
	entry = high < NR_FDS ? table[high] : FIRST_FILE;
	if (entry >= FIRST_FILE) {
		SYS(close, high);
		return -EMFILE;
	}
	extend_table(high);
	/* If it is barred, another thread is closing or replacing it. */
	return entry != BARRED && replace(high, entry, FIRST_OWN + index_of(file)) ? high : -EBUSY;
}

static struct preload_file *new_file(int fd)
{
	for (struct preload_file *file = files; file < files + NR_FILES; file++) {
		if (!file->taken && !atomic_exchange(&file->taken, true)) {
			file->fd = fd;
			file->inflated_epoch = -1;
			file->refs = 2;
			return file;
		}
	}
	return NULL;
}

static void read_flags(struct preload_file *file)
{
	const long flags = file->flags = SYS(fcntl, file->fd, F_GETFL);
	struct statx info;

	if (flags < 0 || flags & (O_PATH | O_DIRECT) || !system_stat(file->fd, &info))
		return;
	file->dev = makedev(info.stx_dev_major, info.stx_dev_minor);
	file->ino = info.stx_ino;
	file->access[false].allowed = (flags & O_ACCMODE) == O_RDONLY || (flags & O_ACCMODE) == O_RDWR;
	file->access[true].allowed =
		((flags & O_ACCMODE) == O_WRONLY || (flags & O_ACCMODE) == O_RDWR) && !(flags & (O_APPEND | O_DSYNC));
}

static struct preload_file *engage(int fd, unsigned entry)
{
	struct preload_file *file = new_file(fd);

	if (!file) {
		replace(fd, entry, 0);
		return NULL;
	}
	if (!replace(fd, entry, FIRST_FILE + index_of(file))) {
		release(file);
		release(file);
		return NULL;
	}
	/* Only now is it certain that the number will not change its meaning unnoticed. */
	read_flags(file);
	return file;
}

static struct preload_file *consider(int fd, unsigned calls, bool write, size_t len)
{
	bool due = eager || calls == SMALL_CALLS;
	int64_t size;

	if (calls >= FIRST_RESTING) {
		const size_t next = calls + 1 + len / LARGE_CALL_BYTES;

		replace(fd, calls, next < FOREIGN ? (unsigned)next : SMALL_CALLS);
		return NULL;
	}
	extend_table(fd);
	if (due || len >= LARGE_CALL_BYTES) {
		if (!descriptors_are_ours())
			return NULL;
		size = mounts_file_size(fd);
		if (size < 0) {
			replace(fd, calls, FOREIGN);
			return NULL;
		}
		if (!eager && !write && cached_serves_better(fd, (uint64_t)size, due)) {
			replace(fd, calls, due || size >= CACHED_SMALL_BYTES ? FIRST_RESTING : calls + 1);
			return NULL;
		}
		return engage(fd, calls);
	}
	replace(fd, calls, calls + 1);
	return NULL;
}

static bool is_unchanged(struct preload_file *file)
{
	const _Atomic uint32_t *epochs = file->epochs;
	const uint32_t epoch = epochs ? epochs[file->epoch_index] : 0;

	if (!epochs || epoch == file->checked_epoch)
		return true;
	if (!system_is_file(file->fd, file->dev, file->ino) || SYS(fcntl, file->fd, F_GETFL) != file->flags)
		return false;
	for (int i = 0; i < file->nr_stores; i++)
		if (!system_is_file(file->stores[i].fd, file->stores[i].dev, file->stores[i].ino))
			return false;
	file->checked_epoch = epoch;
	return true;
}

static struct preload_file *hold_entry(int fd, unsigned entry)
{
	struct preload_file *file = &files[entry - FIRST_FILE];

	if ((thread.maybe_child && !descriptors_are_ours()) || !hold(file))
		return NULL;
	if (table[fd] == entry && is_unchanged(file))
		return file;
	if (replace(fd, entry, 0))
		release(file);
	release(file);
	return NULL;
}

bool descriptors_may_matter(int fd)
{
	return (unsigned)fd < NR_FDS && atomic_load_explicit(&table[fd], memory_order_relaxed) != FOREIGN;
}

struct preload_file *descriptors_get(int fd, bool write, size_t len)
{
	unsigned entry = (unsigned)fd < NR_FDS ? table[fd] : FOREIGN;
	struct preload_file *file;

	if (entry == FOREIGN || entry == BARRED || entry >= FIRST_OWN)
		return NULL;
	thread.depth++;
	file = entry < FOREIGN ? consider(fd, entry, write, len) : hold_entry(fd, entry);
	if (!file)
		thread.depth--;
	return file;
}

void descriptors_put(struct preload_file *file)
{
	release(file);
	thread.depth--;
}

/*
 * Other threads' calls never end in the child, so it starts afresh. One that was forked in the middle of a call of its
 * own keeps its parent's process id, and with it stays on the mount.
 */
static void after_fork(void)
{
	thread.maybe_child = thread.depth;
	if (thread.depth)
		return;
	our_pid = SYS(getpid, 0);
	for (struct preload_file *file = files; file < files + NR_FILES; file++) {
		if (file->taken) {
			file->refs = 0;
			clear(file);
		}
	}
	for (unsigned fd = 0; fd < table_end; fd++)
		atomic_store_explicit(&table[fd], 0, memory_order_relaxed);
	table_end = 0;
}

void descriptors_start(void)
{
	eager = getenv("STAGEFS_TEST_PRELOAD_EAGER");
	if (pthread_atfork(NULL, NULL, after_fork) == 0)
		our_pid = SYS(getpid, 0);
	/*
	 * Once a process has threads, growing the kernel's table for a high number stalls it for some 10 ms. This call
	 * grows the table now, and then fails.
	 */
	SYS(dup3, -1, lowest_own_fd(), 0);
}
