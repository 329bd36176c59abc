/*
 * A name is imported only if the mount has never heard of it: it has no entry, no name in the backing index and no
 * note. So what was removed on the mount stays removed while the backing directory still has it.
 */
#include "staging/writeback/import.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/meta/coherence/lease.h"
#include "fs/meta/names/entry.h"
#include "fs/meta/names/pending.h"
#include "fs/meta/xattr.h"
#include "fs/proto/local.h"
#include "staging/writeback/backing_io.h"
#include "staging/writeback/import_internal.h"
#include "staging/writeback/oplog.h"
#include "staging/writeback/watch.h"

#define CHANGE_BYTES_PER_NAME (4 * KIB)
#define CHANGE_MOST_BYTES (64 * KIB)
#define ROOM_TRIES 8

/* Names that are being looked at. */
struct import_batch {
	struct list link;
	uint64_t dir;
	size_t count;
	const char *names[GROUP_MOST];
	bool overtaken[GROUP_MOST];
	struct stat_query queries[GROUP_MOST];
	uint64_t relinked[GROUP_MOST]; /* inodes whose link count has risen */
};

static struct list groups;

void import_overtaken(uint64_t dir, const char *name)
{
	list_for_each(group, &groups, struct import_batch, link)
		for (size_t i = 0; group->dir == dir && i < group->count; i++)
			group->overtaken[i] |= !strcmp(group->names[i], name);
}

bool import_is_unlisted(uint64_t dir)
{
	struct inode inode;

	return !inode_get(dir, &inode) && inode.flags & INODE_UNLISTED && inode.attr.nlink;
}

static bool is_unheard_of(uint64_t dir, const char *name)
{
	struct backing_dentry dentry;
	struct entry entry;
	uint64_t hash;
	uint32_t tag;

	return !temp_name_parse(name, &tag, &hash) && !name_is_hidden(name) &&
	       entry_get(dir, name, &entry) == -ENOENT && !index_lookup(dir, name, &dentry) &&
	       !changelog_has_entry(dir, name);
}

static void take_attrs(struct inode *inode, const struct stamp *stamp)
{
	struct attr *attr = &inode->attr;

	attr->mode = stamp->mode;
	attr->marks = 0;
	attr->uid = stamp->uid;
	attr->gid = stamp->gid;
	attr->atime_ns = stamp->atime_ns;
	attr->mtime_ns = stamp->mtime_ns;
	attr->ctime_ns = stamp->ctime_ns;
	attr->version = attr->saved_version = 1;
	attr->nlink = S_ISDIR(stamp->mode) ? MAX(stamp->nlink, 2) : 1;
	attr->size = S_ISDIR(stamp->mode) ? DIR_BYTES : stamp->size;
	attr->used_bytes = S_ISREG(stamp->mode) ? stamp->used_bytes : 0;
	attr->unseen_links = S_ISREG(stamp->mode) && stamp->nlink ? stamp->nlink - 1 : 0;
	inode->flags |= S_ISDIR(stamp->mode) ? INODE_UNLISTED : 0;
}

/* The kernel judges by owner and mode alone, and lets the owner of a sticky directory remove anything. */
static void show_granted(struct attr *attr, uint32_t granted)
{
	if (S_ISDIR(attr->mode) && attr->mode & S_ISVTX) {
		attr->mode |= granted;
		return;
	}
	attr->uid = geteuid();
	attr->mode = (attr->mode & ~(S_IRWXU | S_ISUID)) | granted << 6;
}

void import_shape(struct inode *inode, const struct stat_query *query, uint32_t revision_flags)
{
	const struct item item = { .data_len = query->data_len, .xattrs_len = query->xattrs_len };
	const uint64_t ino = inode->attr.ino;
	struct revision revision = { .ino = ino, .flags = revision_flags, .version = 1, .stamp = query->stamp };
	struct xattr xattr;

	take_attrs(inode, &query->stamp);
	inode->flags |= INODE_HAS_NAME;
	if (query->granted && !job.allow_other)
		show_granted(&inode->attr, query->granted);
	if (S_ISREG(inode->attr.mode))
		backing_fill(inode);
	if (query->data_len) {
		inode->attr.size = query->data_len - 1;
		xattr_put(ino, XATTR_TARGET, query->data, inode->attr.size);
	}
	for (size_t done = 0; query->xattrs_len && xattrs_next(xattrs_of(&item, query->data), &done, &xattr);) {
		xattr_put(ino, xattr.name, xattr.value, xattr.len);
		inode->attr.marks |= xattr_is_acl(xattr.name) ? MARK_ACL : 0;
	}
	watch_note_current(&inode->attr);
	revision.applied = applied_of(&inode->attr, changelog_xattr_sum(ino));
	revision.unseen_subdirs = S_ISDIR(inode->attr.mode) ? inode->attr.nlink - 2 : 0;
	revision_put(&revision);
}

/* Within a change: if the file is here already under another name, gives it one more link. Returns it, or 0. */
static uint64_t join(const struct stamp *stamp)
{
	const struct index_key key = index_key(KEY_LINKED, stamp->dev, stamp->ino, 0);
	struct revision revision;
	struct inode inode;
	uint64_t ino;

	if (db_read(DB_BACKING, DB_BYTES(key), &ino, sizeof(ino)) || inode_get(ino, &inode) || !inode.attr.nlink ||
	    !revision_latest(ino, &revision) || revision.number || revision.stamp.ino != stamp->ino ||
	    revision.stamp.size != stamp->size || revision.stamp.mtime_ns != stamp->mtime_ns)
		return 0;
	inode.attr.nlink++;
	inode.attr.unseen_links -= inode.attr.unseen_links != 0;
	inode_put(&inode);
	/* A pass that is writing the file does not know this name. */
	if (S_ISREG(inode.attr.mode) && !(inode.flags & INODE_BACKED))
		changelog_note_inode(ino);
	return ino;
}

static void mark_twin(uint64_t ino)
{
	struct revision revision;

	if (!revision_get(ino, 0, &revision))
		return;
	revision.flags |= REVISION_TWIN;
	revision_put(&revision);
}

/* Within a change: the file's further names are to join this inode. */
static void note_linked(const struct stamp *stamp, uint64_t ino)
{
	const struct index_key key = index_key(KEY_LINKED, stamp->dev, stamp->ino, 0);
	uint64_t earlier;

	if (!db_read(DB_BACKING, DB_BYTES(key), &earlier, sizeof(earlier))) {
		mark_twin(earlier);
		mark_twin(ino);
	}
	db_put(DB_BACKING, DB_BYTES(key), DB_BYTES(ino));
}

/* Within a change. The link count that a directory came with has counted its subdirectories, as a rule. */
static bool count_subdir(uint64_t dir)
{
	struct revision revision;
	struct inode inode;

	if (revision_get(dir, 0, &revision) && revision.unseen_subdirs) {
		revision.unseen_subdirs--;
		revision_put(&revision);
		return false;
	}
	if (inode_get(dir, &inode))
		return false;
	inode.attr.nlink++;
	inode_put(&inode);
	return true;
}

static void put_name(struct import_batch *group, size_t i, uint64_t ino, uint32_t layout)
{
	const struct stamp *stamp = &group->queries[i].stamp;
	const bool linked = !S_ISDIR(stamp->mode) && stamp->nlink > 1;
	struct inode inode = { .attr = { .ino = ino, .parent = group->dir, .layout = layout } };
	struct backing_dentry dentry;

	group->relinked[i] = linked ? join(stamp) : 0;
	if (group->relinked[i]) {
		ino = group->relinked[i];
	} else {
		inode.name_len = (uint32_t)strlen(group->names[i]);
		memcpy(inode.name, group->names[i], inode.name_len);
		import_shape(&inode, &group->queries[i], 0);
		inode_put(&inode);
		if (linked)
			note_linked(stamp, ino);
	}
	if (S_ISDIR(stamp->mode) && count_subdir(group->dir))
		group->relinked[i] = group->dir;
	entry_set(group->dir, group->names[i], (struct entry){ .ino = ino, .type = stamp->mode & S_IFMT });
	dentry = dentry_make(group->dir, group->names[i], ino, 0, stamp->mode);
	index_put(&dentry);
}

static bool is_wanted(const struct import_batch *group, size_t i)
{
	const uint32_t mode = group->queries[i].stamp.mode;
	struct step probe = { .kind = STEP_ENTRY, .dir = group->dir, .name_len = (uint32_t)strlen(group->names[i]) };

	memcpy(probe.name, group->names[i], probe.name_len);
	/* A change that holds the name has found it missing, and comes first. */
	return !group->queries[i].err && (S_ISREG(mode) || S_ISDIR(mode) || S_ISLNK(mode) || S_ISFIFO(mode)) &&
	       !group->overtaken[i] && is_unheard_of(group->dir, group->names[i]) && !pending_is_held(&probe);
}

static int put_group(struct import_batch *group)
{
	uint64_t inos[GROUP_MOST] = { 0 };
	struct inode dir;
	size_t bytes = 0, wanted = 0;
	int err = 0;

	if (!import_is_unlisted(group->dir) || inode_get(group->dir, &dir))
		return 0;
	for (size_t i = 0; i < group->count && !err; i++) {
		if (is_wanted(group, i) && !(inos[i] = inode_next_number()))
			err = -ENOSPC;
		wanted += inos[i] != 0;
	}
	if (err || !wanted)
		return err;
	err = db_begin(DB_GROWS);
	for (size_t i = 0; i < group->count && !err; i++) {
		if (inos[i] && is_unheard_of(group->dir, group->names[i]))
			put_name(group, i, inos[i], dir.attr.layout);
		bytes += CHANGE_BYTES_PER_NAME + group->queries[i].data_len + group->queries[i].xattrs_len;
		if (bytes > CHANGE_MOST_BYTES) {
			err = db_commit();
			err = err ? err : db_begin(DB_GROWS);
			bytes = 0;
		}
	}
	return err ? err : db_commit();
}

static void clear_queries(struct import_batch *group)
{
	for (size_t i = 0; i < group->count; i++) {
		free((char *)group->queries[i].path);
		free(group->queries[i].data);
		group->queries[i] = (struct stat_query){ 0 };
	}
}

int import_settled_path(uint64_t dir, char **path, uint64_t *clock)
{
	int err = 0;

	while (!err && oplog_affects(0))
		err = oplog_wait();
	*clock = oplog_move_clock();
	*path = err ? NULL : index_path(dir, ".");
	return err;
}

static int stat_group(struct import_batch *group)
{
	uint64_t clock;
	char *path;
	int err;

	do {
		clear_queries(group);
		err = import_settled_path(group->dir, &path, &clock);
		if (!path)
			return err;
		for (size_t i = 0; i < group->count; i++)
			group->queries[i] =
				(struct stat_query){ .path = path_join(path, group->names[i]), .dir = group->dir };
		free(path);
		backing_stat(group->queries, group->count, NSOP_FULL_STAT);
	} while (clock != oplog_move_clock());
	for (size_t i = 0; i < group->count && !err; i++)
		if (group->queries[i].err != -E_OURS && group->queries[i].err != -ENOENT)
			err = group->queries[i].err == -E_WORKER ? -EIO : group->queries[i].err;
	return err;
}

static int try_group(uint64_t dir, const char *const *names, size_t count)
{
	const uint64_t misreads = db_misreads();
	struct import_batch group = { .dir = dir };
	int err;

	for (size_t i = 0; i < count; i++)
		if (is_unheard_of(dir, names[i]))
			group.names[group.count++] = names[i];
	if (!group.count)
		return 0;
	list_append(&groups, &group.link);
	err = unless_misread(misreads, stat_group(&group));
	list_remove(&group.link);
	if (!err)
		err = put_group(&group);
	clear_queries(&group);
	for (size_t i = 0; i < group.count; i++)
		if (group.relinked[i])
			lease_unbar(lease_bar_attr(group.relinked[i], NO_NODE));
	return err;
}

/* Evicting here spares a long listing from starting over. Waiting for the drain is left to whoever asked. */
int import_group(uint64_t dir, const char *const *names, size_t count)
{
	int err = try_group(dir, names, count);

	for (int tries = 0; err == -ENOSPC && tries < ROOM_TRIES && reclaim_make(0, CHUNK_BYTES) >= 0; tries++)
		err = try_group(dir, names, count);
	return err;
}

int import_ready_root(void)
{
	const struct index_key key = index_key(KEY_ANCHOR, 0, 0, 0);
	struct revision revision;
	struct inode root;
	int err;

	if (unless_absent(db_read(DB_BACKING, DB_BYTES(key), &backing_anchor, sizeof(backing_anchor))))
		return -EIO;
	err = revision_read(ROOT_INO, 0, &revision);
	if (err != -ENOENT)
		return err;
	err = inode_begin(ROOT_INO, &root, DB_FREES);
	if (err)
		return err;
	root.flags |= INODE_UNLISTED;
	inode_put(&root);
	return db_commit();
}

int import_root(void)
{
	const struct index_key key = index_key(KEY_ANCHOR, 0, 0, 0);
	struct stat_query query = { .path = job.backing_path };
	struct revision revision;
	struct inode root;
	int err = revision_read(ROOT_INO, 0, &revision);

	if (err != -ENOENT)
		return err;
	backing_stat(&query, 1, NSOP_FULL_STAT);
	err = query.err ? query.err : S_ISDIR(query.stamp.mode) ? backing_find_anchor() : -ENOTDIR;
	if (!err)
		err = inode_begin(ROOT_INO, &root, DB_GROWS);
	if (!err) {
		import_shape(&root, &query, 0);
		inode_put(&root);
		db_put(DB_BACKING, DB_BYTES(key), DB_BYTES(backing_anchor));
		err = db_commit();
	}
	free(query.data);
	lease_unbar(lease_bar_attr(ROOT_INO, NO_NODE));
	return err;
}
