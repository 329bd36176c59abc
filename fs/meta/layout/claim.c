#include "fs/meta/layout/claim.h"

#include "fs/base/crash.h"
#include "fs/cluster/job.h"
#include "fs/db/db.h"
#include "fs/meta/coherence/growth.h"
#include "fs/meta/coherence/lease.h"
#include "fs/meta/coherence/session.h"
#include "fs/meta/layout/deal.h"
#include "fs/meta/layout/disown.h"
#include "fs/meta/layout/place.h"
#include "fs/proto/backing.h"

static void count_writer(struct file *file, uint32_t node)
{
	struct opener *opener = file_add_opener(file, node);

	file->resting_version = 0;
	if (opener->writes)
		return;
	file->nr_writable += !opener->writable;
	opener->writable = opener->writes = true;
	file->nr_writers++;
}

/* Opens a change of the database, in which the caller puts the inode. */
static int begin_writing(struct file *file, uint32_t node, struct inode *inode)
{
	int err = file_adopt_cached(file);

	if (err)
		return err;
	/* Nothing waits between the end of the bar and the mark that the file is unsettled. */
	if (!file->nr_writers)
		lease_unbar(lease_bar_attr(file->ino, NO_NODE));
	err = inode_begin(file->ino, inode, DB_GROWS);
	if (err)
		return err;
	if (!file->nr_writers)
		backing_note_inode(file->ino);
	count_writer(file, node);
	inode->flags = (inode->flags | INODE_UNSETTLED | INODE_TORN) & ~INODE_BACKED;
	if (inode->flags & INODE_AT_HOME)
		owner_add(file->ino, inode_home_volume(inode));
	return 0;
}

int claim_restore_writer(struct file *file, uint32_t node)
{
	struct inode inode;
	int err = begin_writing(file, node, &inode);

	if (err)
		return err;
	inode.attr.version++;
	inode_put(&inode);
	return db_commit();
}

int claim_add_unseen_writer(struct file *file, uint32_t node)
{
	struct inode inode;
	int err = begin_writing(file, node, &inode);

	if (err)
		return err;
	inode.flags |= INODE_UNSEEN;
	file->was_pinned = true;
	inode_put(&inode);
	return db_commit();
}

int claim_end_ahead(struct file *file, uint32_t node, struct give_back unused)
{
	struct opener *opener = file_opener(file, node);
	struct inode inode;
	int err;

	if (!opener)
		return 0;
	unused.first = MAX(unused.first, opener->ahead_first);
	unused.end = MIN(unused.end, opener->ahead_end);
	opener->ahead_first = opener->ahead_end = 0;
	if (unused.first >= unused.end)
		return 0;
	err = inode_begin(file->ino, &inode, DB_FREES);
	if (err)
		return err;
	chunkmap_set(&inode, unused.first, unused.end, NO_NODE);
	return db_commit();
}

int claim_clear_the_way(struct file *file, uint64_t first, uint64_t end)
{
	const struct ino_req req = { file->ino };
	int err = 0;

	/* Openers may be added during a call, but only the mutex's holder removes one. */
	for (uint32_t i = 0; i < file->nr_openers && !err; i++) {
		struct opener opener = file->openers[i];
		struct give_back unused;

		if (opener.ahead_first >= end || opener.ahead_end <= first)
			continue;
		err = rpc_ask(opener.node, OP_GIVE_BACK, &req, &unused);
		if (!err)
			err = claim_end_ahead(file, opener.node, unused);
	}
	return err;
}

static void give(const struct inode *inode, uint64_t first, uint64_t end, uint32_t volume)
{
	if (owner_is_stale(inode->attr.ino, volume))
		volume = volume_of(job.self, volume_disk(volume));
	chunkmap_set(inode, first, end, volume);
	owner_add(inode->attr.ino, volume);
}

static void give_dealt(const struct inode *inode, const struct deal *deal)
{
	for (size_t i = 0; i < deal->count; i++)
		give(inode, deal->chunks[i], deal->chunks[i] + 1, deal_volume(inode, deal, i));
}

/* Returns what was claimed ahead. */
static struct extent fill_holes(struct file *file, const struct inode *inode, const struct claim_req *req,
				uint32_t volume, uint32_t ahead)
{
	struct extent holes, extra = { 0 };

	for (uint64_t at = req->first; chunkmap_find_holes(inode, at, req->end, &holes); at = holes.end) {
		give(inode, holes.first, holes.end, volume);
		deal_count(file, volume_node(volume), holes.end - holes.first);
	}
	if (chunkmap_find_holes(inode, req->end, MIN(req->end + ahead, FILE_MAX_CHUNKS), &holes) &&
	    holes.first == req->end) {
		extra = holes;
		give(inode, extra.first, extra.end, volume);
	}
	return extra;
}

int claim_chunks(struct file *file, uint32_t node, const struct claim_req *req)
{
	bool full = req->disk >= job.nr_disks;
	uint32_t target = full ? place_guess_room((req->end - req->first) * CHUNK_BYTES) : volume_of(node, req->disk);
	struct extent ahead = { 0 };
	struct inode inode;
	struct deal deal;
	bool is_dealt;
	int err = claim_clear_the_way(file, req->first, req->end);

	if (err)
		return err;
	disown_lost(file);
	if (!full && !node_is_lost(node))
		err = disown_cut_stale(file->ino, target);
	if (err)
		return err;
	is_dealt = deal_plan(file, node, req, &deal);
	err = begin_writing(file, node, &inode);
	if (err)
		return err;
	if (target == NO_VOLUME)
		target = volume_of(node, 0);
	if (file->pin)
		give(&inode, 0, req->end, file->pin_volume);
	else if (is_dealt)
		give_dealt(&inode, &deal);
	else if (inode.attr.layout == LAYOUT_LOCAL && (full || node != job.self))
		fill_holes(file, &inode, req, volume_of(job.self, req->first % job.nr_disks), 0);
	else
		ahead = fill_holes(file, &inode, req, target,
				   full || owner_is_stale(file->ino, target) ? 0 : MIN(req->ahead, MAX_AHEAD_CHUNKS));
	inode.attr.version++;
	inode_put(&inode);
	crash_point("claim-begun");
	err = db_commit();
	crash_point("claim-recorded");
	if (!err && ahead.end) {
		file_opener(file, node)->ahead_first = ahead.first;
		file_opener(file, node)->ahead_end = ahead.end;
	}
	return err;
}

int claim_list(struct file *file, const struct inode *inode, uint64_t first, struct extent *extents, size_t most)
{
	struct extent extent;
	size_t count = 0;
	int err = 0;

	for (; count < most && !(err = chunkmap_find(inode, first, &extent)); first = extent.end) {
		const struct opener *owner = file->nr_writers && !volume_is_backing(extent.volume)
						     ? file_opener(file, volume_node(extent.volume))
						     : NULL;

		if (owner && owner->ahead_first < extent.end && owner->ahead_end > extent.first) {
			extent.first = MAX(extent.first, first);
			extent.tentative = extent.first >= owner->ahead_first && extent.first < owner->ahead_end;
			if (extent.first < owner->ahead_end)
				extent.end = MIN(extent.end, extent.tentative ? owner->ahead_end : owner->ahead_first);
		}
		file->was_read |= !volume_is_backing(extent.volume);
		extents[count++] = extent;
	}
	return unless_absent(err) ? err : (int)count;
}

static int reply_with_map(struct file *file, uint64_t first, struct rpc *call)
{
	struct map_rep *rep = call->rep;
	struct inode inode;
	const int err = inode_get(file->ino, &inode);
	const int count = err ? err : claim_list(file, &inode, first, call->out, call->out_cap / sizeof(struct extent));

	if (count < 0)
		return count;
	rep->generation = inode.attr.generation;
	rep->watched = file->nr_caching != 0;
	call->out_len = (size_t)count * sizeof(struct extent);
	return 0;
}

static int map_locked(struct file *file, struct inode *inode, struct rpc *call)
{
	(void)inode;
	return reply_with_map(file, ((const struct map_req *)call->req)->first, call);
}

static int claim_locked(struct file *file, struct inode *inode, struct rpc *call)
{
	const struct claim_req *req = call->req;
	int err;

	(void)inode;
	if (req->first > req->end || req->end > FILE_MAX_CHUNKS || req->end - req->first > MAX_CLAIM_CHUNKS)
		return -EPROTO;
	err = session_check_serial(call->from, req->serial);
	if (!err)
		err = claim_end_ahead(file, call->from, req->unused_chunks);
	if (!err)
		err = claim_chunks(file, call->from, req);
	if (!err)
		((struct map_rep *)call->rep)->shared = growth_is_reported_by(file, call->from);
	return err ? err : reply_with_map(file, req->first, call);
}

static int serve_map(struct rpc *call)
{
	return file_serve_locked(call, map_locked);
}

static int serve_claim(struct rpc *call)
{
	int err = session_admit_once(call->from, ((const struct claim_req *)call->req)->serial);

	return err ? err : file_serve_locked(call, claim_locked);
}

void claim_serve(void)
{
	rpc_serve(OP_MAP, serve_map);
	rpc_serve(OP_CLAIM, serve_claim);
}
