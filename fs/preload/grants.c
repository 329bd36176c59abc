/*
 * The library's side of fs/proto/grant.h. One thread at a time asks for a file and changes its runs. The others never
 * wait for it, since they may be its signal handlers: they use the mount, which is always right.
 */
#include "fs/preload/grants.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <time.h>

#include "fs/preload/descriptors.h"
#include "fs/preload/offsets.h"
#include "fs/preload/sizes.h"
#include "fs/preload/system.h"
#include "fs/preload/tallies.h"
#include "fs/proto/grant.h"

/* Bytes that were elsewhere, a hole above all, may have come here since. */
#define DETOURS_IF_ELSEWHERE 64
/* The kernel's cache answers a reader's small calls so fast that it would feel those questions. */
#define DETOURS_IF_CACHED 1024
/* Small calls that jump about in more runs than we keep should not pay for a question each. */
#define DETOURS_IF_CROWDED 8
#define LEAST_EPOCH_BITS 16
/* Writes that follow each other faster than this would feel the cost of a look at the store file's length. */
#define BURST_NS 20000

/* Returns a descriptor, or -errno. */
static int open_named(struct grant_file *name, int mode)
{
	int fd;

	name->path[sizeof(name->path) - 1] = '\0';
	fd = (int)SYS(openat, AT_FDCWD, name->path, mode | O_CLOEXEC | O_NOATIME | O_NOCTTY | O_NONBLOCK);
	if (fd < 0)
		return fd;
	if (system_is_file(fd, name->dev, name->ino))
		return fd;
	SYS(close, fd);
	return -ESTALE;
}

static int map_epochs(struct preload_file *file, struct grant *grant)
{
	int fd = open_named(&grant->epochs, O_RDONLY);
	long address;

	if (fd < 0)
		return fd;
	address = SYS(mmap, NULL, GRANT_EPOCHS_BYTES, PROT_READ, MAP_SHARED, fd, 0);
	SYS(close, fd);
	if (address < 0)
		return (int)address;
	file->epoch_index = grant->epoch_index;
	file->checked_epoch = grant->epoch;
	file->daemon = grant->daemon;
	file->epochs = (const _Atomic uint32_t *)address;
	return 0;
}

/* Returns an index of file->stores, or -errno. */
static int find_store(struct preload_file *file, struct grant_file *name)
{
	int fd, kept, count = file->nr_stores;

	for (int i = 0; i < count; i++)
		if (file->stores[i].dev == name->dev && file->stores[i].ino == name->ino)
			return i;
	if (count == FILE_NR_STORES)
		return -EMFILE;
	fd = open_named(name, file->access[true].allowed ? O_RDWR : O_RDONLY);
	if (fd < 0)
		return fd;
	kept = descriptors_keep(file, fd);
	SYS(close, fd);
	if (kept < 0)
		return kept;
	file->stores[count].dev = name->dev;
	file->stores[count].ino = name->ino;
	file->stores[count].fd = kept;
	file->nr_stores = count + 1;
	return count;
}

static int64_t now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static bool is_epoch(const struct preload_file *file, const struct run *run)
{
	const _Atomic uint32_t *epochs = file->epochs;

	return epochs[run->epoch_index] == run->epoch && epochs[GRANT_DAEMON_WORD] == file->daemon;
}

/* The epochs are mapped at the first grant. Until then all runs are refusals, which can do no harm. */
static bool is_current(const struct preload_file *file, const struct run *run)
{
	return (!file->epochs || is_epoch(file, run)) && (!run->until_ns || now_ns() < run->until_ns);
}

bool grants_held(const struct preload_file *file, const struct run *run)
{
	if (!run->until_ns)
		return true;
	atomic_thread_fence(memory_order_acquire);
	return is_epoch(file, run);
}

/* The new run swallows its like where they touch, and displaces others where they overlap. */
static void remember(struct preload_file *file, struct access *access, struct run run)
{
	unsigned kept = 0;

	atomic_fetch_add(&file->changes, 1);
	atomic_thread_fence(memory_order_release);
	for (unsigned i = 0; i < access->nr_runs; i++) {
		struct run old = access->runs[i];
		bool alike = old.store == run.store && old.epoch == run.epoch && old.epoch_index == run.epoch_index &&
			     !old.until_ns == !run.until_ns;

		if (alike && old.first <= run.end && run.first <= old.end) {
			run.first = MIN(run.first, old.first);
			run.end = MAX(run.end, old.end);
			run.until_ns = MAX(run.until_ns, old.until_ns);
			run.known_bytes = MAX(run.known_bytes, old.known_bytes);
		} else if ((old.end <= run.first || run.end <= old.first) && is_current(file, &old)) {
			access->runs[kept++] = old;
		}
	}
	access->runs[kept < FILE_NR_RUNS ? kept++ : access->victim++ % FILE_NR_RUNS] = run;
	access->nr_runs = kept;
	atomic_fetch_add(&file->changes, 1);
}

/* Reads without a lock: what it saw counts only if `changes` was even and has stayed. */
static bool recall(struct preload_file *file, const struct access *access, uint64_t offset, struct run *run)
{
	unsigned changes = atomic_load_explicit(&file->changes, memory_order_acquire);

	for (unsigned i = access->nr_runs; i-- > 0;) {
		*run = access->runs[i];
		if (run->first <= offset && offset < run->end) {
			atomic_thread_fence(memory_order_acquire);
			return changes % 2 == 0 && changes == file->changes && is_current(file, run);
		}
	}
	return false;
}

static uint64_t pack_least(uint64_t bytes, uint32_t epoch)
{
	return MIN(bytes, UINT64_MAX >> LEAST_EPOCH_BITS) << LEAST_EPOCH_BITS | (uint16_t)epoch;
}

/* 0 if it is of another epoch, since the file may have been truncated. */
static uint64_t least_length(const struct store *store, uint32_t epoch)
{
	const uint64_t least = store->least;

	return (uint16_t)least == (uint16_t)epoch ? least >> LEAST_EPOCH_BITS : 0;
}

/* A write would make a hole of what someone else has cut off. The daemon is told, and refuses it. */
static bool is_shortened(struct preload_file *file, const struct run *run)
{
	struct store *store = &file->stores[run->store];
	struct grant_note note = { .kind = NOTE_SHORTENED, .offset = store->ino };
	const uint64_t least = least_length(store, run->epoch);
	const int64_t now = now_ns();
	long length;

	if (now - atomic_exchange(&store->used_ns, now) < BURST_NS || !least)
		return false;
	length = SYS(lseek, store->fd, 0, SEEK_END);
	if (length < 0 || (uint64_t)length >= least)
		return false;
	if (is_epoch(file, run))
		SYS(ioctl, file->fd, GRANT_NOTE_IOCTL, &note);
	return true;
}

/* Returns 0, or -errno: -EAGAIN if it is worth asking again. */
static int ask(struct preload_file *file, bool write, uint64_t offset, uint64_t len, struct run *run)
{
	struct grant grant = {
		.version = GRANT_VERSION,
		.write = write,
		.offset = offset,
		.len = len,
		.run_first = file->run_first,
		.last_first = file->last_first,
		.last_end = file->last_end,
	};
	const int64_t asked_ns = now_ns();
	long err;
	int store;

	/* Until the epochs are mapped, nothing tells of a close that no wrapper saw. */
	if (!file->epochs &&
	    (!system_is_file(file->fd, file->dev, file->ino) || SYS(fcntl, file->fd, F_GETFL) != file->flags))
		return -EPERM;
	err = SYS(ioctl, file->fd, GRANT_IOCTL, &grant);
	if (err)
		return err == -EINTR || err == -ENOSPC || err == -EAGAIN || err == -EIO ? -EAGAIN : -ENOTTY;
	if (grant.answer != GRANT_GIVEN && grant.answer != GRANT_NOT_HERE && (grant.answer != GRANT_LENT || write))
		return -EPERM;
	if (offset < grant.first || grant.end <= offset || grant.epoch_index >= GRANT_NR_EPOCHS)
		return -EPROTO;
	*run = (struct run){ grant.first, grant.end,	    grant.known_bytes,
			     0,		  grant.epoch,	    (uint16_t)grant.epoch_index,
			     NO_STORE,	  grant.may_inflate };
	if (grant.answer == GRANT_NOT_HERE)
		return 0;
	if (!file->epochs && map_epochs(file, &grant))
		return -ENOENT;
	store = find_store(file, &grant.store);
	/* A replica may have been dropped since the answer. */
	if (store < 0)
		return store == -ENOENT && grant.answer == GRANT_LENT ? 0 : -ENOENT;
	if (grant.answer == GRANT_LENT || grant.valid_us)
		run->until_ns = asked_ns + grant.valid_us * 1000LL;
	if (!file->tally)
		file->tally = tallies_find(file->fd, &grant);
	run->store = (int16_t)store;
	file->stores[store].least = pack_least(grant.store_bytes, grant.epoch);
	return 0;
}

static bool learn(struct preload_file *file, bool write, uint64_t offset, uint64_t len, struct run *run)
{
	int err;

	if (!file->access[write].allowed || atomic_exchange(&file->asking, true))
		return false;
	err = ask(file, write, offset, len, run);
	if (!err)
		remember(file, &file->access[write], *run);
	else if (err != -EAGAIN)
		file->access[write].allowed = false;
	file->asking = false;
	return !err && is_current(file, run);
}

/* `known` is what was said of these bytes before, or NULL. */
static bool is_worth_asking(const struct preload_file *file, struct access *access, const struct run *known,
			    uint64_t len)
{
	const bool may_be_cached = (file->flags & O_ACCMODE) == O_RDONLY && len < LARGE_CALL_BYTES;

	if (known)
		return known->store == NO_STORE &&
		       ++access->detours % (may_be_cached ? DETOURS_IF_CACHED : DETOURS_IF_ELSEWHERE) == 0;
	return access->nr_runs < FILE_NR_RUNS || len >= LARGE_CALL_BYTES || ++access->detours % DETOURS_IF_CROWDED == 0;
}

static void note_stride(struct preload_file *file, uint64_t offset, uint64_t len)
{
	const uint64_t first = file->run_first, end = file->run_end;

	if (offset < first || offset > end) {
		atomic_store_explicit(&file->last_first, first, memory_order_relaxed);
		atomic_store_explicit(&file->last_end, end, memory_order_relaxed);
		atomic_store_explicit(&file->run_first, offset, memory_order_relaxed);
	}
	atomic_store_explicit(&file->run_end, offset + len, memory_order_relaxed);
}

int grants_find(struct preload_file *file, bool write, uint64_t offset, uint64_t *len, struct run *run)
{
	struct access *access = &file->access[write];
	bool known = recall(file, access, offset, run);

	if (write)
		note_stride(file, offset, *len);
	if (is_worth_asking(file, access, known ? run : NULL, *len))
		known = learn(file, write, offset, *len, run);
	if (!known)
		return -1;
	*len = MIN(*len, run->end - offset);
	return run->store == NO_STORE || (write && is_shortened(file, run)) ? -1 : file->stores[run->store].fd;
}

static bool inflate(struct preload_file *file, const struct run *run)
{
	if (!run->may_inflate || !offsets_is_private(file->fd) || !is_epoch(file, run) || !sizes_inflate(file->fd))
		return false;
	if (is_epoch(file, run) && offsets_is_private(file->fd)) {
		file->inflated_epoch = run->epoch;
		return true;
	}
	/* Whatever ended the inflation may have come too early to undo it. */
	sizes_deflate(file->fd);
	return false;
}

bool grants_wrote(struct preload_file *file, struct run *run, uint64_t offset, uint64_t len)
{
	struct grant_note note = { .kind = NOTE_WROTE, .offset = offset, .len = len };
	struct store *store = &file->stores[run->store];

	if (offset + len > least_length(store, run->epoch))
		store->least = pack_least(offset + len, run->epoch);
	if (file->inflated_epoch == run->epoch && is_epoch(file, run))
		return true;
	if (offset + len >= run->known_bytes && inflate(file, run))
		return true;
	if (offset + len <= run->known_bytes && is_epoch(file, run))
		return true;
	if (SYS(ioctl, file->fd, GRANT_NOTE_IOCTL, &note))
		return false;
	run->known_bytes = note.offset;
	run->may_inflate = note.may_inflate;
	if (is_epoch(file, run) && !atomic_exchange(&file->asking, true)) {
		remember(file, &file->access[true], *run);
		file->asking = false;
	}
	return true;
}
