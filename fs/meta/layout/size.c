#include "fs/meta/layout/size.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "fs/base/crash.h"
#include "fs/base/filetime.h"
#include "fs/db/db.h"
#include "fs/meta/backing.h"
#include "fs/meta/layout/load.h"
#include "fs/meta/sync.h"

#define ASK_WIDTH 64
#define OWNERS_PER_CHANGE 512
/* Up to this many owners are all asked, so that st_blocks is exact too. */
#define FEW_OWNERS 4

struct asking {
	const struct owner *owners;
	const struct object_req *req;
	struct object_rep *reps;
};

int volume_ask(uint32_t volume, struct object_req req, struct object_rep *rep)
{
	req.disk = (uint16_t)volume_disk(volume);
	return rpc_ask(volume_node(volume), OP_OBJECT, &req, rep);
}

static int ask_owner(void *arg, size_t i)
{
	const struct asking *asking = arg;

	return volume_ask(asking->owners[i].volume, *asking->req, asking->reps ? &asking->reps[i] : NULL);
}

int owners_ask(const struct owner *owners, size_t count, const struct object_req *req, struct object_rep *reps)
{
	struct asking asking = { owners, req, reps };

	return fiber_each(count, ASK_WIDTH, ask_owner, &asking);
}

/* Records the owners' answers, and last of all the inode with `done_flags` cleared. */
static int record_objects(struct inode *inode, struct owner *owners, const struct object_rep *reps, size_t count,
			  uint32_t done_flags)
{
	int err = db_begin(DB_FREES);

	/* Chunks in the backing directory may be sparse, but hold no more than the whole file did. */
	inode->attr.used_bytes = MIN(backing_bytes(inode), inode->attr.used_bytes);
	for (size_t i = 0; i < count && !err; i++) {
		owners[i].length = reps[i].length;
		owners[i].used_bytes = reps[i].used_bytes;
		owner_put(inode->attr.ino, &owners[i]);
		inode->attr.size = MAX(inode->attr.size, reps[i].length);
		inode->attr.used_bytes += reps[i].used_bytes;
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

static int settle(struct file *file, struct inode *inode)
{
	const struct object_req req = { .ino = file->ino, .action = OBJECT_STAT };
	size_t count;
	struct owner *owners = owner_list(file->ino, false, &count);
	struct object_rep *reps = xcalloc(count, sizeof(*reps));
	int err = owners_ask(owners, count, &req, reps);

	if (!err)
		err = inode_get(file->ino, inode);
	for (size_t i = 0; i < count && !err; i++)
		if (inode->flags & INODE_UNSEEN && !file->was_pinned && reps[i].written_ns)
			inode_touch(inode, MAX(reps[i].written_ns, inode->mtime_set_ns + 1));
	if (!err)
		err = record_objects(inode, owners, reps, count,
				     INODE_UNSETTLED | INODE_UNSEEN | (file_ends_whole(file) ? INODE_TORN : 0));
	free(reps);
	free(owners);
	return err;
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
	size_t count;
	struct owner *owners = owner_list(file->ino, false, &count);
	struct object_rep *reps = xcalloc(count, sizeof(*reps));
	uint32_t *kept = xcalloc(count, sizeof(*kept));
	size_t nr_kept = 0;
	int err;

	if (req.offset)
		sync_before_freeing(file->ino);
	err = owners_ask(owners, count, &req, reps);
	crash_point("truncate-cut");
	for (uint32_t i = 0; i < file->nr_openers; i++)
		file->openers[i].ahead_first = file->openers[i].ahead_end = 0;
	for (size_t i = 0; i < count && !err; i++) {
		if (reps[i].granted)
			kept[nr_kept++] = owners[i].volume;
		owners[i].vacant = !req.offset && !reps[i].granted && !file->pin && !(inode->flags & INODE_AT_HOME);
		if (file->pin)
			file->pin_written_ns = reps[i].written_ns;
	}
	if (!err)
		err = chunkmap_cut(inode, chunks_for(req.offset), kept, nr_kept);
	crash_point("truncate-unmapped");
	if (!err)
		err = inode_get(file->ino, inode);
	if (!err)
		err = record_objects(inode, owners, reps, count, INODE_CUTTING);
	free(kept);
	free(reps);
	free(owners);
	return err;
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
struct lengths {
	uint64_t size;
	int64_t more_used_bytes;
	int64_t pin_written_ns;
	uint32_t *asked;
	size_t nr_asked;
};

static int ask_length(const struct file *file, struct lengths *lengths, uint32_t volume)
{
	const struct object_req req = { .ino = file->ino, .action = OBJECT_STAT };
	struct object_rep rep;
	struct owner owner;
	int err;

	for (size_t i = 0; i < lengths->nr_asked; i++)
		if (lengths->asked[i] == volume)
			return 0;
	err = volume_ask(volume, req, &rep);
	if (err)
		return err;
	lengths->asked = xrealloc(lengths->asked, (lengths->nr_asked + 1) * sizeof(volume));
	lengths->asked[lengths->nr_asked++] = volume;
	lengths->size = MAX(lengths->size, rep.length);
	lengths->more_used_bytes +=
		(int64_t)(rep.used_bytes - (owner_get(file->ino, volume, &owner) ? owner.used_bytes : 0));
	if (file->pin >= PIN_MAP && volume == file->pin_volume)
		lengths->pin_written_ns = rep.written_ns;
	return 0;
}

/* Asks from the highest claim down, until no lower one could reach past what is known. */
static int ask_lengths(const struct file *file, const struct inode *inode, struct lengths *lengths)
{
	struct extent extent = { .first = FILE_MAX_CHUNKS };
	size_t count;
	struct owner *owners = owner_list(file->ino, false, &count);
	bool asked_all = count <= FEW_OWNERS;
	int err = 0;

	/* A lost owner matters only if the end of the file may be with it. */
	for (size_t i = 0; i < count && asked_all; i++)
		asked_all = !ask_length(file, lengths, owners[i].volume);
	if (!asked_all && inode->flags & INODE_AT_HOME)
		err = ask_length(file, lengths, inode_home_volume(inode));
	while (!err && !asked_all && chunkmap_find_before(inode, extent.first, &extent) &&
	       extent.end > lengths->size / CHUNK_BYTES)
		err = volume_is_backing(extent.volume) ? 0 : ask_length(file, lengths, extent.volume);
	free(owners);
	return err;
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

/* -EAGAIN if the file was truncated, spilled or settled meanwhile, which the holder of the mutex never sees. */
static int read_while_written(struct file *file, struct inode *inode)
{
	struct lengths lengths = { .size = inode->attr.size };
	uint32_t generation = inode->attr.generation, flags = inode->flags;
	int err = ask_lengths(file, inode, &lengths);

	free(lengths.asked);
	if (!err)
		err = inode_get(file->ino, inode);
	if (!err && (inode->attr.generation != generation || inode->flags != flags))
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
	return file->nr_writers ? read_while_written(file, inode) : settle(file, inode);
}

int size_read(struct file *file, struct inode *inode)
{
	int err = inode_get(file->ino, inode);

	if (err || !(inode->flags & (INODE_UNSETTLED | INODE_CUTTING)))
		return err;
	/* Many nodes may ask at once, so try without the mutex. */
	if (file->nr_writers && !(inode->flags & INODE_CUTTING)) {
		err = read_while_written(file, inode);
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
		err = read_while_written(file, inode);
	file_unlock(file);
	return err;
}

int64_t size_count_used(const struct file *file)
{
	const struct object_req req = { .ino = file->ino, .action = OBJECT_STAT };
	size_t count;
	struct owner *owners = owner_list(file->ino, false, &count);
	struct object_rep *reps = xcalloc(count, sizeof(*reps));
	int64_t bytes = -1;
	struct inode inode;

	if (count > FEW_OWNERS && !owners_ask(owners, count, &req, reps) && !inode_get(file->ino, &inode)) {
		bytes = (int64_t)MIN(backing_bytes(&inode), inode.attr.used_bytes);
		for (size_t i = 0; i < count; i++)
			bytes += (int64_t)reps[i].used_bytes;
	}
	free(reps);
	free(owners);
	return bytes;
}

/* A truncation that an owner misses keeps the whole file from use until that node is back. */
static bool owners_answer(uint64_t ino)
{
	size_t count;
	struct owner *owners = owner_list(ino, false, &count);
	uint32_t *nodes = xcalloc(count + 1, sizeof(*nodes));
	bool all;

	for (size_t i = 0; i < count; i++)
		nodes[i] = volume_node(owners[i].volume);
	all = nodes_answer(nodes, count);
	free(nodes);
	free(owners);
	return all;
}

int size_set_locked(struct file *file, uint64_t size, int64_t time_ns)
{
	struct inode inode;
	int err = size_read_locked(file, &inode);
	bool cuts;

	if (err)
		return err;
	/* The caller loads that chunk, and asks again. */
	if (size < inode.attr.size && backing_splits(&inode, size))
		return -ENODATA;
	file->sizes.shrunk |= size < inode.attr.size;
	/* An equal size cuts too: that frees what was reserved beyond the end. */
	cuts = (size <= inode.attr.size && (inode.attr.size || inode.attr.used_bytes)) || file->pin;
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
	inode.attr.size = size;
	inode.flags &= ~(INODE_BACKED | (size ? 0 : INODE_TORN | INODE_STOPPED));
	inode.flags |= file->nr_writable ? INODE_TORN : 0;
	inode.attr.marks |= size ? 0 : MARK_REWRITTEN;
	if (!size && file->nr_writable)
		file->began_whole = file->in_order = true;
	backing_note_inode(file->ino);
	if (cuts)
		load_void_all(file);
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
