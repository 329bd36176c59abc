/*
 * The directory's home may be any node, so a name is taken in by an ordinary change of names, whose notes the next pass
 * finds fulfilled. The backing index follows afterwards. A record from before the change tells what is still to follow,
 * and the new inode's existence tells whether the change took place.
 */
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/crash.h"
#include "fs/client/txn.h"
#include "fs/client/vfs.h"
#include "fs/meta/layout/chunkmap.h"
#include "fs/meta/names/pending.h"
#include "fs/meta/xattr.h"
#include "staging/writeback/import_internal.h"
#include "staging/writeback/report.h"
#include "staging/writeback/watch.h"

static struct mutex adopting;

void adoptions_lock(void)
{
	mutex_lock(&adopting);
}

void adoptions_unlock(void)
{
	mutex_unlock(&adopting);
}

static void settle(uint64_t ino)
{
	const struct index_key key = index_key(KEY_ADOPTING, ino, 0, 0);
	struct backing_dentry name;
	struct inode inode;
	int err;

	if (pending_wait(&(struct step){ .kind = STEP_LINK, .ino = ino }) ||
	    db_read(DB_BACKING, DB_BYTES(key), &name, sizeof(name)))
		return;
	err = inode_get(ino, &inode);
	if ((err && err != -ESTALE) || db_begin(DB_FREES))
		return;
	if (err) {
		xattr_delete_all(ino);
		chunkmap_set(&(struct inode){ .attr.ino = ino }, 0, FILE_MAX_CHUNKS, NO_VOLUME);
		revisions_prune(ino, true);
	} else {
		index_put(&name);
	}
	db_delete(DB_BACKING, DB_BYTES(key));
	db_commit();
}

void adoptions_settle(uint64_t ino)
{
	uint64_t numbers[3] = { ino };
	struct db_bytes value;

	if (ino && (!index_seek(KEY_ADOPTING, numbers, &value) || numbers[0] != ino))
		return;
	adoptions_lock();
	for (; index_seek(KEY_ADOPTING, numbers, &value); numbers[0]++)
		settle(numbers[0]);
	adoptions_unlock();
}

/* Stores all of the new inode but its own record, which the change of names brings. */
static int prepare(const struct adoption *adoption, struct inode *inode)
{
	const struct stamp *stamp = &adoption->found->stamp;
	struct backing_dentry name;
	struct index_key key;
	struct found dir;
	int err = vfs_getattr(adoption->dir, &dir);

	if (err)
		return err;
	*inode = (struct inode){
		.attr = { .ino = inode_next_number(), .parent = adoption->dir, .layout = dir.attr.layout }
	};
	err = inode->attr.ino ? db_begin(DB_GROWS) : -ENOSPC;
	if (err)
		return err;
	inode->name_len = (uint32_t)strlen(adoption->name);
	memcpy(inode->name, adoption->name, inode->name_len);
	import_shape(inode, adoption->found,
		     S_ISREG(stamp->mode) && stamp->size ? REVISION_UNREAD | (adoption->old.ino ? 0 : REVISION_NEWCOMER)
							 : 0);
	name = dentry_make(adoption->dir, adoption->name, inode->attr.ino, 0, stamp->mode);
	key = index_key(KEY_ADOPTING, name.ino, 0, 0);
	db_put(DB_BACKING, DB_BYTES(key), DB_BYTES(name));
	return db_commit();
}

static void add_steps(struct txn *txn, const struct adoption *adoption, const char *aside)
{
	const struct backing_dentry *old = &adoption->old;
	const struct attr *new = txn->newborn ? &txn->newborn->inode.attr : &(struct attr){ 0 };
	struct step *entry = txn_add(txn, STEP_ENTRY, adoption->dir, adoption->name, new->ino);

	entry->type = new->mode &S_IFMT;
	entry->old_ino = old->ino;
	entry->old_type = old->type;
	if (new->ino)
		txn_add(txn, STEP_NEW, adoption->dir, adoption->name, new->ino);
	if (aside) {
		txn_add(txn, STEP_ENTRY, adoption->dir, aside, old->ino)->type = old->type;
		txn_add(txn, STEP_MOVE, adoption->dir, aside, old->ino)->only_version = adoption->old_version;
	} else if (old->ino) {
		txn_add(txn, STEP_UNLINK, 0, NULL, old->ino)->only_version = adoption->old_version;
	}
}

/* The directory's new time on the mount is no change of the job's, and is not written back. */
static void finish(const struct adoption *adoption, const struct txn *txn, const char *aside)
{
	struct revision dir;
	char *path;

	if (db_begin(DB_FREES))
		return;
	if (!txn->newborn)
		index_drop(&adoption->old);
	if (revision_get(adoption->dir, 0, &dir) && dir.applied.mtime_ns != TIME_TOUCHED) {
		dir.applied.mtime_ns = txn->time_ns;
		revision_put(&dir);
	}
	if (aside && (path = index_path(adoption->dir, adoption->name))) {
		report_conflict("someone else changed %s; the job's version is kept beside it as %s", path, aside);
		free(path);
	}
	db_commit();
}

int adopt(const struct adoption *adoption)
{
	const struct name conflict = conflict_name(adoption->name, randombytes_random());
	struct newborn newborn = { .target = "" };
	struct txn txn = { .newborn = adoption->found->stamp.mode ? &newborn : NULL };
	/* From here on it is not evicted. */
	int err = adoption->keeps_old ? changelog_rewrite(adoption->old.ino) : 0;
	const char *aside = adoption->keeps_old && !err ? conflict.text : NULL;

	err = err == -ENODATA ? 0 : err;
	if (!err && txn.newborn)
		err = prepare(adoption, &newborn.inode);
	if (err)
		return err;
	add_steps(&txn, adoption, aside);
	crash_point("backing-before-adopting");
	err = vfs_change_names(&txn);
	crash_point("backing-adopted");
	if (!err)
		finish(adoption, &txn, aside);
	if (txn.newborn)
		settle(newborn.inode.attr.ino);
	return err;
}
