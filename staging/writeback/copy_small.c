#include <stdlib.h>
#include <string.h>

#include "fs/client/vfs.h"
#include "staging/copy/mount_ops.h"
#include "staging/writeback/backing_index.h"
#include "staging/writeback/compare.h"
#include "staging/writeback/content.h"

/* A channel makes its files one after another, so calls are short unless there are files enough for many. */
#define MIN_PER_CALL 4
#define MAX_PER_CALL 128
#define CALLS_WANTED 12
#define CALL_WIDTH 64
/* From this many files on, one flush of the whole file system is cheaper, where that can be had. */
#define MANY_FILES 512

struct small_temp {
	uint64_t ino;
	uint32_t revision;
	int32_t err;
	uint64_t version, torn;
	uint64_t item_flags;
	struct stamp stamp;
};

struct small_group {
	struct temp_file **temps;
	size_t count;
	uint32_t flags;
};

static int examine(struct item *item, uint32_t revision)
{
	struct stamp *stamp = &item->stamp[SOURCE];
	struct extent first;
	struct found found;
	int count, err = vfs_getattr(stamp->ino, &found);

	if (!err)
		err = mount_stamp(&found, stamp);
	if (err || stamp->writers || stamp->size > SMALL_BYTES)
		return err ? err : -E_LARGE;
	/* Writing a small file replaces its temporary file, which must not hold the only copy. */
	count = stamp->size ? vfs_extents(stamp->ino, 0, &first, 1) : 0;
	return count > 0 && first.volume == backing_volume(revision) ? -E_LARGE : MIN(count, 0);
}

/* Reads files into the channel until it is full. Returns how many it has dealt with. */
static size_t gather(struct batch *batch, struct request *request, struct worker_channel *channel,
		     const struct small_temp *smalls, size_t count)
{
	struct mount_task task = { .request = request, .buffer = backing_io_buffer(channel) };

	for (size_t i = 0; i < count; i++) {
		struct item *item = temp_file_add(batch, smalls[i].ino, smalls[i].revision);

		item->flags |= smalls[i].item_flags & ITEM_PRIVATE;
		item->err = examine(item, smalls[i].revision);
		if (!item->err)
			item->err = mount_read(&task, item);
		if (item->err == -E_NO_ROOM && i)
			return --batch->count;
		/* One that is being written is for the other way, which knows what to do about that. */
		if (item->err == -E_CHANGED || item->err == -EIO || (!item->err && item->stamp[SOURCE].writers))
			item->err = -E_LARGE;
		if (item->err)
			item->data_at = item->data_len = item->xattrs_len = 0;
		item->stamp[SOURCE].mode = mode_for_now(item->stamp[SOURCE].mode);
	}
	return count;
}

static size_t write_some(const char *dir, uint32_t flags, struct worker_channel *channel, struct small_temp *smalls,
			 size_t count)
{
	struct batch *batch = backing_io_batch(dir);
	struct request request = { .op = DO_WRITE, .end = TARGET, .flags = flags };
	bool any = false;

	count = gather(batch, &request, channel, smalls, count);
	request.data_in = request.data_out;
	batch_for_each(item, batch)
		any |= !item->err;
	if (any && !backing_io_run(channel, batch, &request) && batch->ticket)
		backing_io_run(channel, batch, &(struct request){ .op = DO_FLUSH, .end = TARGET });
	if (any)
		backing_io_run(channel, batch, &(struct request){ .op = DO_STAT, .end = TARGET });
	for (size_t i = 0; i < count; i++) {
		const struct item *item = &batch->items[i];

		smalls[i].err = item->err || item->stamp[TARGET].mode ? item->err : -ENOENT;
		/* Someone has shortened it. The other way starts afresh. */
		if (!smalls[i].err && item->stamp[TARGET].size != item->stamp[SOURCE].size)
			smalls[i].err = -E_LARGE;
		smalls[i].torn = item->stamp[SOURCE].torn;
		smalls[i].version = item->stamp[SOURCE].version;
		smalls[i].stamp = item->stamp[TARGET];
	}
	batch_free(batch);
	return count;
}

int small_serve(struct rpc *call)
{
	const struct small_req *req = call->req;
	const size_t bytes = MIN(req->count, MAX_PER_CALL) * sizeof(struct small_temp);
	const char *dir = content_dir(call, bytes);
	struct small_temp *smalls = call->out;
	struct worker_channel *channel;
	int err = dir && req->count && req->count <= MAX_PER_CALL && call->out_cap >= bytes ? copier_begin(&channel)
											    : -EPROTO;

	if (err)
		return err;
	memcpy(smalls, call->in, bytes);
	for (size_t done = 0; done < req->count;)
		done += write_some(dir, req->flags & WITH_TICKET, channel, smalls + done, req->count - done);
	copier_end(channel);
	for (size_t i = 0; i < req->count && !err; i++)
		err = smalls[i].err == -ENOENT ? -ENOENT : 0;
	if (err && backing_root_is_gone())
		return -E_UNMOUNTED;
	call->out_len = bytes;
	return 0;
}

static int send_group(void *groups, size_t index)
{
	const struct small_group *group = (const struct small_group *)groups + index;
	const struct small_req req = { (uint32_t)group->count, group->flags };
	const size_t bytes = group->count * sizeof(struct small_temp), dir_len = strlen(group->temps[0]->dir) + 1;
	char *payload = xmalloc(bytes + dir_len);
	struct small_temp *smalls = xcalloc(group->count, sizeof(*smalls));
	struct rpc call = { .req = &req, .in = payload, .in_len = bytes + dir_len, .out = smalls, .out_cap = bytes };
	int err;

	for (size_t i = 0; i < group->count; i++)
		smalls[i] = (struct small_temp){ .ino = group->temps[i]->ino,
						 .revision = group->temps[i]->revision,
						 .item_flags = group->temps[i]->stays_private ? ITEM_PRIVATE : 0 };
	memcpy(mempcpy(payload, smalls, bytes), group->temps[0]->dir, dir_len);
	err = home_call(smalls[0].ino, OP_WB_WRITE_SMALL, &call);
	free(payload);
	if (!err && call.out_len != call.out_cap)
		err = -EPROTO;
	for (size_t i = 0; i < group->count; i++) {
		struct temp_file *temp = group->temps[i];

		temp->err = err ? err : smalls[i].err;
		if (temp->err != -E_LARGE)
			content_forget(temp->ino);
		if (temp->err != -E_LARGE)
			sums_forget(temp->ino);
		if (temp->err)
			continue;
		temp->whole = true;
		temp->version = smalls[i].version;
		temp->torn = smalls[i].torn;
		temp->stamp = smalls[i].stamp;
		temp->written_bytes = temp->stamp.size;
	}
	free(smalls);
	return 0;
}

static int by_home_and_dir(const void *a, const void *b)
{
	const struct temp_file *left = *(struct temp_file *const *)a, *right = *(struct temp_file *const *)b;

	if (ino_node(left->ino) != ino_node(right->ino))
		return ino_node(left->ino) < ino_node(right->ino) ? -1 : 1;
	return strcmp(left->dir, right->dir);
}

void small_write(struct temp_file **temps, size_t count)
{
	const size_t most = MIN(MAX(count / CALLS_WANTED, MIN_PER_CALL), MAX_PER_CALL);
	struct small_group *groups = xcalloc(count, sizeof(*groups));
	size_t nr_groups = 0;

	qsort(temps, count, sizeof(struct temp_file *), by_home_and_dir);
	for (size_t i = 0; i < count; i++) {
		if (!i || groups[nr_groups - 1].count == most || by_home_and_dir(&temps[i - 1], &temps[i]))
			groups[nr_groups++] =
				(struct small_group){ &temps[i], 0, count >= MANY_FILES ? WITH_TICKET : 0 };
		groups[nr_groups - 1].count++;
	}
	fiber_each(nr_groups, CALL_WIDTH, send_group, groups);
	free(groups);
}
