/*
 * An inode records the name that it was last given, so one whose parent is lost is easy to find. But a file may have
 * several names, or have lost the recorded one long ago. So the entries that survive are counted too: a file with fewer
 * than its count of links had the others in lost directories or shards.
 */
#include "staging/copy/inode_scan.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/client/lookup.h"
#include "fs/meta/inode.h"
#include "fs/meta/names/pending.h"
#include "fs/meta/names/shard.h"
#include "staging/copy/join.h"

#define ROWS_A_TURN 4096
#define LINKS_A_MESSAGE 512

struct inode_scan {
	struct mover *mover;
	struct inode_link found[LINKS_A_MESSAGE];
	size_t nr_found;
	uint64_t named[ROWS_A_TURN];
	size_t nr_named;
	int err;
	int read_err; /* the scan goes on after this one, to find all that it can */
};

static int by_number(const void *a, const void *b)
{
	const uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;

	return (x > y) - (x < y);
}

static void post(struct inode_scan *scan, uint32_t node, uint32_t op, const void *rows, size_t len)
{
	struct rpc call = { .req = &(struct pass_req){ scan->mover->id }, .in = rows, .in_len = len };

	if (!scan->err && len)
		scan->err = mover_call(scan->mover, node, op, &call);
}

static void post_found(struct inode_scan *scan)
{
	post(scan, leader_of(scan->mover->id), OP_DISCONNECTED, scan->found,
	     scan->nr_found * sizeof(struct inode_link));
	scan->nr_found = 0;
}

static void post_named(struct inode_scan *scan)
{
	const uint64_t *named = scan->named;

	qsort(scan->named, scan->nr_named, sizeof(*named), by_number);
	for (size_t first = 0, end = 0; first < scan->nr_named; first = end) {
		while (end < scan->nr_named && ino_node(named[end]) == ino_node(named[first]))
			end++;
		post(scan, ino_node(named[first]), OP_COUNT_ENTRIES, &named[first], (end - first) * sizeof(*named));
	}
	scan->nr_named = 0;
}

static void add_found(struct inode_scan *scan, const struct inode_link *link)
{
	scan->found[scan->nr_found++] = *link;
	if (scan->nr_found == LINKS_A_MESSAGE)
		post_found(scan);
}

/* Else it is a leftover of a split. */
static bool holds_entry(uint64_t dir, uint64_t hash)
{
	return (home_is_here(dir) || shard_is_final(dir)) && !shard_check(dir, hash);
}

static void count_entry(struct inode_scan *scan, uint64_t dir, struct db_bytes value)
{
	struct inode_link link = { .parent = dir };
	struct entry entry;

	if (value.len < sizeof(entry) ||
	    entry_copy_name(link.name, (const char *)value.data + sizeof(entry), value.len - sizeof(entry)))
		return;
	memcpy(&entry, value.data, sizeof(entry));
	link.ino = entry.ino;
	link.mode = entry.type;
	if (!holds_entry(dir, entry_hash(link.name)))
		return;
	/* No walk comes by the shards of a directory whose home is lost. */
	if (!mover_knows_lost(scan->mover, ino_node(entry.ino)) && !mover_knows_lost(scan->mover, ino_node(dir)))
		scan->named[scan->nr_named++] = entry.ino;
	else if (mover_knows_lost(scan->mover, ino_node(entry.ino)) && S_ISDIR(entry.type))
		add_found(scan, &link);
}

static struct inode_link link_of(const struct inode *inode)
{
	struct inode_link link = { .ino = inode->attr.ino, .parent = inode->attr.parent, .mode = inode->attr.mode };

	memcpy(link.name, inode->name, inode->name_len);
	return link;
}

/* Inodes come in the order of their numbers, so each one's entries are at the start of what is left. */
static uint32_t take_entries(struct entry_count *entries, uint64_t ino)
{
	uint32_t count = 0;

	for (; entries->done < entries->count && entries->inos[entries->done] <= ino; entries->done++)
		count += entries->inos[entries->done] == ino;
	return count;
}

static bool is_in_lost_shard(const struct mover *mover, const struct inode *inode)
{
	const uint64_t dir = inode->attr.parent;

	if (!mover_knows_lost(mover, shard_of(entry_hash(inode->name), job.nr_nodes)))
		return false;
	/* This node may have missed the split, and learns of it so. */
	if (!dir_is_split(dir))
		find_entry(dir, inode->name, &(struct lookup_rep){ 0 });
	return dir_is_split(dir);
}

/* A file that was made or moved during the count has been missed by it. */
static bool is_entered(const struct inode *inode)
{
	struct lookup_rep entry;

	return !find_entry(inode->attr.parent, inode->name, &entry) && entry.ino == inode->attr.ino;
}

static void find_names(struct inode_scan *scan, const struct inode *inode)
{
	const bool is_dir = S_ISDIR(inode->attr.mode), is_sure = name_is_sure(inode);
	const uint32_t nr_names = is_dir ? 1 : inode->attr.nlink;
	const uint32_t nr_entries = take_entries(&scan->mover->entries, inode->attr.ino);
	const uint32_t nr_missing = nr_names - MIN(nr_names, nr_entries);
	struct inode_link link = link_of(inode);
	bool has_lost_one;

	if (mover_knows_lost(scan->mover, ino_node(inode->attr.parent))) {
		has_lost_one = true;
	} else if (is_in_lost_shard(scan->mover, inode)) {
		link.is_exact = is_sure;
		if (link.is_exact)
			add_found(scan, &link);
		has_lost_one = nr_missing > link.is_exact;
		link.is_exact = false;
	} else {
		has_lost_one = !is_dir && nr_missing && (nr_names > 1 || !is_entered(inode));
	}
	if (has_lost_one)
		add_found(scan, &link);
}

static void find_inode(struct inode_scan *scan, uint64_t ino, struct db_bytes unused)
{
	struct inode inode;
	const int err = inode_get(ino, &inode);

	(void)unused;
	if (err && err != -ESTALE)
		scan->read_err = err;
	if (!err && inode.attr.nlink && inode.name_len)
		find_names(scan, &inode);
}

/* `visit` may wait. */
static int scan_table(struct mover *mover, enum db_table table,
		      void (*visit)(struct inode_scan *, uint64_t, struct db_bytes))
{
	struct inode_scan *scan = xcalloc(1, sizeof(*scan));
	struct db_key from = db_key(0, 0);
	struct db_bytes key, value;
	int err = 0;

	scan->mover = mover;
	for (size_t rows = 1; !scan->err && !mover->stop && !(err = db_seek(table, DB_BYTES(from), &key, &value));
	     rows++) {
		from = db_key(db_key_first(key), db_key_second(key) + 1);
		visit(scan, db_key_first(key), value);
		if (rows % ROWS_A_TURN == 0) {
			post_named(scan);
			fiber_yield();
		}
	}
	post_named(scan);
	post_found(scan);
	err = scan->err ? scan->err : scan->read_err ? scan->read_err : unless_absent(err);
	free(scan);
	return err;
}

static int count_entries(struct mover *mover, struct rpc *call)
{
	struct entry_count *entries = &mover->entries;
	const size_t count = call->in_len / sizeof(*entries->inos);

	if (entries->count + count >= entries->room) {
		entries->room = 2 * (entries->count + count) + 1;
		entries->inos = xrealloc(entries->inos, entries->room * sizeof(*entries->inos));
	}
	memcpy(entries->inos + entries->count, call->in, count * sizeof(*entries->inos));
	entries->count += count;
	return 0;
}

static int scan_entries(struct mover *mover, struct rpc *call)
{
	(void)call;
	return scan_table(mover, DB_ENTRIES, count_entry);
}

static int scan_inodes(struct mover *mover, struct rpc *call)
{
	(void)call;
	if (mover->entries.count)
		qsort(mover->entries.inos, mover->entries.count, sizeof(uint64_t), by_number);
	return scan_table(mover, DB_INODES, find_inode);
}

static int tell_link(struct mover *mover, struct rpc *call)
{
	const struct inode_link_req *req = call->req;
	struct inode_link link;
	struct inode inode;
	const int err = inode_get(req->ino, &inode);

	(void)mover;
	if (err)
		return err;
	link = link_of(&inode);
	return rpc_answer(call, &link, sizeof(link));
}

/* Each of the requests begins with the pass. */
static int serve_joined(struct rpc *call, int (*handler)(struct mover *mover, struct rpc *call))
{
	struct mover *mover;
	int err = mover_get(*(const uint64_t *)call->req, &mover);

	if (err)
		return err;
	err = handler(mover, call);
	mover_put(mover);
	return err;
}

static int serve_scan_entries(struct rpc *call)
{
	return serve_joined(call, scan_entries);
}

static int serve_count_entries(struct rpc *call)
{
	return serve_joined(call, count_entries);
}

static int serve_scan_inodes(struct rpc *call)
{
	return serve_joined(call, scan_inodes);
}

static int serve_inode_link(struct rpc *call)
{
	return serve_joined(call, tell_link);
}

void inode_scan_init(void)
{
	staging_serve(OP_SCAN_ENTRIES, serve_scan_entries);
	staging_serve(OP_COUNT_ENTRIES, serve_count_entries);
	staging_serve(OP_SCAN_INODES, serve_scan_inodes);
	staging_serve(OP_INODE_LINK, serve_inode_link);
}
