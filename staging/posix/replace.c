#include "staging/posix/replace.h"

#include <fcntl.h>
#include <stdio.h>

#include "fs/base/crash.h"
#include "staging/posix/fstype.h"
#include "staging/posix/stamp.h"

static int look(struct named name, struct stamp *found)
{
	const int err = stamp_now(name.dir_fd, name.name, found);

	return err == -ENOENT || err == -ENOTDIR ? 0 : err;
}

static bool same_inode(const struct stamp *a, const struct stamp *b)
{
	return a->mode && b->mode && a->dev == b->dev && a->ino == b->ino;
}

static bool wants_prev(const struct replacement *how)
{
	return how->flags & REPLACE_BACKUP || (how->flags & REPLACE_TORN && !(how->flags & REPLACE_OVERWRITE));
}

static bool is_expected(const struct replacement *how, const struct stamp *found)
{
	struct stamp expected = how->expected;

	/* Keeping another of its names has moved its ctime. It is kept either way, so this only picks the name. */
	if (expected.nlink > 1 && how->flags & REPLACE_BACKUP)
		expected.ctime_ns = found->ctime_ns;
	return !(how->flags & REPLACE_FOREIGN) && stamp_unchanged(&expected, found);
}

/* What is due to the file in the way, whatever its content. */
static int judge(struct named name, const struct stamp *found, const struct replacement *how, enum kept *kept)
{
	const bool expected = is_expected(how, found);

	if (S_ISDIR(found->mode) && !(how->flags & REPLACE_DIRS))
		return -EISDIR;
	if (!expected && !(how->flags & REPLACE_OVERWRITE))
		*kept = KEPT_CONFLICT;
	else
		*kept = wants_prev(how) && !S_ISDIR(found->mode) ? KEPT_PREV : KEPT_NOTHING;
	return expected || !how->permit ? 0 : how->permit(how, name, found);
}

/* With `linking` the file keeps its own name too, if it can. -EEXIST if another file has `aside`. */
static int put_aside(struct named name, const struct stamp *found, const char *aside, bool linking)
{
	struct stamp there;
	int err = look((struct named){ name.dir_fd, aside }, &there);

	/* An earlier try has got so far. */
	if (!err && same_inode(found, &there))
		return linking ? 0 : or_errno(unlinkat(name.dir_fd, name.name, 0));
	if (err || there.mode)
		return err ? err : -EEXIST;
	if (linking && !linkat(name.dir_fd, name.name, name.dir_fd, aside, 0))
		return 0;
	return linking && errno == EEXIST ? -EEXIST : or_errno(renameat(name.dir_fd, name.name, name.dir_fd, aside));
}

/* These three keep the file at `name` beside `own`, which is the name that it has or had. */
static int keep_conflict(struct named name, const char *own, const struct stamp *found, struct replacement *how,
			 bool linking)
{
	int err = -EEXIST;

	for (int tries = 0; err == -EEXIST && tries < MOST_CONFLICT_MARKS; tries++) {
		how->mark += tries > 0;
		err = put_aside(name, found, conflict_name(own, how->mark).text, linking);
	}
	return err;
}

/* -EEXIST if it stays. */
static int clear_prev(struct named prev, struct replacement *how)
{
	struct stamp found;

	if (how->flags & REPLACE_DROP_PREV)
		return unlinkat(prev.dir_fd, prev.name, 0) ? -EEXIST : 0;
	if (!(how->flags & REPLACE_SHIFT_PREV) || look(prev, &found) ||
	    keep_conflict(prev, prev.name, &found, how, false))
		return -EEXIST;
	return 0;
}

static int keep_prev(struct named name, const char *own, const struct stamp *found, struct replacement *how,
		     bool linking)
{
	struct name prev;
	int err;

	if (!backup_name(own, &prev))
		return -EEXIST;
	err = put_aside(name, found, prev.text, linking);
	if (err != -EEXIST || clear_prev((struct named){ name.dir_fd, prev.text }, how))
		return err;
	crash_point("stage-backup");
	return put_aside(name, found, prev.text, linking);
}

static int keep(struct named name, const char *own, const struct stamp *found, struct replacement *how, enum kept kept,
		bool linking)
{
	int err = kept == KEPT_PREV ? keep_prev(name, own, found, how, linking) : -EEXIST;

	if (err == -EEXIST) {
		kept = KEPT_CONFLICT;
		err = keep_conflict(name, own, found, how, linking);
	}
	crash_point("stage-backup");
	if (!err)
		how->kept = kept;
	return err;
}

/* It saves a look, and leaves no moment for someone else to take the name. NFS and Lustre refuse the flag. */
static bool take_free_name(struct named from, struct named to)
{
	return fs_traits(to.dir_fd) & FS_LOCAL &&
	       !renameat2(from.dir_fd, from.name, to.dir_fd, to.name, RENAME_NOREPLACE);
}

/* A backup is wanted even of a file that only grew; but a file's equal is not to push out an older one. */
static bool needs_no_copy(struct named from, const struct stamp *new, struct named to, const char *own,
			  const struct stamp *found, const struct replacement *how)
{
	struct stamp there;
	struct name prev;

	if (how->flags & REPLACE_BACKUP &&
	    (new->size != found->size || !backup_name(own, &prev) || stamp_now(to.dir_fd, prev.text, &there)))
		return false;
	return content_within(to, found, from);
}

static int set_aside(struct named name, const struct stamp *found, struct replacement *how)
{
	int err;

	if (S_ISDIR(found->mode))
		return -EISDIR;
	if (!stamp_unchanged(&how->expected, found))
		return -E_NEWER;
	err = put_aside(name, found, how->aside, true);
	return err == -EEXIST ? keep(name, name.name, found, how, KEPT_CONFLICT, true) : err;
}

static int keep_if_due(struct named from, struct named to, const struct stamp *found, struct replacement *how)
{
	enum kept kept = KEPT_NOTHING;
	struct stamp new;
	int err = judge(to, found, how, &kept);

	if (err || kept == KEPT_NOTHING)
		return err;
	err = stamp_now(from.dir_fd, from.name, &new);
	if (err || needs_no_copy(from, &new, to, to.name, found, how))
		return err;
	return keep(to, to.name, found, how, kept, !S_ISDIR(new.mode) && !S_ISDIR(found->mode));
}

/* A rename between two names of one file does nothing. */
static int drop_twin(struct named from, const struct stamp *replaced)
{
	struct stamp left;

	if (S_ISDIR(replaced->mode) || replaced->nlink < 2 || look(from, &left) || !same_inode(&left, replaced))
		return 0;
	return or_errno(unlinkat(from.dir_fd, from.name, 0));
}

/* The file has not been replaced after all, so it needs no second name. */
static void take_back(struct named name, const struct stamp *found, struct replacement *how)
{
	struct name aside = conflict_name(name.name, how->mark);
	struct stamp there;

	if (how->kept == KEPT_PREV)
		backup_name(name.name, &aside);
	else if (how->aside && !how->kept)
		snprintf(aside.text, sizeof(aside.text), "%s", how->aside);
	if ((how->kept || how->aside) && !look(name, &there) && same_inode(found, &there) &&
	    !unlinkat(name.dir_fd, aside.text, 0))
		how->kept = KEPT_NOTHING;
}

int replace(struct named from, struct named to, struct replacement *how)
{
	struct stamp found;
	int err;

	how->kept = KEPT_NOTHING;
	if (!how->expected.mode && take_free_name(from, to))
		return 0;
	err = look(to, &found);
	how->was_expected = !err && is_expected(how, &found);
	if (!err && found.mode)
		err = how->aside ? set_aside(to, &found, how) : keep_if_due(from, to, &found, how);
	if (err)
		return err;
	crash_point("stage-rename");
	err = or_errno(renameat(from.dir_fd, from.name, to.dir_fd, to.name));
	if (err)
		take_back(to, &found, how);
	return err ? err : drop_twin(from, &found);
}

int replace_make_way(struct named name, struct replacement *how)
{
	enum kept kept = KEPT_NOTHING;
	struct stamp found;
	int err = look(name, &found);

	how->kept = KEPT_NOTHING;
	if (!err && found.mode)
		err = judge(name, &found, how, &kept);
	if (err || !found.mode)
		return err;
	return kept == KEPT_NOTHING ? 1 : keep(name, name.name, &found, how, kept, false);
}

int replace_settle(struct named name, const char *aside, struct replacement *how)
{
	const struct named old = { name.dir_fd, aside };
	enum kept kept = KEPT_NOTHING;
	struct stamp found, new;
	int err = look(old, &found);

	how->kept = KEPT_NOTHING;
	if (err || !found.mode)
		return err;
	/* Setting it aside has moved its ctime. */
	how->expected.ctime_ns = found.ctime_ns;
	err = judge(old, &found, how, &kept);
	if (!err)
		err = look(name, &new);
	if (err)
		return err;
	if (new.mode && (kept == KEPT_NOTHING || needs_no_copy(name, &new, old, name.name, &found, how)))
		return or_errno(unlinkat(old.dir_fd, old.name, 0));
	return keep(old, name.name, &found, how, new.mode ? kept : KEPT_CONFLICT, false);
}
