#include "fs/meta/backing.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "fs/meta/coherence/growth.h"
#include "fs/meta/coherence/lease.h"
#include "fs/meta/coherence/pages.h"
#include "fs/meta/coherence/session.h"
#include "fs/meta/dirty_space.h"
#include "fs/meta/layout/disown.h"
#include "fs/meta/layout/evict.h"
#include "fs/meta/layout/size.h"
#include "fs/proto/backing.h"

#define LOOK_NS (20 * NS_PER_MS)

void backing_note_closed(uint64_t ino)
{
	struct inode inode;

	if (!backing_hooks || inode_get(ino, &inode) || inode.flags & INODE_BACKED || db_begin(DB_FREES))
		return;
	backing_hooks->note_inode(ino);
	db_commit();
}

void backing_before_open(uint64_t ino)
{
	struct inode inode;

	if (backing_hooks && !file_find(ino) && !inode_get(ino, &inode) && inode.flags & INODE_BACKED &&
	    chunkmap_backing_bytes(&inode) > 0)
		backing_hooks->recheck(ino);
}

/* Whoever has just emptied it must go on, or the empty file would pass for a whole version. */
int backing_admit_writer(uint64_t ino)
{
	struct inode inode;

	return backing_hooks && !inode_get(ino, &inode) && inode.attr.size && backing_hooks->holds_up(ino)
		       ? -EINPROGRESS
		       : 0;
}

void backing_before_truncate(uint64_t ino)
{
	while (!file_count_writable(ino) && backing_admit_writer(ino))
		fiber_sleep(LOOK_NS);
}

void backing_fill(struct inode *inode)
{
	inode->flags |= INODE_BACKED;
	chunkmap_set(inode, 0, chunks_for(inode->attr.size), backing_volume(0));
}

static int committed_locked(struct file *file, struct inode *inode, struct rpc *call)
{
	const struct committed_req *req = call->req;
	int err = file->nr_writers ? -EBUSY : size_read_locked(file, inode);

	if (!err && inode->attr.version != req->version)
		err = -EBUSY;
	if (!err)
		err = db_begin(DB_FREES);
	if (err)
		return err;
	inode->flags = (inode->flags | INODE_BACKED) & ~INODE_CUT;
	inode->attr.saved_version = req->version;
	inode_put(inode);
	return db_commit();
}

static int take_on(uint64_t ino, const struct renew_req *req, uint64_t *version)
{
	const struct attr *new = &req->attr;
	struct inode inode;
	int err = inode_begin(ino, &inode, DB_GROWS);

	if (err)
		return err;
	if (req->how != RENEW_ATTRS) {
		chunkmap_set(&inode, 0, FILE_MAX_CHUNKS, NO_VOLUME);
		inode.attr.size = new->size;
		inode.attr.used_bytes = new->used_bytes;
		inode.attr.generation++;
		inode.attr.saved_version = ++inode.attr.version;
		backing_fill(&inode);
	}
	inode.attr.mode = S_IFREG | (new->mode &ALLPERMS);
	inode.attr.atime_ns = new->atime_ns;
	inode.attr.mtime_ns = new->mtime_ns;
	inode.attr.ctime_ns = new->ctime_ns;
	*version = inode.attr.version;
	inode_put(&inode);
	return db_commit();
}

static bool is_being_read(const struct file *file)
{
	return file->was_read && file->nr_openers;
}

/* In a fiber of its own, since a kernel drops pages only after its reads, and one of those may have asked for this. */
static void tell_readers(void *file)
{
	pages_drop(file, 0, 0, NO_NODE);
	growth_truncated(file, NO_NODE);
	file_put(file);
}

static int renew_locked(struct file *file, struct inode *inode, struct rpc *call)
{
	const struct renew_req *req = call->req;
	const struct attr *new = &req->attr;
	struct lease *barred;
	int err;

	if (new->size > FILE_MAX_BYTES)
		return -EFBIG;
	if (!(inode->flags & INODE_BACKED) || (is_being_read(file) && req->how == RENEW_UNREAD))
		return -EBUSY;
	if (req->how != RENEW_ATTRS) {
		disown_lost(file);
		file_void_loads(file);
	}
	/* Leased opens come to light. */
	barred = lease_bar_attr(file->ino, NO_NODE);
	err = is_being_read(file) && req->how == RENEW_UNREAD ? -EBUSY : 0;
	if (!err && req->how != RENEW_ATTRS)
		err = evict_all(file);
	if (!err)
		err = take_on(file->ino, req, &((struct number_rep *)call->rep)->value);
	lease_unbar(barred);
	if (!err && file->nr_openers && req->how != RENEW_ATTRS) {
		file->sizes.shrunk |= new->size < inode->attr.size;
		fiber_spawn(tell_readers, file_get(file->ino));
	}
	return err;
}

static int serve_committed(struct rpc *call)
{
	/* Just after a restart, a writer may not have told us yet that it is one. */
	while (!sessions_are_known())
		fiber_sleep(LOOK_NS);
	return file_serve_locked(call, committed_locked);
}

static int serve_renew(struct rpc *call)
{
	return file_serve_locked(call, renew_locked);
}

void backing_serve(void)
{
	rpc_serve(OP_COMMITTED, serve_committed);
	rpc_serve(OP_RENEW, serve_renew);
	dirty_space_serve();
}
