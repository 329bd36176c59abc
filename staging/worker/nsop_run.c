/* Runs namespace operations in the backing directory: see nsop.h. */
#include "staging/worker/nsop_run.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/crash.h"

/* The operations of one request. Their latest directories stay open. */
struct nsop_batch {
	struct task *task;
	struct op_path from, to;
	int flush_err;
};

static bool is_missing(int err)
{
	return err == -ENOENT || err == -ENOTDIR;
}

static void op_path_leave(struct nsop_batch *run, struct op_path *where)
{
	int err = where->changed ? dir_flush(where->dir_fd) : 0;

	/* A directory that was removed since needs no flush. */
	if (err && err != -ENOENT && err != -ESTALE)
		run->flush_err = err;
	if (where->dir && where->dir_fd >= 0)
		close(where->dir_fd);
	free(where->dir);
	*where = (struct op_path){ 0 };
}

/* While the whole backing directory is missing, nothing in it counts as removed. */
static int open_dir(const struct nsop_batch *run, const char *dir)
{
	const int fd = dir_open_anchored(run->task, dir, 0);
	int top_fd;

	if (!is_missing(fd))
		return fd;
	top_fd = dir_open_anchored(run->task, run->task->batch->dir[TARGET].path, 0);
	if (top_fd < 0)
		return -EIO;
	close(top_fd);
	return fd;
}

static bool is_path_at(const struct task *task, uint32_t at)
{
	return at < BLOCK_BYTES && task->buffer[at] == '/' && memchr(task->buffer + at, '\0', BLOCK_BYTES - at);
}

static int op_path_enter(struct nsop_batch *run, struct op_path *where, uint32_t at)
{
	const char *path = run->task->buffer + at;
	char *dir;

	if (!is_path_at(run->task, at))
		return -EPROTO;
	dir = path_parent(path);
	if (where->dir && !strcmp(where->dir, dir)) {
		free(dir);
	} else {
		op_path_leave(run, where);
		*where = (struct op_path){ .dir = dir, .dir_fd = open_dir(run, dir) };
	}
	where->name = path_name(path);
	return 0;
}

int op_path_stamp(const struct op_path *where, struct stamp *stamp)
{
	int err = where->dir_fd;

	*stamp = (struct stamp){ 0 };
	if (err >= 0)
		err = stamp_now(where->dir_fd, where->name, stamp);
	return is_missing(err) ? 0 : err;
}

struct nsop_replacement {
	struct replacement how;
	uint32_t uid; /* on whose behalf it is done */
};

/* Root acts for the owner of what is to take the name, who could not move another's file in a sticky directory. */
static int check_sticky(const struct replacement *how, struct named name, const struct stamp *theirs)
{
	const uint32_t uid = container_of(how, struct nsop_replacement, how)->uid;
	struct stat dir;

	if (geteuid() || !uid || uid == theirs->uid || fstat(name.dir_fd, &dir))
		return 0;
	return dir.st_mode & S_ISVTX && uid != dir.st_uid ? -EPERM : 0;
}

/* With `from`, that takes the name `to`. Without, returns as replace_make_way(). */
static int take_name(struct nsop *op, const struct named *from, struct op_path *to)
{
	const uint32_t flags = REPLACE_DIRS | (op->flags & NSOP_TORN ? REPLACE_TORN : 0) |
			       (op->flags & NSOP_FOREIGN ? REPLACE_FOREIGN : 0);
	struct nsop_replacement ours = { { op->target, flags, op->mark, .permit = check_sticky }, op->wanted.uid };
	const struct named name = { to->dir_fd, to->name };
	const int result = from ? replace(*from, name, &ours.how) : replace_make_way(name, &ours.how);

	op->mark = ours.how.mark;
	op->flags |= ours.how.was_expected ? NSOP_AS_EXPECTED : 0;
	op->flags |= ours.how.kept == KEPT_CONFLICT ? NSOP_SET_ASIDE : ours.how.kept == KEPT_PREV ? NSOP_KEPT_PREV : 0;
	to->changed |= ours.how.kept != KEPT_NOTHING || (from && !result);
	return result;
}

static int check_source(const struct nsop *op, const struct op_path *from)
{
	struct stamp found;
	int err = op_path_stamp(from, &found);

	if (err || stamp_unchanged(&op->source, &found))
		return err;
	if (!found.mode || !(op->flags & NSOP_OURS))
		return -E_CHANGED;
	/* Its times may move as a network file system writes it back. */
	return S_ISREG(found.mode) && op->source.ino && found.size != op->source.size ? -E_CHANGED : 0;
}

static int move(struct task *task, struct nsop *op, struct op_path *from, struct op_path *to)
{
	int err = check_source(op, from);

	if (err || to->dir_fd < 0)
		return err ? err : to->dir_fd;
	/* With whole seconds, another's write within the second of our mtime would not show. */
	if (op->flags & NSOP_OURS && op->source.ctime_ns % NS_PER_S == 0)
		stamp_settle(&(struct stamp){ .ctime_ns = op->source.mtime_ns });
	err = op->flags & NSOP_MODE ? nsop_pass_permissions(task, op, from) : 0;
	if (!err)
		err = take_name(op, &(struct named){ from->dir_fd, from->name }, to);
	if (!err && strcmp(from->dir, to->dir) != 0)
		from->changed = true;
	return err == -ENOENT && check_source(op, from) ? -E_CHANGED : err;
}

static struct name interim_name(const struct nsop_batch *run)
{
	return temp_name(run->task->request->temp_tag, run->to.name);
}

static int make_interim(struct nsop_batch *run, const struct nsop *op, struct named name)
{
	const char *text = run->task->buffer + op->data_at;

	if (op->kind == NSOP_LINK)
		return create_hard_link(name, (struct named){ run->from.dir_fd, run->from.name });
	if (S_ISFIFO(op->wanted.mode))
		return create_fifo(name, creation_of(&op->wanted, 0));
	return op->data_len && !text[op->data_len - 1] ? create_symlink(name, text) : -EPROTO;
}

static bool looks_like(const struct stamp *known, const struct stamp *now)
{
	return (known->mode & S_IFMT) == (now->mode & S_IFMT) &&
	       (S_ISDIR(now->mode) || (known->size == now->size && known->mtime_ns == now->mtime_ns));
}

/* A link that came and went has moved the ctime. */
static void stamp_source_again(const struct nsop_batch *run, struct nsop *op)
{
	struct stamp from;

	if (op->kind == NSOP_LINK && !op_path_stamp(&run->from, &from) && looks_like(&op->source, &from))
		op->result = from;
}

static int make_other(struct nsop_batch *run, struct nsop *op)
{
	const struct name interim = interim_name(run);
	const struct named temp = { run->to.dir_fd, interim.text };
	int err = op->kind == NSOP_LINK ? check_source(op, &run->from) : 0;

	if (!err && op->kind == NSOP_LINK && op->flags & NSOP_MODE)
		err = nsop_pass_permissions(run->task, op, &run->from);
	if (err || run->to.dir_fd < 0)
		return err ? err : run->to.dir_fd;
	err = make_interim(run, op, temp);
	if (err)
		return err;
	if (op->kind == NSOP_CREATE)
		attrs_set_unopened(temp, &op->wanted, &run->task->request->lost);
	err = take_name(op, &temp, &run->to);
	if (!err)
		return 0;
	unlinkat(run->to.dir_fd, interim.text, 0);
	stamp_source_again(run, op);
	return err;
}

static int make_dir(struct task *task, struct nsop *op, struct op_path *to)
{
	const struct named name = { to->dir_fd, to->name };
	struct stamp found;
	int err = to->dir_fd < 0 ? to->dir_fd : nsop_make_dir(task, op, name);

	if (err == -EEXIST && !op_path_stamp(to, &found) && S_ISDIR(found.mode)) {
		op->flags |= NSOP_WAS_THERE;
		/* Root must not fill one user's directory for another. */
		return !geteuid() && op->wanted.uid && op->wanted.uid != found.uid ? -EACCES : 0;
	}
	if (err == -EEXIST && (err = take_name(op, NULL, to)) >= 0)
		err = nsop_make_dir(task, op, name);
	to->changed |= !err;
	return err;
}

static int remove_name(struct nsop *op, struct op_path *to)
{
	int err = to->dir_fd < 0 ? to->dir_fd : op->flags & NSOP_OURS ? 1 : take_name(op, NULL, to);

	if (err <= 0)
		return is_missing(err) ? 0 : err;
	err = or_errno(unlinkat(to->dir_fd, to->name, S_ISDIR(op->target.mode) ? AT_REMOVEDIR : 0));
	to->changed |= !err;
	if (err != -ENOTEMPTY && err != -EEXIST)
		return err == -ENOENT ? 0 : err;
	if (!(op->flags & NSOP_OURS)) {
		op->flags |= NSOP_WAS_THERE;
		return 0;
	}
	/* Nobody would find what is left under a hidden name. */
	op->flags |= NSOP_SET_ASIDE;
	to->changed = true;
	return or_errno(renameat(to->dir_fd, to->name, to->dir_fd, conflict_name("stagefs", op->mark).text));
}

static bool was_done(const struct nsop *op, const struct stamp *from, const struct stamp *to)
{
	switch (op->kind) {
	case NSOP_RENAME:
		return !from->mode && to->mode && (op->flags & NSOP_OURS || looks_like(&op->source, to));
	case NSOP_LINK:
		return to->mode && from->mode && to->nlink > 1 && to->ino == from->ino && looks_like(&op->source, to);
	case NSOP_CREATE:
		return (to->mode & S_IFMT) == (op->wanted.mode & S_IFMT) && !stamp_unchanged(&op->target, to) &&
		       (S_ISDIR(to->mode) || to->mtime_ns / NS_PER_S == op->wanted.mtime_ns / NS_PER_S);
	case NSOP_REMOVE:
		return !to->mode;
	default:
		return looks_like(&op->target, to) ||
		       (to->size == op->target.size && to->mtime_ns / NS_PER_S == op->wanted.mtime_ns / NS_PER_S);
	}
}

static int check_if_done(struct nsop_batch *run, struct nsop *op)
{
	const struct name aside_name = conflict_name(run->to.name, op->mark);
	struct stamp from = { 0 }, to, aside;
	int err;

	if (run->to.dir_fd >= 0 && (op->kind == NSOP_LINK || op->kind == NSOP_CREATE))
		unlinkat(run->to.dir_fd, interim_name(run).text, 0);
	err = op_path_stamp(&run->to, &to);
	if (!err && op->from_at)
		err = op_path_stamp(&run->from, &from);
	if (!err)
		err = op_path_stamp(&(struct op_path){ .dir_fd = run->to.dir_fd, .name = aside_name.text }, &aside);
	if (err)
		return err;
	op->flags |= aside.mode ? NSOP_SET_ASIDE : 0;
	run->to.changed |= run->to.dir_fd >= 0;
	run->from.changed |= op->from_at && run->from.dir_fd >= 0;
	if (was_done(op, &from, &to))
		return 0;
	stamp_source_again(run, op);
	return -ECANCELED;
}

static int flush_named(const struct nsop_batch *run, const struct nsop *op)
{
	int fd = open_dir(run, run->task->buffer + op->to_at), err = fd < 0 ? fd : dir_flush(fd);

	if (fd >= 0)
		close(fd);
	return is_missing(err) ? 0 : err;
}

static int change(struct nsop_batch *run, struct nsop *op)
{
	if (op->flags & NSOP_IN_DOUBT)
		return check_if_done(run, op);
	switch (op->kind) {
	case NSOP_RENAME:
		return op->from_at ? move(run->task, op, &run->from, &run->to) : -EPROTO;
	case NSOP_LINK:
		return op->from_at ? make_other(run, op) : -EPROTO;
	case NSOP_CREATE:
		return S_ISDIR(op->wanted.mode) ? make_dir(run->task, op, &run->to) : make_other(run, op);
	case NSOP_REMOVE:
		return remove_name(op, &run->to);
	case NSOP_SETATTR:
		return nsop_setattr(run->task, op, &run->to);
	case NSOP_FSYNC:
		return flush_named(run, op);
	default:
		return -EPROTO;
	}
}

/* What is done stays done if this fails. A write just after ours must not pass for part of it. */
static void stamp_again(struct nsop *op, const struct op_path *to)
{
	const bool keeps_content = op->kind == NSOP_RENAME || op->kind == NSOP_LINK;
	const int err = op_path_stamp(to, &op->result);

	if (keeps_content &&
	    (err || !looks_like(&op->source, &op->result) || nsop_finds_swap(op, &op->source, &op->result)))
		op->result = op->source;
	else if (err || !op->result.mode)
		op->result = op->kind == NSOP_CREATE ? op->wanted : op->target;
}

static bool is_swapped(const struct nsop *op, const struct op_path *where, const struct stamp *dir,
		       const struct stamp *known)
{
	struct stamp found;
	struct stat st;

	if (!op->to_dir.mode || op->flags & NSOP_IN_DOUBT || where->dir_fd < 0)
		return false;
	if (fstat(where->dir_fd, &st))
		return true;
	found = stamp_of(&st);
	return nsop_finds_swap(op, dir, &found) ||
	       (S_ISDIR(known->mode) && !op_path_stamp(where, &found) && nsop_finds_swap(op, known, &found));
}

static int do_one(struct nsop_batch *run, struct nsop *op)
{
	int err = op_path_enter(run, &run->to, op->to_at);

	if (!err && op->from_at)
		err = op_path_enter(run, &run->from, op->from_at);
	if (err || (uint64_t)op->data_at + op->data_len + op->xattrs_len > BLOCK_BYTES ||
	    (op->previous_at && !is_path_at(run->task, op->previous_at)))
		return -EPROTO;
	if (is_swapped(op, &run->to, &op->to_dir, &op->target) ||
	    (op->from_at && is_swapped(op, &run->from, &op->from_dir, &op->source)))
		return -EACCES;
	if (op->kind == NSOP_STAT)
		return nsop_stat(run->task, op, &run->to);
	if (op->kind == NSOP_READ || op->kind == NSOP_WRITE)
		return (op->kind == NSOP_READ ? nsop_read : nsop_write)(run->task, op, &run->to);
	err = change(run, op);
	if (!err && op->kind != NSOP_REMOVE && op->kind != NSOP_FSYNC)
		stamp_again(op, &run->to);
	if (!(op->flags & NSOP_IN_DOUBT))
		crash_point("backing-op");
	return err;
}

int nsops_run(struct task *task)
{
	struct nsop *ops = (struct nsop *)(void *)task->buffer;
	const uint64_t count = task->request->len;
	struct nsop_batch run = { .task = task };
	bool failed = false;

	if (count > task->request->data_in / sizeof(*ops))
		return -EPROTO;
	task->request->data_out = task->request->data_in;
	for (struct nsop *op = ops; op < ops + count; op++) {
		op->err = failed ? -EAGAIN : do_one(&run, op);
		failed |= op->err && op->kind != NSOP_STAT && !(op->flags & NSOP_IN_DOUBT);
	}
	op_path_leave(&run, &run.to);
	op_path_leave(&run, &run.from);
	for (struct nsop *op = ops; run.flush_err && op < ops + count; op++)
		op->flags |= NSOP_UNFLUSHED;
	task->request->next = (uint64_t)-run.flush_err;
	return 0;
}
