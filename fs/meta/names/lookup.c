#include "fs/meta/names/lookup.h"

#include <string.h>
#include <sys/stat.h>

#include "fs/cluster/job.h"
#include "fs/meta/attr.h"
#include "fs/meta/coherence/lease.h"
#include "fs/meta/inode.h"
#include "fs/meta/names/entry.h"
#include "fs/meta/names/pending.h"
#include "fs/meta/names/shard.h"
#include "fs/meta/names/tally.h"
#include "fs/net/rpc.h"

static int get_directory(uint64_t ino, struct inode *dir)
{
	int err = inode_get(ino, dir);

	if (err)
		return err == -ESTALE ? -ENOENT : err;
	return S_ISDIR(dir->attr.mode) ? 0 : -ENOTDIR;
}

/* A shard stands for its directory, with times of its own. */
static int get_shard(uint64_t ino, struct inode *dir)
{
	struct shard shard;
	const int err = shard_get(ino, &shard);

	if (!err)
		*dir = (struct inode){ .attr = { .nlink = 2, .ctime_ns = shard.changed_ns } };
	return err == -ENOENT ? -EREMOTE : err;
}

/* Until it has been listed, a directory can gain names from the backing directory, and no change bars those. */
static bool is_quiet(const struct inode *dir)
{
	return dir->attr.nlink && !(dir->flags & INODE_UNLISTED) && dir->attr.ctime_ns < realtime_ns() - QUIET_NS;
}

static int answer_absent(uint64_t ino, const char *name, bool may_lease, struct rpc *call)
{
	struct lookup_rep *rep = call->rep;
	struct inode dir;
	int err = held_as_shard(ino) ? get_shard(ino, &dir) : get_directory(ino, &dir);

	if (err)
		return err;
	rep->leased = may_lease && is_quiet(&dir) && lease_grant_name(ino, entry_hash(name), false, call->from);
	rep->popular = lease_is_popular(ino, entry_hash(name));
	return rep->leased ? 0 : -ENOENT;
}

static int serve_lookup(struct rpc *call)
{
	const struct ino_req *req = call->req;
	struct lookup_rep *rep = call->rep;
	struct step probe = { .kind = STEP_ENTRY, .dir = req->ino, .name_len = (uint32_t)call->in_len };
	struct attr_rep attr;
	struct entry entry;
	int err = entry_copy_name(probe.name, call->in, call->in_len);

	if (!err)
		err = entry_import(req->ino, probe.name);
	if (!err)
		err = pending_wait(&probe);
	if (err)
		return err;
	err = entry_get(req->ino, probe.name, &entry);
	if (err)
		return err == -EIO || err == -EREMOTE ? err : answer_absent(req->ino, probe.name, err == -ENOENT, call);
	rep->ino = entry.ino;
	rep->type = entry.type;
	rep->leased = lease_grant_name(req->ino, entry_hash(probe.name), S_ISDIR(entry.type), call->from);
	rep->popular = lease_is_popular(req->ino, entry_hash(probe.name));
	if (home_is_here(entry.ino) && call->out_cap >= sizeof(attr) &&
	    attr_get_at_once(entry.ino, call->from, &attr)) {
		memcpy(call->out, &attr, sizeof(attr));
		call->out_len = sizeof(attr);
	}
	return 0;
}

static int list_entries(const struct inode *dir, struct rpc *call)
{
	const struct list_req *req = call->req;
	bool leases_own, ends = true;
	uint64_t cookie;
	int count = 0;

	if (req->is_ahead && (dir->flags & INODE_UNLISTED || lease_is_contended(req->dir)))
		return -EBUSY;
	/* Were each of the nodes that fill a directory to lease all its names, each removal would have to call them
	 * all. */
	leases_own = req->is_ahead && call->from != job.self && dir->attr.ctime_ns > realtime_ns() - LEASE_NS;
	if (req->cookie < INT64_MAX)
		count = entry_list(req, call, leases_own, &ends, &cookie);
	((struct list_rep *)call->rep)->ends = ends;
	return count;
}

static int serve_list(struct rpc *call)
{
	const struct list_req *req = call->req;
	struct list_rep *rep = call->rep;
	struct inode dir;
	int count = req->is_ahead ? 0 : entry_import(req->dir, NULL);

	pending_catch_up(req->dir);
	if (!count)
		count = get_directory(req->dir, &dir);
	if (count)
		return count;
	rep->is_split = dir_is_split(req->dir);
	if (!rep->is_split)
		count = list_entries(&dir, call);
	rep->leased =
		count >= 0 && is_quiet(&dir) && tally_is_current(req->dir) && lease_grant_listing(req->dir, call->from);
	return count;
}

static int serve_list_shard(struct rpc *call)
{
	const struct list_req *req = call->req;
	struct inode dir;
	int err;

	pending_catch_up(req->dir);
	err = held_as_shard(req->dir) ? shard_check(req->dir, req->cookie + 1) : -EREMOTE;
	err = err ? err : get_shard(req->dir, &dir);
	return err ? err : list_entries(&dir, call);
}

static int serve_parent(struct rpc *call)
{
	const struct ino_req *req = call->req;
	const struct step probe = { .kind = STEP_MOVE, .ino = req->ino };
	struct number_rep *rep = call->rep;
	struct inode inode;
	int err = pending_wait(&probe);

	if (!err)
		err = inode_get(req->ino, &inode);
	if (!err)
		rep->value = inode.attr.parent;
	return err;
}

void lookup_serve(void)
{
	rpc_serve(OP_LOOKUP, serve_lookup);
	rpc_serve(OP_LIST, serve_list);
	rpc_serve(OP_SHARD_LIST, serve_list_shard);
	rpc_serve(OP_PARENT, serve_parent);
}
