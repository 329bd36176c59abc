/*
 * Home knows nothing of grants. The object does, and says so when home would cut or move its chunks.
 *
 * A granted write passes no check of space, and a granted chunk cannot spill. So where room is short or a capacity is
 * set, a write grant's blocks are allocated first, and the last few chunks of room are left to the daemon.
 */
#include "fs/client/grant.h"

#include <stdlib.h>

#include "fs/base/filetime.h"
#include "fs/client/epochs.h"
#include "fs/client/growth.h"
#include "fs/client/leased_open.h"
#include "fs/client/locate.h"
#include "fs/client/note.h"
#include "fs/client/pages.h"
#include "fs/client/read.h"
#include "fs/client/secure.h"
#include "fs/client/session.h"
#include "fs/client/spread.h"
#include "fs/client/tallies.h"
#include "fs/cluster/counters.h"
#include "fs/proto/local.h"

#define AMPLE_BYTES (4096 * MIB)

/* Chunks that are granted ahead can never be given back, so a writer gets few beyond what it has shown it needs. */
#define MAX_EXTRA_CHUNKS 32
#define MAX_PRIVATE_EXTRA_CHUNKS 128
#define RUN_PER_EXTRA_CHUNK 3
#define FOLLOWED_CHUNKS 4

void grant_flush(const struct handle *handle)
{
	if (handle->asked)
		grant_revoke(handle->file->ino);
}

void grant_end(struct handle *handle)
{
	struct grants *grants = handle->file->grants;

	tally_end(handle);
	if (!handle->granted || --grants->nr_handles)
		return;
	grant_notice_writes(handle->file);
	handle->file->grants = NULL;
	for (uint32_t disk = 0; disk < job.nr_disks; disk++)
		if (grants->disks[disk].lent)
			lend_end_grants(grants->disks[disk].lent);
	for (uint32_t disk = 0; disk < job.nr_disks; disk++)
		if (grants->disks[disk].lent)
			lend_end(grants->disks[disk].lent);
	free(grants);
}

static bool is_short_of_room(uint32_t disk)
{
	return job.capacity_bytes || disk_room(disk) < AMPLE_BYTES;
}

/* Returns the record of the handle's file on that disk, or NULL. */
static struct granted *hold(struct handle *handle, uint32_t disk)
{
	struct open_file *file = handle->file;
	struct lent *lent;

	if (!file->grants)
		file->grants = xcalloc(1, sizeof(*file->grants));
	file->grants->nr_handles += !handle->granted;
	handle->granted = true;
	if (!file->grants->disks[disk].lent) {
		lent = lend_begin(file->ino, disk);
		if (!lent)
			return NULL;
		if (file->grants->disks[disk].lent)
			lend_end(lent);
		else
			file->grants->disks[disk].lent = lent;
	}
	return &file->grants->disks[disk];
}

static void span_chunks(struct located_range *piece, uint64_t first, uint64_t end)
{
	piece->req.offset = first * CHUNK_BYTES;
	piece->req.len = MIN(end * CHUNK_BYTES, FILE_MAX_BYTES) - piece->req.offset;
}

static void refuse(struct grant *grant, const struct located_range *piece)
{
	grant->end = MAX(grant->end, piece->req.offset + piece->req.len);
}

static bool lend_replica(struct open_file *file, struct grant *grant)
{
	struct found found;

	replica_renew(file);
	if (!replica_may_serve(file, &found) || !replica_lend(&found.attr, grant))
		return false;
	grant->answer = GRANT_LENT;
	grant->valid_us = (uint32_t)(MAX(found.attr_until_ns - monotonic_ns(), 0) / NS_PER_US);
	return true;
}

static void grant_reading(struct handle *handle, struct grant *grant)
{
	struct open_file *file = handle->file;
	uint64_t chunk = grant->offset / CHUNK_BYTES;
	struct granted *granted;
	struct extent extent;
	struct located_range piece;

	/* A shared mapping may hold newer bytes, which the kernel writes back before a read through the mount. */
	if ((file->caches_pages && file->nr_writable) || lend_replica(file, grant))
		return;
	/* Home is not asked about each chunk that is yet to be loaded. */
	if (spread_is_likely(file) && !map_find(&file->map, chunk, &extent) &&
	    (!spread_learn_map(file) || !map_find(&file->map, chunk, &extent)))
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
	if (granted && lend_may_grow(granted->lent, 0) && !lend_grant(granted->lent, &piece.req, grant))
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
	if (!sparing && !handle->run_first && home_is_here(handle->file->ino))
		extra = MIN(2 * first, MAX_PRIVATE_EXTRA_CHUNKS);
	handle->run_end = MIN(end + extra, extent->end);
	return handle->run_end;
}

static bool allocate(struct open_file *file, struct lent *lent, struct located_range *piece)
{
	piece->req.action = OBJECT_RESERVE;
	return lend_make_room(lent, piece->req.len) && !piece_call(file, piece, OP_OBJECT, &(struct rpc){ 0 });
}

static void note_stride(struct stride *stride, const struct grant *grant)
{
	const uint64_t first = MIN(grant->run_first, grant->offset);

	if (first != stride->first && grant->last_first < grant->last_end)
		stride_note(stride, grant->last_first, grant->last_end - grant->last_first);
	stride_note(stride, first, grant->offset + grant->len - first);
}

static void grant_writing(struct handle *handle, struct grant *grant)
{
	struct open_file *file = handle->file;
	uint64_t chunk = grant->offset / CHUNK_BYTES, end;
	struct granted *granted;
	struct extent extent;
	struct object_rep now;
	struct located_range piece;
	bool short_of_room;

	if (locate_for_writing(handle, grant->offset, MAX(grant->len, 1), &piece) ||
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
	if (!granted || !(short_of_room ? allocate(file, granted->lent, &piece) : lend_may_grow(granted->lent, 0)) ||
	    file->times_watched != file->times_unwatched || !lend_for_writing(granted->lent, &piece.req, grant))
		return;
	secure_later(file, volume_of(job.self, piece.req.disk));
	if (!lend_grant(granted->lent, &piece.req, grant)) {
		map_forget(&file->map);
		return;
	}
	if (!granted->written && !lend_stat(granted->lent, &now))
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
	/* The epoch is taken first, so that whatever revokes grants while we wait revokes this one too. */
	if ((grant->write && !handle->writable) || !epochs_describe(handle->file->ino, grant))
		return;
	handle->asked = true;
	grant->answer = GRANT_NOT_HERE;
	grant->first = chunk * CHUNK_BYTES;
	grant->end = grant->first + CHUNK_BYTES;
	if (grant->offset >= FILE_MAX_BYTES || grant->len > FILE_MAX_BYTES - grant->offset)
		return;
	if (growth_is_inflated_end(handle, grant->offset))
		return;
	if (grant->write) {
		note_stride(&handle->stride, grant);
		grant_writing(handle, grant);
	} else {
		handle_note_read(handle, grant->offset + grant->len);
		grant_reading(handle, grant);
	}
	/* A reader that prefetching follows must show itself now and then. */
	if (read_follower && !grant->write)
		grant->end = MIN(grant->end, (chunk + FOLLOWED_CHUNKS) * CHUNK_BYTES);
	if (grant->answer == GRANT_GIVEN)
		leased_open_report_old(handle->file);
	end_with_session(handle->file, grant);
	if (grant->answer == GRANT_NOT_HERE)
		return;
	counters_granted(grant->write);
	tally_describe(handle, grant);
}

static int note_shortened(const struct grants *grants, uint64_t store_ino)
{
	for (uint32_t disk = 0; disk < job.nr_disks; disk++)
		if (grants->disks[disk].lent)
			lend_found_short(grants->disks[disk].lent, store_ino);
	return 0;
}

static int copy_written(struct open_file *file, uint64_t offset, uint64_t len)
{
	int err = 0;

	for (uint32_t disk = 0; disk < job.nr_disks && !err; disk++) {
		if (!file->grants->disks[disk].written)
			continue;
		err = lend_wrote(file->grants->disks[disk].lent, offset, len);
		secure_later(file, volume_of(job.self, disk));
	}
	return err;
}

static int note_write(struct open_file *file, struct grant_note *note)
{
	/* A truncation may have cut the write since. */
	const uint64_t length = grant_written_length(file), offset = MIN(note->offset, length);
	const struct extension write = { offset + MIN(note->len, length - offset), growth_generation(file), false };
	int err = write.end > offset ? copy_written(file, offset, write.end - offset) : 0;

	if (!err && write.end > offset)
		err = open_file_wrote(file, offset, write.end - offset, false);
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
	case NOTE_UNCOUNTED:
		counters_preload_uncounted();
		return 0;
	case NOTE_TELL:
		if (note->offset == handle->append_offset)
			note->offset = handle->append_offset = handle->append_end;
		return 0;
	default:
		return -EINVAL;
	}
}
