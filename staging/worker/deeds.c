/* Changing names in a backing directory: see deed.h. */
#include "staging/worker/deeds.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/crash.h"

/* A row of deeds, which keeps the latest directories open. */
struct row {
	struct task *task;
	struct spot from, to;
	int flush_err;
};

static bool is_missing(int err)
{
	return err == -ENOENT || err == -ENOTDIR;
}

static void spot_leave(struct row *row, struct spot *spot)
{
	int err = spot->changed ? dir_flush(spot->dir_fd) : 0;

	/* A directory that was removed since needs no flush. */
	if (err && err != -ENOENT && err != -ESTALE)
		row->flush_err = err;
	if (spot->dir && spot->dir_fd >= 0)
		close(spot->dir_fd);
	free(spot->dir);
	*spot = (struct spot){ 0 };
}

/* While the whole backing directory is missing, nothing in it counts as removed. */
static int open_dir(const struct row *row, const char *dir)
{
	const int fd = dir_open_anchored(row->task, dir, 0);
	int top_fd;

	if (!is_missing(fd))
		return fd;
	top_fd = dir_open_anchored(row->task, row->task->batch->dir[TARGET].path, 0);
	if (top_fd < 0)
		return -EIO;
	close(top_fd);
	return fd;
}

static bool is_path_at(const struct task *task, uint32_t at)
{
	return at < BLOCK_BYTES && task->buffer[at] == '/' && memchr(task->buffer + at, '\0', BLOCK_BYTES - at);
}

static int spot_enter(struct row *row, struct spot *spot, uint32_t at)
{
	const char *path = row->task->buffer + at;
	char *dir;

	if (!is_path_at(row->task, at))
		return -EPROTO;
	dir = path_parent(path);
	if (spot->dir && !strcmp(spot->dir, dir)) {
		free(dir);
	} else {
		spot_leave(row, spot);
		*spot = (struct spot){ .dir = dir, .dir_fd = open_dir(row, dir) };
	}
	spot->name = path_name(path);
	return 0;
}

int spot_stamp(const struct spot *spot, struct stamp *stamp)
{
	int err = spot->dir_fd;

	*stamp = (struct stamp){ 0 };
	if (err >= 0)
		err = stamp_now(spot->dir_fd, spot->name, stamp);
	return is_missing(err) ? 0 : err;
}

struct deed_replacement {
	struct replacement how;
	uint32_t uid; /* on whose behalf it is done */
};

/* Root acts for the owner of what is to take the name, who could not move another's file in a sticky directory. */
static int check_sticky(const struct replacement *how, struct named name, const struct stamp *theirs)
{
	const uint32_t uid = container_of(how, struct deed_replacement, how)->uid;
	struct stat dir;

	if (geteuid() || !uid || uid == theirs->uid || fstat(name.dir_fd, &dir))
		return 0;
	return dir.st_mode & S_ISVTX && uid != dir.st_uid ? -EPERM : 0;
}

/* With `from`, that takes the name `to`. Without, returns as replace_make_way(). */
static int take_name(struct deed *deed, const struct named *from, struct spot *to)
{
	const uint32_t flags = REPLACE_DIRS | (deed->flags & DEED_TORN ? REPLACE_TORN : 0);
	struct deed_replacement ours = { { deed->target, flags, deed->mark, .permit = check_sticky },
					 deed->wanted.uid };
	const struct named name = { to->dir_fd, to->name };
	const int result = from ? replace(*from, name, &ours.how) : replace_make_way(name, &ours.how);

	deed->mark = ours.how.mark;
	deed->flags |= ours.how.kept == KEPT_CONFLICT ? DEED_SET_ASIDE
		       : ours.how.kept == KEPT_PREV   ? DEED_KEPT_PREV
						      : 0;
	to->changed |= ours.how.kept != KEPT_NOTHING || (from && !result);
	return result;
}

static int check_source(const struct deed *deed, const struct spot *from)
{
	struct stamp found;
	int err = spot_stamp(from, &found);

	if (err || stamp_unchanged(&deed->source, &found))
		return err;
	if (!found.mode || !(deed->flags & DEED_OURS))
		return -E_CHANGED;
	/* Its times may move as a network file system writes it back. */
	return S_ISREG(found.mode) && deed->source.ino && found.size != deed->source.size ? -E_CHANGED : 0;
}

static int move(struct task *task, struct deed *deed, struct spot *from, struct spot *to)
{
	int err = check_source(deed, from);

	if (err || to->dir_fd < 0)
		return err ? err : to->dir_fd;
	/* With whole seconds, another's write within the second of our mtime would not show. */
	if (deed->flags & DEED_OURS && deed->source.ctime_ns % NS_PER_S == 0)
		stamp_settle(&(struct stamp){ .ctime_ns = deed->source.mtime_ns });
	err = deed->flags & DEED_MODE ? deed_pass_permissions(task, deed, from) : 0;
	if (!err)
		err = take_name(deed, &(struct named){ from->dir_fd, from->name }, to);
	if (!err && strcmp(from->dir, to->dir) != 0)
		from->changed = true;
	return err == -ENOENT && check_source(deed, from) ? -E_CHANGED : err;
}

static struct name interim_name(const struct row *row)
{
	return temp_name(job_tag(row->task->request->job_id), row->to.name);
}

static int make_interim(struct row *row, const struct deed *deed, struct named name)
{
	const char *text = row->task->buffer + deed->data_at;

	if (deed->kind == DEED_LINK)
		return create_hard_link(name, (struct named){ row->from.dir_fd, row->from.name });
	if (S_ISFIFO(deed->wanted.mode))
		return create_fifo(name, creation_of(&deed->wanted, 0));
	return deed->data_len && !text[deed->data_len - 1] ? create_symlink(name, text) : -EPROTO;
}

static bool looks_like(const struct stamp *known, const struct stamp *now)
{
	return (known->mode & S_IFMT) == (now->mode & S_IFMT) &&
	       (S_ISDIR(now->mode) || (known->size == now->size && known->mtime_ns == now->mtime_ns));
}

/* A link that came and went has moved the ctime. */
static void stamp_source_again(const struct row *row, struct deed *deed)
{
	struct stamp from;

	if (deed->kind == DEED_LINK && !spot_stamp(&row->from, &from) && looks_like(&deed->source, &from))
		deed->result = from;
}

static int make_other(struct row *row, struct deed *deed)
{
	const struct name interim = interim_name(row);
	const struct named temp = { row->to.dir_fd, interim.text };
	int err = deed->kind == DEED_LINK ? check_source(deed, &row->from) : 0;

	if (!err && deed->kind == DEED_LINK && deed->flags & DEED_MODE)
		err = deed_pass_permissions(row->task, deed, &row->from);
	if (err || row->to.dir_fd < 0)
		return err ? err : row->to.dir_fd;
	err = make_interim(row, deed, temp);
	if (err)
		return err;
	if (deed->kind == DEED_MAKE)
		attrs_set_unopened(temp, &deed->wanted, &row->task->request->lost);
	err = take_name(deed, &temp, &row->to);
	if (!err)
		return 0;
	unlinkat(row->to.dir_fd, interim.text, 0);
	stamp_source_again(row, deed);
	return err;
}

static int make_dir(struct task *task, struct deed *deed, struct spot *to)
{
	const struct named name = { to->dir_fd, to->name };
	struct stamp found;
	int err = to->dir_fd < 0 ? to->dir_fd : attrs_make_dir(name, &deed->wanted, 0, &task->request->lost);

	if (err == -EEXIST && !spot_stamp(to, &found) && S_ISDIR(found.mode)) {
		deed->flags |= DEED_WAS_THERE;
		/* Root must not fill one user's directory for another. */
		return !geteuid() && deed->wanted.uid && deed->wanted.uid != found.uid ? -EACCES : 0;
	}
	if (err == -EEXIST && (err = take_name(deed, NULL, to)) >= 0)
		err = attrs_make_dir(name, &deed->wanted, 0, &task->request->lost);
	to->changed |= !err;
	return err;
}

static int remove_name(struct deed *deed, struct spot *to)
{
	int err = to->dir_fd < 0 ? to->dir_fd : deed->flags & DEED_OURS ? 1 : take_name(deed, NULL, to);

	if (err <= 0)
		return is_missing(err) ? 0 : err;
	err = or_errno(unlinkat(to->dir_fd, to->name, S_ISDIR(deed->target.mode) ? AT_REMOVEDIR : 0));
	to->changed |= !err;
	if (err != -ENOTEMPTY && err != -EEXIST)
		return err == -ENOENT ? 0 : err;
	if (!(deed->flags & DEED_OURS)) {
		deed->flags |= DEED_WAS_THERE;
		return 0;
	}
	/* Nobody would find what is left under a hidden name. */
	deed->flags |= DEED_SET_ASIDE;
	to->changed = true;
	return or_errno(renameat(to->dir_fd, to->name, to->dir_fd, conflict_name("stagefs", deed->mark).text));
}

static bool was_done(const struct deed *deed, const struct stamp *from, const struct stamp *to)
{
	switch (deed->kind) {
	case DEED_MOVE:
		return !from->mode && to->mode && (deed->flags & DEED_OURS || looks_like(&deed->source, to));
	case DEED_LINK:
		return to->mode && from->mode && to->nlink > 1 && to->ino == from->ino && looks_like(&deed->source, to);
	case DEED_MAKE:
		return (to->mode & S_IFMT) == (deed->wanted.mode & S_IFMT) && !stamp_unchanged(&deed->target, to) &&
		       (S_ISDIR(to->mode) || to->mtime_ns / NS_PER_S == deed->wanted.mtime_ns / NS_PER_S);
	case DEED_REMOVE:
		return !to->mode;
	default:
		return looks_like(&deed->target, to) ||
		       (to->size == deed->target.size && to->mtime_ns / NS_PER_S == deed->wanted.mtime_ns / NS_PER_S);
	}
}

static int find_out(struct row *row, struct deed *deed)
{
	const struct name aside_name = conflict_name(row->to.name, deed->mark);
	struct stamp from = { 0 }, to, aside;
	int err;

	if (row->to.dir_fd >= 0 && (deed->kind == DEED_LINK || deed->kind == DEED_MAKE))
		unlinkat(row->to.dir_fd, interim_name(row).text, 0);
	err = spot_stamp(&row->to, &to);
	if (!err && deed->from_at)
		err = spot_stamp(&row->from, &from);
	if (!err)
		err = spot_stamp(&(struct spot){ .dir_fd = row->to.dir_fd, .name = aside_name.text }, &aside);
	if (err)
		return err;
	deed->flags |= aside.mode ? DEED_SET_ASIDE : 0;
	row->to.changed |= row->to.dir_fd >= 0;
	row->from.changed |= deed->from_at && row->from.dir_fd >= 0;
	if (was_done(deed, &from, &to))
		return 0;
	stamp_source_again(row, deed);
	return -ECANCELED;
}

static int flush_named(const struct row *row, const struct deed *deed)
{
	int fd = open_dir(row, row->task->buffer + deed->to_at), err = fd < 0 ? fd : dir_flush(fd);

	if (fd >= 0)
		close(fd);
	return is_missing(err) ? 0 : err;
}

static int change(struct row *row, struct deed *deed)
{
	if (deed->flags & DEED_IN_DOUBT)
		return find_out(row, deed);
	switch (deed->kind) {
	case DEED_MOVE:
		return deed->from_at ? move(row->task, deed, &row->from, &row->to) : -EPROTO;
	case DEED_LINK:
		return deed->from_at ? make_other(row, deed) : -EPROTO;
	case DEED_MAKE:
		return S_ISDIR(deed->wanted.mode) ? make_dir(row->task, deed, &row->to) : make_other(row, deed);
	case DEED_REMOVE:
		return remove_name(deed, &row->to);
	case DEED_ATTRS:
		return deed_attrs(row->task, deed, &row->to);
	case DEED_FLUSH:
		return flush_named(row, deed);
	default:
		return -EPROTO;
	}
}

/* What is done stays done if this fails. A write just after ours must not pass for part of it. */
static void stamp_again(struct deed *deed, const struct spot *to)
{
	const bool keeps_content = deed->kind == DEED_MOVE || deed->kind == DEED_LINK;
	const int err = spot_stamp(to, &deed->result);

	if (keeps_content &&
	    (err || !looks_like(&deed->source, &deed->result) || deed_finds_swap(deed, &deed->source, &deed->result)))
		deed->result = deed->source;
	else if (err || !deed->result.mode)
		deed->result = deed->kind == DEED_MAKE ? deed->wanted : deed->target;
}

static bool is_swapped(const struct deed *deed, const struct spot *spot, const struct stamp *dir,
		       const struct stamp *known)
{
	struct stamp found;
	struct stat st;

	if (!deed->to_dir.mode || deed->flags & DEED_IN_DOUBT || spot->dir_fd < 0)
		return false;
	if (fstat(spot->dir_fd, &st))
		return true;
	found = stamp_of(&st);
	return deed_finds_swap(deed, dir, &found) ||
	       (S_ISDIR(known->mode) && !spot_stamp(spot, &found) && deed_finds_swap(deed, known, &found));
}

static int do_one(struct row *row, struct deed *deed)
{
	int err = spot_enter(row, &row->to, deed->to_at);

	if (!err && deed->from_at)
		err = spot_enter(row, &row->from, deed->from_at);
	if (err || (uint64_t)deed->data_at + deed->data_len + deed->xattrs_len > BLOCK_BYTES ||
	    (deed->elder_at && !is_path_at(row->task, deed->elder_at)))
		return -EPROTO;
	if (is_swapped(deed, &row->to, &deed->to_dir, &deed->target) ||
	    (deed->from_at && is_swapped(deed, &row->from, &deed->from_dir, &deed->source)))
		return -EACCES;
	if (deed->kind == DEED_LOOK)
		return deed_look(row->task, deed, &row->to);
	err = change(row, deed);
	if (!err && deed->kind != DEED_REMOVE && deed->kind != DEED_FLUSH)
		stamp_again(deed, &row->to);
	if (!(deed->flags & DEED_IN_DOUBT))
		crash_point("backing-deed");
	return err;
}

int deeds_run(struct task *task)
{
	struct deed *deeds = (struct deed *)(void *)task->buffer;
	const uint64_t count = task->request->len;
	struct row row = { .task = task };
	bool failed = false;

	if (count > task->request->data_in / sizeof(*deeds))
		return -EPROTO;
	task->request->data_out = task->request->data_in;
	for (struct deed *deed = deeds; deed < deeds + count; deed++) {
		deed->err = failed ? -EAGAIN : do_one(&row, deed);
		failed |= deed->err && deed->kind != DEED_LOOK && !(deed->flags & DEED_IN_DOUBT);
	}
	spot_leave(&row, &row.to);
	spot_leave(&row, &row.from);
	for (struct deed *deed = deeds; row.flush_err && deed < deeds + count; deed++)
		deed->flags |= DEED_UNFLUSHED;
	task->request->next = (uint64_t)-row.flush_err;
	return 0;
}
