#include "fs/meta/attr.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/cluster/job.h"
#include "fs/meta/backing.h"
#include "fs/meta/coherence/growth.h"
#include "fs/meta/coherence/lease.h"
#include "fs/meta/coherence/pages.h"
#include "fs/meta/coherence/replica_holders.h"
#include "fs/meta/layout/size.h"
#include "fs/meta/names/pending.h"
#include "fs/meta/names/tally.h"
#include "fs/net/multicast.h"

#define GET_WIDTH 16

static void answer(const struct inode *inode, uint32_t node, struct attr_rep *rep)
{
	uint64_t ino = inode->attr.ino;

	*rep = (struct attr_rep){ .attr = inode->attr };
	rep->attr.writers = file_count_writable(ino);
	rep->attr.resting = file_is_resting(inode);
	rep->attr.torn = file_is_torn(inode);
	tally_show_doubt(&rep->attr);
	rep->written_unseen = pages_are_written_unseen(ino, node);
	/* A file with writers is unsettled. An inode with no name goes without a recall. */
	rep->leased = !(inode->flags & INODE_UNSETTLED) && inode->attr.nlink && !file_awaits_command(inode) &&
		      lease_grant_attr(ino, node);
	rep->times_leased =
		rep->leased && (!S_ISDIR(inode->attr.mode) || (tally_is_current(ino) && lease_grant_times(ino, node)));
	rep->popular = rep->leased && lease_is_popular(ino, LEASE_ATTR);
}

bool attr_get_at_once(uint64_t ino, uint32_t node, struct attr_rep *rep)
{
	struct inode inode;

	if (inode_get(ino, &inode) || inode.flags & (INODE_UNSETTLED | INODE_CUTTING) || pending_changes_links(ino) ||
	    !tally_is_current(ino))
		return false;
	answer(&inode, node, rep);
	return true;
}

static int get(uint64_t ino, uint32_t node, struct attr_rep *rep)
{
	struct inode inode;
	struct file *file;
	bool in_doubt;
	int err;

	if (attr_get_at_once(ino, node, rep))
		return 0;
	/* The change may have returned to its caller. If that cannot be known, the content is still worth having. */
	in_doubt = pending_changes_links(ino) && pending_wait(&(struct step){ .kind = STEP_LINK, .ino = ino });
	/* Every path through a directory needs its attributes, so a lost shard must not fail this. */
	tally_update(ino);
	file = file_get(ino);
	err = size_read(file, &inode);
	if (!err)
		answer(&inode, node, rep);
	rep->links_in_doubt = in_doubt;
	file_put(file);
	return err;
}

static int serve_get(struct rpc *call)
{
	const struct note_req *req = call->req;
	int err = inode_take_note(req);

	return err ? err : get(req->ino, call->from, call->rep);
}

static int serve_get_rights(struct rpc *call)
{
	const uint64_t ino = ((const struct note_req *)call->req)->ino;
	struct inode inode;

	if (tally_is_current(ino) || pending_changes_links(ino) || inode_get(ino, &inode))
		return serve_get(call);
	tally_update_soon(ino);
	answer(&inode, call->from, call->rep);
	return 0;
}

static int serve_get_recorded(struct rpc *call)
{
	struct inode inode;
	int err = inode_get(((const struct ino_req *)call->req)->ino, &inode);

	if (!err)
		((struct attr_rep *)call->rep)->attr = inode.attr;
	return err;
}

static int get_one_of_many(void *arg, size_t i)
{
	struct rpc *call = arg;
	struct attr_rep *rep = (struct attr_rep *)call->out + i;

	if (get(((const uint64_t *)call->in)[i], call->from, rep))
		*rep = (struct attr_rep){ 0 };
	return 0;
}

static int serve_get_many(struct rpc *call)
{
	size_t count = call->in_len / sizeof(uint64_t);
	const uint64_t *inos = call->in;
	struct attr_rep *reps = call->out;

	if (call->out_cap < count * sizeof(*reps))
		return -EPROTO;
	call->out_len = count * sizeof(*reps);
	for (size_t i = 0; i < count; i++) {
		if (attr_get_at_once(inos[i], call->from, &reps[i]))
			continue;
		if (!((const struct getattr_many_req *)call->req)->at_once)
			return fiber_each(count, GET_WIDTH, get_one_of_many, call);
		reps[i] = (struct attr_rep){ 0 };
	}
	return 0;
}

/* Takes in what the nodes answer, and frees their list. A lost node has nothing to tell. */
static int collect_notes(uint64_t ino, uint32_t op, uint32_t *nodes, size_t count)
{
	struct note_req *notes = xcalloc(count + 1, sizeof(*notes));
	int err = 0, *results = xcalloc(count + 1, sizeof(*results));

	multicast_ask(nodes, count, op, &(struct ino_req){ ino }, results, notes);
	for (size_t i = 0; i < count; i++) {
		const int taken = !results[i] ? inode_take_note(&notes[i]) : node_is_lost(nodes[i]) ? 0 : results[i];

		err = err ? err : taken;
	}
	free(results);
	free(notes);
	free(nodes);
	return err;
}

static int serve_get_settled(struct rpc *call)
{
	const struct note_req *req = call->req;
	const struct file *file = file_find(req->ino);
	size_t count = 0;
	uint32_t *nodes = file ? file_list_nodes(file, true, &count) : NULL;
	const int err = collect_notes(req->ino, OP_DRAIN, nodes, count);

	return err ? err : serve_get(call);
}

static int ask_writers(void *arg)
{
	struct file *file = arg;
	uint32_t *nodes = xcalloc(file->nr_openers + 1, sizeof(*nodes));
	size_t count = 0;

	for (uint32_t i = 0; i < file->nr_openers; i++)
		if (file->openers[i].writes && !node_is_lost(file->openers[i].node))
			nodes[count++] = file->openers[i].node;
	collect_notes(file->ino, OP_ASK_NOTE, nodes, count);
	file->used_bytes = size_count_used(file);
	return 0;
}

/* One round of questions serves all who were waiting when it began. A sole writer's request brings its own note. */
static int serve_stat(struct rpc *call)
{
	const struct note_req *req = call->req;
	struct attr_rep *rep = call->rep;
	struct file *file = file_find(req->ino);
	const struct opener *asker = file ? file_opener(file, call->from) : NULL;
	int err;

	if (!file || !file->nr_writers)
		return serve_get(call);
	file = file_get(req->ino);
	if (file->nr_writers == 1 && asker && asker->writes)
		file->used_bytes = size_count_used(file);
	else
		group_commit_join(&file->stats, ask_writers, file);
	err = serve_get(call);
	if (!err && file->nr_writers && file->used_bytes >= 0)
		rep->attr.used_bytes = (uint64_t)file->used_bytes;
	file_put(file);
	return err;
}

static void drop_setid(struct attr *attr)
{
	attr->mode &= ~(uint32_t)(attr->mode & S_IXGRP ? S_ISUID | S_ISGID : S_ISUID);
}

/* The kernel passes on a whole mode, whatever was typed. A first chmod that changes nothing must mean all of it. */
static bool only_adjusts(const struct attr *attr, uint32_t mode)
{
	const uint32_t changed = (attr->mode ^ mode) & ALLPERMS;

	if (changed & (S_IRWXG | S_IRWXO) & (S_ISDIR(attr->mode) ? ACCESSPERMS : DEFFILEMODE))
		return false;
	return attr->marks & MARK_MODE_CHOSEN ? attr->marks & MARK_MODE_ADJUSTED : changed;
}

static uint16_t marks_after(const struct attr *attr, const struct attr_change *change)
{
	uint32_t marks = attr->marks;

	if (change->what & SET_MARKS)
		return (uint16_t)change->marks;
	if (change->what & SET_MODE) {
		if (only_adjusts(attr, change->mode))
			marks |= MARK_MODE_CHOSEN | MARK_MODE_ADJUSTED;
		else
			marks = (marks & ~(MARK_UMASK | MARK_NO_MODE | MARK_MODE_ADJUSTED)) | MARK_MODE_CHOSEN;
		if (S_ISDIR(attr->mode) && (attr->mode ^ change->mode) & S_ISGID)
			marks = (marks & ~MARK_SETGID_CLEARED) | (attr->mode & S_ISGID ? MARK_SETGID_CLEARED : 0);
	}
	if ((change->what & SET_UID && change->uid != attr->uid) ||
	    (change->what & SET_GID && change->gid != attr->gid))
		marks = (marks & ~MARK_GROUP_LOST) | MARK_OWNER_CHOSEN;
	if (change->what & (SET_SIZE | SET_ATIME_NOW))
		marks &= ~MARK_ATIME_SET;
	return (uint16_t)((change->what & (SET_ATIME | SET_ATIME_NOW)) == SET_ATIME ? marks | MARK_ATIME_SET : marks);
}

static bool is_about_copies(const struct attr_change *change)
{
	return change->what == SET_SAVED || change->what == SET_UNSAVED;
}

static void change_fields(struct inode *inode, const struct attr_change *change, int64_t now)
{
	struct attr *attr = &inode->attr;

	attr->marks = marks_after(attr, change);
	if (change->what & SET_DROP_SETID && !S_ISDIR(attr->mode))
		drop_setid(attr);
	if (change->what & SET_MODE)
		attr->mode = (attr->mode & S_IFMT) | (change->mode & ALLPERMS);
	if (change->what & SET_UID)
		attr->uid = change->uid;
	if (change->what & SET_GID)
		attr->gid = change->gid;
	if (change->what & (SET_ATIME | SET_ATIME_NOW))
		attr->atime_ns = change->what & SET_ATIME_NOW ? now : change->atime_ns;
	if (change->what & (SET_MTIME | SET_MTIME_NOW)) {
		attr->mtime_ns = change->what & SET_MTIME_NOW ? now : change->mtime_ns;
		inode->mtime_set_ns = now;
	}
	if (change->what & SET_LAYOUT)
		attr->layout = change->layout;
	if (change->what & SET_SAVED)
		attr->saved_version = change->saved_version;
	if (change->what & SET_UNSAVED && (attr->saved_version & SAVED_COPY) == change->saved_version)
		attr->saved_version = 0;
	if (!is_about_copies(change))
		attr->ctime_ns = now;
}

static int check_change(const struct inode *inode, const struct attr_change *change)
{
	if (change->what & SET_SIZE && !S_ISREG(inode->attr.mode))
		return S_ISDIR(inode->attr.mode) ? -EISDIR : -EINVAL;
	if (change->what & SET_SIZE && change->size > FILE_MAX_BYTES)
		return -EFBIG;
	if (change->what & SET_LAYOUT && !S_ISDIR(inode->attr.mode))
		return -ENOTDIR;
	return change->what & SET_LAYOUT && change->layout > LAYOUT_STRIPE ? -EINVAL : 0;
}

static int change_locked(struct file *file, const struct attr_change *change)
{
	struct inode inode;
	int err = 0;

	/* Writes through a pin must be seen first, or they would later override the time that is set now. */
	if (file->pin >= PIN_MAP)
		err = size_read_locked(file, &inode);
	if (!err && change->what & SET_SIZE)
		err = size_set_locked(file, change->size, realtime_ns());
	if (!err)
		err = inode_get(file->ino, &inode);
	if (err)
		return err;
	change_fields(&inode, change, realtime_ns());
	return inode_save(&inode);
}

/* It shows in nothing that a kernel caches, and needs no owner. But relays would tell the old mark to whoever asks. */
static int mark_saved(const struct setattr_req *req, uint32_t node, struct attr_rep *rep)
{
	struct lease *barred = lease_is_lent(req->note.ino, LEASE_ATTR) ? lease_bar_attr(req->note.ino, NO_NODE) : NULL;
	struct inode inode;
	int err = inode_get(req->note.ino, &inode);

	if (!err) {
		change_fields(&inode, &req->change, 0);
		err = inode_save(&inode);
	}
	if (barred)
		lease_unbar(barred);
	return err ? err : get(req->note.ino, node, rep);
}

static int serve_set(struct rpc *call)
{
	const struct setattr_req *req = call->req;
	uint32_t origin = req->from_kernel ? call->from : NO_NODE;
	struct inode inode;
	struct file *file;
	int err = inode_take_note(&req->note);

	if (err || is_about_copies(&req->change))
		return err ? err : mark_saved(req, call->from, call->rep);
	if (req->change.what & SET_SIZE)
		backing_before_truncate(req->note.ino);
	tally_update(req->note.ino);
	file = file_get(req->note.ino);
	err = file_lock(file, &inode);
	if (!err) {
		struct lease *barred = lease_bar_attr(file->ino, origin);

		err = check_change(&inode, &req->change);
		if (!err)
			err = change_locked(file, &req->change);
		lease_unbar(barred);
		file_unlock(file);
	}
	if (!err && req->change.what & SET_SIZE) {
		pages_drop(file, MIN(req->change.size, inode.attr.size), 0, origin);
		growth_truncated(file, origin);
	}
	if (!err && req->change.what & SET_MODE && req->change.mode & (S_ISUID | S_ISGID))
		pages_tell_setid(file);
	file_put(file);
	return err ? err : get(req->note.ino, call->from, call->rep);
}

static int serve_announce(struct rpc *call)
{
	const uint32_t node = (uint32_t)((const struct number_rep *)call->req)->value;
	const struct replica_id *ids = call->in;

	for (size_t i = 0; i < call->in_len / sizeof(*ids); i++) {
		struct inode inode;

		replica_holders_add(&ids[i], inode_get(ids[i].ino, &inode) ? VERSION_GONE : inode.attr.version, node);
	}
	return 0;
}

static bool notes_saving(const void *req)
{
	const uint32_t what = ((const struct setattr_req *)req)->change.what;

	return what == SET_SAVED || what == SET_UNSAVED;
}

void attr_serve(void)
{
	rpc_serve(OP_GETATTR, serve_get);
	rpc_serve(OP_STAT, serve_stat);
	rpc_serve(OP_GETATTR_MANY, serve_get_many);
	rpc_serve(OP_GETATTR_SETTLED, serve_get_settled);
	rpc_serve(OP_GETATTR_RECORDED, serve_get_recorded);
	rpc_serve(OP_GETATTR_RIGHTS, serve_get_rights);
	rpc_serve(OP_SETATTR, serve_set);
	rpc_allow_saving(OP_SETATTR, notes_saving);
	rpc_serve(OP_REPLICAS_ANNOUNCE, serve_announce);
}
