#include "fs/client/handle.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/filetime.h"
#include "fs/base/log.h"
#include "fs/client/cache.h"
#include "fs/client/crowd.h"
#include "fs/client/epochs.h"
#include "fs/client/grant.h"
#include "fs/client/growth.h"
#include "fs/client/leased_open.h"
#include "fs/client/mapping.h"
#include "fs/client/note.h"
#include "fs/client/parcel.h"
#include "fs/client/readahead.h"
#include "fs/client/secure.h"
#include "fs/client/session.h"
#include "fs/client/spread.h"
#include "fs/proto/backing.h"
#include "fs/proto/local.h"

#define HELD_PAUSE_NS (10 * NS_PER_MS)

static int send_note(uint64_t ino, uint32_t op)
{
	struct note_req note = note_take(ino);
	const bool may_have_written = note.written_ns || (op == OP_NOTE && open_file_find(ino)->pin >= PIN_MAP);
	int result;

	if (!may_have_written && op == OP_NOTE)
		return 0;
	result = crowd_ask(ino, op, &note, NULL);
	if (result < 0)
		return result;
	crowd_note(ino, (uint32_t)result);
	note_delivered(&note);
	return 0;
}

/* What an open wants, and what it finds. */
struct opening {
	bool writable, appends, by_kernel;
	enum pin wanted;
	const struct kept_pages *kept; /* if the kernel would cache pages */
	bool is_prepared;	       /* see spread_prepare_open() */
	bool is_quiet, is_leased;
	uint64_t version, size;
};

/* An open of a file that lies partly in the backing directory has home look whether it has changed there. */
static bool may_skip_home(const struct opening *opening, const struct attr *attr)
{
	const struct kept_pages *kept = opening->kept;
	const bool is_same = kept->has_version && kept->version == attr->version;

	if (opening->is_prepared)
		return true;
	/* An earlier open has shown that no pin is to be had. */
	return (!opening->wanted || is_same) &&
	       (!has_backing() || (is_same && kept->was_stored && attr->generation <= kept->stored_generation));
}

static void prepare_open(struct open_file *file, struct opening *opening)
{
	struct found found;

	if (opening->kept && !file->nr_handles && cache_get_attr(file->ino, &found) &&
	    !may_skip_home(opening, &found.attr))
		opening->is_prepared = spread_prepare_open(file, opening->wanted);
}

static bool open_under_lease(struct open_file *file, struct opening *opening)
{
	struct found found;

	if (!opening->kept || file->nr_writable || file->pin || !cache_get_attr(file->ino, &found) ||
	    found.attr.writers || may_have_gaps(found.attr.torn))
		return false;
	if (file->nr_handles ? !file->caches_pages || !file->growth.nr_kernel_handles || opening->wanted
			     : !may_skip_home(opening, &found.attr) || !leased_open_begin(file, &found))
		return false;
	/* News of an earlier generation's size may still be on its way. */
	growth_learn(file, found.attr.generation, 0);
	opening->is_quiet = opening->is_leased = true;
	opening->version = found.attr.version;
	opening->size = found.attr.size;
	return true;
}

/* When all nodes open a file at once, they have looked it up before any has opened it. */
static bool joins_crowd(const struct open_file *file, const struct opening *opening)
{
	struct found found;

	return opening->by_kernel && (crowd_writes(file->ino) ||
				      (opening->writable && cache_get_attr(file->ino, &found) && found.is_popular));
}

static int tell_open(struct open_file *file, struct opening *opening)
{
	struct found found;
	struct open_req req = {
		.ino = file->ino,
		.pin = opening->wanted,
		.by_kernel = opening->by_kernel && !file->growth.nr_kernel_handles,
		.writable = opening->writable,
		.appends = opening->appends,
		.has_copy = replica_is_intact(file->ino) || (opening->kept && opening->kept->exist) ||
			    (!opening->writable && spread_is_likely(file)),
		.caches = opening->kept && !file->nr_writable && !file->pin &&
			  (!file->met_writer || cache_get_attr(file->ino, &found)),
	};
	struct open_rep rep;
	int err;

	if (file->nr_handles && (!req.writable || file->nr_writable) && MIN(opening->wanted, PIN_MAP) <= file->pin &&
	    !req.by_kernel && !req.caches && !(req.writable && !req.appends && file->told_appends && has_backing()))
		return 0;
	leased_open_report(file->ino);
	file->nr_watching += req.caches;
	err = session_call_once(file, OP_OPEN, &(struct rpc){ .req = &req, .rep = &rep }, &req.serial,
				joins_crowd(file, opening));
	file->nr_watching -= req.caches;
	if (err)
		return err;
	if (req.writable)
		file->told_appends = req.appends;
	file->is_known_reader |= req.has_copy;
	crowd_note(file->ino, rep.nr_writable);
	if (rep.is_shared && req.by_kernel && rep.size < SPREAD_LARGE_BYTES)
		spread_note_company();
	file->pin = rep.pin;
	file->pin_disk = rep.pin_disk;
	file->caches_pages |= rep.is_quiet;
	file->met_writer = req.caches ? !rep.is_quiet : file->met_writer;
	map_learn(&file->map, rep.generation, &rep.first, rep.first.end ? 1 : 0, false);
	growth_learn(file, rep.generation, rep.size);
	opening->is_quiet = rep.is_quiet;
	opening->version = rep.version;
	opening->size = file->growth.least;
	return 0;
}

static int open_handle(uint64_t ino, int flags, struct opening opening, struct handle **result)
{
	const enum origin origin = opening.by_kernel ? FROM_KERNEL : FROM_DAEMON;
	struct found emptied = { 0 };
	struct open_file *file;
	int err = 0;

	opening.writable = (flags & O_ACCMODE) != O_RDONLY;
	opening.appends = flags & O_APPEND;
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
	prepare_open(file, &opening);
	/* Write-back is finishing a copy, and may have to open the file for that. */
	while (!open_under_lease(file, &opening) && (err = tell_open(file, &opening)) == -EINPROGRESS) {
		mutex_unlock(&file->mutex);
		fiber_sleep(HELD_PAUSE_NS);
		mutex_lock(&file->mutex);
	}
	if (!err) {
		if (opening.by_kernel)
			growth_opened(file, flags & O_TRUNC);
		file->nr_handles++;
		file->is_revoked = false;
		file->nr_writable += opening.writable;
		if (opening.writable && file->caches_pages)
			grant_revoke(ino);
		*result = handle_new(file, opening.writable, opening.by_kernel);
		(*result)->is_quiet = opening.is_quiet;
		(*result)->must_check_replica = opening.is_leased;
		(*result)->version = opening.version;
		(*result)->size = opening.size;
	}
	mutex_unlock(&file->mutex);
	if (err)
		open_file_put(file);
	return err;
}

int vfs_open_pinned(enum origin origin, uint64_t ino, int flags, enum pin wanted, struct handle **result)
{
	return open_handle(ino, flags, (struct opening){ .by_kernel = origin == FROM_KERNEL, .wanted = wanted },
			   result);
}

int vfs_open_reading(uint64_t ino, enum pin wanted, struct kept_pages kept, struct handle **result)
{
	if (!home_is_here(ino))
		cache_extend(ino, LEASE_ATTR);
	return open_handle(ino, O_RDONLY, (struct opening){ .by_kernel = true, .wanted = wanted, .kept = &kept },
			   result);
}

bool vfs_is_stored(const struct handle *handle)
{
	struct extent extent = { 0 };

	while (extent.end < chunks_for(handle->size))
		if (!map_find(&handle->file->map, extent.end, &extent))
			return false;
	return true;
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

/* A close that is repeated does not give the error of the first, but a kernel has no use for that. */
static int tell_close(struct open_file *file, bool by_kernel)
{
	struct close_req req = {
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
	file->is_known_reader &= req.stays_open;
	return session_call_once(file, OP_CLOSE, &(struct rpc){ .req = &req }, &req.serial,
				 by_kernel && crowd_writes(file->ino));
}

int vfs_close(struct handle *handle)
{
	struct open_file *file = handle->file;
	int secured = secure_writes(handle), unlocked = vfs_end_locks(handle), err = 0;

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
	file->nr_cached -= handle->cached;
	if (file->nr_handles ? handle->writable && !file->nr_writable : !leased_open_end(file))
		err = tell_close(file, handle->from_kernel);
	mutex_unlock(&file->mutex);
	open_file_put(file);
	free(handle);
	return secured ? secured : err ? err : unlocked;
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

int vfs_check_reading(struct handle *handle)
{
	if (handle->must_check_replica) {
		handle->must_check_replica = false;
		replica_is_intact(handle->file->ino);
	}
	return vfs_check(handle);
}

static int pass_on_one(void *arg, size_t i)
{
	struct handle *handle = arg;

	return i ? send_note(handle->file->ino, OP_NOTE) : secure_writes(handle);
}

/* Each waits for a partner, and neither needs the other. */
static int pass_on_writes(struct handle *handle)
{
	return fiber_each(2, handle->file->unsecured.count ? 2 : 1, pass_on_one, handle);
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
	err = pass_on_writes(handle);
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
	if (!err)
		err = secure_after_sync(handle->file);
	return err ? err : growth_report_unseen(handle->file);
}

int vfs_fsync_dir(uint64_t dir)
{
	return send_note(dir, OP_SYNC);
}

static bool has_outlived_lease(const struct open_file *file)
{
	return file->leased.until_ns && file->leased.until_ns <= monotonic_ns();
}

/* Returns 0 if home is sure to tell this node of changes. */
static int check_watch(struct open_file *file)
{
	if (has_outlived_lease(file))
		leased_open_report(file->ino);
	return file->leased.until_ns ? 0 : session_check(file);
}

int vfs_watch_pages(struct handle *handle)
{
	struct open_file *file = handle->file;
	const struct ino_req req = { file->ino };
	int err = file->caches_pages ? check_watch(file) : 0;

	if (err || file->caches_pages) {
		file->spare_drops += file->spare_drops || !file->nr_cached;
		return err;
	}
	file->nr_watching++;
	err = session_ask(file, OP_WATCH, &req, NULL);
	file->nr_watching--;
	if (!err && !file->caches_pages && file->nr_writable)
		grant_revoke(file->ino);
	file->caches_pages |= !err;
	file->spare_drops++;
	return err;
}

int64_t vfs_pages_until_ns(uint64_t ino)
{
	const struct open_file *file = open_file_find(ino);

	if (!file || !file->nr_handles || !file->session)
		return NO_DEADLINE;
	return file->leased.until_ns ? file->leased.until_ns : file->session->until_ns;
}

void vfs_read_cached(struct handle *handle)
{
	handle->cached = true;
	handle->file->nr_cached++;
}

bool vfs_doubts_pages(uint64_t ino)
{
	struct open_file *file = open_file_find(ino);

	if (!file || (!file->nr_cached && !file->caches_pages))
		return false;
	list_for_each(handle, &file->locking, struct handle, locking_link)
		if (handle->lost_lock)
			return true;
	if (file->leased.until_ns)
		return has_outlived_lease(file);
	return !session_is_leased(file) || (file->session && file->session->in_doubt) || file->nr_repairs;
}

int vfs_getattr_for_reading(struct handle *handle, struct found *found)
{
	struct open_file *file = handle->file;
	int err = check_watch(file);

	while (!err && file->nr_repairs)
		waitq_wait(&file->repaired, NO_DEADLINE);
	if (!err)
		err = vfs_check_locks(handle);
	if (!err)
		err = vfs_getattr(file->ino, found);
	/* After a drop the kernel throws our answer away, and so must ask for the size again. */
	if (!err && found->written_unseen && kernel_hooks && kernel_hooks->drop_pages(file->ino, 0, 0) && kernel_hooks)
		kernel_hooks->refresh_size(file->ino);
	return err;
}

static int serve_give_back(struct rpc *call)
{
	struct open_file *file = open_file_find(((const struct ino_req *)call->req)->ino);

	if (file)
		*(struct give_back *)call->rep = map_give_back(&file->map);
	return 0;
}

static int serve_new_map(struct rpc *call)
{
	const struct size_req *req = call->req;
	struct open_file *file = open_file_find(req->ino);

	if (file)
		map_learn(&file->map, req->generation, NULL, 0, false);
	grant_revoke(req->ino);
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
	rpc_serve(OP_NEW_MAP, serve_new_map);
	rpc_serve(OP_SETID, serve_setid);
	rpc_serve(OP_ASK_NOTE, serve_ask_note);
	rpc_serve(OP_DRAIN, serve_drain);
}
