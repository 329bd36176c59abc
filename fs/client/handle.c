/* Opening, flushing, locking and closing files, and this node's side of keeping page caches true. */
#include "fs/client/handle.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/filetime.h"
#include "fs/base/log.h"
#include "fs/client/grant.h"
#include "fs/client/mapping.h"
#include "fs/client/readahead.h"
#include "fs/client/revoke.h"
#include "fs/client/session.h"
#include "fs/meta/coherence/deadlock.h"
#include "fs/storage/lru.h"
#include "fs/storage/replica.h"

#define HELD_PAUSE_NS (10 * NS_PER_MS)

static struct table open_files;
static uint64_t last_handle_id;

struct open_file *open_file_find(uint64_t ino)
{
	return table_find(&open_files, ino, 0, struct open_file, by_ino);
}

static struct open_file *open_file_get(uint64_t ino)
{
	struct open_file *file = open_file_find(ino);

	if (!file) {
		file = xcalloc(1, sizeof(*file));
		file->ino = ino;
		table_insert(&open_files, &file->by_ino, ino, 0);
		session_add_file(file);
	}
	file->refs++;
	return file;
}

void open_file_put(struct open_file *file)
{
	if (--file->refs)
		return;
	table_remove(&open_files, &file->by_ino);
	session_remove_file(file);
	lockset_drop(&file->locks, job.self, 0);
	map_free(&file->map);
	free(file);
}

struct note_req note_take(uint64_t ino)
{
	struct open_file *file = open_file_find(ino);

	if (file)
		grant_notice_writes(file);
	return (struct note_req){ ino, file && file->written_ns != file->noted_ns ? file->written_ns : 0 };
}

void note_delivered(const struct note_req *note)
{
	struct open_file *file = note->written_ns ? open_file_find(note->ino) : NULL;

	if (!file)
		return;
	file->noted_ns = note->written_ns;
	filetime_catch_up(note->written_ns);
}

static int send_note(uint64_t ino, enum op op)
{
	struct note_req note = note_take(ino);
	const bool may_have_written = note.written_ns || (op == OP_NOTE && open_file_find(ino)->pin >= PIN_MAP);
	int err = may_have_written || op != OP_NOTE ? rpc_ask(ino_home(ino), op, &note, NULL) : 0;

	if (!err)
		note_delivered(&note);
	return err;
}

static int tell_open(struct open_file *file, bool writable, enum pin wanted, bool by_kernel)
{
	struct replica *copy = replica_find(file->ino);
	const struct open_req req = {
		.ino = file->ino,
		.pin = wanted,
		.by_kernel = by_kernel && !file->growth.nr_kernel_handles,
		.writable = writable,
		.has_replica = copy && replica_check(copy),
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
		*result = xmalloc(sizeof(**result));
		**result = (struct handle){ .file = file, .id = ++last_handle_id, .writable = writable };
		(*result)->from_kernel = origin == FROM_KERNEL;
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

int vfs_hold_pinned(const struct handle *handle, struct object **object)
{
	int err;

	lru_read(handle->file->ino, handle->file->pin_disk, 0, FILE_MAX_BYTES);
	err = object_lend(handle->file->ino, handle->file->pin_disk, object);
	/* A merge that began before the pin counts on being the only writer. */
	if (!err && !object_share(*object, UINT32_MAX))
		object_unshare(*object);
	return err;
}

void open_file_begin_write_back(struct open_file *file)
{
	file->refs++;
	file->nr_writing_back++;
}

void open_file_end_write_back(struct open_file *file)
{
	if (!--file->nr_writing_back)
		waitq_wake_all(&file->written_back);
	open_file_put(file);
}

void open_file_await_write_backs(struct open_file *file)
{
	while (file->nr_writing_back)
		waitq_wait(&file->written_back, NO_DEADLINE);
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

void open_file_spoil(struct open_file *file, int err)
{
	if (file->spoilt_id != last_handle_id)
		log_warning("changes to a mapping of inode %llu are lost: %s", (unsigned long long)file->ino,
			    strerror(-err));
	file->spoilt_id = last_handle_id;
	file->spoilt_err = err;
}

int vfs_check(struct handle *handle)
{
	return handle->writable && handle->id <= handle->file->spoilt_id ? handle->file->spoilt_err
									 : vfs_check_locks(handle);
}

int vfs_check_locks(struct handle *handle)
{
	int err = list_empty(&handle->file->locks) || !list_linked(&handle->locking_link) ? 0
											  : session_check(handle->file);

	return handle->lost_lock ? -EIO : err;
}

/* What is given up goes first, since home may act on a request whose answer never comes. */
static int ask_for_lock(struct open_file *file, const struct lock_req *req, struct lock_range *conflict)
{
	const struct lock wanted = lock_wanted(req, job.self);
	const bool sets = req->action == LOCK_TRY || req->action == LOCK_WAIT, held_any = !list_empty(&file->locks);
	struct deadlock_wait wait;
	int err;

	if (req->action == LOCK_END_HANDLE)
		lockset_drop(&file->locks, job.self, req->handle);
	if (sets)
		lockset_begin_conversion(&file->locks, &wanted);
	if (sets && req->range.type == F_UNLCK)
		lockset_set(&file->locks, &wanted);
	if (list_empty(&file->locks))
		file->stored_outside_locks = false;
	/* Only a process's own request has a ticket. */
	file->takes_turns |= held_any && list_empty(&file->locks) && req->ticket && !req->is_flock;
	deadlock_begin_wait(&wait, req);
	err = session_ask(file, OP_LOCK, req, conflict);
	deadlock_end_wait(&wait);
	/* Else two nodes that have both stored would refuse each other for good. */
	if (err == -ENOLCK)
		file->stored_outside_locks = false;
	if (sets && !err && req->range.type != F_UNLCK)
		lockset_set(&file->locks, &wanted);
	return err;
}

int vfs_lock(struct handle *handle, struct lock_req req, struct lock_range *conflict)
{
	bool takes = (req.action == LOCK_TRY || req.action == LOCK_WAIT) && req.range.type != F_UNLCK;
	int err;

	if (takes && handle->lost_lock)
		return -EIO;
	if (takes && !list_linked(&handle->locking_link))
		list_append(&handle->file->locking, &handle->locking_link);
	req.ino = handle->file->ino;
	req.handle = handle->id;
	err = ask_for_lock(handle->file, &req, conflict);
	revoke_note_locks(handle->file);
	return err || !takes ? err : vfs_check_locks(handle);
}

int vfs_end_locks(struct handle *handle)
{
	if (!list_linked(&handle->locking_link))
		return 0;
	list_remove(&handle->locking_link);
	return vfs_lock(handle, (struct lock_req){ .action = LOCK_END_HANDLE }, NULL);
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

static int report_write(struct open_file *file, const struct pages_req *req)
{
	uint64_t times_watched = file->times_watched;
	int watched = rpc_ask(ino_home(file->ino), OP_WROTE, req, NULL);

	if (!watched)
		file->times_unwatched = times_watched;
	return MIN(watched, 0);
}

static void report_in_background(void *arg)
{
	struct pages_req *req = arg;
	struct open_file *file = open_file_find(req->ino);

	report_write(file, req);
	open_file_end_write_back(file);
	free(req);
}

int open_file_wrote(struct open_file *file, uint64_t offset, uint64_t len, bool written_back)
{
	struct pages_req req = { .ino = file->ino, .offset = offset, .len = len, .spare_sender = written_back }, *copy;
	const int64_t last_ns = file->written_ns;

	file->written_ns = realtime_ns();
	/* Not for each of a stream of writes, since every store file's time would then have to be stored anew. */
	if (last_ns == file->noted_ns || file->written_ns - last_ns > NS_PER_MS)
		filetime_catch_up(file->written_ns);
	if (file->times_watched == file->times_unwatched)
		return 0;
	if (!written_back)
		return report_write(file, &req);
	/* Dropping pages writes dirty ones back, so two nodes that waited here would wait for each other. */
	copy = xmalloc(sizeof(*copy));
	*copy = req;
	open_file_begin_write_back(file);
	fiber_spawn(report_in_background, copy);
	return 0;
}

void open_file_watched(struct open_file *file)
{
	file->times_watched++;
	grant_revoke(file->ino);
}

static int serve_watched(struct rpc *call)
{
	struct open_file *file = open_file_find(((const struct ino_req *)call->req)->ino);

	if (file)
		open_file_watched(file);
	return 0;
}

static int serve_drop_pages(struct rpc *call)
{
	const struct pages_req *req = call->req;

	if (kernel_hooks)
		kernel_hooks->drop_pages(req->ino, req->offset, req->len);
	return 0;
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
	rpc_serve(OP_WATCHED, serve_watched);
	rpc_serve(OP_DROP_PAGES, serve_drop_pages);
	rpc_serve(OP_GIVE_BACK, serve_give_back);
	rpc_serve(OP_SETID, serve_setid);
	rpc_serve(OP_ASK_NOTE, serve_ask_note);
	rpc_serve(OP_DRAIN, serve_drain);
}
