#include "fs/client/handle.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/filetime.h"
#include "fs/base/log.h"
#include "fs/client/epochs.h"
#include "fs/client/grant.h"
#include "fs/client/growth.h"
#include "fs/client/mapping.h"
#include "fs/client/note.h"
#include "fs/client/readahead.h"
#include "fs/client/session.h"
#include "fs/proto/local.h"

#define HELD_PAUSE_NS (10 * NS_PER_MS)

static int send_note(uint64_t ino, uint32_t op)
{
	struct note_req note = note_take(ino);
	const bool may_have_written = note.written_ns || (op == OP_NOTE && open_file_find(ino)->pin >= PIN_MAP);
	int err = may_have_written || op != OP_NOTE ? home_ask(ino, op, &note, NULL) : 0;

	if (!err)
		note_delivered(&note);
	return err;
}

static int tell_open(struct open_file *file, bool writable, enum pin wanted, bool by_kernel)
{

	const struct open_req req = {
		.ino = file->ino,
		.pin = wanted,
		.by_kernel = by_kernel && !file->growth.nr_kernel_handles,
		.writable = writable,
		.has_replica = replica_is_intact(file->ino),
	};
	struct open_rep rep;
	int err;

	if (file->nr_handles && (!writable || file->nr_writable) && MIN(wanted, PIN_MAP) <= file->pin && !req.by_kernel)
		return 0;
	err = session_ask(file, OP_OPEN, &req, &rep);
	if (err)
		return err;
	file->pin = rep.pin;
	file->pin_disk = rep.pin_disk;
	map_learn(&file->map, rep.generation, &rep.first, rep.first.end ? 1 : 0, false);
	growth_learn(file, rep.generation, rep.size);
	return 0;
}

int vfs_open_pinned(enum origin origin, uint64_t ino, int flags, enum pin wanted, struct handle **result)
{
	bool writable = (flags & O_ACCMODE) != O_RDONLY;
	struct found emptied = { 0 };
	struct open_file *file;
	int err = 0;

	if (flags & O_TRUNC)
		err = vfs_setattr(origin, ino, &(struct attr_change){ .what = SET_SIZE }, &emptied);
	/* The kernel puts every open of a file in passthrough, if one is. */
	if (!err)
		err = object_check_all(ino);
	if (err)
		return err;
	file = open_file_get(ino);
	growth_learn(file, emptied.attr.generation, 0);
	mutex_lock(&file->mutex);
	/* Write-back is finishing a copy, and may have to open the file for that. */
	while ((err = tell_open(file, writable, wanted, origin == FROM_KERNEL)) == -EINPROGRESS) {
		mutex_unlock(&file->mutex);
		fiber_sleep(HELD_PAUSE_NS);
		mutex_lock(&file->mutex);
	}
	if (!err) {
		if (origin == FROM_KERNEL)
			growth_opened(file, flags & O_TRUNC);
		file->nr_handles++;
		file->is_revoked = false;
		file->nr_writable += writable;
		if (writable && file->caches_pages)
			grant_revoke(ino);
		*result = handle_new(file, writable, origin == FROM_KERNEL);
	}
	mutex_unlock(&file->mutex);
	if (err)
		open_file_put(file);
	return err;
}

int vfs_open(enum origin origin, uint64_t ino, int flags, struct handle **handle)
{
	return vfs_open_pinned(origin, ino, flags, PIN_NONE, handle);
}

int vfs_create(enum origin origin, uint64_t dir, const char *name, const struct new_inode *what, int flags,
	       struct found *found, struct handle **handle)
{
	int err = vfs_make(origin, dir, name, what, found);

	return err ? err : vfs_open(origin, found->attr.ino, flags & ~O_TRUNC, handle);
}

enum pin vfs_pin(const struct handle *handle)
{
	return handle->file->pin;
}

uint32_t vfs_pin_disk(const struct handle *handle)
{
	return handle->file->pin_disk;
}

static int tell_close(struct open_file *file)
{
	const struct close_req req = {
		.note = note_take(file->ino),
		.unused_chunks = map_give_back(&file->map),
		.written_bytes = file->written_bytes,
		.stays_open = file->nr_handles != 0,
		.torn = file->torn,
	};

	file->torn = false;
	file->written_bytes = 0;
	file->is_writer = false;
	file->noted_ns = file->written_ns;
	file->pin = MIN(file->pin, req.stays_open ? PIN_READ : PIN_NONE);
	file->caches_pages &= req.stays_open;
	return session_ask(file, OP_CLOSE, &req, NULL);
}

int vfs_close(struct handle *handle)
{
	struct open_file *file = handle->file;
	int unlocked = vfs_end_locks(handle), err = 0;

	readahead_end(handle);
	grant_end(handle);
	mapping_end(handle);
	/* Changes that come after this are no longer the writer's. */
	if (handle->writable)
		object_check_all(file->ino);
	mutex_lock(&file->mutex);
	if (handle->from_kernel)
		growth_closed(file);
	file->nr_handles--;
	file->nr_writable -= handle->writable;
	if (!file->nr_handles || (handle->writable && !file->nr_writable))
		err = tell_close(file);
	mutex_unlock(&file->mutex);
	open_file_put(file);
	free(handle);
	return err ? err : unlocked;
}

void vfs_tear(struct handle *handle)
{
	handle->file->torn |= handle->writable;
}

void vfs_count_written(struct handle *handle, uint64_t bytes)
{
	handle->file->written_bytes += bytes;
}

int vfs_check(struct handle *handle)
{
	return handle->writable && handle->id <= handle->file->spoilt_id ? handle->file->spoilt_err
									 : vfs_check_locks(handle);
}

int vfs_flush(struct handle *handle, uint64_t lock_owner)
{
	const struct lock_req unlock = {
		.owner = lock_owner,
		.range = { .last = FILE_MAX_BYTES, .type = F_UNLCK },
		.action = LOCK_TRY,
	};
	int unlocked = 0, err;

	grant_flush(handle);
	open_file_await_write_backs(handle->file);
	err = send_note(handle->file->ino, OP_NOTE);
	if (!err)
		err = growth_report_unseen(handle->file);
	if (!err)
		err = vfs_check(handle);
	if (!err)
		err = object_check_all(handle->file->ino);
	if (!list_empty(&handle->file->locking))
		unlocked = vfs_lock(handle, unlock, NULL);
	return err ? err : unlocked;
}

int vfs_fsync(struct handle *handle)
{
	int err;

	open_file_await_write_backs(handle->file);
	err = send_note(handle->file->ino, OP_SYNC);
	return err ? err : growth_report_unseen(handle->file);
}

int vfs_fsync_dir(uint64_t dir)
{
	return send_note(dir, OP_SYNC);
}

int vfs_watch_pages(struct handle *handle)
{
	struct open_file *file = handle->file;
	const struct ino_req req = { file->ino };
	int err = file->caches_pages ? session_check(file) : session_ask(file, OP_WATCH, &req, NULL);

	if (!err && !file->caches_pages && file->nr_writable)
		grant_revoke(file->ino);
	file->caches_pages |= !err;
	return err;
}

static int serve_give_back(struct rpc *call)
{
	struct open_file *file = open_file_find(((const struct ino_req *)call->req)->ino);

	if (file)
		*(struct give_back *)call->rep = map_give_back(&file->map);
	return 0;
}

static int serve_setid(struct rpc *call)
{
	struct open_file *file = open_file_find(((const struct ino_req *)call->req)->ino);

	if (file) {
		file->may_be_setid = true;
		grant_revoke(file->ino);
	}
	return 0;
}

static int serve_ask_note(struct rpc *call)
{
	*(struct note_req *)call->rep = note_take(((const struct ino_req *)call->req)->ino);
	return 0;
}

static int serve_drain(struct rpc *call)
{
	if (kernel_hooks)
		kernel_hooks->drain();
	return serve_ask_note(call);
}

void handle_serve(void)
{

	rpc_serve(OP_GIVE_BACK, serve_give_back);
	rpc_serve(OP_SETID, serve_setid);
	rpc_serve(OP_ASK_NOTE, serve_ask_note);
	rpc_serve(OP_DRAIN, serve_drain);
}
