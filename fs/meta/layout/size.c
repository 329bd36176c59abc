#include "fs/meta/layout/size.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "fs/base/crash.h"
#include "fs/base/filetime.h"
#include "fs/db/db.h"
#include "fs/meta/layout/disown.h"
#include "fs/meta/sync.h"
#include "fs/proto/backing.h"
#include "fs/proto/protocol.h"

#define OWNERS_PER_CHANGE 512
/* Up to this many owners are all asked, so that st_blocks is exact too. */
#define FEW_OWNERS 4

/* Records the owners' answers, and last of all the inode with `done_flags` cleared. */
static int record_objects(struct inode *inode, const struct owners *owners, uint32_t done_flags)
{
	const int64_t backing_bytes = chunkmap_backing_bytes(inode);
	int err = backing_bytes < 0 ? (int)backing_bytes : db_begin(DB_FREES);

	/* Chunks in the backing directory may be sparse, but hold no more than the whole file did. */
	inode->attr.used_bytes = MIN((uint64_t)backing_bytes, inode->attr.used_bytes);
	for (size_t i = 0; i < owners->count && !err; i++) {
		struct owner *owner = &owners->rows[i];

		owner->length = owners->reps[i].length;
		owner->used_bytes = owners->reps[i].used_bytes;
		owner_put(inode->attr.ino, owner);
		inode->attr.size = MAX(inode->attr.size, owner->length);
		inode->attr.used_bytes += owner->used_bytes;
		if ((i + 1) % OWNERS_PER_CHANGE == 0) {
			err = db_commit();
			err = err ? err : db_begin(DB_FREES);
		}
	}
	if (err)
		return err;
	inode->flags &= ~done_flags;
	inode_put(inode);
	return db_commit();
}

/* Makes owners and chunk map agree with the recorded size. It can be repeated until it has succeeded. */
static int complete_cut(struct file *file, struct inode *inode)
{
	const struct object_req req = {
		.ino = file->ino,
		.offset = inode->attr.size,
		.generation = inode->attr.generation,
		.action = file->pin ? OBJECT_RESIZE : OBJECT_CUT,
	};
	struct owners owners = { 0 };
	uint32_t *kept;
	size_t nr_kept = 0;
	int err;

	if (req.offset)
		sync_before_freeing(file->ino);
	err = owners_ask(&req, &owners);
	crash_point("truncate-cut");
	kept = xcalloc(owners.count, sizeof(*kept));
	for (uint32_t i = 0; i < file->nr_openers; i++)
		file->openers[i].ahead_first = file->openers[i].ahead_end = 0;
	for (size_t i = 0; i < owners.count && !err; i++) {
		if (owners.reps[i].granted)
			kept[nr_kept++] = owners.rows[i].volume;
		owners.rows[i].vacant =
			!req.offset && !owners.reps[i].granted && !file->pin && !(inode->flags & INODE_AT_HOME);
		if (file->pin)
			file->pin_written_ns = owners.reps[i].written_ns;
	}
	if (!err)
		err = chunkmap_cut(inode, chunks_for(req.offset), kept, nr_kept);
	crash_point("truncate-unmapped");
	if (!err)
		err = inode_get(file->ino, inode);
	if (!err)
		err = record_objects(inode, &owners, INODE_CUTTING);
	free(kept);
	owners_free(&owners);
	return err;
}

/*
 * Raises `size` to include the first lost byte of an object whose end was lost, so that nobody reads the file to its
 * end without an error. If none of that is in the volume's chunks, nothing can be missing.
 */
static int reach_lost_end(const struct inode *inode, uint32_t volume, const struct object_rep *rep, uint64_t *size)
{
	struct extent extent = { .end = rep->lost_from / CHUNK_BYTES };
	int err;

	if (!rep->has_lost_end)
		return 0;
	while (!(err = chunkmap_find(inode, extent.end, &extent)) && extent.volume != volume)
		continue;
	if (!err)
		*size = MAX(*size, MAX(rep->lost_from, extent.first * CHUNK_BYTES) + 1);
	return unless_absent(err);
}

/* A file with gaps is torn. Where an end was lost, a cut at the new size ends the gap there. */
static int note_gaps(struct file *file, struct inode *inode, const struct owners *owners)
{
	int err = 0;

	for (size_t i = 0; i < owners->count && !err; i++) {
		if (!owners->reps[i].has_gaps)
			continue;
		file->in_order = false;
		inode->flags |= INODE_TORN;
		if (owners->reps[i].has_lost_end && !(inode->flags & INODE_CUTTING)) {
			inode->flags |= INODE_CUTTING;
			inode->attr.generation++;
			inode->attr.version++;
		}
		err = reach_lost_end(inode, owners->rows[i].volume, &owners->reps[i], &inode->attr.size);
	}
	return err;
}

static int settle(struct file *file, struct inode *inode)
{
	const struct object_req req = { .ino = file->ino, .action = job_is_mirrored() ? OBJECT_SETTLE : OBJECT_STAT };
	struct owners owners = { 0 };
	int err = owners_ask(&req, &owners);
	bool was_cutting;

	if (!err)
		err = inode_get(file->ino, inode);
	for (size_t i = 0; i < owners.count && !err; i++)
		if (inode->flags & INODE_UNSEEN && !file->was_pinned && owners.reps[i].written_ns)
			inode_touch(inode, MAX(owners.reps[i].written_ns, inode->mtime_set_ns + 1));
	was_cutting = !err && inode->flags & INODE_CUTTING;
	if (!err && !was_cutting)
		err = note_gaps(file, inode, &owners);
	if (!err)
		err = record_objects(inode, &owners,
				     INODE_UNSETTLED | INODE_UNSEEN | (file_ends_whole(file) ? INODE_TORN : 0));
	owners_free(&owners);
	return err || was_cutting || !(inode->flags & INODE_CUTTING) ? err : complete_cut(file, inode);
}

int file_lock(struct file *file, struct inode *inode)
{
	int err;

	mutex_lock(&file->mutex);
	err = inode_get(file->ino, inode);
	if (!err && inode->flags & INODE_CUTTING)
		err = complete_cut(file, inode);
	if (err)
		mutex_unlock(&file->mutex);
	return err;
}

void file_unlock(struct file *file)
{
	mutex_unlock(&file->mutex);
}

int file_serve_locked(struct rpc *call, int (*handler)(struct file *file, struct inode *inode, struct rpc *call))
{
	struct file *file = file_get(*(const uint64_t *)call->req);
	struct inode inode;
	int result = file_lock(file, &inode);

	if (!result) {
		if (S_ISREG(inode.attr.mode))
			result = handler(file, &inode, call);
		else
			result = S_ISDIR(inode.attr.mode) ? -EISDIR : -EINVAL;
		file_unlock(file);
	}
	file_put(file);
	return result;
}

/* What the owners that were asked have said. */
struct survey {
	struct lengths lengths;
	uint32_t *asked;
	size_t nr_asked;
};

static int ask_length(const struct file *file, const struct inode *inode, struct survey *survey, uint32_t volume)
{
	const struct object_req req = { .ino = file->ino, .action = OBJECT_STAT };
	struct object_rep rep;
	struct owner owner = { 0 };
	int err;

	for (size_t i = 0; i < survey->nr_asked; i++)
		if (survey->asked[i] == volume)
			return 0;
	err = volume_ask(volume, req, &rep);
	err = err ? err : unless_absent(owner_get(file->ino, volume, &owner));
	err = err ? err : reach_lost_end(inode, volume, &rep, &survey->lengths.size);
	if (err)
		return err;
	survey->asked = xrealloc(survey->asked, (survey->nr_asked + 1) * sizeof(volume));
	survey->asked[survey->nr_asked++] = volume;
	survey->lengths.size = MAX(survey->lengths.size, rep.length);
	survey->lengths.more_used_bytes += (int64_t)(rep.used_bytes - owner.used_bytes);
	if (file->pin >= PIN_MAP && volume == file->pin_volume)
		survey->lengths.pin_written_ns = rep.written_ns;
	return 0;
}

/* Asks from the highest claim down, until no lower one could reach past what is known. */
static int ask_lengths(const struct file *file, const struct inode *inode, struct survey *survey)
{
	struct extent extent = { .first = FILE_MAX_CHUNKS };
	struct owners owners = { 0 };
	int found = 0, err = owners_list(file->ino, false, &owners);
	bool asked_all = owners.count <= FEW_OWNERS;

	/* A lost owner matters only if the end of the file may be with it. */
	for (size_t i = 0; i < owners.count && asked_all; i++)
		asked_all = !ask_length(file, inode, survey, owners.rows[i].volume);
	if (!err && !asked_all && inode->flags & INODE_AT_HOME)
		err = ask_length(file, inode, survey, inode_home_volume(inode));
	while (!err && !asked_all && !(found = chunkmap_find_before(inode, extent.first, &extent)) &&
	       extent.end > survey->lengths.size / CHUNK_BYTES)
		err = volume_is_backing(extent.volume) ? 0 : ask_length(file, inode, survey, extent.volume);
	owners_free(&owners);
	return err ? err : unless_absent(found);
}

/* Writes through a pin show only in the object's modification time, which follows a coarser clock than ours. */
static int note_pinned_writes(struct file *file, struct inode *inode, int64_t written_ns)
{
	if (written_ns <= file->pin_written_ns)
		return 0;
	file->pin_written_ns = written_ns;
	inode_touch(inode, MAX(filetime_of_write(written_ns), inode->mtime_set_ns + 1));
	return inode_save(inode);
}

static int survey_owners(const struct file *file, struct lengths *lengths)
{
	struct survey survey = { 0 };
	struct inode inode;
	int err = inode_get(file->ino, &inode);

	if (err)
		return err;
	survey.lengths =
		(struct lengths){ .generation = inode.attr.generation, .flags = inode.flags, .size = inode.attr.size };
	err = ask_lengths(file, &inode, &survey);
	free(survey.asked);
	*lengths = survey.lengths;
	return err;
}

static int survey_for_all(void *arg)
{
	struct file *file = arg;

	return survey_owners(file, &file->lengths);
}

/*
 * -EAGAIN if the file was truncated, spilled or settled meanwhile, which the holder of the mutex never sees. Others
 * `share` a round of questions with all who were waiting when it began.
 */
static int read_while_written(struct file *file, struct inode *inode, bool share)
{
	const uint32_t generation = inode->attr.generation, flags = inode->flags;
	struct lengths lengths;
	int err = share ? group_commit_join(&file->length_rounds, survey_for_all, file) : survey_owners(file, &lengths);

	if (share)
		lengths = file->lengths;
	if (!err)
		err = inode_get(file->ino, inode);
	if (!err && (inode->attr.generation != generation || inode->flags != flags ||
		     lengths.generation != generation || lengths.flags != flags))
		err = -EAGAIN;
	if (!err)
		err = note_pinned_writes(file, inode, lengths.pin_written_ns);
	if (err)
		return err;
	inode->attr.size = MAX(inode->attr.size, lengths.size);
	inode->attr.used_bytes = (uint64_t)MAX((int64_t)inode->attr.used_bytes + lengths.more_used_bytes, 0);
	return 0;
}

int size_read_locked(struct file *file, struct inode *inode)
{
	int err = inode_get(file->ino, inode);

	if (err || !(inode->flags & INODE_UNSETTLED))
		return err;
	return file->nr_writers ? read_while_written(file, inode, false) : settle(file, inode);
}

int size_read(struct file *file, struct inode *inode)
{
	int err = inode_get(file->ino, inode);

	if (err || !(inode->flags & (INODE_UNSETTLED | INODE_CUTTING)))
		return err;
	/* Many nodes may ask at once, so try without the mutex. */
	if (file->nr_writers && !(inode->flags & INODE_CUTTING)) {
		err = read_while_written(file, inode, file->nr_openers > FEW_OWNERS);
		/* With the writers gone, the answer would be leased though it may predate their last writes. */
		if (err != -EAGAIN && (err || file->nr_writers))
			return err;
	}
	err = file_lock(file, inode);
	if (err)
		return err;
	err = size_read_locked(file, inode);
	/* It stays unsettled, but its size may be known without the owner that failed. */
	if (err == -EIO && !file->nr_writers && !inode_get(file->ino, inode))
		err = read_while_written(file, inode, false);
	file_unlock(file);
	return err;
}

int64_t size_count_used(const struct file *file)
{
	const struct object_req req = { .ino = file->ino, .action = OBJECT_STAT };
	struct owners owners = { 0 };
	int64_t bytes = -1;
	struct inode inode;
	const bool are_many = !owners_list(file->ino, false, &owners) && owners.count > FEW_OWNERS;

	owners_free(&owners);
	if (!are_many)
		return -1;
	if (!owners_ask(&req, &owners) && !inode_get(file->ino, &inode))
		bytes = MIN(chunkmap_backing_bytes(&inode), (int64_t)inode.attr.used_bytes);
	for (size_t i = 0; i < owners.count && bytes >= 0; i++)
		bytes += (int64_t)owners.reps[i].used_bytes;
	owners_free(&owners);
	return bytes;
}

/* -ENODATA if `size` lies within a chunk in the backing directory: the caller loads that, and asks again. */
static int check_cut_at(const struct inode *inode, uint64_t size)
{
	struct extent extent;
	const int err =
		has_backing() && size % CHUNK_BYTES ? chunkmap_find_at(inode, size / CHUNK_BYTES, &extent) : -ENOENT;

	return !err && volume_is_backing(extent.volume) ? -ENODATA : unless_absent(err);
}

int file_adopt_cached(struct file *file)
{
	const struct object_req req = { .ino = file->ino, .action = OBJECT_ADOPT };
	struct owners owners = { 0 };
	struct inode inode;
	int err;

	if (!job_is_mirrored() || !has_backing() || inode_get(file->ino, &inode) || !(inode.flags & INODE_BACKED))
		return 0;
	file_void_loads(file);
	err = owners_ask(&req, &owners);
	owners_free(&owners);
	return err;
}

int size_set_locked(struct file *file, uint64_t size, int64_t time_ns)
{
	struct inode inode;
	bool cuts;
	int err;

	disown_lost(file);
	err = size_read_locked(file, &inode);
	if (!err && size < inode.attr.size)
		err = check_cut_at(&inode, size);
	if (!err && size)
		err = file_adopt_cached(file);
	if (err)
		return err;
	/* An equal size cuts too: that frees what was reserved beyond the end. */
	cuts = (size <= inode.attr.size && (inode.attr.size || inode.attr.used_bytes)) || file->pin;
	/* A write may come between our look at the size and the cut. */
	file->sizes.shrunk |= size < inode.attr.size || (cuts && file->nr_writers);
	/* A truncation that an owner misses keeps the whole file from use until that node is back. */
	if (cuts && !owners_answer(file->ino))
		return -EIO;
	/* The store may refuse such a length, and that must be known before anything is recorded. */
	if (file->pin && size > inode.attr.size)
		err = volume_ask(file->pin_volume,
				 (struct object_req){ .ino = file->ino, .offset = size, .action = OBJECT_PIN }, NULL);
	if (!err)
		err = inode_begin(file->ino, &inode, DB_FREES);
	if (err)
		return err;
	inode.flags |= has_backing() && size < inode.attr.size ? INODE_CUT : 0;
	inode.attr.size = size;
	inode.flags &= ~(INODE_BACKED | (size ? 0 : INODE_TORN | INODE_STOPPED));
	inode.flags |= file->nr_writable ? INODE_TORN : 0;
	inode.attr.marks |= size ? 0 : MARK_REWRITTEN;
	if (!size && file->nr_writable)
		file->began_whole = file->in_order = true;
	backing_note_inode(file->ino);
	if (cuts)
		file_void_loads(file);
	inode_touch(&inode, MAX(time_ns, inode.mtime_set_ns + 1));
	if (cuts) {
		inode.attr.generation++;
		inode.flags |= INODE_CUTTING;
	}
	if (file->pin)
		chunkmap_set(&inode, 0, chunks_for(size), file->pin_volume);
	inode_put(&inode);
	crash_point("truncate-begun");
	err = db_commit();
	crash_point("truncate-recorded");
	return err || !cuts ? err : complete_cut(file, &inode);
}
