#include "fs/meta/layout/load.h"

#include <stdlib.h>

#include "fs/cluster/job.h"
#include "fs/meta/layout/disown.h"
#include "fs/meta/layout/size.h"
#include "fs/proto/protocol.h"

struct checking {
	struct load_end_req req;
	uint32_t node;
};

static struct load *find(uint64_t ino, uint32_t node, uint64_t ticket)
{
	const struct file *file = file_find(ino);

	if (file)
		list_for_each(load, &file->loads, struct load, link)
			if (load->node == node && load->ticket == ticket)
				return load;
	return NULL;
}

static void on_check(struct timer *timer);

static void check_later(struct load *load)
{
	timer_set(&load->check, monotonic_ns() + job.timeout_ns / 4, on_check);
}

/* A load may rightly take long, but one whose node has died or given up must not keep others waiting. */
static void check(void *arg)
{
	struct checking *checking = arg;
	bool goes_on = rpc_ask(checking->node, OP_LOADING, &checking->req, NULL) > 0;
	struct load *load = find(checking->req.ino, checking->node, checking->req.ticket);

	if (load && goes_on)
		check_later(load);
	else if (load)
		file_end_load(load);
	free(checking);
}

static void on_check(struct timer *timer)
{
	const struct load *load = container_of(timer, struct load, check);
	struct checking *checking = xmalloc(sizeof(*checking));

	*checking = (struct checking){ { .ino = load->file->ino, .ticket = load->ticket }, load->node };
	fiber_spawn(check, checking);
}

/* So that a truncation or a removal reaches what the load writes. */
static int add_owner(uint64_t ino, uint32_t volume)
{
	struct owner owner;
	int err;

	err = owner_get(ino, volume, &owner);
	if (!err && !owner.vacant)
		return 0;
	err = unless_absent(err) ? err : db_begin(DB_GROWS);
	if (err)
		return err;
	owner_add(ino, volume);
	return db_commit();
}

static int begin_locked(struct file *file, struct inode *inode, struct rpc *call)
{
	const struct load_req *req = call->req;
	struct load_rep *rep = call->rep;
	uint64_t busy = file_next_loading(file, req->first), size = inode->attr.size;
	struct extent extent;
	struct load *load;
	int err;

	if (req->first >= req->end || req->end - req->first > MAX_LOAD_CHUNKS ||
	    (req->disk != NO_VOLUME && req->disk >= job.nr_disks))
		return -EPROTO;
	/* The cut voids this load too, so its node begins another. */
	if (req->disk != NO_VOLUME && owner_is_stale(file->ino, volume_of(call->from, req->disk)))
		return disown_cut_stale(file->ino, volume_of(call->from, req->disk));
	if (req->past_owner)
		disown_rebuilt(file);
	err = chunkmap_find_at(inode, req->first, &extent);
	/* A reader whom the owner does not answer. The map stays, since the owner may return, and have the last copy.
	 */
	if (!err && !volume_is_backing(extent.volume) && req->disk == NO_VOLUME && req->past_owner &&
	    inode->flags & INODE_BACKED)
		extent.volume = backing_volume(0);
	if (err || !volume_is_backing(extent.volume))
		return unless_absent(err);
	if (busy == req->first)
		return -EAGAIN;
	err = req->disk == NO_VOLUME ? 0 : add_owner(file->ino, volume_of(call->from, req->disk));
	if (err)
		return err;
	rep->end = MIN(MIN(req->end, extent.end), busy);
	rep->len = MIN(rep->end * CHUNK_BYTES, size) - MIN(req->first * CHUNK_BYTES, size);
	rep->revision = volume_revision(extent.volume);
	rep->is_backed = (inode->flags & INODE_BACKED) != 0;
	load = xmalloc(sizeof(*load));
	*load = (struct load){
		.file = file_get(file->ino), .ticket = req->ticket, .first = req->first, .end = rep->end
	};
	load->node = call->from;
	load->disk = req->disk;
	list_append(&file->loads, &load->link);
	check_later(load);
	return 0;
}

static void wait_for(uint64_t ino, uint64_t chunk)
{
	const struct file *file = file_find(ino);

	if (!file)
		return;
	list_for_each(load, &file->loads, struct load, link) {
		if (load->first <= chunk && chunk < load->end) {
			waitq_wait(&load->ended, NO_DEADLINE);
			return;
		}
	}
}

static int serve_begin(struct rpc *call)
{
	const struct load_req *req = call->req;
	int err;

	while ((err = file_serve_locked(call, begin_locked)) == -EAGAIN)
		wait_for(req->ino, req->first);
	return err;
}

static int record(const struct load *load, uint64_t length)
{
	const uint32_t volume = volume_of(load->node, load->disk);
	struct owner owner = { .volume = volume };
	struct inode inode;
	int err = inode_begin(load->file->ino, &inode, DB_GROWS);

	if (err)
		return err;
	chunkmap_set(&inode, load->first, load->end, volume);
	owner_get(load->file->ino, volume, &owner);
	owner.length = MAX(owner.length, length);
	owner.vacant = false;
	owner_put(load->file->ino, &owner);
	return db_commit();
}

/* -ESTALE: the load does not count. */
static int serve_end(struct rpc *call)
{
	const struct load_end_req *req = call->req;
	struct load *load = find(req->ino, call->from, req->ticket);
	int err;

	if (!load)
		return -ESTALE;
	err = req->done && load->disk != NO_VOLUME ? record(load, req->length) : 0;
	load->file->was_read |= req->done;
	file_end_load(load);
	return err;
}

void load_serve(void)
{
	rpc_serve(OP_LOAD_BEGIN, serve_begin);
	rpc_serve(OP_LOAD_END, serve_end);
}
