#include "fs/meta/open.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "fs/cluster/job.h"
#include "fs/db/db.h"
#include "fs/meta/backing.h"
#include "fs/meta/coherence/growth.h"
#include "fs/meta/coherence/lease.h"
#include "fs/meta/coherence/pages.h"
#include "fs/meta/coherence/session.h"
#include "fs/meta/layout/claim.h"
#include "fs/meta/names/orphan.h"
#include "fs/proto/backing.h"
#include "fs/proto/local.h"

#define RESTORE_WIDTH 16

static int ready_object(struct file *file, uint32_t volume, const struct inode *inode, struct object_rep *rep)
{
	const struct object_req req = {
		.ino = file->ino,
		.offset = inode->attr.size,
		.generation = inode->attr.generation,
		.action = OBJECT_PIN,
	};

	file->pin_written_ns = 0;
	return volume_ask(volume, req, rep);
}

/* Whether all of a settled file's data is on one disk of `node`; if so, `owner` is its record. */
static bool is_sole_owner(uint64_t ino, uint32_t node, struct owner *owner)
{
	struct owners owners = { 0 };
	bool sole =
		!owners_list(ino, false, &owners) && owners.count == 1 && volume_node(owners.rows[0].volume) == node;

	if (sole)
		*owner = owners.rows[0];
	owners_free(&owners);
	return sole;
}

/* A mapping may write to the holes, so they become the pin's too. */
static int claim_all(const struct inode *inode, uint32_t volume)
{
	struct extent extent;
	int err;

	if (!chunkmap_find(inode, 0, &extent) && !extent.first && extent.end >= chunks_for(inode->attr.size))
		return 0;
	err = db_begin(DB_GROWS);
	if (err)
		return err;
	chunkmap_set(inode, 0, chunks_for(inode->attr.size), volume);
	return db_commit();
}

/* A pin is only a faster way, so whatever goes wrong here leaves the file unpinned and nothing more. */
static void pin_for_reading(struct file *file, uint32_t node)
{
	struct owner owner;
	struct inode inode;

	if (size_read_locked(file, &inode) || !inode.attr.size || !is_sole_owner(file->ino, node, &owner))
		return;
	if ((file->nr_writers && !(inode.flags & INODE_AT_HOME)) || chunkmap_backing_bytes(&inode) ||
	    owner_has_gaps(file->ino, owner.volume))
		return;
	if (owner.length != inode.attr.size && ready_object(file, owner.volume, &inode, NULL))
		return;
	if (claim_all(&inode, owner.volume))
		return;
	file->pin = PIN_READ;
	file->pin_volume = owner.volume;
}

static int raise_version(uint64_t ino)
{
	struct inode inode;
	int err = inode_get(ino, &inode);

	if (err)
		return err;
	inode.attr.version++;
	return inode_save(&inode);
}

static int pin_for_writing(struct file *file, uint32_t volume, enum pin pin)
{
	struct object_rep object = { 0 };
	struct inode inode;
	int err = claim_add_unseen_writer(file, volume_node(volume));

	if (!err)
		err = size_read_locked(file, &inode);
	if (!err)
		err = ready_object(file, volume, &inode, &object);
	if (!err && object.hides_writes)
		err = raise_version(file->ino);
	if (err)
		return err;
	file->pin = pin;
	file->pin_volume = volume;
	return 0;
}

static int grant_pin(struct file *file, const struct inode *inode, uint32_t node, enum pin wanted)
{
	bool may_write = inode->flags & INODE_AT_HOME && node == job.self && wanted == PIN_WRITE;

	/* Leased opens come to light. */
	if (may_write && !file->nr_writers)
		lease_unbar(lease_bar_attr(file->ino, NO_NODE));
	/* After writes that no daemon sees, another kernel's pages could not be dropped, nor its size be raised. */
	may_write &= !file->nr_caching && !growth_is_open_elsewhere(file, node);
	if (file->pin == PIN_READ && volume_node(file->pin_volume) == node && wanted > PIN_READ)
		return pin_for_writing(file, file->pin_volume, may_write ? PIN_WRITE : PIN_MAP);
	if (!file->pin && may_write)
		pin_for_writing(file, inode_home_volume(inode), PIN_WRITE);
	else if (!file->pin && wanted == PIN_READ)
		pin_for_reading(file, node);
	return 0;
}

/* `is_start`: the file had nothing of an earlier writer's that is still to be written back. */
static int record_appending(struct inode *inode, bool appends, bool is_start)
{
	const uint16_t flag = appends && (is_start || inode->flags & INODE_APPENDED) ? INODE_APPENDED : 0;
	int err;

	if (!has_backing() || (inode->flags & INODE_APPENDED) == flag)
		return 0;
	err = inode_begin(inode->attr.ino, inode, DB_FREES);
	if (err)
		return err;
	inode->flags = (inode->flags & ~INODE_APPENDED) | flag;
	inode_put(inode);
	return db_commit();
}

/* Returns 1 if the reply's size may lack what is being written. */
static int open_locked(struct file *file, struct inode *inode, struct rpc *call)
{
	const struct open_req *req = call->req;
	struct open_rep *rep = call->rep;
	struct opener *opener;
	const bool is_first_writable = req->writable && !file->nr_writable;
	const bool is_whole =
		!(inode->flags & INODE_TORN) && (!file_was_stopped(inode) || command_state == COMMAND_STOPS);
	const bool is_written = file->nr_writers;
	const bool is_start = is_first_writable && (inode->flags & INODE_BACKED || !inode->attr.size);
	int err = session_check_serial(call->from, req->serial);

	if (!err && req->pin)
		err = grant_pin(file, inode, call->from, req->pin);
	if (!err && req->pin)
		err = inode_get(file->ino, inode);
	if (!err && req->writable)
		err = record_appending(inode, req->appends, is_start);
	if (err)
		return err;
	if (is_first_writable) {
		file->began_whole = is_whole;
		file->in_order = true;
	}
	if (req->writable && !file->nr_writable)
		file->resting_version = inode->attr.version;
	if (req->writable)
		file->appends_only = req->appends && (is_first_writable || file->appends_only);
	if (req->writable)
		lease_outdate_attr(file->ino, false);
	opener = file_add_opener(file, call->from);
	file->nr_writable += req->writable && !opener->writable;
	opener->writable |= req->writable;
	file->was_read |= req->has_copy;
	if (req->by_kernel)
		growth_add_kernel(file, call->from);
	rep->size = req->by_kernel ? inode->attr.size : 0;
	rep->pin = (uint8_t)(volume_node(file->pin_volume) == call->from ? file->pin : PIN_NONE);
	rep->is_quiet = req->caches && !file->nr_writable && !(inode->flags & INODE_UNSETTLED) && !rep->pin &&
			!may_have_gaps(inode->flags & INODE_TORN);
	rep->version = inode->attr.version;
	if (rep->is_quiet)
		pages_watch(file, call->from);
	rep->pin_disk = (uint16_t)volume_disk(file->pin_volume);
	rep->generation = inode->attr.generation;
	rep->nr_writable = file->nr_writable;
	/* It is only a start: the node asks for what it lacks. */
	claim_list(file, inode, 0, &rep->first, 1);
	return is_written && req->by_kernel;
}

/* Writes that this size does not include are reported. Without the mutex, many opens share one question. */
static void add_written_size(uint64_t ino, struct open_rep *rep)
{
	struct file *file = file_get(ino);
	struct inode inode;

	if (!size_read(file, &inode)) {
		if (inode.attr.generation != rep->generation)
			rep->first = (struct extent){ 0 };
		rep->generation = inode.attr.generation;
		rep->size = inode.attr.size;
	}
	file_put(file);
}

static int serve_open(struct rpc *call)
{
	const struct open_req *req = call->req;
	int err = session_admit_once(call->from, req->serial);

	if (err)
		return err;
	if (has_backing() && !req->writable && call->from != job.self)
		((struct open_rep *)call->rep)->is_shared =
			local_client->note_served(&(struct object_req){ .ino = req->ino, .len = 1 }, call->from);
	backing_before_open(req->ino);
	err = req->writable ? backing_admit_writer(req->ino) : 0;
	if (!err)
		err = file_serve_locked(call, open_locked);
	if (err > 0)
		add_written_size(req->ino, call->rep);
	return MIN(err, 0);
}

/* Leased opens on other nodes will rely on this one look: see fs/client/parcel.h. */
static int serve_map_for_opens(struct rpc *call)
{
	backing_before_open(((const struct map_req *)call->req)->ino);
	return rpc_call(job.self, OP_MAP, call);
}

static bool ends_torn(const struct file *file, const struct inode *inode)
{
	if (!file->in_order)
		return inode->flags & INODE_TORN || !inode->attr.size;
	if (file->began_whole || !(inode->flags & INODE_TORN))
		return false;
	return !file->written_bytes || file->written_bytes < inode->attr.size || inode->flags & INODE_UNSETTLED;
}

/* After the last writer's close. Settling has mostly done all that is needed. */
static int record_wholeness(struct file *file)
{
	struct inode inode;
	int err = inode_get(file->ino, &inode);

	if (!err) {
		const uint16_t before = inode.flags, marks = inode.attr.marks;

		if (!(marks & MARK_MADE) && file->written_bytes && file->written_bytes >= inode.attr.size)
			inode.attr.marks |= MARK_REWRITTEN;
		inode.flags = (before & ~INODE_TORN) | (ends_torn(file, &inode) ? INODE_TORN : 0);
		if (inode.attr.version != file->resting_version || !inode.attr.size)
			inode.flags =
				(inode.flags & ~INODE_STOPPED) | (command_state == COMMAND_STOPS ? INODE_STOPPED : 0);
		err = inode.flags == before && inode.attr.marks == marks ? 0 : inode_save(&inode);
	}
	file->began_whole = file->in_order = false;
	file->written_bytes = 0;
	return err == -ESTALE ? 0 : err;
}

static int end_writing(struct file *file, uint32_t node, const struct close_req *req)
{
	struct opener *opener = file_opener(file, node);
	struct inode inode;
	int err;

	if (!opener->writes) {
		opener->writable = false;
		if (!--file->nr_writable)
			backing_note_closed(file->ino);
		return 0;
	}
	err = claim_end_ahead(file, node, req->unused_chunks);
	if (file->pin > PIN_READ && volume_node(file->pin_volume) == node) {
		size_read_locked(file, &inode);
		file->pin = PIN_READ;
	}
	opener = file_opener(file, node);
	opener->writable = opener->writes = false;
	/* Write-back goes by the time of this, so it comes before any wait for the owners. */
	if (!--file->nr_writable)
		backing_note_closed(file->ino);
	/* If an owner cannot be reached now, the next one to ask for the size tries again. */
	if (!--file->nr_writers)
		size_read_locked(file, &inode);
	return err;
}

/* This must let go of the file whatever state it is in, so it does not try to complete a truncation. */
static int close_locked(struct file *file, uint32_t node, const struct close_req *req)
{
	const struct opener *opener = file_opener(file, node);
	int recorded = 0, err = 0;

	if (opener && opener->writable) {
		file->in_order &= !req->torn;
		file->written_bytes += req->written_bytes;
		err = end_writing(file, node, req);
		recorded = file->nr_writable ? 0 : record_wholeness(file);
	}
	err = err ? err : recorded;
	if (req->stays_open)
		return err;
	file_remove_opener(file, node);
	if (volume_node(file->pin_volume) == node)
		file->pin = PIN_NONE;
	if (!file->nr_openers)
		orphan_consider(file->ino);
	return err;
}

static int serve_close(struct rpc *call)
{
	const struct close_req *req = call->req;
	struct file *file;
	int noted, err = session_admit_once(call->from, req->serial);

	if (err)
		return err;
	file = file_get(req->note.ino);
	noted = inode_take_note(&req->note);
	pages_drop_unseen(file, call->from);
	mutex_lock(&file->mutex);
	err = session_check_serial(call->from, req->serial);
	if (!err)
		err = close_locked(file, call->from, req);
	mutex_unlock(&file->mutex);
	file_put(file);
	return noted && err != -EALREADY ? noted : err;
}

/* The close never came, and so neither did the note of the last write. */
static void close_unasked(struct file *file, uint32_t node, bool stays_open)
{
	const struct opener *opener = file_opener(file, node);

	if (opener && opener->writes)
		raise_version(file->ino);
	close_locked(file, node, &(struct close_req){ .stays_open = stays_open, .torn = true });
}

static int reopen_locked(struct file *file, uint32_t node, const struct holding *row)
{
	struct opener *opener = file_add_opener(file, node);
	bool writes = opener->writes;

	file->was_read = true;
	if (row->pin && !file->pin) {
		file->pin = row->pin;
		file->pin_volume = volume_of(node, row->pin_disk);
	}
	if (!row->writable) {
		close_unasked(file, node, true);
		return 0;
	}
	file->nr_writable += !opener->writable;
	opener->writable = true;
	if (!writes && row->pin > PIN_READ)
		return claim_add_unseen_writer(file, node);
	return !writes && row->writes ? claim_restore_writer(file, node) : 0;
}

struct restoring {
	uint32_t node;
	const struct holding *rows; /* sorted */
	size_t nr_rows;
	uint64_t *inos;
};

static int by_ino(const void *a, const void *b)
{
	uint64_t left = ((const struct holding *)a)->lock.ino, right = ((const struct holding *)b)->lock.ino;

	return (left > right) - (left < right);
}

/* A request that the node has given up may be waiting for the mutex, to open the file. */
static int close_if_unlisted(void *arg, size_t i)
{
	const struct restoring *restoring = arg;
	const struct holding key = { .lock.ino = restoring->inos[i] };
	struct file *file = file_find(key.lock.ino);

	if (!file || (!file->mutex.held && !file_opener(file, restoring->node)) ||
	    (restoring->nr_rows && bsearch(&key, restoring->rows, restoring->nr_rows, sizeof(key), by_ino)))
		return 0;
	file = file_get(key.lock.ino);
	mutex_lock(&file->mutex);
	if (file_opener(file, restoring->node))
		close_unasked(file, restoring->node, false);
	mutex_unlock(&file->mutex);
	file_put(file);
	return 0;
}

/* A file that is gone says so at its next use. */
static int reopen(void *arg, size_t i)
{
	const struct restoring *restoring = arg;
	const struct holding *row = &restoring->rows[i];
	struct inode inode;
	struct file *file;
	int err = row->lock.handle ? -ESTALE : inode_get(row->lock.ino, &inode);

	if (err || !S_ISREG(inode.attr.mode))
		return err == -ESTALE ? 0 : err;
	file = file_get(row->lock.ino);
	inode_take_note(&(struct note_req){ row->lock.ino, row->written_ns });
	mutex_lock(&file->mutex);
	err = reopen_locked(file, restoring->node, row);
	if (row->by_kernel)
		growth_add_kernel(file, restoring->node);
	mutex_unlock(&file->mutex);
	if (!err && row->caches)
		pages_watch(file, restoring->node);
	file_put(file);
	return err;
}

int open_restore(uint32_t node, struct holding *rows, size_t count)
{
	struct restoring restoring = { node, rows, count, NULL };
	size_t nr_files;

	if (count)
		qsort(rows, count, sizeof(*rows), by_ino);
	restoring.inos = file_list_all(&nr_files);
	fiber_each(nr_files, RESTORE_WIDTH, close_if_unlisted, &restoring);
	free(restoring.inos);
	return fiber_each(count, RESTORE_WIDTH, reopen, &restoring);
}

static int serve_note(struct rpc *call)
{
	const struct note_req *req = call->req;
	struct file *file = file_get(req->ino);
	int err;

	pages_drop_unseen(file, call->from);
	file_put(file);
	err = inode_take_note(req);
	return err ? err : (int)file_count_writable(req->ino);
}

static int where_locked(struct file *file, struct inode *inode, struct rpc *call)
{
	const struct object_req req = { .ino = file->ino, .action = OBJECT_HELD };
	struct owners owners = { 0 };
	struct held_bytes *held = call->out;
	int err = call->out_cap < job.nr_nodes * sizeof(*held) ? -EPROTO : owners_ask(&req, &owners);

	(void)inode;
	for (uint32_t node = 0; node < job.nr_nodes && !err; node++)
		held[node] = (struct held_bytes){ 0 };
	for (size_t i = 0; i < owners.count && !err; i++) {
		const uint32_t node = volume_node(owners.rows[i].volume);

		if (node >= job.nr_nodes)
			continue;
		held[node].own += owners.reps[i].value;
		held[partner_of(node, job.nr_nodes)].second += owners.reps[i].second_bytes;
	}
	call->out_len = job.nr_nodes * sizeof(*held);
	owners_free(&owners);
	return err;
}

static int serve_where(struct rpc *call)
{
	return file_serve_locked(call, where_locked);
}

void open_serve(void)
{
	rpc_serve(OP_OPEN, serve_open);
	rpc_serve(OP_MAP_FOR_OPENS, serve_map_for_opens);
	rpc_serve(OP_CLOSE, serve_close);
	rpc_serve(OP_NOTE, serve_note);
	rpc_serve(OP_WHERE, serve_where);
}
