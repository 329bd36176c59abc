/*
 * Keeps the replicas, in the order of their last use.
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

#include "fs/loop/loop.h"
#include "fs/proto/backing.h"
#include "fs/storage/disk.h"

#define FOLDER "copies"
#define REAP_STEP_BYTES (4 * MIB)
/* Replicas leave this much of a disk free, for what is written without asking: the database, logs, other programs. */
#define HEADROOM_SHARE 16
#define HEADROOM_MOST_BYTES (1024 * MIB)
#define HEADROOM_MOST_INODES 65536
/* Unasked ones leave this share of what the node could hold, since other programs cannot make them give way. */
#define UNASKED_SPARE_SHARE 4
/* Each file's record takes about 200 bytes of memory. */
#define UNASKED_MOST_FILES (2 << 20)
/* So many are quickly dropped, and quickly fetched again. */
#define UNASKED_CHEAP_BYTES (1024 * MIB)

static struct {
	bool open, reaping;
	struct table by_ino;
	struct list by_use[2], withdrawn; /* the first by "is it unasked?" */
	uint64_t unasked_bytes;
	unsigned int nr_unseen_writers;
	uint64_t last_serial;
	int64_t shed_use_ns; /* the latest use of any that had to go */
} all;

void replica_count(struct replica *replica, int64_t more_bytes)
{
	replica->used_bytes += (uint64_t)more_bytes;
	all.unasked_bytes += replica->unasked ? (uint64_t)more_bytes : 0;
	disk_count_replicas(replica->disk, more_bytes);
}

bool replica_path(const struct replica *replica, char *path, size_t size)
{
	return (size_t)snprintf(path, size, "%s/" FOLDER "/%02x/%" PRIx64, job.disk_paths[replica->disk],
				(unsigned int)(replica->serial >> 12 & 0xff), replica->serial) < size;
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

int replica_open(const struct replica *replica, int flags)
{
	char path[PATH_MAX];
	int fd;

	if (!replica_path(replica, path, sizeof(path)))
		return -ENAMETOOLONG;
	fd = open(path, flags | O_NOFOLLOW | O_CLOEXEC, 0600);
	if (fd < 0 && errno == ENOENT && flags & O_CREAT) {
		make_parent(path, 2);
		fd = open(path, flags | O_NOFOLLOW | O_CLOEXEC, 0600);
	}
	return fd < 0 ? -errno : fd;
}

struct replica *replica_find(uint64_t ino)
{
	return table_find(&all.by_ino, ino, 0, struct replica, by_ino);
}

void replica_unref(struct replica *replica)
{
	if (--replica->refs)
		return;
	free(replica->chunks);
	free(replica);
}

void replica_touch(struct replica *replica)
{
	replica->used_ns = monotonic_ns();
	list_remove(&replica->by_use);
	list_append(&all.by_use[replica->unasked], &replica->by_use);
}

void replica_set_unasked(struct replica *replica, bool unasked)
{
	all.unasked_bytes -= replica->unasked ? replica->used_bytes : 0;
	all.unasked_bytes += unasked ? replica->used_bytes : 0;
	replica->unasked = unasked;
	replica_touch(replica);
}

bool replica_holds(const struct replica *replica, uint64_t chunk, size_t *index)
{
	size_t low = 0, high = replica->count;

	while (low < high) {
		size_t middle = low + (high - low) / 2;

		if (replica->chunks[middle].chunk < chunk)
			low = middle + 1;
		else
			high = middle;
	}
	*index = low;
	return low < replica->count && replica->chunks[low].chunk == chunk;
}

bool replica_check(struct replica *replica)
{
	struct stat file = { 0 };
	char path[PATH_MAX];
	uint64_t stamp;

	if (!replica->length || !replica_path(replica, path, sizeof(path)))
		return true;
	stat(path, &file);
	stamp = table_hash(file.st_ino, (uint64_t)timespec_to_ns(file.st_ctim));
	if ((uint64_t)file.st_size < replica->length ||
	    (!replica->nr_writing && replica->stamp && replica->stamp != stamp)) {
		replica_discard(replica);
		return false;
	}
	replica->stamp = replica->nr_writing ? 0 : stamp;
	return true;
}

bool replica_shorten(struct replica *replica, uint64_t length)
{
	char path[PATH_MAX];
	bool done;

	replica->nr_cuts++;
	replica->stamp = 0;
	local_client->revoke_grants(replica->id.ino);
	if (!replica_path(replica, path, sizeof(path)))
		return false;
	replica->length = MIN(replica->length, length);
	done = !truncate(path, (off_t)replica->length);
	if (!length)
		unlink(path);
	return done;
}

static void remove_replica(struct replica *replica)
{
	replica_shorten(replica, 0);
	replica_count(replica, -(int64_t)replica->used_bytes);
	if (!replica->withdrawn)
		table_remove(&all.by_ino, &replica->by_ino);
	list_remove(&replica->by_use);
	replica->count = 0;
	replica->withdrawn = replica->removed = true;
	replica_unref(replica);
}

/* Returns how much it has freed. */
static uint64_t cut(struct replica *replica, uint64_t bytes)
{
	uint64_t freed = 0;

	while (replica->count && freed < bytes)
		freed += replica->chunks[--replica->count].used_bytes;
	if (replica->count && !replica->nr_writing &&
	    replica_shorten(replica, replica->chunks[replica->count].chunk * CHUNK_BYTES)) {
		replica_count(replica, -(int64_t)freed);
		return freed;
	}
	freed = replica->used_bytes;
	remove_replica(replica);
	return freed;
}

static struct replica *oldest(bool unasked, int64_t before_ns)
{
	struct replica *replica = list_first(&all.by_use[unasked], struct replica, by_use);

	return replica && replica->used_ns < before_ns ? replica : NULL;
}

static struct replica *next_victim(int64_t unasked_before_ns, int64_t asked_before_ns)
{
	struct replica *replica = list_first(&all.withdrawn, struct replica, by_use);

	replica = replica ? replica : oldest(true, unasked_before_ns);
	return replica ? replica : oldest(false, asked_before_ns);
}

static bool shed(uint64_t bytes, int64_t unasked_before_ns, int64_t asked_before_ns)
{
	bool any = false;
	struct replica *replica;

	for (uint64_t freed = 0; (!any || freed < bytes) && (replica = next_victim(unasked_before_ns, asked_before_ns));
	     any = true) {
		if (!replica->withdrawn && !replica->unasked)
			all.shed_use_ns = MAX(all.shed_use_ns, replica->used_ns);
		freed += cut(replica, MAX(bytes - freed, 1));
	}
	return any;
}

bool replicas_shed(uint64_t bytes)
{
	return shed(bytes, INT64_MAX, INT64_MAX);
}

bool replicas_shed_before(uint64_t bytes, int64_t ns)
{
	return shed(bytes, INT64_MAX, ns);
}

bool replicas_shed_unasked(uint64_t bytes)
{
	return shed(bytes, INT64_MAX, 0);
}

bool replicas_shed_since(int64_t since_ns)
{
	return all.shed_use_ns >= since_ns;
}

bool replicas_make_room(uint32_t disk, uint64_t bytes)
{
	for (uint64_t room; (room = disk_room(disk)) < bytes;)
		if (!replicas_shed(bytes - room))
			return false;
	return true;
}

static void reap(void *unused)
{
	(void)unused;
	for (struct replica *replica; (replica = list_first(&all.withdrawn, struct replica, by_use)); fiber_yield())
		cut(replica, REAP_STEP_BYTES);
	all.reaping = false;
}

void replica_discard(struct replica *replica)
{
	if (replica->withdrawn)
		return;
	replica->withdrawn = true;
	local_client->revoke_grants(replica->id.ino);
	table_remove(&all.by_ino, &replica->by_ino);
	list_remove(&replica->by_use);
	list_append(&all.withdrawn, &replica->by_use);
	if (!all.reaping)
		fiber_spawn(reap, NULL);
	all.reaping = true;
}

bool replica_forget_before(uint64_t ino, uint64_t chunk)
{
	struct replica *replica = replica_find(ino);
	size_t nr_gone = 0;
	int fd;

	if (replica)
		replica_holds(replica, chunk, &nr_gone);
	nr_gone = MIN(nr_gone, REAP_STEP_BYTES / CHUNK_BYTES);
	if (!nr_gone)
		return false;
	replica->nr_cuts++;
	local_client->revoke_grants(ino);
	fd = replica_open(replica, O_WRONLY);
	if (fd < 0 ||
	    fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)(replica->chunks[0].chunk * CHUNK_BYTES),
		      (off_t)((replica->chunks[nr_gone - 1].chunk + 1 - replica->chunks[0].chunk) * CHUNK_BYTES))) {
		replica_discard(replica);
	} else {
		for (size_t i = 0; i < nr_gone; i++)
			replica_count(replica, -(int64_t)replica->chunks[i].used_bytes);
		replica->count -= nr_gone;
		memmove(replica->chunks, replica->chunks + nr_gone, replica->count * sizeof(*replica->chunks));
	}
	if (fd >= 0)
		close(fd);
	return true;
}

struct replica *replica_find_exactly(const struct replica_id *id)
{
	struct replica *replica = replica_find(id->ino);

	if (replica && !replica->id.version && id->draft && replica->id.draft == id->draft)
		replica->id.version = id->version;
	return replica && replica->id.version == id->version && (id->version || replica->id.draft == id->draft)
		       ? replica
		       : NULL;
}

bool replica_keep(const struct replica_id *id, uint64_t chunk)
{
	struct replica *replica = replica_find_exactly(id);
	size_t index;

	if (replica)
		replica_set_unasked(replica, false);
	return replica && replica_holds(replica, chunk, &index);
}

struct replica_id *replicas_list(uint32_t node, size_t *count)
{
	struct replica_id *ids = xcalloc(all.by_ino.count + 1, sizeof(*ids));

	*count = 0;
	for (size_t i = 0; i < ARRAY_SIZE(all.by_use); i++)
		list_for_each(replica, &all.by_use[i], struct replica, by_use)
			if (ino_node(replica->id.ino) == node)
				ids[(*count)++] = replica->id;
	return ids;
}

static bool leaves_headroom(uint32_t disk, uint64_t bytes)
{
	struct statvfs fs;

	/* A cache keeps its disks full, and makes room as it goes. */
	if (has_backing())
		return true;
	if (statvfs(job.disk_paths[disk], &fs) ||
	    (fs.f_files && fs.f_favail < MIN(fs.f_files / HEADROOM_SHARE, HEADROOM_MOST_INODES)))
		return false;
	return (uint64_t)fs.f_bavail * fs.f_frsize >=
	       bytes + MIN((uint64_t)fs.f_blocks * fs.f_frsize / HEADROOM_SHARE, HEADROOM_MOST_BYTES);
}

bool replicas_find_room(uint32_t disk, uint64_t bytes, int64_t since_ns)
{
	bool fits;

	while (!(fits = leaves_headroom(disk, bytes)) && replicas_shed_before(bytes, since_ns))
		;
	while (fits && !disk_reserve(disk, bytes))
		fits = replicas_shed_before(bytes, since_ns);
	if (fits)
		disk_unreserve(disk, bytes);
	return fits;
}

bool replicas_have_room(uint32_t disk, uint64_t bytes)
{
	return leaves_headroom(disk, bytes) && disk_fits(disk, bytes);
}

bool replicas_take_unasked(void)
{
	/* In memory they would count against the job's limit, and the kernel could not take them back. */
	return all.open && !all.nr_unseen_writers && (job.capacity_bytes || !disk_any_is_memory());
}

bool replicas_welcome_unasked(int64_t since_ns)
{
	unsigned int nr_steps = 0;

	if (!replicas_take_unasked())
		return false;
	/* To push out what has been used since would make every pass over too large a set miss all of it. */
	while (all.by_ino.count >= UNASKED_MOST_FILES ||
	       disk_space().free_bytes < disk_total_bytes() / UNASKED_SPARE_SHARE + CHUNK_BYTES)
		if (!all.unasked_bytes || !shed(CHUNK_BYTES, since_ns, 0) ||
		    ++nr_steps == REAP_STEP_BYTES / CHUNK_BYTES)
			return false;
	return true;
}

bool replicas_outweigh_passthrough(void)
{
	return replicas_bytes() > MIN(all.unasked_bytes, UNASKED_CHEAP_BYTES);
}

void replicas_begin_unseen_writes(void)
{
	all.nr_unseen_writers++;
	while (replicas_shed_unasked(REAP_STEP_BYTES))
		fiber_yield();
}

void replicas_end_unseen_writes(void)
{
	all.nr_unseen_writers--;
}

struct replica *replica_make(const struct replica_id *id)
{
	struct replica *replica = replica_find(id->ino);

	if (!all.open)
		return NULL;
	if (replica)
		replica_discard(replica);
	replica = xmalloc(sizeof(*replica));
	*replica = (struct replica){ .id = *id, .serial = ++all.last_serial, .refs = 1 };
	for (uint32_t disk = 1; disk < job.nr_disks; disk++)
		if (disk_room(disk) > disk_room(replica->disk))
			replica->disk = disk;
	table_insert(&all.by_ino, &replica->by_ino, id->ino, 0);
	return replica;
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

		blocking_begin(BLOCKING_LONG);
		nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
		blocking_end();
		free(path);
	}
}

void replicas_start(void)
{
	empty_folders();
	/* Whatever could not be removed must not be taken for a new replica's holes. */
	all.last_serial = (uint64_t)realtime_ns();
	all.open = true;
}

void replicas_stop(void)
{
	if (!all.open)
		return;
	all.open = false;
	while (replicas_shed(REAP_STEP_BYTES))
		fiber_yield();
	empty_folders();
}
