#include "fs/storage/object_table.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/cluster/job.h"
#include "fs/db/db.h"
#include "fs/loop/shortage.h"
#include "fs/storage/disk.h"
#include "fs/storage/gaps.h"
#include "fs/storage/lru.h"
#include "fs/storage/object_index.h"
#include "fs/storage/second_copy.h"
#include "fs/storage/tamper.h"
#include "fs/storage/write_error.h"

#define RETRY_NS (5 * NS_PER_MS)
#define MAX_IDLE 256
#define IDLE_SHARE 8
#define HELD_SHARE 4
#define BACKDATED_NS 251 /* at most; it varies, so that two calls in one tick give different times */
#define CHECK_NS NS_PER_S
#define MAX_IDLE_CHECKS 3

static struct {
	struct table table;
	struct list idle; /* least recently used first */
	struct list uncounted;
	size_t nr_idle, nr_held, max_open;
	struct timer check;
	unsigned int idle_checks; /* since an object was last used */
} objects;

int (*object_vouch)(uint64_t ino);
const struct second_copy_hooks *second_copy;
ssize_t (*stand_in_read)(uint64_t ino, uint32_t disk, void *buffer, size_t len, uint64_t offset);

int object_stat(struct object *object, struct object_rep *rep)
{
	struct statx file;

	*rep = (struct object_rep){ .granted = object->granted.count != 0 };
	gaps_describe(object->ino, object->disk, rep);
	if (!object->nr_holds)
		list_remove(&object->uncounted_link);
	if (object->fd < 0)
		return 0;
	if (statx(object->fd, "", AT_EMPTY_PATH, OBJECT_STATX, &file))
		return -errno;
	rep->length = tamper_check(object, &file);
	rep->used_bytes = file.stx_blocks * S_BLKSIZE;
	rep->written_ns = timespec_to_ns((struct timespec){ file.stx_mtime.tv_sec, file.stx_mtime.tv_nsec });
	if (file.stx_nlink)
		disk_count(object->disk, object->used_bytes, rep->used_bytes);
	object->used_bytes = rep->used_bytes;
	return 0;
}

static void recount(struct object *object)
{
	struct object_rep rep;

	object_stat(object, &rep);
}

int object_check(struct object *object)
{
	recount(object);
	return write_error_lost_writes(object) || gaps_exist(object->ino, object->disk) ? -EIO : 0;
}

int object_check_all(uint64_t ino)
{
	int err = 0;

	for (uint32_t disk = 0; disk < job.nr_disks; disk++) {
		struct object *object = table_find(&objects.table, ino, disk, struct object, by_ino);

		if (object && !object->nr_holds)
			recount(object);
		else if (object && object_check(object) && write_error_is_lost(object))
			err = -EIO;
	}
	return err;
}

void object_mark_end(struct object *object)
{
	const int fd = object->fd;

	if (object->has_end_mark || !disk_speculates(object->disk))
		return;
	tamper_begin_change(object);
	blocking_begin(BLOCKING_BRIEF);
	disk_mark_end(fd);
	blocking_end();
	tamper_end_change(object, 0);
	object->has_end_mark = true;
}

int64_t object_backdate(struct object *object, int64_t written_ns)
{
	static unsigned int turn;
	const struct timespec times[] = { { .tv_nsec = UTIME_OMIT },
					  ns_to_timespec(written_ns - 1 - turn++ % BACKDATED_NS) };
	struct object_rep now;
	int err;

	if (object->nr_changing || object_stat(object, &now) || now.written_ns != written_ns)
		return 0;
	tamper_begin_change(object);
	err = futimens(object->fd, times);
	tamper_end_change(object, 0);
	return err || object_stat(object, &now) || now.written_ns >= written_ns ? 0 : now.written_ns;
}

void object_changed(struct object *object)
{
	if (!list_linked(&object->uncounted_link))
		list_append(&objects.uncounted, &object->uncounted_link);
	if (disk_needs_exact_count(object->disk))
		recount(object);
}

void object_count_all(void)
{
	list_for_each(object, &objects.uncounted, struct object, uncounted_link)
		recount(object);
}

static void destroy_idle(struct object *object)
{
	if (list_linked(&object->uncounted_link))
		recount(object);
	list_remove(&object->idle_link);
	objects.nr_idle--;
	table_remove(&objects.table, &object->by_ino);
	if (object->fd >= 0)
		close(object->fd);
	free(object);
}

static bool close_idle(void)
{
	struct object *oldest = list_first(&objects.idle, struct object, idle_link);

	if (oldest)
		destroy_idle(oldest);
	return oldest;
}

/* One in `share` of the daemon's descriptors. */
static size_t budget(size_t share)
{
	struct rlimit files;

	if (!objects.max_open)
		objects.max_open = getrlimit(RLIMIT_NOFILE, &files) ? 1 : files.rlim_cur;
	return objects.max_open / share + 1;
}

/* No read looks at a store file that is open already, so this does. An idle node stops, and looks when it wakes. */
static void check_open_files(struct timer *timer)
{
	size_t count;
	uint64_t *inos = table_keys(&objects.table, &count);

	for (size_t i = 0; i < count; i++)
		object_check_all(inos[i]);
	free(inos);
	if (++objects.idle_checks < MAX_IDLE_CHECKS || objects.table.count > objects.nr_idle)
		timer_set(timer, monotonic_ns() + CHECK_NS, check_open_files);
}

void object_put(struct object *object)
{
	if (--object->refs)
		return;
	list_append(&objects.idle, &object->idle_link);
	if (++objects.nr_idle > MIN(MAX_IDLE, budget(IDLE_SHARE)))
		close_idle();
}

static void read_generation(struct object *object)
{
	struct db_key key = db_key(object->ino, object->disk);

	object->doubted = db_read(DB_OBJECTS, DB_BYTES(key), &object->generation, sizeof(object->generation)) == -EIO;
}

struct object *object_take(uint64_t ino, uint32_t disk)
{
	struct object *object = table_find(&objects.table, ino, disk, struct object, by_ino);

	if (!object) {
		object = xcalloc(1, sizeof(*object));
		object->ino = ino;
		object->disk = disk;
		object->fd = -1;
		object->doubted = true;
		table_insert(&objects.table, &object->by_ino, ino, disk);
	} else if (!object->refs) {
		list_remove(&object->idle_link);
		objects.nr_idle--;
	}
	if (object->doubted)
		read_generation(object);
	object->refs++;
	objects.idle_checks = 0;
	if (!timer_is_set(&objects.check))
		check_open_files(&objects.check);
	return object;
}

bool object_is_locked_by_stray(uint64_t ino, uint32_t disk)
{
	const struct object *object = table_find(&objects.table, ino, disk, struct object, by_ino);

	return object && object->is_locked_by_stray;
}

struct span object_find_granted(uint64_t ino, uint32_t disk, struct span range)
{
	const struct object *object = table_find(&objects.table, ino, disk, struct object, by_ino);

	return spans_find(object ? &object->granted : &(struct spans){ 0 }, range);
}

static bool needs_opening(const struct object *object, bool create)
{
	return object->fd < 0 ? create || !object->looked_for : create && object->write_err;
}

static int open_file(struct object *object, bool create)
{
	int fd = disk_open_file(object->disk, object->ino, create), write_err = fd == -ENOENT ? 0 : MIN(fd, 0);
	struct statx file;

	if (descriptors_ran_out(fd))
		return fd;
	if (write_err && !create)
		fd = disk_open_for_reading(object->disk, object->ino);
	if (fd < 0 && (create || fd != -ENOENT))
		return fd;
	object->write_err = fd < 0 ? 0 : write_err;
	/* Reads may be under way on the old number. */
	if (object->fd >= 0) {
		dup3(fd, object->fd, O_CLOEXEC);
		close(fd);
		return 0;
	}
	object->looked_for = true;
	object->fd = MAX(fd, -1);
	object->used_bytes = 0;
	if (fd < 0 || statx(fd, "", AT_EMPTY_PATH, OBJECT_STATX, &file))
		return 0;
	/* What it holds already has been counted. */
	object->used_bytes = file.stx_blocks * S_BLKSIZE;
	tamper_check(object, &file);
	return 0;
}

/* Objects that are in use hold their descriptors only for a call, as a rule. */
static int open_when_there_is_room(struct object *object, bool create)
{
	static struct reclaimer reclaimer = { .close_one = close_idle };
	const int64_t deadline_ns = awake_ns() + job.timeout_ns / 2;
	int err;

	descriptors_add_reclaimer(&reclaimer);
	while (descriptors_ran_out(err = open_file(object, create))) {
		if (descriptors_make_room(err))
			continue;
		if (!time_left_ns(deadline_ns))
			return -EIO;
		fiber_sleep(RETRY_NS);
	}
	return err;
}

static int open_if_needed(struct object *object, bool create)
{
	int err = 0;

	if (!needs_opening(object, create))
		return 0;
	mutex_lock(&object->mutex);
	if (needs_opening(object, create))
		err = open_when_there_is_room(object, create);
	mutex_unlock(&object->mutex);
	return err;
}

static int get(uint64_t ino, uint32_t disk, bool create, struct object **result)
{
	struct object *object = object_take(ino, disk);
	const int err = object->doubted ? -EIO : open_if_needed(object, create);

	if (err)
		object_put(object);
	*result = err ? NULL : object;
	return err;
}

int object_get(uint64_t ino, uint32_t disk, bool create, struct object **result)
{
	return disk >= job.nr_disks || (object_vouch && object_vouch(ino)) ? -EIO : get(ino, disk, create, result);
}

int object_get_unchecked(uint64_t ino, uint32_t disk, struct object **result)
{
	int err = get(ino, disk, false, result);
	char path[PATH_MAX];

	if (err == -EIO && disk_path(disk, ino, path, sizeof(path)) && access(path, F_OK) && errno == ENOENT) {
		*result = object_take(ino, disk);
		write_error_tampered(*result, "deleted");
		err = 0;
	}
	return err;
}

int object_make_writable(struct object *object)
{
	return object->write_err ? open_if_needed(object, true) : 0;
}

int object_hold(uint64_t ino, uint32_t disk, struct object **object)
{
	int err = object_get(ino, disk, true, object);

	if (err)
		return err;
	/* Only the daemon can tell which of its bytes are right. */
	if (object_check(*object)) {
		object_put(*object);
		return -EIO;
	}
	objects.nr_held += !(*object)->nr_holds++;
	object_changed(*object);
	return 0;
}

int object_lend(uint64_t ino, uint32_t disk, struct object **object)
{
	const int err = object_hold(ino, disk, object);

	if (err || (*object)->nr_holds > 1 || objects.nr_held <= budget(HELD_SHARE))
		return err;
	object_unhold(*object);
	return -EMFILE;
}

int object_lend_pinned(uint64_t ino, uint32_t disk, struct object **object)
{
	int err;

	lru_read(ino, disk, 0, FILE_MAX_BYTES);
	err = object_lend(ino, disk, object);
	/* A merge that began before the pin counts on being the only writer. */
	if (!err && !object_share(*object, UINT32_MAX))
		object_unshare(*object);
	return err;
}

void object_unhold(struct object *object)
{
	/* What the holder has written is no tampering. */
	recount(object);
	objects.nr_held -= !--object->nr_holds;
	object_put(object);
}

void object_discard(struct object *object)
{
	const uint64_t used_bytes = object->used_bytes;

	if (object->refs > 1 || object->fd < 0)
		return;
	close(object->fd);
	object->fd = -1;
	object->used_bytes = 0;
	lru_forget(object->ino, object->disk);
	disk_remove_files(object->disk, &object->ino, &used_bytes, 1);
}

/* Closes the object, so that its space goes with its name. Returns what was counted for it. */
static uint64_t close_for_drop(uint64_t ino, uint32_t disk)
{
	struct object *object = table_find(&objects.table, ino, disk, struct object, by_ino);
	uint64_t used_bytes = object && object->fd >= 0 ? object->used_bytes : UNCOUNTED;

	if (object && !object->refs) {
		list_remove(&object->uncounted_link);
		destroy_idle(object);
	}
	return used_bytes;
}

static int forget_generations(uint32_t disk, const uint64_t *inos, size_t count)
{
	int err = db_count(DB_OBJECTS) ? db_begin(DB_FREES) : 1;

	if (err)
		return MIN(err, 0);
	for (size_t i = 0; i < count; i++) {
		struct db_key key = db_key(inos[i], disk);

		db_delete(DB_OBJECTS, DB_BYTES(key));
	}
	return db_commit();
}

int object_drop(uint32_t disk, const uint64_t *inos, size_t count)
{
	uint64_t *used_bytes;
	int err;

	if (disk >= job.nr_disks)
		return -EIO;
	if (second_copy)
		second_copy->drop(disk, inos, count);
	used_bytes = xcalloc(count, sizeof(*used_bytes));
	for (size_t i = 0; i < count; i++) {
		lru_forget(inos[i], disk);
		used_bytes[i] = close_for_drop(inos[i], disk);
	}
	err = disk_remove_files(disk, inos, used_bytes, count);
	free(used_bytes);
	for (size_t i = 0; i < count && !err; i++) {
		write_error_clear(inos[i], disk);
		err = gaps_fill(inos[i], disk, (struct span){ 0, FILE_MAX_BYTES });
	}
	return err ? err : forget_generations(disk, inos, count);
}
