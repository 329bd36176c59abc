#include "fs/meta/names/step.h"

#include <string.h>
#include <sys/stat.h>

#include "fs/meta/coherence/session.h"
#include "fs/meta/file.h"
#include "fs/meta/names/entry.h"
#include "fs/meta/names/orphan.h"
#include "fs/meta/names/shard.h"
#include "fs/meta/sync.h"
#include "fs/meta/xattr.h"
#include "fs/proto/backing.h"

#define MAX_LINKS 65000

static int check_directory(uint64_t ino)
{
	struct inode dir;
	const int err = inode_get(ino, &dir);

	if (err || !dir.attr.nlink)
		return err == -EIO ? err : -ENOENT;
	return S_ISDIR(dir.attr.mode) ? 0 : -ENOTDIR;
}

/* A shard hears from tally_announce() that its directory is gone. */
static int check_entry(const struct step *step)
{
	struct entry entry = { 0 };
	int err = held_as_shard(step->dir) ? 0 : check_directory(step->dir);

	if (err)
		return err;
	err = entry_get(step->dir, step->name, &entry);
	if (err && err != -ENOENT)
		return err;
	if (entry.ino == step->old_ino)
		return 0;
	return step->old_ino ? -ESTALE : -EEXIST;
}

int step_check(const struct step *step)
{
	struct inode inode;
	int err;

	if (step->kind == STEP_ENTRY)
		return check_entry(step);
	if (step->kind == STEP_NEW || step->kind == STEP_MOVE_LOCK)
		return 0;
	err = inode_get(step->ino, &inode);
	/* A file that was made with no name can be given one, but a removed one cannot come back. */
	if (!err && !inode.attr.nlink && (step->kind != STEP_LINK || inode.name_len))
		err = -ESTALE;
	if (err)
		return err;
	if (step->kind == STEP_LINK && S_ISDIR(inode.attr.mode))
		return -EPERM;
	if (step->kind == STEP_LINK && inode.attr.nlink >= MAX_LINKS)
		return -EMLINK;
	if (step->kind == STEP_UNLINK && S_ISDIR(inode.attr.mode) && (err = entry_check_empty(step->ino)))
		return err;
	if (step->only_version &&
	    (inode.attr.version != step->only_version || file_count_writable(step->ino) || sessions_may_be_hidden()))
		return -EBUSY;
	return 0;
}

void step_prepare(const struct newborn *newborn)
{
	inode_put(&newborn->inode);
	if (*newborn->target)
		xattr_put(newborn->inode.attr.ino, XATTR_TARGET, newborn->target, strlen(newborn->target));
}

void step_undo(const struct step *step)
{
	if (step->kind == STEP_NEW)
		inode_delete(step->ino);
}

static void apply_entry(const struct step *step, int64_t time_ns)
{
	struct inode dir;

	entry_set(step->dir, step->name, (struct entry){ .ino = step->ino, .type = step->type });
	backing_note_entry(step->dir, step->name);
	if (held_as_shard(step->dir)) {
		shard_note_change(step, time_ns);
		return;
	}
	backing_note_inode(step->dir);
	if (inode_get(step->dir, &dir))
		return;
	dir.attr.nlink += S_ISDIR(step->type);
	dir.attr.nlink -= S_ISDIR(step->old_type);
	dir.attr.mtime_ns = dir.attr.ctime_ns = time_ns;
	dir.attr.version++;
	inode_put(&dir);
}

void step_apply(const struct step *step, const struct txn_req *req)
{
	const int64_t time_ns = req->time_ns;
	struct inode inode;

	if (step->kind == STEP_ENTRY)
		apply_entry(step, time_ns);
	else if (step->kind != STEP_MOVE_LOCK)
		backing_note_inode(step->ino);
	if (step->kind == STEP_ENTRY || step->kind == STEP_NEW || inode_get(step->ino, &inode))
		return;
	inode.attr.ctime_ns = time_ns;
	if (step->kind == STEP_UNLINK) {
		inode.attr.nlink = S_ISDIR(inode.attr.mode) ? 0 : inode.attr.nlink - 1;
		inode.flags &= ~INODE_SPLIT;
		if (!inode.attr.nlink)
			orphan_record(step->ino);
		if (!step->name_len || (step->dir == inode.attr.parent && !strcmp(step->name, inode.name)))
			inode.flags &= ~INODE_HAS_NAME;
	} else {
		if (step->kind == STEP_LINK && !inode.attr.nlink++)
			orphan_forget(step->ino);
		/* Its copy outside goes by the old name, which the program may well use again. */
		if (step->kind == STEP_MOVE && req->from_kernel)
			inode.attr.saved_version = S_ISDIR(inode.attr.mode) ? (uint64_t)time_ns : 0;
		inode.flags |= INODE_HAS_NAME;
		inode.attr.parent = step->dir;
		inode.name_len = step->name_len;
		memcpy(inode.name, step->name, step->name_len);
	}
	inode_put(&inode);
}

void step_applied(const struct step *step)
{
	if (step->kind == STEP_UNLINK)
		orphan_consider(step->ino);
	if (step->kind == STEP_ENTRY && step->ino)
		sync_note_entry(step->ino);
}
