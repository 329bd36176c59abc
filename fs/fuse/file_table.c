/*
 * A passthrough mapping holds only the store's file, so the kernel releases its handle while it can still write. A
 * lease on the store's file is granted only to its sole user: until we could have one, a handle is kept open.
 */
#include "fs/fuse/file_table.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "fs/client/open_file.h"
#include "fs/cluster/counters.h"
#include "fs/cluster/inputs.h"
#include "fs/fuse/inode_table.h"
#include "fs/fuse/kept_pages.h"
#include "fs/fuse/notifier.h"
#include "fs/fuse/watchdog.h"
#include "fs/proto/backing.h"
#include "fs/storage/disk.h"
#include "fs/storage/object_table.h"
#include "fs/storage/reclaim.h"
#include "fs/storage/replicas.h"

#define FIRST_CHECK_NS NS_PER_MS
#define LAST_CHECK_NS NS_PER_S
/* The kernel itself holds the store's file for a moment after a release. */
#define SURELY_MAPPED_NS (250 * NS_PER_MS)

struct kernel_file {
	struct table_link by_ino;
	unsigned int refs, nr_handles;
	struct mutex mutex;
	uint32_t watchdog_place;
	int backing_id; /* 0 outside passthrough */
	struct object *object;
	bool is_written_unseen, bars_replicas;
	int64_t counted_bytes;	    /* what unseen_bytes() last gave */
	uint64_t held_bytes;	    /* see reclaim_hold() */
	struct kernel_handle *kept; /* released by the kernel, but perhaps still mapped */
	struct list mapped_link;    /* while that is all that is left */
	struct timer check;
	int64_t check_after_ns;
	int64_t released_ns, mapped_ns; /* when `kept` was released, and when it was last found mapped */
};

struct kernel_handle {
	struct list link; /* in state.handles */
	struct kernel_file *file;
	struct handle *handle;
	bool writable;
	struct writers writers;
};

static struct {
	struct features features;
	struct table files;
	struct list mapped;
	struct list handles;
} state;

static struct kernel_handle *from_fh(uint64_t fh)
{
	return (struct kernel_handle *)(uintptr_t)
		fh; /* NOLINT(performance-no-int-to-ptr): the kernel keeps it for us */
}

struct handle *file_table_handle(uint64_t fh)
{
	return from_fh(fh)->handle;
}

struct writers *file_table_writers(uint64_t fh)
{
	return &from_fh(fh)->writers;
}

bool file_table_is_passthrough(uint64_t fh)
{
	return from_fh(fh)->file->backing_id != 0;
}

void file_table_guard_pages(uint64_t fh)
{
	struct kernel_file *file = from_fh(fh)->file;

	notifier_start();
	watchdog_add(&file->watchdog_place, file->by_ino.key);
}

int file_table_before_direct_io(uint64_t fh, uint64_t offset, size_t len)
{
	return state.features.direct_mmap ? 0 : vfs_take_stores(from_fh(fh)->handle, offset, len);
}

uint64_t file_table_count(void)
{
	uint64_t count = 0;

	list_for_each(handle, &state.handles, struct kernel_handle, link)
		count++;
	return count;
}

static struct kernel_file *lock_file(uint64_t ino)
{
	struct kernel_file *file = table_find(&state.files, ino, 0, struct kernel_file, by_ino);

	if (!file) {
		file = xcalloc(1, sizeof(*file));
		table_insert(&state.files, &file->by_ino, ino, 0);
	}
	file->refs++;
	mutex_lock(&file->mutex);
	return file;
}

static void unlock_file(struct kernel_file *file)
{
	mutex_unlock(&file->mutex);
	if (--file->refs || file->nr_handles || file->kept)
		return;
	watchdog_remove(&file->watchdog_place);
	table_remove(&state.files, &file->by_ino);
	free(file);
}

static void close_handle(struct kernel_handle *handle)
{
	writers_end(&handle->writers);
	kept_pages_release(handle->handle);
	vfs_close(handle->handle);
	list_remove(&handle->link);
	free(handle);
}

static bool is_mapped(const struct kernel_file *file)
{
	if (fcntl(file->object->fd, F_SETLEASE, F_WRLCK))
		return errno == EAGAIN;
	fcntl(file->object->fd, F_SETLEASE, F_UNLCK);
	return false;
}

/* How much of the object is not the daemon's doing. Only a change of this means anything. */
static int64_t unseen_bytes(const struct kernel_file *file)
{
	struct object_rep now;

	if (object_stat(file->object, &now))
		return file->counted_bytes;
	return (int64_t)(MIN(now.length, now.used_bytes) - file->object->written_bytes);
}

static void count_unseen_writes(struct kernel_file *file)
{
	const int64_t before = file->counted_bytes;

	if (file->is_written_unseen)
		file->counted_bytes = unseen_bytes(file);
	if (file->counted_bytes > before)
		counters_passthrough(file->by_ino.key, (uint64_t)(file->counted_bytes - before));
}

void file_table_count_passthrough(void)
{
	list_for_each(handle, &state.handles, struct kernel_handle, link)
		count_unseen_writes(handle->file);
}

static void on_check(struct timer *timer);

/* With the mutex held: ends passthrough if nothing uses it any more. */
static void leave_passthrough(struct kernel_file *file)
{
	if (!file->kept || file->nr_handles)
		return;
	if (is_mapped(file)) {
		file->mapped_ns = monotonic_ns();
		if (!list_linked(&file->mapped_link))
			list_append(&state.mapped, &file->mapped_link);
		file->check_after_ns = MIN(MAX(2 * file->check_after_ns, FIRST_CHECK_NS), LAST_CHECK_NS);
		timer_set(&file->check, monotonic_ns() + file->check_after_ns, on_check);
		return;
	}
	if (file->mapped_ns - file->released_ns > SURELY_MAPPED_NS)
		writers_check_mapping(&file->kept->writers);
	timer_cancel(&file->check);
	file->check_after_ns = 0;
	count_unseen_writes(file);
	if (file->bars_replicas)
		replicas_end_unseen_writes();
	file->is_written_unseen = file->bars_replicas = false;
	device_backing_close(file->backing_id);
	file->backing_id = 0;
	object_unhold(file->object);
	reclaim_hold(&file->held_bytes, 0);
	close_handle(file->kept);
	file->kept = NULL;
	list_remove(&file->mapped_link);
}

static int check_file(void *inos, size_t i)
{
	struct kernel_file *file = lock_file(((const uint64_t *)inos)[i]);

	leave_passthrough(file);
	unlock_file(file);
	return 0;
}

static void check_in_background(void *ino)
{
	check_file(ino, 0);
	free(ino);
}

static void on_check(struct timer *timer)
{
	uint64_t *ino = xmalloc(sizeof(*ino));

	*ino = container_of(timer, struct kernel_file, check)->by_ino.key;
	fiber_spawn(check_in_background, ino);
}

void file_table_check_mapped(void)
{
	uint64_t *inos = NULL;
	size_t count = 0;

	list_for_each(file, &state.mapped, struct kernel_file, mapped_link) {
		inos = xrealloc(inos, (count + 1) * sizeof(*inos));
		inos[count++] = file->by_ino.key;
	}
	fiber_each(count, 1, check_file, inos);
	free(inos);
}

/* If this fails, the handle simply goes through the daemon. */
static void enter_passthrough(struct kernel_file *file, const struct handle *handle)
{
	if (object_lend_pinned(file->by_ino.key, vfs_pin_disk(handle), &file->object))
		return;
	file->backing_id = device_backing_open(file->object->fd);
	if (file->backing_id > 0)
		return;
	file->backing_id = 0;
	object_unhold(file->object);
}

/* In a cache: counts what a pin would keep from being evicted, or returns false if that is too much. */
static bool hold_room(struct kernel_file *file)
{
	uint64_t bytes = 0;

	for (uint32_t disk = 0; disk < job.nr_disks; disk++) {
		struct object *object;

		if (object_get(file->by_ino.key, disk, false, &object))
			return false;
		bytes += object->used_bytes;
		object_put(object);
	}
	if (!reclaim_may_hold(file->held_bytes, bytes))
		return false;
	reclaim_hold(&file->held_bytes, bytes);
	return true;
}

static enum pin pin_to_ask_for(struct kernel_file *file, bool writable)
{
	if (!state.features.passthrough || (file->nr_handles && !file->backing_id))
		return PIN_NONE;
	if (!writable)
		return !has_backing() || file->backing_id || hold_room(file) ? PIN_READ : PIN_NONE;
	/* Only if the daemon sees the writes can it enforce a capacity, copy them, or drop replicas to make room. */
	return job.capacity_bytes || job_is_mirrored() || replicas_outweigh_passthrough() ? PIN_MAP : PIN_WRITE;
}

/* Prefetching follows a reader through a large file by its reads. */
static bool is_followed(uint64_t ino)
{
	return read_follower && known_size(ino) && known_size(ino)->most_bytes > CHUNK_BYTES;
}

static int open_handle(uint64_t ino, int flags, enum pin wanted, struct handle **handle)
{
	if ((flags & (O_ACCMODE | O_TRUNC | O_DIRECT)) != O_RDONLY || !known_pages(ino) || is_followed(ino))
		return vfs_open_pinned(FROM_KERNEL, ino, flags, wanted, handle);
	return vfs_open_reading(ino, wanted, kept_pages_of(ino), handle);
}

/* May wait. */
static enum open_mode choose_mode(const struct kernel_file *file, const struct kernel_handle *handle)
{
	if (kept_pages_open(handle->handle) && (!state.features.direct_mmap || kept_pages_will_pay(handle->handle)))
		return OPEN_KEPT;
	if (file->backing_id)
		return handle->writable && vfs_pin(handle->handle) != PIN_WRITE ? OPEN_MAP_THROUGH : OPEN_THROUGH;
	/* Such a kernel maps only what it caches. */
	return state.features.direct_mmap || (handle->writable && !handle->handle->is_for_mapping) ? OPEN_DAEMON
												   : OPEN_CACHED;
}

static void begin_unseen_writes(struct kernel_file *file)
{
	count_unseen_writes(file);
	if (file->is_written_unseen)
		return;
	file->counted_bytes = unseen_bytes(file);
	file->is_written_unseen = true;
}

/* The daemon sees no store into a passthrough mapping either. */
static void prepare_for_writes(struct kernel_file *file, int access, enum open_mode mode)
{
	if (mode == OPEN_THROUGH)
		begin_unseen_writes(file);
	if (file->bars_replicas || !(mode == OPEN_THROUGH || (mode == OPEN_MAP_THROUGH && access == O_RDWR)))
		return;
	file->bars_replicas = true;
	replicas_begin_unseen_writes();
}

int file_table_open(uint64_t ino, int flags, pid_t thread, struct opened *opened)
{
	struct kernel_file *file = lock_file(ino);
	struct kernel_handle *handle = xmalloc(sizeof(*handle));
	enum pin wanted;
	int err;

	*handle = (struct kernel_handle){ .file = file, .writable = (flags & O_ACCMODE) != O_RDONLY };
	leave_passthrough(file);
	if (flags & O_TRUNC)
		count_unseen_writes(file);
	wanted = pin_to_ask_for(file, handle->writable);
	err = open_handle(ino, flags, wanted, &handle->handle);
	if (err) {
		free(handle);
	} else {
		if (!state.features.direct_mmap && (flags & GRANT_MAPPING_FLAGS) == GRANT_MAPPING_FLAGS)
			vfs_stand_in(handle->handle);
		if (wanted && !file->backing_id && vfs_pin(handle->handle))
			enter_passthrough(file, handle->handle);
		timer_cancel(&file->check);
		list_remove(&file->mapped_link);
		file->nr_handles++;
		list_append(&state.handles, &handle->link);
		*opened = (struct opened){ (uintptr_t)handle, choose_mode(file, handle), file->backing_id };
		if (!handle->writable && (opened->mode == OPEN_CACHED || opened->mode == OPEN_KEPT))
			vfs_read_cached(handle->handle);
		if (handle->writable)
			handle->writers = (struct writers){ handle->handle, thread, .unseen = file->backing_id != 0 };
		if ((flags & O_ACCMODE) == O_RDWR && !file->backing_id &&
		    (state.features.direct_mmap || handle->handle->is_for_mapping))
			vfs_allow_mapping(handle->handle);
		if (opened->mode == OPEN_KEPT && handle->handle->kept_pages)
			file_table_guard_pages(opened->fh);
		/* We shall see none of its reads. */
		if (file->backing_id)
			handle_note_read(handle->handle, FILE_MAX_BYTES);
		counters_opened(ino, handle->writable, opened->mode == OPEN_THROUGH);
		if ((flags & O_ACCMODE) != O_WRONLY && !(flags & O_TRUNC))
			inputs_note_opened(ino);
		if (handle->writable)
			prepare_for_writes(file, flags & O_ACCMODE, opened->mode);
	}
	if (!file->backing_id)
		reclaim_hold(&file->held_bytes, 0);
	unlock_file(file);
	return err;
}

void file_table_release(uint64_t fh)
{
	struct kernel_handle *handle = from_fh(fh), *spare = handle;
	struct kernel_file *file = lock_file(handle->file->by_ino.key);

	file->nr_handles--;
	if (file->backing_id && (!file->kept || handle->writable > file->kept->writable)) {
		vfs_end_locks(handle->handle);
		spare = file->kept;
		file->kept = handle;
		file->released_ns = monotonic_ns();
	}
	if (spare)
		close_handle(spare);
	leave_passthrough(file);
	unlock_file(file);
}

static int try_backing_file(void)
{
	/* No inode has the number 0. */
	const uint64_t ino = 0, uncounted = UNCOUNTED;
	int id, fd = disk_open_file(0, ino, true);

	if (fd < 0)
		return fd;
	id = device_backing_open(fd);
	if (id > 0)
		device_backing_close(id);
	close(fd);
	disk_remove_files(0, &ino, &uncounted, 1);
	return MIN(id, 0);
}

const char *file_table_start(struct features features, bool *passthrough)
{
	int err = features.passthrough ? try_backing_file() : -ENOSYS;

	state.features = features;
	*passthrough = state.features.passthrough = !err;
	/* Sent if someone opens a store file in the instant for which we hold a lease on it. */
	signal(SIGIO, SIG_IGN);
	if (job.no_passthrough)
		return "--no-passthrough was given";
	switch (err) {
	case 0:
		return "the kernel and this user's privileges allow it";
	case -ENOSYS:
		return "passthrough needs Linux 6.9 or later, built with CONFIG_FUSE_PASSTHROUGH";
	case -EPERM:
		return "passthrough needs root (CAP_SYS_ADMIN)";
	case -ELOOP:
		return "passthrough cannot use a store on a stacked file system, such as overlayfs";
	default:
		return "the kernel refused the store's files for passthrough";
	}
}
