/*
 * Home knows nothing of grants. The object does, and says so when home would cut or move its chunks.
 *
 * A granted write passes no check of space, and a granted chunk cannot spill. So where room is short or a capacity is
 * set, a write grant's blocks are allocated first, and the last few chunks of room are left to the daemon.
 */
#include "fs/client/grant.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fs/base/filetime.h"
#include "fs/client/locate.h"
#include "fs/client/session.h"
#include "fs/cluster/counters.h"
#include "fs/storage/disk.h"
#include "fs/storage/lru.h"
#include "fs/storage/reclaim.h"
#include "fs/storage/replicas.h"
#include "fs/storage/tamper.h"

#define AMPLE_BYTES (4096 * MIB)
#define DAEMONS_BYTES (4 * CHUNK_BYTES)
/* Chunks that are granted ahead can never be given back, so a writer gets few beyond what it has shown it needs. */
#define MAX_EXTRA_CHUNKS 32
#define MAX_PRIVATE_EXTRA_CHUNKS 128
#define RUN_PER_EXTRA_CHUNK 3
#define FOLLOWED_CHUNKS 4

struct granted_object {
	struct object *object; /* held */
	bool written, allocated;
	uint64_t held_bytes; /* see reclaim_hold() */
	int64_t seen_ns;     /* the store file's modification time when we last looked */
};

struct grants {
	unsigned int nr_handles;
	struct granted_object disks[JOB_MAX_DISKS];
};

static _Atomic uint32_t *epochs;
static struct grant_file epochs_file;

static bool identify(int fd, struct grant_file *file)
{
	struct stat st;

	if (fstat(fd, &st))
		return false;
	file->dev = st.st_dev;
	file->ino = st.st_ino;
	return true;
}

/* The kernel treats the word as a robust mutex that this thread holds. The daemon has no others. */
static void mark_until_death(_Atomic uint32_t *word)
{
	static struct robust_list_head head;
	static struct robust_list entry = { &head.list };

	head.list.next = &entry;
	head.futex_offset = (long)((uintptr_t)word - (uintptr_t)&entry);
	syscall(SYS_set_robust_list, &head, sizeof(head));
}

static bool map_epochs(void)
{
	const uint32_t thread = (uint32_t)syscall(SYS_gettid);
	void *words = MAP_FAILED;
	int fd;

	if ((size_t)snprintf(epochs_file.path, GRANT_PATH_BYTES, "%s/epochs", job.disk_paths[0]) >= GRANT_PATH_BYTES)
		return false;
	fd = open(epochs_file.path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
	if (fd < 0)
		return false;
	if (!posix_fallocate(fd, 0, GRANT_EPOCHS_BYTES) && identify(fd, &epochs_file) &&
	    pwrite(fd, &thread, sizeof(thread), GRANT_DAEMON_WORD * sizeof(thread)) == sizeof(thread))
		words = mmap(NULL, GRANT_EPOCHS_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	close(fd);
	if (words == MAP_FAILED)
		return false;
	epochs = words;
	/* So that reading them never needs the disk. */
	mlock(words, GRANT_EPOCHS_BYTES);
	mark_until_death(&epochs[GRANT_DAEMON_WORD]);
	return true;
}

static uint32_t epoch_index(uint64_t ino)
{
	return table_hash(ino, 0) % GRANT_NR_EPOCHS;
}

/* The kernel does the addition, and so a failing disk gives an error where a store of ours would raise SIGBUS. */
static void raise_epoch(uint32_t index)
{
	if (syscall(SYS_futex, &epochs[index], FUTEX_WAKE_OP_PRIVATE, 0, NULL, &epochs[index],
		    FUTEX_OP(FUTEX_OP_ADD, 1, FUTEX_OP_CMP_EQ, 0)) < 0)
		disk_failed(0, -EIO);
}

void grant_revoke(uint64_t ino)
{
	/* Also without a grant, since processes remember refusals too. */
	if (epochs && open_file_find(ino))
		raise_epoch(epoch_index(ino));
}

void grant_notice_writes(struct open_file *file)
{
	for (uint32_t disk = 0; file->grants && file->is_writer && disk < job.nr_disks; disk++) {
		struct granted_object *granted = &file->grants->disks[disk];
		struct object_rep now;

		if (!granted->written || object_stat(granted->object, &now) || now.written_ns == granted->seen_ns)
			continue;
		granted->seen_ns = now.written_ns;
		file->written_ns = MAX(file->written_ns + 1, filetime_of_write(now.written_ns));
	}
}

uint64_t grant_written_length(const struct open_file *file)
{
	uint64_t length = 0;

	for (uint32_t disk = 0; file->grants && disk < job.nr_disks; disk++) {
		struct object_rep now;

		if (file->grants->disks[disk].written && !object_stat(file->grants->disks[disk].object, &now))
			length = MAX(length, now.length);
	}
	return length;
}

void grant_flush(const struct handle *handle)
{
	if (handle->asked)
		grant_revoke(handle->file->ino);
}

/* Gives back the blocks that were allocated beyond what was written. */
static void trim(struct object *object)
{
	struct object_rep now;

	object_lock(object);
	if (!object_stat(object, &now) && !object->granted.count) {
		tamper_begin_change(object);
		if (!ftruncate(object->fd, (off_t)now.length))
			object_changed(object);
		tamper_end_change(object, 0);
	}
	object_unlock(object);
}

void grant_end(struct handle *handle)
{
	struct grants *grants = handle->file->grants;

	if (!handle->granted || --grants->nr_handles)
		return;
	grant_notice_writes(handle->file);
	handle->file->grants = NULL;
	for (uint32_t disk = 0; disk < job.nr_disks; disk++)
		if (grants->disks[disk].object)
			spans_clear(&grants->disks[disk].object->granted);
	for (uint32_t disk = 0; disk < job.nr_disks; disk++) {
		if (!grants->disks[disk].object)
			continue;
		reclaim_hold(&grants->disks[disk].held_bytes, 0);
		if (grants->disks[disk].allocated)
			trim(grants->disks[disk].object);
		object_unhold(grants->disks[disk].object);
	}
	free(grants);
}

static bool is_short_of_room(uint32_t disk)
{
	return job.capacity_bytes || disk_room(disk) < AMPLE_BYTES;
}

/* Returns the record of the handle's file on that disk, or NULL. */
static struct granted_object *hold(struct handle *handle, uint32_t disk)
{
	struct open_file *file = handle->file;
	struct object *object;

	if (!file->grants)
		file->grants = xcalloc(1, sizeof(*file->grants));
	file->grants->nr_handles += !handle->granted;
	handle->granted = true;
	if (!file->grants->disks[disk].object) {
		if (object_lend(file->ino, disk, &object))
			return NULL;
		if (file->grants->disks[disk].object)
			object_unhold(object);
		else
			file->grants->disks[disk].object = object;
	}
	return &file->grants->disks[disk];
}

static bool may_hold(const struct granted_object *granted, uint64_t more_bytes)
{
	return reclaim_may_hold(granted->held_bytes, granted->object->used_bytes + more_bytes);
}

/* Records that `piece`, which is this node's, is granted, unless its generation has ended. */
static bool give(struct granted_object *granted, const struct piece *piece, struct grant *grant)
{
	struct object *object = granted->object;
	struct object_rep now = { .length = FILE_MAX_BYTES };

	if (object_check(object) || !disk_path(object->disk, object->ino, grant->store.path, GRANT_PATH_BYTES) ||
	    !identify(object->fd, &grant->store) || object_share(object, piece->req.generation))
		return false;
	object_unshare(object);
	reclaim_hold(&granted->held_bytes, object->used_bytes);
	if (grant->write)
		lru_wrote(object->ino, object->disk, grant->offset, piece->req.offset + piece->req.len - grant->offset);
	else
		lru_read(object->ino, object->disk, piece->req.offset, piece->req.len);
	grant->answer = GRANT_GIVEN;
	grant->store_bytes = tamper_least_length(object);
	grant->first = piece->req.offset;
	grant->end = piece->req.offset + piece->req.len;
	spans_add(&object->granted, (struct span){ grant->first / CHUNK_BYTES, chunks_for(grant->end) });
	if (grant->write || !object_stat(object, &now))
		counters_granted(object->ino, grant->write,
				 MAX(MIN(grant->end, now.length), grant->offset) - grant->offset);
	return true;
}

static void span_chunks(struct piece *piece, uint64_t first, uint64_t end)
{
	piece->req.offset = first * CHUNK_BYTES;
	piece->req.len = MIN(end * CHUNK_BYTES, FILE_MAX_BYTES) - piece->req.offset;
}

static void refuse(struct grant *grant, const struct piece *piece)
{
	grant->end = MAX(grant->end, piece->req.offset + piece->req.len);
}

static bool lend(uint64_t ino, struct grant *grant)
{
	uint64_t bytes;

	replica_renew(ino);
	bytes = replica_lend(ino, grant);
	if (bytes) {
		grant->answer = GRANT_LENT;
		counters_granted(ino, false, bytes);
	}
	return bytes != 0;
}

static void grant_reading(struct handle *handle, struct grant *grant)
{
	struct open_file *file = handle->file;
	uint64_t chunk = grant->offset / CHUNK_BYTES;
	struct granted_object *granted;
	struct extent extent;
	struct piece piece;

	/* A shared mapping may hold newer bytes, which the kernel writes back before a read through the mount. */
	if ((file->caches_pages && file->nr_writable) || lend(file->ino, grant))
		return;
	if (locate(file, grant->offset, FILE_MAX_BYTES - grant->offset, &piece) ||
	    !map_find(&file->map, chunk, &extent))
		return;
	/* What may still be given back is not ours to grant. */
	if (file->map.ahead.first < file->map.ahead.end && file->map.ahead.first < extent.end &&
	    file->map.ahead.end > extent.first)
		extent.end = file->map.ahead.first;
	if (piece.node != job.self)
		refuse(grant, &piece);
	if (piece.node != job.self || extent.end <= chunk || (file->nr_writable && is_short_of_room(piece.req.disk)))
		return;
	span_chunks(&piece, extent.first, extent.end);
	granted = hold(handle, piece.req.disk);
	if (granted && may_hold(granted, 0) && !give(granted, &piece, grant))
		map_forget(&file->map);
}

/* Returns where the grant ends, for a write that needs chunks first to end - 1 of `extent`. */
static uint64_t plan_end(struct handle *handle, uint64_t first, uint64_t end, const struct extent *extent, bool sparing)
{
	uint64_t extra;

	if (first < handle->run_first || first > handle->run_end)
		handle->run_first = first;
	extra = MIN((first - handle->run_first) / RUN_PER_EXTRA_CHUNK, MAX_EXTRA_CHUNKS);
	/* A run from the start of a file that this node made is most likely the whole of a private file. */
	if (!sparing && !handle->run_first && ino_home(handle->file->ino) == job.self)
		extra = MIN(2 * first, MAX_PRIVATE_EXTRA_CHUNKS);
	handle->run_end = MIN(end + extra, extent->end);
	return handle->run_end;
}

static bool allocate(struct open_file *file, struct granted_object *granted, struct piece *piece)
{
	if (!may_hold(granted, piece->req.len))
		return false;
	reclaim_make(piece->req.disk, 2 * piece->req.len + DAEMONS_BYTES);
	if (!replicas_make_room(piece->req.disk, 2 * piece->req.len + DAEMONS_BYTES))
		return false;
	granted->allocated = true;
	piece->req.action = OBJECT_RESERVE;
	return !piece_call(file, piece, OP_OBJECT, &(struct rpc){ 0 });
}

static void grant_writing(struct handle *handle, struct grant *grant)
{
	struct open_file *file = handle->file;
	uint64_t chunk = grant->offset / CHUNK_BYTES, end;
	struct granted_object *granted;
	struct extent extent;
	struct object_rep now;
	struct piece piece;
	bool short_of_room;

	if (locate_for_writing(file, grant->offset, MAX(grant->len, 1), &piece) ||
	    !map_find(&file->map, chunk, &extent))
		return;
	if (piece.node != job.self) {
		refuse(grant, &piece);
		return;
	}
	short_of_room = is_short_of_room(piece.req.disk);
	end = plan_end(handle, chunk, chunks_for(piece.req.offset + piece.req.len), &extent, short_of_room);
	map_use(&file->map, chunk, end);
	span_chunks(&piece, short_of_room ? chunk : extent.first, end);
	granted = hold(handle, piece.req.disk);
	/* Writes that must be reported to page caches go through the daemon. */
	if (!granted || !(short_of_room ? allocate(file, granted, &piece) : may_hold(granted, 0)) ||
	    file->times_watched != file->times_unwatched)
		return;
	if (!give(granted, &piece, grant)) {
		map_forget(&file->map);
		return;
	}
	if (!granted->written && !object_stat(granted->object, &now))
		granted->seen_ns = now.written_ns;
	granted->written = true;
	grant->known_bytes = growth_known_everywhere(file);
	grant->may_inflate = growth_may_inflate(file);
	file->written_ns = realtime_ns();
}

/* A stopped daemon cannot revoke anything, and home then goes on without this node. */
static void end_with_session(const struct open_file *file, struct grant *grant)
{
	if (grant->answer != GRANT_GIVEN || !file->session)
		return;
	grant->valid_us = (uint32_t)MIN(session_left_ns(file) / 1000, (int64_t)UINT32_MAX);
	if (!grant->valid_us)
		grant->answer = GRANT_NOT_HERE;
}

void vfs_grant(struct handle *handle, struct grant *grant)
{
	uint64_t chunk = grant->offset / CHUNK_BYTES;

	grant->answer = GRANT_NEVER;
	if ((grant->write && !handle->writable) || (!epochs && !map_epochs()))
		return;
	handle->asked = true;
	grant->epochs = epochs_file;
	grant->daemon = epochs[GRANT_DAEMON_WORD];
	grant->epoch_index = epoch_index(handle->file->ino);
	/* Taken first, so that whatever revokes grants while we wait revokes this one too. */
	grant->epoch = epochs[grant->epoch_index];
	grant->answer = GRANT_NOT_HERE;
	grant->first = chunk * CHUNK_BYTES;
	grant->end = grant->first + CHUNK_BYTES;
	if (grant->offset >= FILE_MAX_BYTES || grant->len > FILE_MAX_BYTES - grant->offset)
		return;
	if (growth_is_inflated_end(handle, grant->offset))
		return;
	if (grant->write) {
		grant_writing(handle, grant);
	} else {
		replicas_note_read(handle, grant->offset + grant->len);
		grant_reading(handle, grant);
	}
	/* A reader that prefetching follows must show itself now and then. */
	if (replicas_follower && !grant->write)
		grant->end = MIN(grant->end, (chunk + FOLLOWED_CHUNKS) * CHUNK_BYTES);
	end_with_session(handle->file, grant);
}

static int note_shortened(const struct grants *grants, uint64_t store_ino)
{
	struct grant_file store;

	for (uint32_t disk = 0; disk < job.nr_disks; disk++) {
		struct object *object = grants->disks[disk].object;

		if (object && identify(object->fd, &store) && store.ino == store_ino)
			tamper_found_short(object);
	}
	return 0;
}

static int note_write(struct open_file *file, struct grant_note *note)
{
	/* A truncation may have cut the write since. */
	const uint64_t length = grant_written_length(file), offset = MIN(note->offset, length);
	const struct extension write = { offset + MIN(note->len, length - offset), growth_generation(file), false };
	int err = write.end > offset ? open_file_wrote(file, offset, write.end - offset, false) : 0;

	if (!err)
		err = growth_wrote(file, write);
	file->growth.notes_awaited -= file->growth.notes_awaited != 0;
	note->offset = growth_known_everywhere(file);
	note->may_inflate = growth_may_inflate(file);
	return err;
}

int vfs_note(struct handle *handle, pid_t thread, struct grant_note *note)
{
	switch (note->kind) {
	case NOTE_WROTE:
		return handle->granted ? note_write(handle->file, note) : -EBADF;
	case NOTE_SHORTENED:
		return handle->granted ? note_shortened(handle->file->grants, note->offset) : -EBADF;
	case NOTE_APPENDING:
		if (note->len || handle->appending_thread == thread)
			handle->appending_thread = note->len ? thread : 0;
		return 0;
	case NOTE_TELL:
		if (note->offset == handle->append_offset)
			note->offset = handle->append_offset = handle->append_end;
		return 0;
	default:
		return -EINVAL;
	}
}
