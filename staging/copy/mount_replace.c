/* Replacing a file on the mount, by the rules that staging/posix/replace.h has for other file systems. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/loop/loop.h"
#include "staging/copy/mount_ops.h"

static bool same_bytes(struct handle *one, struct handle *other, uint64_t len)
{
	const size_t room = MIN(len, CHUNK_BYTES);
	char *bytes = xmalloc(2 * room + 1);
	bool same = true;

	for (uint64_t at = 0; same && at < len; at += room) {
		const size_t step = MIN(len - at, room);

		same = vfs_read_in_passing(one, bytes, step, at) == (ssize_t)step &&
		       vfs_read_in_passing(other, bytes + room, step, at) == (ssize_t)step &&
		       !memcmp(bytes, bytes + room, step);
		fiber_yield();
	}
	free(bytes);
	return same;
}

static bool begins_with(uint64_t ino, const struct stamp *part)
{
	struct handle *one, *other;
	bool same = false;

	if (vfs_open(FROM_DAEMON, ino, O_RDONLY, &one))
		return false;
	if (!vfs_open(FROM_DAEMON, part->ino, O_RDONLY, &other)) {
		same = same_bytes(one, other, part->size);
		vfs_close(other);
	}
	vfs_close(one);
	return same;
}

static bool same_text(uint64_t link, uint64_t other)
{
	char *text = xmalloc(2 * (size_t)PATH_MAX);
	const bool same = vfs_readlink(link, text) >= 0 && vfs_readlink(other, text + PATH_MAX) >= 0 &&
			  !strcmp(text, text + PATH_MAX);

	free(text);
	return same;
}

static int stamp_named(uint64_t dir, const char *name, struct stamp *stamp)
{
	struct found found;
	int err = vfs_lookup(dir, name, &found);

	*stamp = (struct stamp){ 0 };
	return err ? (err == -ENOENT ? 0 : err) : mount_stamp(&found, stamp);
}

static bool is_unchanged(const struct stamp *before, const struct stamp *now)
{
	return before->ino == now->ino && before->version == now->version && !now->writers;
}

/* Whether the new file has all of the old one's content. A backup is wanted even of a file that only grew. */
static bool needs_no_copy(const struct mount_task *task, const struct item *item, const struct stamp *old)
{
	const struct stamp *new = &item->stamp[TARGET];
	struct stamp after;

	if ((old->mode ^ new->mode) & S_IFMT || old->size > new->size ||
	    (item->flags & ITEM_BACKUP && old->size != new->size))
		return false;
	if (S_ISLNK(old->mode))
		return same_text(old->ino, new->ino);
	return begins_with(new->ino, old) && !stamp_named(task->dir, item->name[TARGET], &after) &&
	       is_unchanged(old, &after);
}

/* Gives the file a second name, so that its own is never missing. -EEXIST if another file has that one. */
static int link_as(uint64_t dir, uint64_t ino, const char *aside)
{
	struct found found;
	int err = vfs_link(FROM_DAEMON, ino, dir, aside, &found);

	return err == -EEXIST && !vfs_lookup(dir, aside, &found) && found.attr.ino == ino ? 0 : err;
}

static int keep_as_conflict(uint64_t dir, uint64_t ino, const char *name, uint32_t *mark)
{
	int err = link_as(dir, ino, conflict_name(name, *mark).text);

	for (int tries = 0; err == -EEXIST && tries < MOST_CONFLICT_MARKS; tries++)
		err = link_as(dir, ino, conflict_name(name, ++*mark).text);
	return err;
}

static int keep_as_prev(uint64_t dir, struct item *item, uint64_t ino)
{
	struct found there;
	struct name prev;
	int err;

	if (!backup_name(item->name[TARGET], &prev))
		return -EEXIST;
	err = link_as(dir, ino, prev.text);
	if (err != -EEXIST || !(item->flags & (ITEM_DROP_PREV | ITEM_SHIFT_PREV)))
		return err;
	err = vfs_lookup(dir, prev.text, &there);
	if (!err && item->flags & ITEM_SHIFT_PREV)
		err = keep_as_conflict(dir, there.attr.ino, prev.text, &item->kept_mark);
	if (!err)
		err = vfs_unlink(FROM_DAEMON, dir, prev.text);
	return err ? err : link_as(dir, ino, prev.text);
}

int mount_keep(struct mount_task *task, struct item *item, const struct stamp *old)
{
	const bool expected = !(item->flags & ITEM_CONFLICT) && is_unchanged(&item->old, old);
	const bool conflicts = !expected && !(item->flags & ITEM_OVERWRITE);
	int err;

	if (S_ISDIR(old->mode))
		return -EISDIR;
	if ((!conflicts && !(item->flags & ITEM_BACKUP)) || (item->flags & ITEM_TEMP && needs_no_copy(task, item, old)))
		return 0;
	item->kept_mark = task->request->conflict_mark;
	err = conflicts ? -EEXIST : keep_as_prev(task->dir, item, old->ino);
	item->kept = err == -EEXIST ? KEPT_CONFLICT : KEPT_PREV;
	return err == -EEXIST ? keep_as_conflict(task->dir, old->ino, item->name[TARGET], &item->kept_mark) : err;
}

int mount_commit(struct mount_task *task, struct item *item)
{
	const struct name temp = request_name(task->request, item);
	const char *name = item->name[TARGET];
	struct stamp old, *target = &item->stamp[TARGET];
	struct found found;
	int err;

	if (!(item->flags & ITEM_TEMP))
		return 0;
	err = item->old.mode ? -EEXIST
			     : vfs_rename(FROM_DAEMON, task->dir, temp.text, task->dir, name, RENAME_NOREPLACE);
	if (err == -EEXIST) {
		err = stamp_named(task->dir, name, &old);
		if (!err && old.mode)
			err = mount_keep(task, item, &old);
		if (!err)
			err = vfs_rename(FROM_DAEMON, task->dir, temp.text, task->dir, name, 0);
	}
	if (err)
		return err;
	item->flags &= ~ITEM_TEMP;
	/* The version stays the one from before the rename: from now on the application may write. */
	if (!vfs_getattr(target->ino, &found))
		target->ctime_ns = found.attr.ctime_ns;
	return 0;
}
