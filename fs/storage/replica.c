/*
 * Keeps the copies, in the order of their last use.
 *
 * Whoever needs their room cannot wait, so they are cut under the node lock: from the end, and never much at a time.
 */
#include "fs/storage/replica.h"

#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "fs/client/grant.h"
#include "fs/storage/disk.h"

#define FOLDER "copies"
#define REAP_STEP_BYTES (4 * MIB)
/* Copies leave this much of a disk free, for what is written without asking: the database, logs, other programs. */
#define HEADROOM_SHARE 16
#define HEADROOM_MOST_BYTES (1024 * MIB)
#define HEADROOM_MOST_INODES 65536

static struct {
	bool open, reaping;
	struct table by_ino;
	struct list by_use, withdrawn;
	uint64_t last_serial, used_bytes, used_on[JOB_MAX_DISKS];
	int64_t spare_since_ns; /* while a copy looks for room: those used since then stay */
	int64_t shed_use_ns;	/* the latest use of any that had to go */
} all = { .spare_since_ns = INT64_MAX };

uint64_t copies_bytes(void)
{
	return all.used_bytes;
}

uint64_t copies_bytes_on(uint32_t disk)
{
	return all.used_on[disk];
}

void copy_count(struct copy *copy, int64_t more_bytes)
{
	copy->used_bytes += (uint64_t)more_bytes;
	all.used_on[copy->disk] += (uint64_t)more_bytes;
	all.used_bytes += (uint64_t)more_bytes;
}

bool copy_path(const struct copy *copy, char *path, size_t size)
{
	return (size_t)snprintf(path, size, "%s/" FOLDER "/%02x/%" PRIx64, job.disk_paths[copy->disk],
				(unsigned int)(copy->serial >> 12 & 0xff), copy->serial) < size;
}

static void make_parent(char *path, int levels)
{
	char *slash = strrchr(path, '/');

	*slash = '\0';
	if (levels > 1)
		make_parent(path, levels - 1);
	mkdir(path, 0700);
	*slash = '/';
}

int copy_open(const struct copy *copy, int flags)
{
	char path[PATH_MAX];
	int fd;

	if (!copy_path(copy, path, sizeof(path)))
		return -ENAMETOOLONG;
	fd = open(path, flags | O_NOFOLLOW | O_CLOEXEC, 0600);
	if (fd < 0 && errno == ENOENT && flags & O_CREAT) {
		make_parent(path, 2);
		fd = open(path, flags | O_NOFOLLOW | O_CLOEXEC, 0600);
	}
	return fd < 0 ? -errno : fd;
}

struct copy *copy_find(uint64_t ino)
{
	return table_find(&all.by_ino, ino, 0, struct copy, by_ino);
}

void copy_unref(struct copy *copy)
{
	if (--copy->refs)
		return;
	free(copy->chunks);
	free(copy);
}

void copy_touch(struct copy *copy)
{
	copy->used_ns = monotonic_ns();
	list_remove(&copy->by_use);
	list_append(&all.by_use, &copy->by_use);
}

bool copy_holds(const struct copy *copy, uint64_t chunk, size_t *index)
{
	size_t low = 0, high = copy->count;

	while (low < high) {
		size_t middle = low + (high - low) / 2;

		if (copy->chunks[middle].chunk < chunk)
			low = middle + 1;
		else
			high = middle;
	}
	*index = low;
	return low < copy->count && copy->chunks[low].chunk == chunk;
}

bool copy_check(struct copy *copy)
{
	struct stat file = { 0 };
	char path[PATH_MAX];
	uint64_t stamp;

	if (!copy->length || !copy_path(copy, path, sizeof(path)))
		return true;
	stat(path, &file);
	stamp = table_hash(file.st_ino, (uint64_t)timespec_to_ns(file.st_ctim));
	if ((uint64_t)file.st_size < copy->length || (!copy->nr_writing && copy->stamp && copy->stamp != stamp)) {
		copy_discard(copy);
		return false;
	}
	copy->stamp = copy->nr_writing ? 0 : stamp;
	return true;
}

bool copy_shorten(struct copy *copy, uint64_t length)
{
	char path[PATH_MAX];
	bool done;

	copy->nr_cuts++;
	copy->stamp = 0;
	grant_revoke(copy->id.ino);
	if (!copy_path(copy, path, sizeof(path)))
		return false;
	copy->length = MIN(copy->length, length);
	done = !truncate(path, (off_t)copy->length);
	if (!length)
		unlink(path);
	return done;
}

static void remove_copy(struct copy *copy)
{
	copy_shorten(copy, 0);
	copy_count(copy, -(int64_t)copy->used_bytes);
	if (!copy->withdrawn)
		table_remove(&all.by_ino, &copy->by_ino);
	list_remove(&copy->by_use);
	copy->count = 0;
	copy->withdrawn = copy->removed = true;
	copy_unref(copy);
}

/* Returns how much it has freed. */
static uint64_t cut(struct copy *copy, uint64_t bytes)
{
	uint64_t freed = 0;

	while (copy->count && freed < bytes)
		freed += copy->chunks[--copy->count].used_bytes;
	if (copy->count && !copy->nr_writing && copy_shorten(copy, copy->chunks[copy->count].chunk * CHUNK_BYTES)) {
		copy_count(copy, -(int64_t)freed);
		return freed;
	}
	freed = copy->used_bytes;
	remove_copy(copy);
	return freed;
}

static struct copy *next_victim(void)
{
	struct copy *copy = list_first(&all.withdrawn, struct copy, by_use);

	if (copy)
		return copy;
	copy = list_first(&all.by_use, struct copy, by_use);
	return copy && copy->used_ns < all.spare_since_ns ? copy : NULL;
}

bool copies_shed(uint64_t bytes)
{
	bool any = false;
	struct copy *copy;

	for (uint64_t freed = 0; (!any || freed < bytes) && (copy = next_victim()); any = true) {
		if (!copy->withdrawn)
			all.shed_use_ns = MAX(all.shed_use_ns, copy->used_ns);
		freed += cut(copy, MAX(bytes - freed, 1));
	}
	return any;
}

bool copies_shed_before(uint64_t bytes, int64_t ns)
{
	bool any;

	all.spare_since_ns = ns;
	any = copies_shed(bytes);
	all.spare_since_ns = INT64_MAX;
	return any;
}

bool copies_shed_since(int64_t since_ns)
{
	return all.shed_use_ns >= since_ns;
}

bool copies_make_room(uint32_t disk, uint64_t bytes)
{
	for (uint64_t room; (room = disk_room(disk)) < bytes;)
		if (!copies_shed(bytes - room))
			return false;
	return true;
}

static void reap(void *unused)
{
	(void)unused;
	for (struct copy *copy; (copy = list_first(&all.withdrawn, struct copy, by_use)); fiber_yield())
		cut(copy, REAP_STEP_BYTES);
	all.reaping = false;
}

void copy_discard(struct copy *copy)
{
	if (copy->withdrawn)
		return;
	copy->withdrawn = true;
	grant_revoke(copy->id.ino);
	table_remove(&all.by_ino, &copy->by_ino);
	list_remove(&copy->by_use);
	list_append(&all.withdrawn, &copy->by_use);
	if (!all.reaping)
		fiber_spawn(reap, NULL);
	all.reaping = true;
}

void copy_withdraw(uint64_t ino, uint64_t version)
{
	struct copy *copy = copy_find(ino);

	if (copy && copy->id.version < version)
		copy_discard(copy);
}

bool copy_forget_before(uint64_t ino, uint64_t chunk)
{
	struct copy *copy = copy_find(ino);
	size_t nr_gone = 0;
	int fd;

	if (copy)
		copy_holds(copy, chunk, &nr_gone);
	nr_gone = MIN(nr_gone, REAP_STEP_BYTES / CHUNK_BYTES);
	if (!nr_gone)
		return false;
	copy->nr_cuts++;
	grant_revoke(ino);
	fd = copy_open(copy, O_WRONLY);
	if (fd < 0 ||
	    fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)(copy->chunks[0].chunk * CHUNK_BYTES),
		      (off_t)((copy->chunks[nr_gone - 1].chunk + 1 - copy->chunks[0].chunk) * CHUNK_BYTES))) {
		copy_discard(copy);
	} else {
		for (size_t i = 0; i < nr_gone; i++)
			copy_count(copy, -(int64_t)copy->chunks[i].used_bytes);
		copy->count -= nr_gone;
		memmove(copy->chunks, copy->chunks + nr_gone, copy->count * sizeof(*copy->chunks));
	}
	if (fd >= 0)
		close(fd);
	return true;
}

struct copy *copy_find_exactly(const struct copy_id *id)
{
	struct copy *copy = copy_find(id->ino);

	if (copy && !copy->id.version && id->draft && copy->id.draft == id->draft)
		copy->id.version = id->version;
	return copy && copy->id.version == id->version && (id->version || copy->id.draft == id->draft) ? copy : NULL;
}

bool copy_keep(const struct copy_id *id, uint64_t chunk)
{
	struct copy *copy = copy_find_exactly(id);
	size_t index;

	if (copy)
		copy_touch(copy);
	return copy && copy_holds(copy, chunk, &index);
}

uint64_t copy_held_bytes(const struct copy_id *id)
{
	const struct copy *copy = id->version ? copy_find_exactly(id) : NULL;
	uint64_t bytes = 0;

	for (size_t i = 0; copy && i < copy->count; i++)
		bytes += copy->chunks[i].bytes;
	return bytes;
}

struct copy_id *copies_list(uint32_t home, size_t *count)
{
	struct copy_id *ids = xcalloc(all.by_ino.count + 1, sizeof(*ids));

	*count = 0;
	list_for_each(copy, &all.by_use, struct copy, by_use)
		if (ino_home(copy->id.ino) == home)
			ids[(*count)++] = copy->id;
	return ids;
}

static bool leaves_headroom(uint32_t disk, uint64_t bytes)
{
	struct statvfs fs;

	/* A cache keeps its disks full, and makes room as it goes. */
	if (job.backing_path)
		return true;
	if (statvfs(job.disk_paths[disk], &fs) ||
	    (fs.f_files && fs.f_favail < MIN(fs.f_files / HEADROOM_SHARE, HEADROOM_MOST_INODES)))
		return false;
	return (uint64_t)fs.f_bavail * fs.f_frsize >=
	       bytes + MIN((uint64_t)fs.f_blocks * fs.f_frsize / HEADROOM_SHARE, HEADROOM_MOST_BYTES);
}

bool copies_find_room(uint32_t disk, uint64_t bytes, int64_t since_ns)
{
	bool fits;

	all.spare_since_ns = since_ns;
	while (!(fits = leaves_headroom(disk, bytes)) && copies_shed(bytes))
		;
	fits = fits && disk_reserve(disk, bytes);
	all.spare_since_ns = INT64_MAX;
	if (fits)
		disk_unreserve(disk, bytes);
	return fits;
}

struct copy *copy_make(const struct copy_id *id)
{
	struct copy *copy = copy_find(id->ino);

	if (!all.open)
		return NULL;
	if (copy)
		copy_discard(copy);
	copy = xmalloc(sizeof(*copy));
	*copy = (struct copy){ .id = *id, .serial = ++all.last_serial, .refs = 1 };
	for (uint32_t disk = 1; disk < job.nr_disks; disk++)
		if (disk_room(disk) > disk_room(copy->disk))
			copy->disk = disk;
	table_insert(&all.by_ino, &copy->by_ino, id->ino, 0);
	return copy;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *where)
{
	(void)info;
	(void)type;
	(void)where;
	remove(path);
	return 0;
}

static void empty_folders(void)
{
	for (uint32_t disk = 0; disk < job.nr_disks; disk++) {
		char *path = xasprintf("%s/" FOLDER, job.disk_paths[disk]);

		loop_leave(LEAVE_LONG);
		nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
		loop_enter();
		free(path);
	}
}

void copies_start(void)
{
	empty_folders();
	/* Whatever could not be removed must not be taken for a new copy's holes. */
	all.last_serial = (uint64_t)realtime_ns();
	all.open = true;
}

void copies_stop(void)
{
	if (!all.open)
		return;
	all.open = false;
	while (copies_shed(REAP_STEP_BYTES))
		fiber_yield();
	empty_folders();
}
