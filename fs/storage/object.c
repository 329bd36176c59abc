#include "fs/storage/object.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/cluster/job.h"
#include "fs/db/db.h"
#include "fs/loop/shortage.h"
#include "fs/storage/disk.h"
#include "fs/storage/lru.h"
#include "fs/storage/tamper.h"
#include "fs/storage/write_error.h"

#define RETRY_NS (5 * NS_PER_MS)
#define MAX_IDLE 256
#define IDLE_SHARE 8
#define HELD_SHARE 4
#define CHECK_NS NS_PER_S
#define MAX_IDLE_CHECKS 3

static struct {
	struct table table;
	struct list idle; /* least recently used first */
	struct list uncounted;
	size_t nr_idle, nr_held, max_open;
	struct timer check;
	unsigned int idle_checks; /* since a part was last used */
} parts;

int (*part_vouch)(uint64_t ino);

int part_stat(struct part *part, struct part_rep *rep)
{
	struct statx file;

	*rep = (struct part_rep){ .granted = part->granted.count != 0 };
	if (!part->nr_holds)
		list_remove(&part->uncounted_link);
	if (part->fd < 0)
		return 0;
	if (statx(part->fd, "", AT_EMPTY_PATH, TAMPER_STATX, &file))
		return -errno;
	rep->length = tamper_check(part, &file);
	rep->used_bytes = file.stx_blocks * S_BLKSIZE;
	rep->written_ns = timespec_to_ns((struct timespec){ file.stx_mtime.tv_sec, file.stx_mtime.tv_nsec });
	if (file.stx_nlink)
		disk_count(part->used_bytes, rep->used_bytes);
	part->used_bytes = rep->used_bytes;
	return 0;
}

static void recount(struct part *part)
{
	struct part_rep rep;

	part_stat(part, &rep);
}

int part_check(struct part *part)
{
	recount(part);
	return flaw_lost_writes(part) ? -EIO : 0;
}

int part_check_all(uint64_t ino)
{
	int err = 0;

	for (uint32_t disk = 0; disk < job.nr_disks; disk++) {
		struct part *part = table_find(&parts.table, ino, disk, struct part, by_ino);

		if (part && !part->nr_holds)
			recount(part);
		else if (part && part_check(part) && flaw_is_lost(part))
			err = -EIO;
	}
	return err;
}

void part_changed(struct part *part)
{
	if (!list_linked(&part->uncounted_link))
		list_append(&parts.uncounted, &part->uncounted_link);
	if (job.capacity_bytes)
		recount(part);
}

void part_count_all(void)
{
	list_for_each(part, &parts.uncounted, struct part, uncounted_link)
		recount(part);
}

static void destroy_idle(struct part *part)
{
	if (list_linked(&part->uncounted_link))
		recount(part);
	list_remove(&part->idle_link);
	parts.nr_idle--;
	table_remove(&parts.table, &part->by_ino);
	if (part->fd >= 0)
		close(part->fd);
	free(part);
}

static bool close_idle(void)
{
	struct part *oldest = list_first(&parts.idle, struct part, idle_link);

	if (oldest)
		destroy_idle(oldest);
	return oldest;
}

/* One in `share` of the daemon's descriptors. */
static size_t budget(size_t share)
{
	struct rlimit files;

	if (!parts.max_open)
		parts.max_open = getrlimit(RLIMIT_NOFILE, &files) ? 1 : files.rlim_cur;
	return parts.max_open / share + 1;
}

/* No read looks at a store file that is open already, so this does. An idle node stops, and looks when it wakes. */
static void check_open_files(struct timer *timer)
{
	size_t count;
	uint64_t *inos = table_keys(&parts.table, &count);

	for (size_t i = 0; i < count; i++)
		part_check_all(inos[i]);
	free(inos);
	if (++parts.idle_checks < MAX_IDLE_CHECKS || parts.table.count > parts.nr_idle)
		timer_set(timer, monotonic_ns() + CHECK_NS, check_open_files);
}

void part_put(struct part *part)
{
	if (--part->refs)
		return;
	list_append(&parts.idle, &part->idle_link);
	if (++parts.nr_idle > MIN(MAX_IDLE, budget(IDLE_SHARE)))
		close_idle();
}

static void read_generation(struct part *part)
{
	struct db_key key = db_key(part->ino, part->disk);
	uint64_t misreads = db_misreads();

	db_read(DB_PARTS, DB_BYTES(key), &part->generation, sizeof(part->generation));
	part->doubted = db_misreads() != misreads;
}

struct part *part_take(uint64_t ino, uint32_t disk)
{
	struct part *part = table_find(&parts.table, ino, disk, struct part, by_ino);

	if (!part) {
		part = xcalloc(1, sizeof(*part));
		part->ino = ino;
		part->disk = disk;
		part->fd = -1;
		part->doubted = true;
		table_insert(&parts.table, &part->by_ino, ino, disk);
	} else if (!part->refs) {
		list_remove(&part->idle_link);
		parts.nr_idle--;
	}
	if (part->doubted)
		read_generation(part);
	part->refs++;
	parts.idle_checks = 0;
	if (!timer_is_set(&parts.check))
		check_open_files(&parts.check);
	return part;
}

bool part_is_locked_by_stray(uint64_t ino, uint32_t disk)
{
	const struct part *part = table_find(&parts.table, ino, disk, struct part, by_ino);

	return part && part->is_locked_by_stray;
}

struct span part_find_granted(uint64_t ino, uint32_t disk, struct span range)
{
	const struct part *part = table_find(&parts.table, ino, disk, struct part, by_ino);

	return spans_find(part ? &part->granted : &(struct spans){ 0 }, range);
}

static bool needs_opening(const struct part *part, bool create)
{
	return part->fd < 0 ? create || !part->looked_for : create && part->write_err;
}

static int open_file(struct part *part, bool create)
{
	int fd = disk_open_file(part->disk, part->ino, create), write_err = fd == -ENOENT ? 0 : MIN(fd, 0);
	struct statx file;

	if (descriptors_ran_out(fd))
		return fd;
	if (write_err && !create)
		fd = disk_open_for_reading(part->disk, part->ino);
	if (fd < 0 && (create || fd != -ENOENT))
		return fd;
	part->write_err = fd < 0 ? 0 : write_err;
	/* Reads may be under way on the old number. */
	if (part->fd >= 0) {
		dup3(fd, part->fd, O_CLOEXEC);
		close(fd);
		return 0;
	}
	part->looked_for = true;
	part->fd = MAX(fd, -1);
	part->used_bytes = 0;
	if (fd < 0 || statx(fd, "", AT_EMPTY_PATH, TAMPER_STATX, &file))
		return 0;
	/* What it holds already has been counted. */
	part->used_bytes = file.stx_blocks * S_BLKSIZE;
	tamper_check(part, &file);
	return 0;
}

/* Parts that are in use hold their descriptors only for a call, as a rule. */
static int open_when_there_is_room(struct part *part, bool create)
{
	static struct reclaimer reclaimer = { .close_one = close_idle };
	const int64_t deadline_ns = awake_ns() + job.timeout_ns / 2;
	int err;

	descriptors_add_reclaimer(&reclaimer);
	while (descriptors_ran_out(err = open_file(part, create))) {
		if (descriptors_make_room(err))
			continue;
		if (!time_left_ns(deadline_ns))
			return -EIO;
		fiber_sleep(RETRY_NS);
	}
	return err;
}

static int open_if_needed(struct part *part, bool create)
{
	int err = 0;

	if (!needs_opening(part, create))
		return 0;
	gate_lock(&part->gate);
	if (needs_opening(part, create))
		err = open_when_there_is_room(part, create);
	gate_unlock(&part->gate);
	return err;
}

int part_get(uint64_t ino, uint32_t disk, bool create, struct part **result)
{
	struct part *part;
	int err;

	if (disk >= job.nr_disks || (part_vouch && part_vouch(ino)))
		return -EIO;
	part = part_take(ino, disk);
	err = part->doubted ? -EIO : open_if_needed(part, create);
	if (err)
		part_put(part);
	*result = err ? NULL : part;
	return err;
}

int part_make_writable(struct part *part)
{
	return part->write_err ? open_if_needed(part, true) : 0;
}

int part_hold(uint64_t ino, uint32_t disk, struct part **part)
{
	int err = part_get(ino, disk, true, part);

	if (err)
		return err;
	/* Only the daemon can tell which of its bytes are right. */
	if (part_check(*part)) {
		part_put(*part);
		return -EIO;
	}
	parts.nr_held += !(*part)->nr_holds++;
	part_changed(*part);
	return 0;
}

int part_lend(uint64_t ino, uint32_t disk, struct part **part)
{
	const int err = part_hold(ino, disk, part);

	if (err || (*part)->nr_holds > 1 || parts.nr_held <= budget(HELD_SHARE))
		return err;
	part_unhold(*part);
	return -EMFILE;
}

void part_unhold(struct part *part)
{
	/* What the holder has written is no tampering. */
	recount(part);
	parts.nr_held -= !--part->nr_holds;
	part_put(part);
}

int part_share(struct part *part, uint32_t generation)
{
	gate_lock(&part->gate);
	gate_unlock(&part->gate);
	if (generation < part->generation)
		return -ESTALE;
	part->nr_sharing++;
	return 0;
}

void part_unshare(struct part *part)
{
	if (!--part->nr_sharing)
		waitq_wake_all(&part->unshared);
}

void part_lock(struct part *part)
{
	gate_lock(&part->gate);
	while (part->nr_sharing)
		waitq_wait(&part->unshared, NO_DEADLINE);
}

void part_unlock(struct part *part)
{
	gate_unlock(&part->gate);
}

int part_fence(struct part *part, uint32_t generation)
{
	struct db_key key = db_key(part->ino, part->disk);
	int err;

	if (generation <= part->generation)
		return generation < part->generation ? -ESTALE : 0;
	err = db_begin(DB_FREES);
	if (err)
		return err;
	db_put(DB_PARTS, DB_BYTES(key), DB_BYTES(generation));
	err = db_commit();
	if (!err)
		part->generation = generation;
	return err;
}

void part_discard(struct part *part)
{
	const uint64_t used_bytes = part->used_bytes;

	if (part->refs > 1 || part->fd < 0)
		return;
	close(part->fd);
	part->fd = -1;
	part->used_bytes = 0;
	recency_forget(part->ino, part->disk);
	disk_remove_files(part->disk, &part->ino, &used_bytes, 1);
}

/* Closes the part, so that its space goes with its name. Returns what was counted for it. */
static uint64_t close_for_drop(uint64_t ino, uint32_t disk)
{
	struct part *part = table_find(&parts.table, ino, disk, struct part, by_ino);
	uint64_t used_bytes = part && part->fd >= 0 ? part->used_bytes : UNCOUNTED;

	if (part && !part->refs) {
		list_remove(&part->uncounted_link);
		destroy_idle(part);
	}
	return used_bytes;
}

static int forget_generations(uint32_t disk, const uint64_t *inos, size_t count)
{
	int err = db_count(DB_PARTS) ? db_begin(DB_FREES) : 1;

	if (err)
		return MIN(err, 0);
	for (size_t i = 0; i < count; i++) {
		struct db_key key = db_key(inos[i], disk);

		db_delete(DB_PARTS, DB_BYTES(key));
	}
	return db_commit();
}

int part_drop(uint32_t disk, const uint64_t *inos, size_t count)
{
	uint64_t *used_bytes;
	int err;

	if (disk >= job.nr_disks)
		return -EIO;
	used_bytes = xcalloc(count, sizeof(*used_bytes));
	for (size_t i = 0; i < count; i++) {
		recency_forget(inos[i], disk);
		used_bytes[i] = close_for_drop(inos[i], disk);
	}
	err = disk_remove_files(disk, inos, used_bytes, count);
	free(used_bytes);
	for (size_t i = 0; i < count && !err; i++)
		flaw_clear(inos[i], disk);
	return err ? err : forget_generations(disk, inos, count);
}
