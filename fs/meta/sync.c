#include "fs/meta/sync.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/cluster/job.h"
#include "fs/db/journal.h"
#include "fs/meta/coherence/pages.h"
#include "fs/meta/layout/chunkmap.h"
#include "fs/meta/names/shard.h"
#include "fs/meta/xattr.h"
#include "fs/net/broadcast.h"
#include "fs/net/funnel.h"
#include "fs/proto/names.h"
#include "fs/proto/protocol.h"

#define SYNC_WIDTH 64
/* Directories that move meanwhile could lead round in a circle. */
#define MAX_DEPTH 65536

/* The other nodes whose inodes have got names here since we last had them flush. */
static struct {
	uint8_t homes[JOB_MAX_NODES / NBBY];
	struct group_commit syncs;
} named;

struct climb {
	struct table_link by_dir;
	unsigned int refs;
	struct group_commit walks;
};

static struct table climbs;

static bool is_marked(uint64_t ino)
{
	struct db_bytes value;

	return xattr_get(ino, XATTR_SYNCED, &value) != -ENOENT;
}

static int put_mark(const struct inode *inode, uint64_t size)
{
	struct sync_mark mark = { .size = size, .parent = inode->attr.parent };
	const size_t len = offsetof(struct sync_mark, name) + inode->name_len;
	struct db_bytes old;
	int err;

	memcpy(mark.name, inode->name, inode->name_len);
	if (!xattr_get(inode->attr.ino, XATTR_SYNCED, &old) && old.len == len && !memcmp(old.data, &mark, len))
		return 0;
	err = db_begin(DB_FREES);
	if (err)
		return err;
	xattr_put(inode->attr.ino, XATTR_SYNCED, &mark, len);
	return db_commit();
}

/* So that a resume notices if the object of a file that was still being written has become shorter. */
static int record_length(struct inode *inode, uint32_t volume, uint64_t length)
{
	struct owner owner;
	int err = inode->flags & INODE_UNSETTLED ? owner_get(inode->attr.ino, volume, &owner) : -ENOENT;

	if (err || owner.vacant || owner.length >= length)
		return unless_absent(err);
	err = db_begin(DB_FREES);
	if (err)
		return err;
	owner.length = length;
	owner_put(inode->attr.ino, &owner);
	inode->attr.size = MAX(inode->attr.size, length);
	inode_put(inode);
	return db_commit();
}

/* Owners give the length that they had before they flushed. A truncation meanwhile makes that meaningless. */
static int sync_objects(const struct inode *before)
{
	const struct object_req req = { .ino = before->attr.ino, .action = OBJECT_SYNC };
	struct owners owners = { 0 };
	uint64_t size = before->attr.size;
	struct inode now;
	int err = owners_ask(&req, &owners);

	/* The backing directory has flushed it too, so a node that is lost does not matter. */
	if (err == -EIO && before->flags & INODE_BACKED)
		owners.count = err = 0;
	err = err ? err : inode_get(req.ino, &now);
	if (!err && now.attr.generation == before->attr.generation && !(before->flags & INODE_CUTTING)) {
		for (size_t i = 0; i < owners.count && !err; i++) {
			size = MAX(size, owners.reps[i].length);
			err = record_length(&now, owners.rows[i].volume, owners.reps[i].length);
		}
	}
	err = err ? err : put_mark(&now, MIN(size, now.attr.size));
	owners_free(&owners);
	return err;
}

static struct entry_req name_of(const struct inode *inode)
{
	if (inode->attr.ino == ROOT_INO)
		return (struct entry_req){ 0 };
	return (struct entry_req){ inode->attr.ino, inode->attr.parent, entry_hash(inode->name) };
}

static int check_entered(const struct entry_req *name)
{
	const struct db_key key = db_key(name->dir, name->hash);
	struct entry entry = { 0 };
	struct db_bytes value;
	int err = shard_check(name->dir, name->hash);

	if (err)
		return err == -EREMOTE && entry_node(name->dir, name->hash) == job.self ? -ESTALE : err;
	err = db_get(DB_ENTRIES, DB_BYTES(key), &value);
	if (!err)
		memcpy(&entry, value.data, MIN(value.len, sizeof(entry)));
	if (unless_absent(err))
		return err;
	return entry.ino == name->ino ? 0 : -ESTALE;
}

/*
 * Follows the path upwards while it is this node's, flushes, and answers with the next name. -ESTALE if it breaks. Once
 * an entry has been found, its hash is 0, and the directory's home goes on.
 */
static int serve_sync_path(struct rpc *call)
{
	struct entry_req *name = call->rep;
	struct inode dir;
	int err = 0;

	*name = *(const struct entry_req *)call->req;
	for (size_t depth = 0; !err && name->ino; depth++) {
		if (depth && entry_node(name->dir, name->hash) != job.self)
			break;
		err = depth == MAX_DEPTH ? -ESTALE : name->hash ? check_entered(name) : 0;
		name->hash = 0;
		if (err || !home_is_here(name->dir))
			break;
		err = inode_get(name->dir, &dir);
		if (err)
			return err;
		err = put_mark(&dir, 0);
		*name = name_of(&dir);
	}
	return err ? err : journal_sync();
}

/* A node that is lost may hold nothing of the file. */
static int sync_node(void *arg, size_t node)
{
	struct entry_req none = { 0 };
	int err = rpc_ask((uint32_t)node, OP_SYNC_PATH, &none, &none);

	(void)arg;
	return node_is_lost((uint32_t)node) ? 0 : err;
}

void sync_note_entry(uint64_t ino)
{
	if (!home_is_here(ino))
		setbit(named.homes, ino_node(ino) % JOB_MAX_NODES);
}

static int sync_home(void *arg, size_t node)
{
	int err;

	if (isclr(named.homes, node))
		return 0;
	clrbit(named.homes, node);
	err = sync_node(arg, node);
	if (err || node_is_lost((uint32_t)node))
		setbit(named.homes, node);
	return err;
}

static int sync_homes(void *arg)
{
	return fiber_each(job.nr_nodes, SYNC_WIDTH, sync_home, arg);
}

/* Any node may hold an entry of a split directory, or have made one. */
static int sync_all(bool skips_lost)
{
	struct broadcast broadcast = broadcast_begin();
	int err = 0;

	broadcast_call(&broadcast,
		       &(struct broadcast_call){ .op = OP_SYNC_PATH, .end = job.nr_nodes, .insists = true });
	for (uint32_t node = 0; node < job.nr_nodes && !err; node++)
		err = skips_lost && node_is_lost(node) ? 0 : broadcast.nodes[node].result;
	broadcast_end(&broadcast);
	return err;
}

/* Has the node that holds `name` go as far as it can, and replaces it with the next one. */
static int sync_name(struct entry_req *name)
{
	const struct entry_req asked = *name;
	struct rpc call = { .req = &asked, .rep = name };

	return asked.hash ? entry_call(asked.dir, asked.hash, OP_SYNC_PATH, &call)
			  : home_call(asked.dir, OP_SYNC_PATH, &call);
}

/* The same, for a directory's name. Every node's files may have that on their path. */
static int sync_shared_name(struct entry_req *name)
{
	const struct entry_req asked = *name;
	const uint32_t node = asked.hash ? entry_node(asked.dir, asked.hash) : ino_node(asked.dir);
	const int err = funnel_call(node, OP_SYNC_PATH, &(struct rpc){ .req = &asked, .rep = name });

	return err == -EREMOTE || err == -ENOSPC ? sync_name(name) : err;
}

static int sync_upwards(void *start)
{
	struct entry_req name = *(const struct entry_req *)start;
	int err = 0;

	for (size_t calls = 0; !err && name.ino; calls++)
		err = calls < MAX_DEPTH ? sync_shared_name(&name) : -ESTALE;
	return err;
}

/* One walk from a split directory's home serves all of this node's files that were waiting when it began. */
static int sync_upwards_together(struct entry_req *start)
{
	struct climb *climb = table_find(&climbs, start->dir, 0, struct climb, by_dir);
	int err;

	if (!climb) {
		climb = xcalloc(1, sizeof(*climb));
		table_insert(&climbs, &climb->by_dir, start->dir, 0);
	}
	climb->refs++;
	err = group_commit_join(&climb->walks, sync_upwards, start);
	if (!--climb->refs) {
		table_remove(&climbs, &climb->by_dir);
		free(climb);
	}
	return err;
}

/* An inode knows only its latest name. Its others may be with any node. */
static int sync_names(const struct inode *inode)
{
	struct entry_req name = name_of(inode);
	int err = !name.ino ? 0 : S_ISDIR(inode->attr.mode) ? sync_shared_name(&name) : sync_name(&name);

	if (!err && name.ino)
		err = name.hash ? sync_upwards(&name) : sync_upwards_together(&name);
	if (err == -ESTALE || (!err && !S_ISDIR(inode->attr.mode) && inode->attr.nlink > 1))
		return sync_all(true);
	return err;
}

/* While it is in use, a file's path is followed again only if its own names have changed. */
static int sync_path(struct file *file, const struct inode *inode)
{
	const uint64_t names = table_hash(table_hash(inode->attr.parent, entry_hash(inode->name)), inode->attr.nlink);
	int err = !inode->attr.nlink || file->synced_names == names ? 0 : sync_names(inode);

	if (!err)
		file->synced_names = names;
	return err;
}

static int sync_file(void *arg)
{
	struct file *file = arg;
	struct inode inode;
	int err = inode_get(file->ino, &inode);

	err = err ? err : sync_objects(&inode);
	err = err ? err : sync_path(file, &inode);
	if (!err && S_ISDIR(inode.attr.mode))
		err = dir_is_split(file->ino) ? sync_all(false) : group_commit_join(&named.syncs, sync_homes, NULL);
	/* It has been removed. */
	if (err == -ESTALE)
		err = 0;
	return err ? err : journal_sync();
}

static int serve_sync(struct rpc *call)
{
	const struct note_req *req = call->req;
	struct file *file = file_get(req->ino);
	int err = inode_take_note(req);

	pages_drop_unseen(file, call->from);
	if (!err)
		err = group_commit_join(&file->syncs, sync_file, file);
	file_put(file);
	return err ? err : (int)file_count_writable(req->ino);
}

void sync_serve(void)
{
	rpc_serve(OP_SYNC, serve_sync);
	rpc_serve(OP_SYNC_PATH, serve_sync_path);
}

void sync_before_freeing(uint64_t ino)
{
	if (is_marked(ino))
		journal_sync();
}

void sync_before_evicting(uint64_t ino)
{
	if (!is_marked(ino) || db_begin(DB_FREES))
		return;
	xattr_delete(ino, XATTR_SYNCED);
	db_commit();
	journal_sync();
}

static size_t add_node(uint32_t *nodes, size_t count, uint32_t node)
{
	for (size_t i = 0; i < count; i++)
		if (nodes[i] == node)
			return count;
	nodes[count] = node;
	return count + 1;
}

size_t sync_list_nodes(const uint64_t *inos, size_t count, uint32_t *nodes)
{
	size_t nr_nodes = 0;

	for (size_t i = 0; i < count; i++) {
		struct inode inode;

		if (is_marked(inos[i]) && !inode_get(inos[i], &inode) && S_ISREG(inode.attr.mode)) {
			struct shard shard;

			nr_nodes = add_node(nodes, add_node(nodes, nr_nodes, job.self), ino_node(inode.attr.parent));
			/* Every node has a record, also one that has missed the news of the split. */
			if (!shard_get(inode.attr.parent, &shard))
				nr_nodes = add_node(nodes, nr_nodes, shard_of(entry_hash(inode.name), job.nr_nodes));
		}
	}
	return nr_nodes;
}

static int sync_unless_quiet(void *nodes, size_t i)
{
	const uint32_t node = ((const uint32_t *)nodes)[i];

	if (!node_is_quiet(node))
		sync_node(NULL, node);
	return 0;
}

void sync_nodes(const uint32_t *nodes, size_t count)
{
	fiber_each(count, SYNC_WIDTH, sync_unless_quiet, (void *)nodes);
}
