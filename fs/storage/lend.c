#include "fs/storage/lend.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/storage/disk.h"
#include "fs/storage/lru.h"
#include "fs/storage/object_table.h"
#include "fs/storage/reclaim.h"
#include "fs/storage/replicas.h"
#include "fs/storage/second_copy.h"
#include "fs/storage/tamper.h"

/* The last few chunks of room are left to the daemon. */
#define DAEMONS_BYTES (4 * CHUNK_BYTES)
#define STORE_FILE_MODE 0600

struct lent {
	struct object *object; /* held */
	bool allocated;
	uint64_t held_bytes; /* see reclaim_hold() */
};

struct lent *lend_begin(uint64_t ino, uint32_t disk)
{
	struct object *object;
	struct lent *lent;

	if (object_lend(ino, disk, &object))
		return NULL;
	lent = xcalloc(1, sizeof(*lent));
	lent->object = object;
	return lent;
}

int lend_stat(struct lent *lent, struct object_rep *rep)
{
	return object_stat(lent->object, rep);
}

/* See object_backdate(), which may have been called many times. */
bool lend_shows_write(const struct object_rep *now, int64_t seen_ns)
{
	return now->written_ns > seen_ns || now->written_ns < seen_ns - NS_PER_MS;
}

bool lend_may_grow(const struct lent *lent, uint64_t bytes)
{
	return reclaim_may_hold(lent->held_bytes, lent->object->used_bytes + bytes);
}

bool lend_make_room(struct lent *lent, uint64_t bytes)
{
	if (!lend_may_grow(lent, bytes))
		return false;
	reclaim_make(lent->object->disk, 2 * bytes + DAEMONS_BYTES);
	if (!replicas_make_room(lent->object->disk, 2 * bytes + DAEMONS_BYTES))
		return false;
	lent->allocated = true;
	return true;
}

bool lend_for_writing(struct lent *lent, struct object_req *range, struct grant *grant)
{
	const uint64_t end = range->offset + range->len;
	int64_t refused_end;

	if (!second_copy)
		return true;
	refused_end = second_copy->lend(lent->object, (struct span){ grant->offset, end });
	if (refused_end > 0)
		grant->end = (uint64_t)refused_end;
	range->offset = grant->offset;
	range->len = end - range->offset;
	return !refused_end;
}

int lend_wrote(struct lent *lent, uint64_t offset, uint64_t len)
{
	struct object *object = lent->object;
	const struct span chunks = { offset / CHUNK_BYTES, chunks_for(offset + len) };

	if (!second_copy || spans_find(&object->granted, chunks).first >= chunks.end)
		return 0;
	second_copy->changed(object, CHANGE_WRITE, (struct span){ offset, offset + len });
	return second_copy->pass_on(object);
}

bool lend_grant(struct lent *lent, const struct object_req *range, struct grant *grant)
{
	struct object *object = lent->object;

	if (object_check(object) || !disk_path(object->disk, object->ino, grant->store.path, GRANT_PATH_BYTES) ||
	    !grant_identify(object->fd, &grant->store) || object_share(object, range->generation))
		return false;
	if (grant->write)
		object_mark_end(object);
	object_unshare(object);
	reclaim_hold(&lent->held_bytes, object->used_bytes);
	if (grant->write)
		lru_wrote(object->ino, object->disk, grant->offset, range->offset + range->len - grant->offset);
	else
		lru_read(object->ino, object->disk, range->offset, range->len);
	grant->answer = GRANT_GIVEN;
	grant->store_bytes = tamper_least_length(object);
	grant->first = range->offset;
	grant->end = range->offset + range->len;
	spans_add(&object->granted, (struct span){ grant->first / CHUNK_BYTES, chunks_for(grant->end) });
	return true;
}

void lend_found_short(struct lent *lent, uint64_t store_ino)
{
	struct grant_file store;

	if (grant_identify(lent->object->fd, &store) && store.ino == store_ino)
		tamper_found_short(lent->object);
}

void lend_end_grants(struct lent *lent)
{
	spans_clear(&lent->object->granted);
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
		object->has_end_mark = false;
	}
	object_unlock(object);
}

void lend_end(struct lent *lent)
{
	reclaim_hold(&lent->held_bytes, 0);
	if (lent->allocated)
		trim(lent->object);
	object_unhold(lent->object);
	free(lent);
}

bool object_mark_locked(uint64_t ino, uint32_t disk, const struct list *locks)
{
	struct object *object;

	if (object_get(ino, disk, false, &object))
		return false;
	if (!object->is_locked_by_stray)
		fchmod(object->fd, STORE_FILE_MODE | (list_empty(locks) ? 0 : S_ISVTX));
	object_put(object);
	return true;
}

bool object_was_locked(int fd, bool is_open)
{
	struct stat file;

	if (fstat(fd, &file) || !(file.st_mode & S_ISVTX))
		return false;
	if (!is_open)
		fchmod(fd, STORE_FILE_MODE);
	return true;
}
